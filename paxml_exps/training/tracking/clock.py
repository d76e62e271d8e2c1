"""Where the time of one start of a run goes."""

import time

_began = time.monotonic()


def begin() -> None:
    """An entry point calls this before its slow imports. Else a start counts from this import."""
    global _began
    _began = time.monotonic()


def began() -> float:
    return _began


def duration(seconds: float) -> str:
    for unit, name in ((86_400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:,.1f} {name}"
    return f"{seconds:.0f} s"


class StartClock:
    def __init__(self) -> None:
        self._began, self._saves = _began, 0.0
        self._start: float | None = None

    def saved(self, seconds: float) -> None:
        self._saves += seconds

    def stepped(self) -> None:
        if self._start is None:
            self._start = time.monotonic() - self._began - self._saves

    def seconds(self) -> dict[str, float]:
        """`start` lasts until the first step is done, since that step is mostly compilation."""
        total = time.monotonic() - self._began
        start = total - self._saves if self._start is None else self._start
        parts = {"total": total, "start": start, "saves": self._saves}
        return {name: round(seconds, 3) for name, seconds in parts.items()}
