"""The hosts of a run: joining them, agreeing among them, and leaving when one is lost."""

import atexit
import contextlib
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from paxml_exps.errors import InputError
from paxml_exps.training import environment

_log = logging.getLogger(__name__)

_SECONDS_TO_LEAVE = 20


def join(coordinator: str | None, size: int | None, index: int | None) -> None:
    """Starts `jax.distributed`. A TPU VM finds its peers by itself."""
    if coordinator:
        is_loopback = coordinator.startswith(("127.", "localhost:"))
        bind = coordinator if is_loopback else None
        jax.distributed.initialize(coordinator, size, index, coordinator_bind_address=bind)
    elif environment.on_tpu_vm():
        jax.distributed.initialize()


def count() -> int:
    return jax.process_count()


def several() -> bool:
    return count() > 1


def is_first() -> bool:
    return jax.process_index() == 0


def gather(values: Sequence[float]) -> np.ndarray:
    """A row for each host. Every host must call this at the same point."""
    row = np.asarray(values, np.float32)
    return np.asarray(multihost_utils.process_allgather(row)) if several() else row[None]


def those_where(condition: bool) -> list[int]:
    return np.flatnonzero(gather([condition])[:, 0]).tolist()


def from_first(function: Callable[[], Any]) -> Any:
    """Calls it on the first host alone. All get its result, as JSON holds it, or its InputError."""
    if not several():
        return function()
    text = b""
    if is_first():
        try:
            text = json.dumps({"result": function()}).encode()
        except InputError as problem:
            text = json.dumps({"error": str(problem)}).encode()
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(text))))
    mine = np.frombuffer(text.ljust(length), np.uint8).astype(np.int32)
    answer = json.loads(bytes(np.asarray(multihost_utils.broadcast_one_to_all(mine)).tolist()))
    if "error" in answer:
        raise InputError(answer["error"])
    return answer["result"]


def _exit_now(status: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def leave_soon(status: int) -> None:
    """After a failure that the other hosts may not share.

    A normal exit would wait for them at JAX's last barrier, while they wait in a collective.
    """
    if several():
        atexit.register(_exit_now, status)
        timer = threading.Timer(_SECONDS_TO_LEAVE, _exit_now, [status])
        timer.daemon = True
        timer.start()


class Watchdog:
    """Ends this process when the run stands still. Nothing can interrupt a collective."""

    def __init__(self, seconds: float | None, before_exit: Callable[[], None]) -> None:
        self._before_exit = before_exit
        self._last: float | None = None
        self._closed = threading.Event()
        if seconds and several():
            threading.Thread(target=self._watch, args=(seconds,), daemon=True).start()

    def arm(self) -> None:
        self._last = time.monotonic()

    def progress(self) -> None:
        self._last = self._last and time.monotonic()

    def close(self) -> None:
        self._closed.set()

    def _watch(self, seconds: float) -> None:
        while not self._closed.wait(1):
            if self._last and time.monotonic() - self._last > seconds:
                leave_soon(1)
                _log.error(
                    "No progress for %g s (HOST_TIMEOUT_SECONDS): a host has died or hangs. "
                    "Start every host again to go on from the last checkpoint.",
                    seconds,
                )
                self._before_exit()
                _exit_now(1)
