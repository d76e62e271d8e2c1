"""The tokens, FLOPs and hours that a run has spent by each of its steps.

All three count the steps that led to the run's weights, those of a parent included. They leave out
steps that were lost to a restart or a rollback.
"""

import bisect
import itertools
from collections.abc import Callable

import msgspec

from paxml_exps.formats.record import Makeup, RunRecord
from paxml_exps.sweeps.outcomes import Outcome, outcome_of

TOKENS, FLOPS, HOURS = "tokens", "flops", "hours"
NAMES = {TOKENS: "tokens", FLOPS: "FLOPs", HOURS: "hours"}
_MOST_KNOTS = 256


class Scale(msgspec.Struct, frozen=True):
    """A cost at some steps. Between those it grows evenly."""

    steps: list[int]
    values: list[float]

    def at(self, step: int) -> float:
        right = bisect.bisect_left(self.steps, step)
        if right in (0, len(self.steps)):
            return self.values[min(right, len(self.steps) - 1)]
        share = (step - self.steps[right - 1]) / (self.steps[right] - self.steps[right - 1])
        return self.values[right - 1] + share * (self.values[right] - self.values[right - 1])

    def raised_by(self, amount: float) -> "Scale":
        return Scale(self.steps, [value + amount for value in self.values])


def written(cost: str, value: float) -> str:
    if cost == FLOPS:
        return f"{value:.2e}".replace("+", "") if value else "0"
    units = {TOKENS: {"T": 1e12, "B": 1e9, "M": 1e6}, HOURS: {" h": 1, " min": 1 / 60}}[cost]
    for name, size in units.items():
        if value >= size:
            return f"{float(f'{value / size:.3g}'):,g}{name}"
    return f"{value:,.0f}" if cost == TOKENS else f"{value * 3600:.2g} s"


def first_step(record: RunRecord) -> int:
    """Returns the step that a run took over from a checkpoint, or 0."""
    return record.starts[0].step if record.starts else 0


def last_step(record: RunRecord) -> int:
    return max([record.step, *(start.reached for start in record.starts[-1:])])


def _summed(
    record: RunRecord, first: int, last: int, of_a_step: Callable[[Makeup], float]
) -> Scale | None:
    """Counts from the step `first`. It returns None if the cost of any later step is not known."""
    scale = Scale([first], [0])
    for period in record.up_to(last):
        if period.until > first:
            if not (cost := of_a_step(period.made_of)):
                return None
            scale.values.append(scale.values[-1] + cost * (period.until - scale.steps[-1]))
            scale.steps.append(period.until)
    return scale


def tokens_between(record: RunRecord, first: int, last: int) -> Scale | None:
    return _summed(record, first, last, lambda made_of: made_of.tokens_of_a_step)


def flops_between(record: RunRecord, outcome: Outcome, first: int, last: int) -> Scale | None:
    def by_formula(made_of: Makeup) -> int | None:
        return outcome_of("", record.with_makeup(made_of), []).flops_per_token

    def of_a_step(made_of: Makeup) -> float:
        # A sweep counts its trials' FLOPs from the real model, which outranks the formula.
        earlier = by_formula(made_of)
        per_token = outcome.flops_per_token if earlier == by_formula(record) else earlier
        return float(made_of.tokens_of_a_step * (per_token or 0))

    return _summed(record, first, last, of_a_step)


class Stopwatch:
    """Adds up a run's own hours from the speed in each row, which covers the steps before it."""

    def __init__(self, record: RunRecord) -> None:
        self._record, self._step = record, first_step(record)
        self._restarts = sorted({start.step for start in record.starts})
        rollbacks = [spike.to_step for spike in record.spikes if spike.to_step is not None]
        self._first_steps = {step + 1 for step in (*self._restarts, *rollbacks)}
        # The rows of a run that is still going can be ahead of its record.
        self._tokens = tokens_between(record, self._step, 2**48)
        self._seen, self._hours, self._speed = 0.0, 0.0, 0.0  # tokens and hours by `_step`
        self._knots = [(self._step, 0.0)]
        self._rows, self._stride = 0, 1

    def is_setting_up(self, step: int) -> bool:
        """Tells whether that step follows a start or a rollback, whose time its speed includes."""
        return step in self._first_steps

    def _advance(self, step: int) -> None:
        if self._tokens and step > self._step:
            before, self._seen, self._step = self._seen, self._tokens.at(step), step
            self._hours += (self._seen - before) / self._speed / 3600

    def add(self, step: int, tokens_per_second: float) -> None:
        # The steps before a restart ran at the earlier speed, since the devices may have changed.
        restart = bisect.bisect_left(self._restarts, step) - 1
        if self._speed and restart >= 0:
            self._advance(self._restarts[restart])
        self._speed = tokens_per_second
        self._advance(step)
        self._rows += 1
        if self._rows % self._stride == 0:
            self._knots.append((self._step, self._hours))
            if len(self._knots) > _MOST_KNOTS:
                self._knots, self._stride = self._knots[::2], self._stride * 2

    def hours(self, last: int) -> Scale | None:
        """Returns None without a batch or a speed. Steps after the last row go at its speed."""
        if last <= first_step(self._record):
            return Scale([last], [0])
        if not (self._tokens and self._speed):
            return None
        self._advance(last)
        knots = dict(itertools.chain(self._knots, [(self._step, self._hours)]))
        return Scale(list(knots), list(knots.values()))
