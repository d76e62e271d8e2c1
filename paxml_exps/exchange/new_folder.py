"""A folder that appears whole or not at all, and never in place of a user's files."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from paxml_exps.errors import InputError


def free_place(out: str) -> Path:
    if "://" in out or not out.strip():
        raise InputError(f"--out takes a local folder, not {out!r}. Copy it to a bucket after.")
    path = Path(os.path.realpath(os.path.expanduser(out)))
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{out} exists, and is no empty folder. Pass a new one as --out.")
    return path


@contextlib.contextmanager
def filling(path: Path) -> Iterator[Path]:
    """Yields another folder, whose files become those of `path` if all goes well."""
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
