"""Passing results from the devices to the trackers, without making the devices wait."""

import collections
import concurrent.futures
import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias, TypedDict, cast

import jax
import numpy as np

from paxml_exps.errors import ExpsError
from paxml_exps.formats.spikes import Spike
from paxml_exps.training.spikes.watch import SpikeWatch
from paxml_exps.training.tracking import expert_loads
from paxml_exps.training.tracking.trackers import (
    PairValidation,
    RunState,
    Scores,
    Summary,
    Tracker,
    Validation,
    loss_of,
)
from paxml_exps.training.tracking.updates import Gradients, Updates

_log = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 10  # a loss never arrives if its collective hangs

_Rate: TypeAlias = jax.Array | Callable[[int], jax.Array]


class _OfPairs(TypedDict, total=False):
    dpo_loss: float
    dpo_margin: float
    dpo_accuracy: float


class DivergedError(ExpsError):
    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


def scalar(value: jax.Array | float) -> float:
    """Returns the value of a replicated array, under pjit or pmap."""
    local = value.addressable_data(0) if isinstance(value, jax.Array) else value
    return float(np.asarray(local).flat[0])


class _Warnings(logging.Handler):
    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._note = note

    def emit(self, record: logging.LogRecord) -> None:
        self._note(record.getMessage())


