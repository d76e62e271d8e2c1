"""A run's figures, cut down as they stream by to as many points as a chart can show."""

import dataclasses
import math


@dataclasses.dataclass
class Stretch:
    """Sums up some neighbouring rows. Their lowest and highest figures keep every spike in view."""

    count: int = 0
    steps: int = 0
    total: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    is_partial: bool = False  # whether a validation among them covered only a part of its set

    @property
    def step(self) -> float:
        return self.steps / self.count if self.steps % self.count else self.steps // self.count

    @property
    def mean(self) -> float:
        return self.total / self.count

    def joined(self, other: "Stretch") -> "Stretch":
        return Stretch(
            self.count + other.count,
            self.steps + other.steps,
            self.total + other.total,
            min(self.low, other.low),
            max(self.high, other.high),
            self.is_partial or other.is_partial,
        )


class Curve:
    """Doubles the length of its stretches when it has `most`, an even number."""

    def __init__(self, most: int) -> None:
        self.stretches: list[Stretch] = []
        self._most, self._length = most, 1

    def add(self, step: int, value: float, *, is_partial: bool = False) -> None:
        if not self.stretches or self.stretches[-1].count == self._length:
            if len(self.stretches) == self._most:
                pairs = zip(self.stretches[::2], self.stretches[1::2], strict=True)
                self.stretches = [first.joined(second) for first, second in pairs]
                self._length *= 2
            self.stretches.append(Stretch())
        last = self.stretches[-1]
        last.count += 1
        last.steps += step
        last.total += value
        if not last.low <= value <= last.high:
            last.low, last.high = min(last.low, value), max(last.high, value)
        last.is_partial |= is_partial
