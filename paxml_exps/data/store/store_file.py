"""A file of a token store, which gives no number before it has been checked.

Reading a large store for its checksums would take hours at every start. So a large file is held
against a digest of a few pieces, and is read whole only once something in it looks wrong.
"""

import hashlib
import mmap
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from paxml_exps import storage
from paxml_exps.data.readers import sampling
from paxml_exps.errors import InputError
from paxml_exps.storage import manifest
from paxml_exps.storage.manifest import COPY_AGAIN

PIECES = 4
SMALL_BYTES = 1 << 18  # a file of up to so many is read whole, which takes fewer requests
_PIECE_ITEMS = 512
_FEWEST_TO_JUDGE = 8


def pieces_of(items: int) -> list[tuple[int, int]]:
    """Stores record the digest of these, so they never change."""
    return sampling.spans(items, PIECES, _PIECE_ITEMS)


def digest_of_pieces(pieces: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(pieces)).hexdigest()[:16]


def mapped(path: Path, item_bytes: int) -> np.ndarray:
    try:
        with path.open("rb") as file:
            is_empty = not path.stat().st_size
            memory = b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as problem:
        raise InputError(f"Cannot read {path}: {problem.strerror}. {COPY_AGAIN}") from None
    return np.frombuffer(memory, f"<u{item_bytes}")


def changed(file: object) -> InputError:
    return InputError(f"{file} is damaged: its checksum has changed. {COPY_AGAIN}")


def _looks_wiped(values: np.ndarray) -> bool:
    return len(values) >= _FEWEST_TO_JUDGE and 2 * int(np.count_nonzero(values)) <= len(values)


class StoreFile:
    """Unsigned numbers, all under `below`. Threads may read them at once."""

    def __init__(
        self,
        place: storage.Location,
        *,
        items: int,
        item_bytes: int,
        below: int,
        sha256: str,
        sample: str | None,
        map_file: Callable[[Path, int], np.ndarray],
    ) -> None:
        self.place, self.items, self.size = place, items, items * item_bytes
        self._item_bytes, self._below = item_bytes, below
        self._sha256, self._sample, self._map = sha256, sample, map_file
        self._path = place.path if isinstance(place, storage.OnDisk) else None
        self._turn = threading.RLock()
        self._is_checked = self.is_trusted = False
        self.is_plausible: Callable[[], bool] = lambda: True  # asked of a file without a sample

    def unchecked(self, start: int, count: int) -> np.ndarray:
        """Fewer than `count` at the end of the file."""
        if self._path:
            return self._map(self._path, self._item_bytes)[start : start + count]
        wanted = max(min(count, self.items - start), 0) * self._item_bytes
        content = self.place.read(start * self._item_bytes, wanted)
        if len(content) < wanted:
            raise InputError(f"{self.place} was cut short while it was in use. {COPY_AGAIN}")
        return np.frombuffer(content, f"<u{self._item_bytes}")

    def read(self, start: int, count: int) -> np.ndarray:
        if self.is_trusted:
            return self.unchecked(start, count)
        if not self._is_checked:
            self.check()
        if _looks_wiped(values := self.unchecked(start, count)):
            self.prove()
        return values

    def prove(self) -> None:
        """Reads all of it."""
        with self._turn:
            if not self.is_trusted and manifest.sha256_of(self.place) != self._sha256:
                raise changed(self.place)
            self.is_trusted = True

    def _looks_right(self) -> bool:
        found = [self.unchecked(start, stop - start) for start, stop in pieces_of(self.items)]
        if self._sample:
            return digest_of_pieces(piece.tobytes() for piece in found) == self._sample
        is_odd = (_looks_wiped(piece) or piece.max() >= self._below for piece in found)
        return not any(is_odd) and self.is_plausible()

    def check(self) -> None:
        """Costs no more for a large file than for a small one, unless it looks wrong."""
        with self._turn:
            if not self._is_checked and (self.size <= SMALL_BYTES or not self._looks_right()):
                self.prove()
            self._is_checked = True
