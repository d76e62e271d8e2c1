"""How long a request to a bucket is tried again."""

import contextlib
import contextvars
import logging
import os
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from paxml_exps.errors import InputError
from paxml_exps.storage.errors import UnavailableError

_log = logging.getLogger(__name__)

VARIABLE = "PAXML_EXPS_PATIENCE_SECONDS"
SECONDS_OF_SILENCE = 60  # after which a request counts as stalled
LONGEST_PAUSE = 4
_DEFAULT_SECONDS = 60
_SECONDS_TO_REACH = 5  # for a service that has never answered: this machine is probably offline
_SECONDS_TO_SAY = 10
_BRIEF = 0.005
_share = contextvars.ContextVar("share", default=1.0)
_said_at = -float("inf")
_Result = TypeVar("_Result")


def seconds() -> float:
    given = os.environ.get(VARIABLE) or _DEFAULT_SECONDS
    with contextlib.suppress(ValueError):
        if 0 <= float(given) < 1e6:
            return float(given) * _share.get()
    raise InputError(f"{VARIABLE} is {given!r}. Set it to a number of seconds, such as 60.")


@contextlib.contextmanager
def patience(times: float) -> Iterator[None]:
    """Within this block, this thread keeps trying for `times` as long as usual."""
    token = _share.set(times)
    try:
        yield
    finally:
        _share.reset(token)


def briefly() -> contextlib.AbstractContextManager[None]:
    """Allows only about two tries, for a caller that can report that it got no answer."""
    return patience(_BRIEF)


def is_brief() -> bool:
    return _share.get() == _BRIEF


def seconds_of_silence() -> float:
    """A thread with little patience also notices a stall sooner."""
    return SECONDS_OF_SILENCE * min(max(_share.get(), 1 / 6), 1)


def _say_now_and_then(place: object, why: str) -> None:
    global _said_at
    if time.monotonic() - _said_at > 6 * _SECONDS_TO_SAY:
        _said_at = time.monotonic()
        _log.warning("%s is unavailable (%s). Still trying.", place, why)


def persist(
    place: object,
    request: Callable[[], _Result],
    why_again: Callable[[Exception], str | None],
    has_answered: Callable[[], bool],
) -> _Result:
    """Repeats a request while `why_again` gives a reason, and then raises UnavailableError.

    The time runs from the first failure, so a request that is slow to fail is tried again too.
    Only a look counts it from the start.
    """
    since, pause = time.monotonic() if is_brief() else None, 0.2
    while True:
        try:
            return request()
        except Exception as problem:
            if (why := why_again(problem)) is None:
                raise
        now = time.monotonic()
        since = now if since is None else since
        if now - since >= (seconds() if has_answered() else min(seconds(), _SECONDS_TO_REACH)):
            raise UnavailableError.of(place, why)
        if now - since > _SECONDS_TO_SAY:
            _say_now_and_then(place, why)
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
        pause = min(2 * pause, LONGEST_PAUSE)
