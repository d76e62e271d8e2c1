"""What the host and the devices did at each moment of a start, until that has been reported.

The host works ahead of the devices, so its work costs time only while they have no step to run.
"""

import bisect
import collections
import contextlib
import enum
import time
from collections.abc import Callable, Iterator


class Activity(enum.Enum):
    STARTING = "starting up"
    RESTORING = "making or restoring the weights"
    COMPILING = "compiling"
    INPUT = "waiting for input"
    STEPPING = "the devices' steps"
    SAVING = "saving"
    VALIDATING = "validating"
    OTHER = "other work of the host"


class Timeline:
    """The main thread says what it does, and the recorder's thread says when each step is done."""

    def __init__(self, began: float, now: Callable[[], float] = time.monotonic) -> None:
        self._now, self.is_open = now, True
        self._marks = [(began, Activity.STARTING)]
        self._dispatches = collections.deque[float]()
        self.steps: list[tuple[float, float]] = []  # when the devices began and ended each

    def turn_to(self, activity: Activity) -> None:
        if self.is_open:
            self._marks.append((self._now(), activity))

    @contextlib.contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        before = self._marks[-1][1]
        self.turn_to(activity)
        yield
        self.turn_to(before)

    def step_is_dispatched(self) -> None:
        """A user's program may dispatch several times for one batch. The first time counts."""
        if self.is_open and self._marks[-1][1] is Activity.INPUT:
            self._dispatches.append(self._now())
            self.turn_to(Activity.OTHER)

    def step_is_done(self) -> None:
        dispatched = self._dispatches.popleft()
        self.steps.append((max(dispatched, self.steps[-1][1] if self.steps else 0), self._now()))

    def close(self) -> None:
        self.is_open = False

    def seconds(self, after: int = 0) -> dict[Activity, float]:
        """Divides up the time from the end of that many steps to the end of the newest one.

        The first step counts as compiling, which is most of its time.
        """
        marks, spent = list(self._marks), dict.fromkeys(Activity, 0.0)
        times = [*(at for at, _ in marks), float("inf")]
        idle_since = self.steps[after - 1][1] if after else times[0]
        for number, (began, ended) in enumerate(self.steps[after:], after):
            for at in range(bisect.bisect(times, idle_since) - 1, bisect.bisect_left(times, began)):
                spent[marks[at][1]] += min(times[at + 1], began) - max(times[at], idle_since)
            spent[Activity.STEPPING if number else Activity.COMPILING] += ended - began
            idle_since = ended
        return spent
