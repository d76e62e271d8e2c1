"""A file of a token store, which gives no number that it has not verified at that very read.

Each read takes whole blocks, and holds them against their checksums. Where a store has none, or
they do not hold, the file is read whole. If it has the manifest's SHA-256, that gives them anew.
"""

import contextlib
import dataclasses
import functools
import logging
import os
import shlex
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

from paxml_exps import cache, storage
from paxml_exps.data.store import block_sums
from paxml_exps.errors import InputError
from paxml_exps.formats.manifest import COPY_AGAIN
from paxml_exps.storage import disk

_log = logging.getLogger(__name__)

_WORTH_REMEMBERING = 16 << 20  # bytes. A smaller file is read whole in a moment


class OpenFile:
    """Shares a file on a disk among threads, and closes it once none of them refers to it."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def read(self, start: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, start)


@dataclasses.dataclass(frozen=True)
class StoredSums:
    """Says where the store has the checksums of a file's blocks."""

    place: storage.Location
    start: int
    are_kept: bool  # in memory, once they have been read. Otherwise each read fetches its own

    def read(self, start: int, length: int) -> bytes:
        try:
            return self.place.read(self.start + start, length)
        except storage.MissingError:
            return b""


def changed(file: storage.Address) -> InputError:
    folder, fix = storage.at(file).parent, COPY_AGAIN
    real = Path(str(folder)).resolve()
    if not folder.is_remote and real.is_relative_to(cache.cache_dir("stores").resolve()):
        fix = f"Delete {real}, and the next run makes it again."
    return InputError(f"{file} is damaged: its checksum has changed. {fix}")


def how_to_add_sums(folder: object) -> str:
    return f"`paxml-exps data add-checksums {shlex.quote(str(folder))}`"


def wrong_sums(file: storage.Location) -> str:
    return (
        f"{file} is damaged, though the ids are sound. Delete it, and run "
        f"{how_to_add_sums(file.parent)}."
    )


@functools.cache  # once, however many files and readers there are
def _warn(message: str) -> None:
    _log.warning("%s", message)


class StoreFile:
    """Reads a file of unsigned numbers. Several threads may use it at once."""

    def __init__(
        self,
        place: storage.Location,
        *,
        items: int,
        item_bytes: int,
        items_a_block: int,
        sha256: str,
        sums: StoredSums | None,
        open_file: Callable[[Path], OpenFile],
    ) -> None:
        self.place, self.items, self.size = place, items, items * item_bytes
        self._type = np.dtype(f"<u{item_bytes}")
        self._items_a_block, self._block_bytes = items_a_block, items_a_block * item_bytes
        self._sums_size = block_sums.size_for(items, items_a_block)
        self._sha256, self.sums, self._open = sha256, sums, open_file
        has_pread = hasattr(os, "pread")  # Windows lacks it
        self._path = place.path if isinstance(place, storage.OnDisk) and has_pread else None
        self._cache_entry = f"{sha256}{self._block_bytes:x}.sums"
        self._turn = threading.RLock()
        self._crcs: np.ndarray | None = None
        self._is_proven = self.is_trusted = False

    def _bytes(self, start: int, stop: int) -> bytes:
        """Reads a range, which may reach past the end of the file."""
        wanted = max(min(stop, self.size) - start, 0)
        try:
            content = (self._open(self._path) if self._path else self.place).read(start, wanted)
        except OSError as problem:
            raise disk.typed(problem, "read", self.place) from None
        if len(content) < wanted:
            raise InputError(f"{self.place} was cut short while it was in use. {COPY_AGAIN}")
        return content

    def prove(self) -> bytes:
        """Reads all of it for its SHA-256, and returns the sums of its blocks."""
        step = block_sums.CHUNK_BYTES
        chunks = (self._bytes(start, start + step) for start in range(0, self.size, step))
        sha256, sums = block_sums.of_file(chunks, self._block_bytes)
        if sha256 != self._sha256:
            raise changed(self.place)
        return sums

    def has_other_sums(self, proven: bytes) -> bool:
        return self.sums is not None and self.sums.read(0, self._sums_size) != proven

    def _prove_once(self) -> None:
        """Verifies the whole file, and checks later reads against the sums that this gives."""
        with self._turn:
            if self._is_proven:
                return
            if is_remembered := self.sums is None and self.size > _WORTH_REMEMBERING:
                _warn(
                    f"{self.place.parent} lacks block checksums, so each host reads every shard "
                    f"whole before it first uses it. {how_to_add_sums(self.place.parent)} ends "
                    "that, and changes no run."
                )
            sums = self.prove()
            if self.sums and self.has_other_sums(sums):
                _warn(wrong_sums(self.sums.place))
            self._crcs, self._is_proven = block_sums.crcs_in(sums, self._sha256), True
            if is_remembered:
                with contextlib.suppress(OSError):  # it will only be slow again
                    cache.write("digests", self._cache_entry, sums)

    def _all_crcs(self) -> np.ndarray:
        with self._turn:
            if self._crcs is None and self.sums:
                self._crcs = block_sums.crcs_in(self.sums.read(0, self._sums_size), self._sha256)
            if self._crcs is None and self.size > _WORTH_REMEMBERING:
                with contextlib.suppress(OSError):
                    remembered = cache.read("digests", self._cache_entry)
                    self._crcs = block_sums.crcs_in(remembered, self._sha256)
            if self._crcs is None:
                self._prove_once()
            assert self._crcs is not None
            return self._crcs

    def _holds(self, content: bytes, first_block: int) -> bool:
        found, crcs = block_sums.crcs_of(content, self._block_bytes), self._crcs
        if crcs is None and self.sums and not self.sums.are_kept:
            width = block_sums.SUM_BYTES
            sums = self.sums.read(first_block * width, len(found) * width)
            return found == block_sums.crcs_in(sums, self._sha256).tolist()
        crcs = self._all_crcs() if crcs is None else crcs
        return found == crcs[first_block : first_block + len(found)].tolist()

    def read(self, start: int, count: int) -> np.ndarray:
        """Returns `count` numbers from `start` on, or fewer at the end of the file."""
        first, skipped = divmod(start, self._items_a_block)
        end = -(-(start + count) // self._items_a_block)
        span = first * self._block_bytes, end * self._block_bytes
        content = self._bytes(*span)
        if not (self.is_trusted or self._holds(content, first)):
            self._prove_once()  # the fault may lie in the sums, or in this one read
            if not self._holds(content := self._bytes(*span), first):
                raise changed(self.place)
        return np.frombuffer(content, self._type)[skipped : skipped + count]
