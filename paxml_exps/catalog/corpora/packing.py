"""Which lengths of examples share a row, so that little of it is padding.

It needs only a count of each length, so `check` knows the rows of an epoch without reading the
data. A run that resumes under a later release must get the same batches. Never change it.
"""

import bisect
import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence

from paxml_exps.formats.manifest import TRAIN, Manifest

_PAIRS_TRIED = 32


@dataclasses.dataclass(frozen=True)
class Pattern:
    lengths: tuple[int, ...]  # of the examples in one row
    rows: int


class _Stock:
    """The examples that have no row yet."""

    def __init__(self, counts: Mapping[int, int]) -> None:
        self.counts, self.lengths = dict(counts), sorted(counts)

    def longest_within(self, room: int) -> int:
        """It is 0 if none fits."""
        at = bisect.bisect_right(self.lengths, room)
        return self.lengths[at - 1] if at else 0

    def take(self, length: int, count: int = 1) -> None:
        self.counts[length] -= count
        if count and not self.counts[length]:
            del self.lengths[bisect.bisect_left(self.lengths, length)]

    def ending(self, room: int, longest: int) -> list[int]:
        """The `longest` example that fits, or else two that fill more of the room."""
        best, middle = [longest], bisect.bisect_right(self.lengths, room // 2)
        for short in reversed(self.lengths[max(middle - _PAIRS_TRIED, 0) : middle]):
            if sum(best) == room:
                break
            long = self.longest_within(room - short)
            if long + short > sum(best) and (long != short or self.counts[short] > 1):
                best = [long, short]
        return best

    def take_row(self, room: int) -> list[int]:
        row: list[int] = []
        while longest := self.longest_within(room):
            is_last = row and room - longest < self.lengths[0]
            for length in self.ending(room, longest) if is_last else [longest]:
                self.take(length)
                row.append(length)
                room -= length
        return row


@functools.lru_cache(16)
def _patterns(counts: tuple[tuple[int, int], ...], size: int) -> tuple[Pattern, ...]:
    stock, found = _Stock(dict(counts)), []
    while row := stock.take_row(size):
        copies = collections.Counter(row)
        more = min(stock.counts[length] // count for length, count in copies.items())
        for length, count in copies.items():
            stock.take(length, more * count)
        found.append(Pattern(tuple(row), 1 + more))
    return tuple(found)


def patterns(counts: Mapping[int, int], size: int) -> Sequence[Pattern]:
    """Fills rows of `size` tokens with the longest examples first. Longer ones get no row."""
    return _patterns(tuple(sorted(counts.items())), size)


def places_an_epoch(store: Manifest, size: int, split: str = TRAIN) -> int:
    """Counts the places in rows of `size` tokens that one pass takes, with any padding."""
    if store.chats is None:
        return sum(shard.length for shard in store.split(split).shards)
    return size * sum(each.rows for each in patterns(store.chats.split(split).lengths, size))