@contextlib.contextmanager
def noting_warnings(texts: collections.deque[str]) -> Iterator[None]:
    """Within this, our warnings are also added to `texts`."""
    logger, handler = logging.getLogger("paxml_exps"), _Warnings(texts.append)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class Recorder:
    """Reading a loss blocks until its step is done, so a thread of its own does that."""

    def __init__(self, warnings: collections.deque[str]) -> None:
        self._trackers: Sequence[Tracker] = ()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "Recorder")
        self._pending: collections.deque[concurrent.futures.Future[None]] = collections.deque()
        self._warnings = warnings
        self._tokens, self._seconds = 0, 0.0  # since the last summary
        self._clock = time.monotonic()
        self._dispatching, self._dispatched_at = 0.0, self._clock  # the same, for their dispatch
        self._has_failed = False
        self._finishing = threading.Lock()
        self.has_started = False
        self.last_step = 0
        self.last_applied = 0  # the newest update that had a finite loss, and was not skipped
        self.updates = Updates()
        self.watch: SpikeWatch | None = None

    def _pass_on_warnings(self) -> None:
        while self._warnings:
            text = self._warnings.popleft()
            for tracker in self._trackers:
                tracker.notice(self.last_step, text)

    def start(self, trackers: Sequence[Tracker], step: int, total: int) -> None:
        self._first_step, self.last_step, self.has_started = step + 1, step, True
        for tracker in trackers:
            tracker.start(step, total)
            self._trackers = [*self._trackers, tracker]
        self._pass_on_warnings()

    def spike(self, spike: Spike) -> None:
        _log.warning("%s", spike)
        for tracker in self._trackers:
            tracker.spike(spike)

    def went_back(self, step: int) -> None:
        """Records again after a divergence. Call `drain` first."""
        self._pass_on_warnings()
        self._first_step, self.last_step, self._has_failed = step + 1, step, False
        self._tokens, self._seconds, self._dispatching = 0, 0.0, 0.0
        for tracker in self._trackers:
            tracker.went_back(step)

    def restart_clock(self) -> None:
        self.wait()
        self._clock = self._dispatched_at = time.monotonic()

    def step(
        self,
        step: int,
        loss: jax.Array,
        tokens: int,
        learning_rate: _Rate | None,
        gradients: Gradients | None = None,
        loads: dict[str, list[jax.Array]] | None = None,
        of_pairs: Mapping[str, jax.Array] | None = None,
    ) -> None:
        """`learning_rate`, on summary steps, may be a function of the updates skipped so far."""
        gradients = gradients or Gradients([], [])
        before, self._dispatched_at = self._dispatched_at, (now := time.monotonic())
        results = step, loss, tokens, learning_rate, gradients, loads or {}, of_pairs or {}
        self._pending.append(self._thread.submit(self._record, *results, now - before))

    def _record(
        self,
        step: int,
        device_loss: jax.Array,
        tokens: int,
        rate: _Rate | None,
        gradients: Gradients,
        loads: dict[str, list[jax.Array]],
        of_pairs: Mapping[str, jax.Array],
        dispatching: float,
    ) -> None:
        if self._has_failed:
            return
        self._has_failed = True  # until the end of this, so that no row follows a torn one
        loss, now, updates = scalar(device_loss), time.monotonic(), self.updates
        self._pass_on_warnings()
        self.last_step, self._tokens = step, self._tokens + tokens
        self._seconds, self._clock = self._seconds + now - self._clock, now
        self._dispatching += dispatching
        # After a loss that was read late, the next is read at once. Its dispatch was not as quick.
        speed = self._tokens / max(self._seconds, self._dispatching, 1e-9)
        rate = rate(updates.skipped) if callable(rate) else rate
        norm = scalar(gradients.norms[0]) if gradients.norms else None
        is_valid = all(map(scalar, gradients.are_valid)) if gradients.are_valid else None
        if watch := self.watch:
            limit = None if gradients.loss_limit is None else scalar(gradients.loss_limit)
            for event in watch.add(step, loss, limit, norm, is_valid):
                self.spike(event)
        elif math.isfinite(loss):
            updates.add(step, norm, is_valid)
        skipped = updates.skipped if updates.can_be_seen else None
        experts = expert_loads.figures(loads)
        preferences = cast(_OfPairs, {name: scalar(value) for name, value in of_pairs.items()})
        for tracker in self._trackers:
            tracker.step(step, loss, speed)
            if rate is not None:
                usual = step, loss, scalar(rate), speed, norm, skipped
                tracker.summary(Summary(*usual, **experts, **preferences))
        if rate is not None or step == self._first_step:  # whose time is mostly compilation
            self._tokens, self._seconds, self._dispatching = 0, 0.0, 0.0
        self._require_no_trouble(step, loss)
        if not updates.in_a_row:
            self.last_applied = step
        self._has_failed = False

    def _require_no_trouble(self, step: int, loss: float) -> None:
        if self.watch:
            if self.watch.verdict:
                raise DivergedError(self.watch.verdict)
        elif not math.isfinite(loss):
            raise DivergedError(f"The loss at step {step} is {loss}.", step)
        elif self.updates.verdict:
            raise DivergedError(f"By step {step}, {self.updates.verdict}")

    def validation(self, validation: Validation | PairValidation) -> None:
        self.restart_clock()
        for tracker in self._trackers:
            if isinstance(validation, PairValidation):
                tracker.evaluated(validation)
            else:
                tracker.validation(validation)
        if not math.isfinite(score := loss_of(validation)):
            raise DivergedError(f"The validation loss at step {validation.step} is {score}.")

    def evaluated(self, scores: Scores) -> None:
        self.restart_clock()
        for tracker in self._trackers:
            tracker.evaluated(scores)

    def check(self, *, wait_for_loss: bool) -> None:
        """Raises what the finished steps ran into.

        With `wait_for_loss`, those are all steps but the newest, and so the same on every host.
        """
        while self._pending and (
            len(self._pending) > 1 if wait_for_loss else self._pending[0].done()
        ):
            self._pending.popleft().result()

    def wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def drain(self) -> None:
        """Waits for the steps that were dispatched before a divergence became known."""
        with contextlib.suppress(DivergedError):
            self.wait()
        self.wait()  # the steps after a failed one record nothing

    def finish(self, state: RunState) -> None:
        """Tells every tracker how the run ended, even if one of them fails.

        When a host is lost, the watchdog and the main thread both call this and then exit. The
        later one therefore waits until the record is written.
        """
        concurrent.futures.wait(list(self._pending), _SECONDS_TO_FINISH)
        self._thread.shutdown(wait=False, cancel_futures=True)
        with self._finishing, contextlib.ExitStack() as all_told:
            for tracker in reversed(self._trackers):
                all_told.callback(tracker.finish, state, self.last_step)
            self._pass_on_warnings()
            self._trackers = ()
