"""What a disk and a bucket can both do."""

import abc
import concurrent.futures
import contextvars
import dataclasses
import io
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeVar

from paxml_exps.storage.errors import MissingError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

ABSENT = "0"  # the version of a file that is not there
MOVING = ".moving-to"  # in a bucket's folder whose move is decided, but not yet carried out
REQUESTS_AT_ONCE = 32
_BYTES_A_RANGE = 2 << 20

Reader = Callable[[int, int | None], bytes]  # as `Location.read`
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_parallel(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Maps in threads, which suits requests. The first failure drops the calls not yet begun."""
    context = contextvars.copy_context()
    with concurrent.futures.ThreadPoolExecutor(REQUESTS_AT_ONCE, "Storage") as pool:
        return list(pool.map(lambda item: context.copy().run(function, item), items))


@dataclasses.dataclass(frozen=True)
class Stat:
    size: int
    version: str  # changes with every write
    age: float = 0.0  # at least so many seconds ago it was written, by the storage's own clock
    crc32c: int | None = None  # of the whole file. A bucket knows it, and a disk does not.


class _Ranges(io.RawIOBase):
    def __init__(self, read: Reader, size: int) -> None:
        self._read, self._size, self._at = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: "WriteableBuffer") -> int:
        buffer = memoryview(buffer)
        content = self._read(self._at, max(min(len(buffer), self._size - self._at), 0))
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)

    def readall(self) -> bytes:
        return self.read(max(self._size - self._at, 0)) or b""


class Location(abc.ABC):
    """A location is a file or a folder. A folder needs no making, and a missing one is empty.

    Every failure is a StorageError. One that passes is tried again first.
    """

    is_remote: bool

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "Location": ...

    @property
    @abc.abstractmethod
    def parent(self) -> "Location": ...

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @abc.abstractmethod
    def stat(self) -> Stat | None:
        """Describes the file, or returns None for anything but a file."""

    @abc.abstractmethod
    def is_folder(self) -> bool: ...

    def exists(self) -> bool:
        return self.stat() is not None or self.is_folder()

    @abc.abstractmethod
    def children(self) -> dict[str, int | None]:
        """Returns the size of each file in this folder, and None for each folder in it."""

    @abc.abstractmethod
    def walk(self) -> dict[str, int]:
        """Returns the size of each file at any depth, by its path from here."""

    def stats(self, names: Collection[str]) -> dict[str, Stat]:
        """Returns the `stat` of those named files that lie directly in this folder.

        A bucket answers in one listing, which does not descend into folders.
        """
        return {name: found for name in names if (found := (self / name).stat())}

    @abc.abstractmethod
    def read(self, start: int = 0, length: int | None = None) -> bytes:
        """Fewer bytes than `length` means that the file ends there."""

    def read_if_present(self) -> bytes | None:
        try:
            return self.read()
        except MissingError:
            return None

    def _reader(self) -> Reader:
        """Returns a function like `read`, for a caller that goes on reading this file."""
        return self.read

    def blocks(self, size: int = 8 << 20) -> Iterator[bytes]:
        """Yields the whole file in blocks, so that memory stays bounded."""
        read, start = self._reader(), 0
        while block := read(start, size):
            yield block
            if len(block) < size:
                return
            start += size

    def open(self) -> IO[bytes]:
        """Opens the file for reading, with seeks."""
        if (found := self.stat()) is None:
            raise MissingError(f"{self} does not exist, or is a folder.")
        return io.BufferedReader(_Ranges(self._reader(), found.size), _BYTES_A_RANGE)

    @abc.abstractmethod
    def write(self, content: bytes | IO[bytes], *, if_version: str | None = None) -> str:
        """No reader, and no crash, sees half of it. Returns the new version.

        With `if_version`, raises ConflictError if the file has another.
        """

    def upload(self, source: Path) -> None:
        with source.open("rb") as file:
            self.write(file)

    def download(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            file.writelines(self.blocks())

    @abc.abstractmethod
    def delete(self) -> None:
        """Deletes the file, if it is there."""

    @abc.abstractmethod
    def delete_tree(self) -> None:
        """Deletes the folder with all in it, if it is there."""

    @abc.abstractmethod
    def replace(self, target: "Location") -> None:
        """Moves a file over another in its disk or bucket. A kill may leave it in both places."""

    @abc.abstractmethod
    def move_to(self, target: "Location", *, leaving: Collection[str] = ()) -> None:
        """Moves a folder within its disk or bucket, in a way that a kill cannot split.

        A disk renames it. In a bucket one small write decides the move, and `finish_move`
        carries it out, but for the files named in `leaving`.
        """

    def finish_move(self, *, leaving: Collection[str] = ()) -> "Location | None":
        """Carries out a move that was decided, and returns where to. None if there is none."""
        return None

    @abc.abstractmethod
    def require_usable(self, *, writes: bool = False) -> None:
        """Refuses a missing or forbidden place at once. It need not exist yet to be written."""

    def require_direct_access(self, *, reads: bool = False) -> None:
        """Refuses what TensorStore and TensorFlow, which have their own clients, could not use.

        That is a matter of credentials and, with `reads`, of how this file or folder is stored.
        """
        return

    @abc.abstractmethod
    def kvstore(self) -> dict[str, str]:
        """Returns TensorStore's specification of this folder."""
