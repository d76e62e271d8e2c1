"""How long a request to a bucket is tried again."""

import contextlib
import contextvars
import os
from collections.abc import Iterator

from paxml_exps.errors import InputError

VARIABLE = "PAXML_EXPS_PATIENCE_SECONDS"
_DEFAULT_SECONDS = 60
_share = contextvars.ContextVar("share", default=1.0)


def seconds() -> float:
    given = os.environ.get(VARIABLE) or _DEFAULT_SECONDS
    with contextlib.suppress(ValueError):
        if 0 <= float(given) < 1e6:
            return float(given) * _share.get()
    raise InputError(f"{VARIABLE} is {given!r}. Set it to a number of seconds, such as 60.")


@contextlib.contextmanager
def patience(times: float) -> Iterator[None]:
    """Within this, this thread tries for so many times the usual time."""
    token = _share.set(times)
    try:
        yield
    finally:
        _share.reset(token)


def briefly() -> contextlib.AbstractContextManager[None]:
    """A second try, and hardly a third: for a look that can say that it got no answer."""
    return patience(0.005)
