"""A run's rows, cut down as they stream by to those that a chart can show."""

import array
import math
from collections.abc import Iterable, Sequence
from typing import TypeGuard

import numpy as np

from paxml_exps.formats.metrics_file import Row

_MOST_STRETCHES = 1024

_Point = tuple[float, int, Row]  # a figure, and its row with that row's number


def is_figure(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


class _Curve:
    """The lowest and the highest point of each stretch, so that no spike is lost."""

    def __init__(self) -> None:
        self.stretches: list[list[_Point]] = []
        self._length, self._count = 1, 0

    def add(self, point: _Point) -> None:
        if self._count % self._length == 0:
            if len(self.stretches) == _MOST_STRETCHES:
                pairs = zip(self.stretches[::2], self.stretches[1::2], strict=True)
                self.stretches = [[min(a[0], b[0]), max(a[1], b[1])] for a, b in pairs]
                self._length *= 2
            self.stretches.append([point, point])
        elif point[0] < (last := self.stretches[-1])[0][0]:
            last[0] = point
        elif point[0] > last[1][0]:
            last[1] = point
        self._count += 1


def thinned(rows: Iterable[Row], keys: Sequence[str]) -> tuple[list[Row], float | None]:
    """Returns the rows that shape or end the curves of `keys`, and the median tokens a second."""
    curves: dict[tuple[str, str], _Curve] = {}
    ends: dict[tuple[str, str], tuple[int, Row]] = {}
    speeds = array.array("d")
    for number, row in enumerate(rows):
        dataset = str(row.get("dataset"))
        for key in keys:
            if key in row:
                ends[key, dataset] = number, row
                if is_figure(value := row.get(key)):
                    if (key, dataset) not in curves:
                        curves[key, dataset] = _Curve()
                    curves[key, dataset].add((value, number, row))
        if is_figure(speed := row.get("tokens_per_second")):
            speeds.append(speed)
    kept = dict(ends.values())
    for curve in curves.values():
        kept.update({number: row for stretch in curve.stretches for _, number, row in stretch})
    return [kept[number] for number in sorted(kept)], float(np.median(speeds)) if speeds else None
