"""The folder of a store while it is written: its lock, and the marks that work resumes from."""

import contextlib
import dataclasses
import errno
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from paxml_exps.catalog import manifest
from paxml_exps.catalog.manifest import MANIFEST, PROGRESS, TRAIN, VALIDATION
from paxml_exps.data.store_writer import Written, shard_files
from paxml_exps.errors import ExpsError, InputError

_PARTIAL = ".partial"
_TOKENIZERS = (manifest.SENTENCEPIECE_FILE, manifest.HUGGING_FACE_FILE)


@dataclasses.dataclass(frozen=True)
class Mark:
    """All before it is on the disk."""

    request: str  # a digest of the options, and of the files up to this one
    file: int
    documents: int  # taken from that file
    empty_texts: dict[str, int]  # in the files before it
    written: dict[str, Written]

    @property
    def ids(self) -> int:
        return sum(split.all_ids for split in self.written.values())


def _mark(record: dict) -> Mark:
    written = {
        name: Written(**split | {"shards": tuple(manifest.Shard(**s) for s in split["shards"])})
        for name, split in record["written"].items()
    }
    return dataclasses.replace(Mark(**record), written=written)


class StoreFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, name: str, content: bytes) -> None:
        """Whole or not at all, even if the power fails."""
        partial = self.path / _PARTIAL
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path / name)

    @property
    def is_finished(self) -> bool:
        """Or was, before it lost its manifest."""
        is_open = (self.path / PROGRESS).exists() and not (self.path / MANIFEST).exists()
        return not is_open and manifest.store_at(str(self.path)) is not None

    def marks(self) -> list[Mark]:
        """The latest comes last."""
        try:
            record = json.loads((self.path / PROGRESS).read_bytes())
            is_ours = record["format_version"] == manifest.VERSION
            return [_mark(mark) for mark in record["marks"]] if is_ours else []
        except (OSError, ValueError, KeyError, TypeError):
            return []

    def save_marks(self, marks: Sequence[Mark]) -> None:
        record = {
            "format": manifest.FORMAT,
            "format_version": manifest.VERSION,
            "marks": [*map(dataclasses.asdict, marks)],
        }
        self.write(PROGRESS, json.dumps(record).encode())

    def reaches(self, mark: Mark, token_bytes: int) -> bool:
        return all(
            (self.path / name).is_file() and (self.path / name).stat().st_size >= size
            for split, written in mark.written.items()
            for name, size in written.file_sizes(split, token_bytes).items()
        )

    def clear(self, tokenizer: str | None = None) -> None:
        """Deletes the store's own files and nothing else, but for a `tokenizer` that is in use."""
        self.save_marks([])
        shards = [*shard_files(self.path, TRAIN), *shard_files(self.path, VALIDATION)]
        for file in (self.path / MANIFEST, *shards, *(self.path / name for name in _TOKENIZERS)):
            if not (tokenizer and file.resolve() == Path(tokenizer).expanduser().resolve()):
                file.unlink(missing_ok=True)

    def abandon(self, tokenizer: str | None = None) -> None:
        self.clear(tokenizer)
        if not any((self.path / name).exists() for name in _TOKENIZERS):
            (self.path / PROGRESS).unlink()

    def finish(self, finished: manifest.Manifest) -> None:
        self.write(MANIFEST, json.dumps(finished.to_json(), indent=1).encode() + b"\n")
        (self.path / PROGRESS).unlink()


def _lock(descriptor: int, path: Path) -> None:
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"Another `data prepare` is writing {path}. Wait for it.") from None
    except OSError:
        pass  # some network disks have no locks


@contextlib.contextmanager
def claimed(out: str) -> Iterator[StoreFolder]:
    """The folder, made if need be, for this process alone. If left empty, it goes again."""
    if "://" in out or not out.strip():
        raise InputError("--out must be a folder on a disk. Copy the finished store to a bucket.")
    path = Path(os.path.abspath(os.path.expanduser(out)))
    is_new = not os.path.exists(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as problem:
        raise InputError(f"Cannot make {out}: {problem.strerror}. Pass another --out.") from None
    try:
        _lock(descriptor, path)
        others = [n for n in os.listdir(path) if not n.startswith(".") and n != "lost+found"]
        if others and not manifest.store_at(str(path)):
            raise InputError(
                f"{out} holds other files, such as {min(others)}. Pass a new or empty --out."
            )
        try:
            yield StoreFolder(path)
        finally:
            if is_new and not os.listdir(path):
                path.rmdir()
    except OSError as problem:
        if problem.errno in (errno.ENOSPC, errno.EDQUOT):
            raise ExpsError(f"The disk of {out} is full. Make room, and run this again.") from None
        raise InputError(f"Cannot write {out}: {problem.strerror}. Pass another --out.") from None
    finally:
        os.close(descriptor)
