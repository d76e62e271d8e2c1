"""Waiting for the other hosts at the start.

JAX waits within C++, where no signal is heard, and aborts the process once its time is up. So it
waits in a thread, and for longer than we do.
"""

import concurrent.futures
import logging
import os
import threading

import jax

from paxml_exps.errors import InputError
from paxml_exps.training.steps.failures import LostHostError

_log = logging.getLogger(__name__)

VARIABLE = "PAXML_EXPS_JOIN_SECONDS"
_SECONDS = 1200
_MOST_SECONDS = 3500  # JAX's coordinator gives up after an hour, whatever the hosts ask for
_SECONDS_IN_SILENCE = 60
_SECONDS_MORE_FOR_JAX = 60
_THREAD = "Joining"
_jax_initialize = jax.distributed.initialize


def _limit() -> int:
    text = os.environ.get(VARIABLE, "").strip() or str(_SECONDS)
    if not (text.isdecimal() and 0 < int(text) <= _MOST_SECONDS):
        raise InputError(
            f"{VARIABLE} is {text!r}. Set it to a whole number from 1 to {_MOST_SECONDS}."
        )
    return int(text)


def is_waiting() -> bool:
    return any(thread.name == _THREAD for thread in threading.enumerate())


def initialize(*arguments: object, **options: object) -> None:
    """Calls `jax.distributed.initialize`, and raises LostHostError if a host comes too late."""
    seconds, outcome = _limit(), concurrent.futures.Future[None]()
    options = {**options, "initialization_timeout": seconds + _SECONDS_MORE_FOR_JAX}

    def connect() -> None:
        try:
            outcome.set_result(_jax_initialize(*arguments, **options))
        except Exception as problem:
            outcome.set_exception(problem)

    thread = threading.Thread(target=connect, name=_THREAD, daemon=True)
    thread.start()
    thread.join(min(seconds, _SECONDS_IN_SILENCE))
    if thread.is_alive() and seconds > _SECONDS_IN_SILENCE:
        _log.warning("Not every host has started yet. Waiting up to %d s (%s).", seconds, VARIABLE)
        thread.join(seconds - _SECONDS_IN_SILENCE)
    if thread.is_alive():
        where = f" at {arguments[0]}" if arguments and arguments[0] else ""
        raise LostHostError(
            f"Not every host joined{where} within {seconds} s. Look at whether the others have "
            f"started, and can reach host 0. If they need longer, raise {VARIABLE}."
        )
    outcome.result()
