"""Passing results from the devices to the trackers, without making the devices wait."""

import collections
import concurrent.futures
import math
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from paxml_exps.errors import ExpsError
from paxml_exps.training.trackers import RunState, Summary, Tracker, Validation


class DivergedError(ExpsError):
    pass


def _scalar(value: Any) -> float:
    """The value of a replicated array, under pjit or pmap."""
    local = value.addressable_data(0) if isinstance(value, jax.Array) else value
    return float(np.asarray(local).flat[0])


class Recorder:
    """Reading a loss blocks until its step is done, so a thread of its own does that."""

    def __init__(self, trackers: Sequence[Tracker], step: int, total: int) -> None:
        self._trackers = trackers
        self._first_step = step + 1
        self._step = step
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "Recorder")
        self._pending: collections.deque[concurrent.futures.Future[None]] = collections.deque()
        self._tokens, self._seconds = 0, 0.0  # since the last summary
        self._clock = time.monotonic()
        for tracker in trackers:
            tracker.start(step, total)

    def restart_clock(self) -> None:
        self.wait()
        self._clock = time.monotonic()

    def step(self, step: int, loss: Any, tokens: int, learning_rate: Any | None) -> None:
        """`learning_rate` is given on summary steps. Raises what earlier steps ran into."""
        self._pending.append(self._thread.submit(self._record, step, loss, tokens, learning_rate))
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()

    def _record(self, step: int, device_loss: Any, tokens: int, rate: Any | None) -> None:
        loss, now = _scalar(device_loss), time.monotonic()
        self._step, self._tokens = step, self._tokens + tokens
        self._seconds, self._clock = self._seconds + now - self._clock, now
        speed = self._tokens / max(self._seconds, 1e-9)
        for tracker in self._trackers:
            tracker.step(step, loss, speed)
            if rate is not None:
                tracker.summary(Summary(step, loss, _scalar(rate), speed))
        if rate is not None or step == self._first_step:  # whose time is mostly compilation
            self._tokens, self._seconds = 0, 0.0
        if not math.isfinite(loss):
            raise DivergedError(
                f"The loss at step {step} is {loss}. Lower LEARNING_RATE, or lengthen the warm-up."
            )

    def validation(self, validation: Validation) -> None:
        self.restart_clock()
        for tracker in self._trackers:
            tracker.validation(validation)
        if not math.isfinite(validation.eval_log_pplx):
            raise DivergedError(
                f"The validation loss at step {validation.step} is {validation.eval_log_pplx}. "
                "Lower LEARNING_RATE, or lengthen the warm-up."
            )

    def wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def finish(self, state: RunState) -> None:
        self._thread.shutdown()
        for tracker in self._trackers:
            tracker.finish(state, self._step)
