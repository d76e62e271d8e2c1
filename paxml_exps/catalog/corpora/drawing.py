"""Which corpus of a mixture each row of a run comes from.

It rests on whole numbers alone, and needs no earlier row. Users' runs depend on it: one that
resumes under a later release must get the same batches. Never change it.
"""

import bisect
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

Weights = Sequence[float] | Mapping[int, Sequence[float]] | Mapping[str, Sequence[float]]
Phases = Sequence[tuple[int, Sequence[float]]]  # where each begins, from 0 up, and its weights


def phases_of(weights: Weights) -> list[tuple[int, Sequence[float]]]:
    """DATA_WEIGHTS by step."""
    if not isinstance(weights, Mapping):
        return [(0, weights)]
    return sorted((int(step), each) for step, each in weights.items())


def _whole(weights: Sequence[float]) -> list[int]:
    """In the same ratio. A weight counts as it is written, so 0.1 is a tenth."""
    exact = [Fraction(str(weight)) for weight in weights]
    unit = math.lcm(*(each.denominator for each in exact))
    return [int(each * unit) for each in exact]


def _shared_out(rows: int, weights: Sequence[int]) -> list[int]:
    """Each half of the corpora gets its share to the nearest row, and shares that out likewise."""
    if len(weights) == 1 or not rows:
        return [rows, *[0] * (len(weights) - 1)]
    half, total = len(weights) // 2, sum(weights)
    first = (2 * rows * sum(weights[:half]) + total) // (2 * total)
    return _shared_out(first, weights[:half]) + _shared_out(rows - first, weights[half:])


@dataclasses.dataclass(frozen=True)
class Drawing:
    phases: Phases  # by row

    @functools.cached_property
    def _table(self) -> list[tuple[int, list[int], list[int]]]:
        """Each phase's first row and weights, and what was drawn before it."""
        table = [(0, _whole(self.phases[0][1]), [0] * len(self.phases[0][1]))]
        for start, weights in self.phases[1:]:
            table.append((start, _whole(weights), self._counts(table[-1], start)))
        return table

    @staticmethod
    def _counts(phase: tuple[int, list[int], list[int]], rows: int) -> list[int]:
        start, weights, before = phase
        return [a + b for a, b in zip(before, _shared_out(rows - start, weights), strict=True)]

    def counts(self, rows: int) -> list[int]:
        """How many of the first `rows` each corpus gives."""
        at = bisect.bisect_right(self._table, rows, key=lambda phase: phase[0]) - 1
        return self._counts(self._table[at], rows)

    def draw(self, first: int, count: int) -> list[tuple[int, int]]:
        """For each of these rows, its corpus, and how many rows that has given before it."""
        before, drawn = self.counts(first), []
        for row in range(first, first + count):
            after = self.counts(row + 1)
            corpus = next(i for i, given in enumerate(after) if given > before[i])
            drawn.append((corpus, before[corpus]))
            before = after
        return drawn


def drawing_for(weights: Weights, batch: int, *, first_step: int = 0, skipped: int = 0) -> Drawing:
    """For a run that skips some batches, and takes the next one at `first_step`."""
    return Drawing(
        [
            ((step - first_step + skipped) * batch if step > first_step else 0, each)
            for step, each in phases_of(weights)
        ]
    )
