"""A folder that appears whole or not at all, and never in place of a user's files."""

import contextlib
import fnmatch
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from paxml_exps import storage
from paxml_exps.errors import InputError

_UPLOADING = ".uploading.json"  # the files' names or patterns, until all of them are there
_READ_FIRST = ("run.json", "config.json", "adapter_config.json")  # and so uploaded last


def _left_over(place: storage.Location) -> set[str]:
    """Returns what an upload that was cut off has left."""
    if not (content := (place / _UPLOADING).read_if_present()):
        return set()
    names = list(place.walk())
    return {name for pattern in json.loads(content) for name in fnmatch.filter(names, pattern)}


def _clear(place: storage.Location) -> None:
    storage.in_parallel(lambda name: (place / name).delete(), _left_over(place))
    (place / _UPLOADING).delete()


def free_place(out: str) -> Path | storage.Location:
    if not out.strip():
        raise InputError("--out is empty. Name a folder, on a disk or as gs://BUCKET/PATH.")
    place = storage.at(out)
    if place.is_remote:
        place.require_usable(writes=True)
        held = set(place.walk()) - {_UPLOADING, *_left_over(place)}
    else:
        held = set(place.children())
    if held or place.stat():
        raise InputError(f"{out} exists, and is no empty folder. Pass a new one as --out.")
    return place if place.is_remote else Path(os.path.realpath(str(place)))


def _upload(folder: Path, place: storage.Location, direct: Sequence[str]) -> None:
    names = list(storage.at(folder).walk())
    (place / _UPLOADING).write(json.dumps([*direct, *names]).encode())
    last = [name for name in names if name in _READ_FIRST]
    for group in ([name for name in names if name not in last], last):
        storage.in_parallel(lambda name: (place / name).upload(folder / name), group)
    (place / _UPLOADING).delete()


@contextlib.contextmanager
def filling(path: Path | storage.Location, direct: Sequence[str] = ()) -> Iterator[Path]:
    """Yields a local folder, whose files become those of `path` if all goes well.

    The caller may write files that match the patterns in `direct` straight to a bucket.
    """
    if isinstance(path, storage.Location):
        with tempfile.TemporaryDirectory(prefix="paxml-exps-") as scratch:
            _clear(path)
            if direct:
                (path / _UPLOADING).write(json.dumps(list(direct)).encode())
            try:
                yield Path(scratch)
            except BaseException:
                with contextlib.suppress(storage.StorageError), storage.briefly():
                    _clear(path)
                raise
            _upload(Path(scratch), path, direct)
        return
    is_there = path.is_dir()  # it may be a mount, or the shell's own folder, so it must stay
    partial = (path if is_there else path.parent) / f".{path.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        partial.mkdir(parents=True)
    except OSError as problem:
        raise InputError(
            f"Cannot write to {path}: {problem.strerror}. Use another --out."
        ) from None
    try:
        yield partial
        for moved in list(partial.iterdir()) if is_there else [partial]:
            moved.rename(path / moved.name if is_there else path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
