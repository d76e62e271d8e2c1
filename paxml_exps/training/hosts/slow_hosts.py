"""Finding the host that slows the others down.

Hosts in lock-step share one step time, so that alone names nobody. What differs is when each one
reaches a collective: the slow host comes last, and waits least. Every host runs this on the same
gathered figures, so all reach the same verdict at the same step.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

SLOWER = 1.1
_LEAST_SECONDS = 0.02  # below this, the scheduler's noise would name hosts
_OUTLIERS = 0.2  # of a window, at either end
_WINDOWS = 2  # that a slowdown must last


@dataclasses.dataclass(frozen=True)
class Timing:
    """These are one host's seconds in one step."""

    period: float = 0.0  # from one meeting of the hosts to the next
    before_step: float = 0.0  # from the meeting until it handed the step to its devices
    waited: float = 0.0  # at the next meeting, for the step before this one


@dataclasses.dataclass(frozen=True)
class Slowdown:
    host: int | None  # None: no host stands out
    message: str


def _typical(samples: np.ndarray) -> np.ndarray:
    """Returns the mean over the first axis, without the outliers."""
    cut = int(len(samples) * _OUTLIERS)
    return np.sort(samples, axis=0)[cut : len(samples) - cut].mean(axis=0)


def _slowest(seconds: np.ndarray) -> tuple[int, float, float]:
    """Returns the slowest host, its figure, and the median of the others' figures."""
    host = int(np.argmax(seconds))
    return host, float(seconds[host]), float(np.median(np.delete(seconds, host)))


class SlowHostDetector:
    """`probe()` times the same work on every host's own devices: a row a host, a column a round."""

    def __init__(self, window: int, probe: Callable[[], np.ndarray]) -> None:
        self._window, self._probe = window, probe
        self._steps: list[np.ndarray] = []
        self._best = np.inf  # the step time of the best window since the last report
        self._suspects: list[int | None] = []
        self._named: int | None = None

    def add(self, timings: np.ndarray) -> Slowdown | None:
        """Takes a row of Timing's fields for each host."""
        self._steps.append(timings)
        if len(self._steps) < self._window:
            return None
        periods, before, waited = np.moveaxis(np.stack(self._steps), -1, 0)
        self._steps = []
        # A late start may show as a late arrival too, so the two are not added.
        delays = np.maximum(
            before - before.min(axis=1, keepdims=True), waited.max(axis=1, keepdims=True) - waited
        )
        return self._judge(float(_typical(periods).max()), _typical(delays), _typical(waited))

    def _judge(self, period: float, delays: np.ndarray, waited: np.ndarray) -> Slowdown | None:
        self._best = min(self._best, period)
        lost = period - self._best if period > SLOWER * self._best else 0.0
        host, own, others = _slowest(delays)
        is_late = own > SLOWER * others and own - others > max(
            _LEAST_SECONDS, period * (SLOWER - 1)
        )
        # A host that is late while the devices are still busy costs nothing.
        holds_up = 0 < lost < 2 * (own - others) or waited[host] < (own - others) / 2
        suspect = host if is_late and holds_up else None
        if suspect is None and lost < _LEAST_SECONDS:
            self._suspects, self._named = [], None
            return None
        self._suspects = [*self._suspects, suspect][-_WINDOWS:]
        if self._suspects != [suspect] * _WINDOWS or (
            suspect is not None and suspect == self._named
        ):
            return None
        was, self._best, self._suspects, self._named = self._best, period, [], suspect
        pace = f"A step takes {period:.3f} s" + (f", up from {was:.3f} s" if lost else "")
        if suspect is None:
            return self._by_probe(pace, period / was)
        return Slowdown(
            suspect,
            f"Host {suspect} is slow: the others wait {own - others:.3f} s a step for it. {pace}. "
            "Look at its input and at what else runs on it.",
        )

    def _by_probe(self, pace: str, slowdown: float) -> Slowdown:
        """Slow devices delay a host inside the step, where the clocks of the hosts cannot see."""
        rounds = [_slowest(seconds) for seconds in self._probe().T]
        named, ratio = {host for host, _, _ in rounds}, min(own / rest for _, own, rest in rounds)
        if len(named) > 1 or ratio < max(SLOWER, (1 + slowdown) / 2):
            return Slowdown(None, f"{pace}. No host stands out; look at the network or the data.")
        host = named.pop()
        return Slowdown(
            host, f"Host {host} is slow: its devices take {ratio:.1f} times as long. {pace}."
        )
