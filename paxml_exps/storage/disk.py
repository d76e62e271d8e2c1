"""A file or a folder on a disk."""

import contextlib
import dataclasses
import errno
import io
import os
import shutil
import stat
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from paxml_exps.storage import errors
from paxml_exps.storage.location import ABSENT, Location, Stat

_NOT_THERE = (FileNotFoundError, NotADirectoryError)


def typed(problem: OSError, doing: str, place: object) -> errors.StorageError:
    said = f"Cannot {doing} {place}: {problem.strerror or problem}."
    if problem.errno in (errno.ENOSPC, errno.EDQUOT):
        return errors.FullError.of(place)
    if isinstance(problem, _NOT_THERE) and doing == "read":
        return errors.MissingError(f"{place} does not exist.")
    if problem.errno in (errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE):
        return errors.StorageError(said)
    return errors.ForbiddenError(f"{said} Mend that, or use another place.")


def write_atomically(path: Path, content: bytes | IO[bytes]) -> None:
    """Writes so that no reader, and no crash, sees half a file. Raises OSError."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            shutil.copyfileobj(io.BytesIO(content) if isinstance(content, bytes) else content, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@dataclasses.dataclass(frozen=True)
class OnDisk(Location):
    path: Path
    is_remote = False

    def __str__(self) -> str:
        return str(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "OnDisk":
        return OnDisk(self.path / name)

    @property
    def parent(self) -> "OnDisk":
        return OnDisk(self.path.parent)

    @contextlib.contextmanager
    def _trying_to(self, doing: str) -> Iterator[None]:
        try:
            yield
        except OSError as problem:
            raise typed(problem, doing, self) from problem

    def stat(self) -> Stat | None:
        with self._trying_to("read"), contextlib.suppress(*_NOT_THERE):
            if not stat.S_ISDIR((found := self.path.stat()).st_mode):
                return Stat(found.st_size, f"{found.st_ino}-{found.st_mtime_ns}")
        return None

    def is_folder(self) -> bool:
        with self._trying_to("read"):
            return self.path.is_dir()

    def children(self) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        with self._trying_to("read"), contextlib.suppress(*_NOT_THERE):
            for entry in list(os.scandir(self.path)):
                with contextlib.suppress(FileNotFoundError):  # it has just gone
                    found[entry.name] = None if entry.is_dir() else entry.stat().st_size
        return found

    def walk(self) -> dict[str, int]:
        found = {}
        for name, size in self.children().items():
            if size is None:
                found.update({f"{name}/{k}": v for k, v in (self / name).walk().items()})
            else:
                found[name] = size
        return found

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        with self._trying_to("read"), self.path.open("rb") as file:
            file.seek(start)
            return file.read(length)

    def open(self) -> IO[bytes]:
        with self._trying_to("read"):
            return self.path.open("rb")

    def _version(self) -> str:
        return found.version if (found := self.stat()) else ABSENT

    def write(self, content: bytes | IO[bytes], *, if_version: str | None = None) -> str:
        """A disk cannot compare and write in one step, so two writers may both pass."""
        if if_version is not None and if_version != self._version():
            raise errors.ConflictError(f"Someone else has written {self}.")
        with self._trying_to("write"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, content)
        return self._version()

    def delete(self) -> None:
        with self._trying_to("delete"):
            self.path.unlink(missing_ok=True)

    def delete_tree(self) -> None:
        with self._trying_to("delete"), contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.path)

    def replace(self, target: Location) -> None:
        with self._trying_to("move"):
            self.path.replace(str(target))

    def move_to(self, target: Location, *, leaving: Collection[str] = ()) -> None:
        with self._trying_to("move"):
            Path(str(target)).parent.mkdir(parents=True, exist_ok=True)
            self.path.rename(str(target))

    def require_usable(self, *, writes: bool = False) -> None:
        with self._trying_to("write" if writes else "read"):
            if not writes:
                self.path.stat()
                return
            nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
            if nearest != self.path and not nearest.is_dir():
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
            if not os.access(nearest, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    def kvstore(self) -> dict[str, str]:
        return {"driver": "file", "path": f"{self.path}/"}
