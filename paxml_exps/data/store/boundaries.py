"""Where documents begin within a window of a store, and the masks that follow from that."""

import bisect
import itertools

import numpy as np

from paxml_exps.data.store.reading import SplitTokens
from paxml_exps.data.store.store_file import StoreFile

_ENTRIES_READ = 4096  # of an index at once. A guess from the mean length is seldom off by more


def _ends_within(index: StoreFile, length: int, low: int, high: int) -> np.ndarray:
    """Returns the ends of a shard's documents that lie above `low`, and up to `high`."""
    first, last, below, above, tries = 0, index.items, 0, length, 0
    while True:  # the first of them is among the entries from `first` to `last`
        share = (low - below) / max(above - below, 1) if tries < 3 else 0.5
        start = first + int(share * (last - first)) - _ENTRIES_READ // 2
        start = max(min(start, last - _ENTRIES_READ), first)
        ends, tries = index.read(start, _ENTRIES_READ).astype(np.int64), tries + 1
        if ends[-1] <= low and start + len(ends) < index.items:
            first, below = start + len(ends), int(ends[-1])
        elif ends[0] > low and start > first:
            last, above = start + 1, int(ends[0])
        else:
            break
    while ends[-1] <= high and start + len(ends) < index.items:
        ends = np.concatenate([ends, index.read(start + len(ends), _ENTRIES_READ)])
    return ends[(low < ends) & (ends <= high)]


class Boundaries:
    def __init__(self, tokens: SplitTokens) -> None:
        self._length, self._ids, self._indices = (
            tokens.length,
            tokens.files[::2],
            tokens.files[1::2],
        )
        self._first_ids = [0, *itertools.accumulate(file.items for file in self._ids)]

    def mark(self, is_last: np.ndarray, start: int) -> None:
        """Marks the last id of each document, in a window from `start` on that may wrap around."""
        while len(is_last):
            shard = bisect.bisect_right(self._first_ids, start) - 1
            low, length = start - self._first_ids[shard], self._ids[shard].items
            count = min(len(is_last), length - low)
            is_last[_ends_within(self._indices[shard], length, low, low + count) - low - 1] = 1
            is_last, start = is_last[count:], (start + count) % self._length


def masks(sizes: np.ndarray, is_last: np.ndarray) -> dict[str, np.ndarray]:
    """Returns a batch's weights, paddings and segments.

    Its rows have these `sizes`, and `is_last` marks the last token of each segment.

    The last token of a window has nothing to predict. That of a segment predicts the next one's
    first, so the same tokens are scored with and without segments.
    """
    positions = np.arange(is_last.shape[1], dtype=np.int32)
    is_real = (positions < sizes[:, None]).astype(np.int32)
    weights = (positions < sizes[:, None] - 1).astype(np.float32)
    is_first = np.pad(is_last[:, :-1], [(0, 0), (1, 0)], constant_values=1)
    return {
        "weights": weights,
        "paddings": 1 - weights,
        "segment_ids": is_real * np.cumsum(is_first, axis=1, dtype=np.int32),
        "segment_pos": is_real * (positions - np.maximum.accumulate(is_first * positions, axis=1)),
        "eval_sample_weights": (sizes > 0).astype(np.float32),
    }
