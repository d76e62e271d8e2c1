"""Objects with `Content-Encoding: gzip`, which stand for the file that they unpack to.

A bucket knows only the size, the checksum and the ranges of the packed bytes. So such an object is
downloaded whole, and unpacked into a temporary file.
"""

import collections
import gzip
import mmap
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable
from typing import IO

import google_crc32c

from paxml_exps.storage import disk, errors, retrying

UPLOAD_AGAIN = "Upload the files again, without gcloud's -z or -Z."
_BLOCK = 1 << 20
_BYTES_FOR_A_LOOK = 32 << 20
_BYTES_KEPT, _COPIES_KEPT = 4 << 30, 64

Download = Callable[[IO[bytes]], bool]  # fills the file, and says whether that is gzipped
_Key = tuple[str, str]  # an object's address and its version


class Copy:
    """Holds an unpacked object in a temporary file, which is deleted with it."""

    def __init__(self, address: str, download: Download) -> None:
        self.size = self.crc32c = 0
        try:
            with tempfile.TemporaryFile() as stored, tempfile.TemporaryFile() as file:
                is_packed = download(stored)
                stored.seek(0)
                with gzip.GzipFile(fileobj=stored, mode="rb") if is_packed else stored as unpacking:
                    while block := unpacking.read(_BLOCK):
                        self.size += file.write(block)
                        self.crc32c = google_crc32c.extend(self.crc32c, block)
                file.flush()
                self._content = (
                    mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b""
                )
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise errors.EncodingError(
                f"{address} has the Content-Encoding gzip, but is no whole gzip file. "
                f"{UPLOAD_AGAIN}"
            ) from None
        except OSError as problem:
            raise disk.typed(problem, f"unpack {address} in", tempfile.gettempdir()) from None

    def read(self, start: int, length: int | None) -> bytes:
        return self._content[start : None if length is None else start + length]


_in_use = weakref.WeakValueDictionary[_Key, Copy]()
_recent, _recent_turn = collections.deque[Copy](maxlen=_COPIES_KEPT), threading.Lock()
_measured: dict[_Key, tuple[int, int]] = {}
_turns = [threading.Lock() for _ in range(4)]  # so many objects are unpacked at once


def require_affordable(place: object, stored_bytes: int) -> None:
    """Keeps a command that only looks from downloading a corpus."""
    if retrying.is_brief() and stored_bytes > _BYTES_FOR_A_LOOK:
        raise errors.UnavailableError(
            f"{place} is stored with the Content-Encoding gzip, so only a run can afford to "
            f"measure it. {UPLOAD_AGAIN}"
        )


def copy_of(address: str, version: str, download: Download) -> Copy:
    """Downloads it, unless it is in use or is among the latest."""
    if found := _in_use.get(key := (address, version)):
        return found
    with _turns[hash(key) % len(_turns)]:
        if found := _in_use.get(key):
            return found
        _in_use[key] = copy = Copy(address, download)
        _measured[key] = copy.size, copy.crc32c
    with _recent_turn:
        _recent.append(copy)
        while len(_recent) > 1 and sum(each.size for each in _recent) > _BYTES_KEPT:
            _recent.popleft()
    return copy


def size_and_crc32c(address: str, version: str, download: Download) -> tuple[int, int]:
    if (address, version) not in _measured:
        copy_of(address, version, download)
    return _measured[address, version]
