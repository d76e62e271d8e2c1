"""Judging each loss by those before it. Every host reads the same losses, and so judges alike."""

import collections
import dataclasses
import logging
import math
import statistics
from collections.abc import Collection
from typing import NamedTuple

from paxml_exps.formats.spikes import Spike, SpikeKind, Usual, WatchState, newest
from paxml_exps.training.tracking.updates import Updates

_log = logging.getLogger(__name__)

_WINDOW = 128
_FEWEST_LOSSES = 32  # from fewer, the deviation is a guess
_LEAST_MARGIN = 0.1  # in nats: a smaller rise does no harm, however steady the loss has been
# One token's loss varies by about this much. So a mean over few tokens may be far off, even where
# the recent ones happened to agree, as they do when a fine-tuned model knows most of its answers.
_DEVIATION_OF_A_TOKEN = 3.0
# An optimizer's momentum keeps pushing after a bad batch, so the loss may rise only later.
_STEPS_TO_PROVE = 20
_LONGEST_STREAK = 10  # of high losses, where MAX_SKIPPED_UPDATES sets no limit


class Bounds(NamedTuple):
    """A loss over n tokens passes up to `median + max(margin, margin_of_one / sqrt(n))`."""

    median: float = math.inf
    margin: float = 0.0
    margin_of_one: float = 0.0


def _if_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


class SpikeWatch:
    """Keeps the window of recent losses, and says when skipping updates is not enough.

    Args:
        interval: The steps between checkpoints.
        changes: The steps after which the data is known to change, so that the loss may jump.
        went_back_to: The step of the checkpoint that the newest rollback restored.
    """

    def __init__(
        self,
        state: WatchState,
        updates: Updates,
        deviations: float,
        *,
        last_step: int,
        interval: int,
        changes: Collection[int] = (),
        went_back_to: int | None = None,
    ) -> None:
        self._first_state, self._updates, self._deviations = state, updates, deviations
        self._last_step, self._changes, self._went_back_to = last_step, changes, went_back_to
        self._interval = interval
        self._losses = collections.deque(state.losses, _WINDOW)
        self._usual = state.usual  # another thread reads it, so it is only ever replaced
        self._can_skip = True
        self.events = list(state.events)
        self.earliest, self.proved = state.earliest, state.proved
        self.latest = Spike(SpikeKind.SKIP, state.earliest)  # the figures of the newest step
        self.verdict: str | None = None  # why the run cannot go on from here

    @property
    def began(self) -> int:
        """Returns the first of the updates that were skipped in a row, or else the next step."""
        return self.latest.step - self._updates.in_a_row + 1

    def bounds(self, done: int) -> Bounds:
        """Returns the bounds of the update after step `done`.

        They never depend on the loss of that step, which the devices may still be computing.
        """
        usual = next((each for each in reversed(self._usual) if each.step < done), None)
        if usual is None or usual.median is None:
            return Bounds()
        margin = max(self._deviations * usual.deviation, _LEAST_MARGIN)
        return Bounds(usual.median, margin, self._deviations * _DEVIATION_OF_A_TOKEN)

    def add(
        self, step: int, loss: float, limit: float | None, norm: float | None, is_valid: bool | None
    ) -> list[Spike]:
        """Takes a step's results, with the limit that the devices applied. Returns any events."""
        if limit is None and self._can_skip:
            self._can_skip = False
            _log.warning(
                "This train step cannot be made to skip a high loss, so the run goes back only "
                "after a loss that is not finite or a streak of unusable gradients."
            )
        is_high = not math.isfinite(loss) or (limit is not None and loss > limit)
        self._updates.add(step, norm, is_valid, is_spike=is_high)
        self.latest = Spike(SpikeKind.SKIP, step, _if_finite(loss), _if_finite(limit))
        streak = self._updates.in_a_row
        events = [self.latest] if streak else []
        # A loss far below the usual proves nothing: repetitive text has one, and does harm.
        is_low = limit is not None and loss < 2 * self.bounds(step - 1).median - limit
        if not (streak or is_low):
            self.proved = max(self.proved, step - _STEPS_TO_PROVE)
        # One loss at the limit hardly widens the window. Hard batches that keep coming do, until
        # they pass. A streak counts once, or it would let itself through.
        if math.isfinite(loss) and streak <= 1:
            self._losses.append(loss if limit is None else min(loss, limit))
        self.verdict = self._trouble(step, loss, is_high=is_high)
        began = self.began
        if self.verdict and is_high and math.isfinite(loss) and began - 1 == self._went_back_to:
            events.append(dataclasses.replace(self.latest, kind=SpikeKind.HARDER_DATA, began=began))
            self.verdict, self._updates.in_a_row = None, 0
            self._losses.clear()
        if step in self._changes or step + 1 in self._changes:  # the bounds are a step behind
            self._losses.clear()
        self._usual = (*self._usual[-1:], self._usual_after(step))
        if events:
            self.events = newest([*self.events, *events])
        return events

    def _trouble(self, step: int, loss: float, *, is_high: bool) -> str | None:
        streak, is_finite = self._updates.in_a_row, math.isfinite(loss)
        if not is_high:
            return self._updates.verdict and f"By step {step}, {self._updates.verdict}"
        is_long = streak >= (self._updates.most_in_a_row or _LONGEST_STREAK)
        # A run must not end on weights that may be the cause.
        is_too_late = step >= self._last_step and (streak > 1 or not is_finite)
        if not (is_long or is_too_late or not self._can_skip):
            return None
        state = "too high" if is_finite else "not finite"
        return f"The loss at step {step} is {state} ({loss:.4g}), after {streak} skipped update(s)."

    def _usual_after(self, step: int) -> Usual:
        """Only the upper half sets the deviation, or a few low losses would hide the next spike."""
        if len(self._losses) < _FEWEST_LOSSES:
            return Usual(step)
        median = statistics.median(self._losses)
        squares = math.fsum((loss - median) ** 2 for loss in self._losses if loss > median)
        return Usual(step, median, math.sqrt(2 * squares / len(self._losses)))

    def state(self, step: int, *, has_stopped: bool = False) -> WatchState:
        """A run that ends prunes down to its last checkpoint, so a longer one relies on that."""
        is_last = has_stopped or step >= self._last_step
        return WatchState(
            self._first_state.made_of,
            step if is_last else self.earliest,
            step + 1 if is_last else self.proved,
            tuple(self._losses),
            self._usual,
            tuple(self.events),
        )

    def regular_step(self, before: int) -> int:
        """Returns the newest earlier step that is saved whatever the clock and the signals do."""
        return max(self.earliest, (before - 1) // self._interval * self._interval)
