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
from typing import NoReturn, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from paxml_exps.errors import ExpsError, InputError
from paxml_exps.storage import mirror
from paxml_exps.training import environment
from paxml_exps.training.hosts import joining
from paxml_exps.training.steps.failures import LostHostError

_log = logging.getLogger(__name__)

_SECONDS_TO_LEAVE = 20
_Result = TypeVar("_Result")
_has_joined = False


def _initialize(*arguments: object, **options: object) -> None:
    try:
        joining.initialize(*arguments, **options)
    except (LostHostError, KeyboardInterrupt):
        atexit.register(exit_now, LostHostError.exit_status)  # JAX would go on waiting
        raise


def limit_the_wait_of_pax() -> None:
    """Gives our limit and our message to `paxml.main`, which joins before any hook runs."""
    jax.distributed.initialize = _initialize


def join(coordinator: str | None, size: int | None, index: int | None) -> None:
    """Starts `jax.distributed`, once in a process. A TPU VM finds its peers by itself."""
    global _has_joined
    if _has_joined:
        return
    _has_joined = bool(coordinator) or environment.on_tpu_vm()
    if coordinator:
        is_loopback = coordinator.startswith(("127.", "localhost:"))
        bind = coordinator if is_loopback else None
        _initialize(coordinator, size, index, coordinator_bind_address=bind)
    elif environment.on_tpu_vm():
        _initialize()


def have_met() -> bool:
    """Tells whether there are several hosts, even after JAX has failed to start its devices."""
    try:
        return several()
    except RuntimeError:
        return _has_joined


def count() -> int:
    return jax.process_count()


def several() -> bool:
    return count() > 1


def index() -> int:
    return jax.process_index()


def is_first() -> bool:
    return index() == 0


def gather(values: Sequence[object], dtype: type = np.float32) -> np.ndarray:
    """Returns a row of values from each host. Every host must call this at the same point."""
    row: np.ndarray = np.asarray(values, dtype)
    return np.asarray(multihost_utils.process_allgather(row)) if several() else row[None]


class DeferredGather:
    """Does `gather` in two halves, so that the devices do it between the steps around it."""

    def __init__(self) -> None:
        devices = np.array(sorted(jax.devices(), key=lambda device: device.process_index))
        mesh, spec = jax.sharding.Mesh(devices, ("all",)), jax.sharding.PartitionSpec
        self._apart = jax.sharding.NamedSharding(mesh, spec("all"))
        self._to_all = jax.jit(lambda x: x, out_shardings=jax.sharding.NamedSharding(mesh, spec()))
        self._firsts = np.unique([device.process_index for device in devices], return_index=True)[1]
        self._rows: jax.Array

    def send(self, values: Sequence[float]) -> None:
        row = np.asarray([values], np.float32)
        shape = jax.device_count(), len(values)
        self._rows = self._to_all(jax.make_array_from_callback(shape, self._apart, lambda _: row))

    def receive(self) -> np.ndarray:
        """Returns what the hosts sent last. It waits for no step that was dispatched after that."""
        return np.asarray(self._rows.addressable_data(0))[self._firsts]


def those_where(condition: bool) -> list[int]:
    return np.flatnonzero(gather([condition])[:, 0]).tolist()


def _error(status: int, text: str) -> ExpsError:
    """Makes the error that another host has raised, with the same exit status."""
    problem = InputError(text) if status == InputError.exit_status else ExpsError(text)
    problem.exit_status = status
    return problem


def together(function: Callable[[], _Result]) -> _Result:
    """Calls the function on every host. If it raises an ExpsError on any, all hosts raise."""
    try:
        result = function()
    except ExpsError as problem:
        gather([problem.exit_status])
        raise
    if (statuses := gather([0])[:, 0]).any():
        host = int(np.flatnonzero(statuses)[0])
        raise _error(int(statuses[host]), f"Host {host} has failed. Its log says why.")
    return result


def from_first(function: Callable[[], _Result]) -> _Result:
    """Calls the function on the first host alone.

    All hosts get its ExpsError or its result, which travels as JSON.
    """
    if not several():
        return function()
    text, own = b"", None
    if is_first():
        try:
            text = json.dumps({"result": function()}).encode()
        except ExpsError as problem:
            own, text = problem, json.dumps({"error": [problem.exit_status, str(problem)]}).encode()
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(text))))
    # Each length is a program to compile.
    mine = np.frombuffer(text.ljust(max(1 << length.bit_length(), 4096)), np.uint8).astype(np.int32)
    answer = json.loads(bytes(np.asarray(multihost_utils.broadcast_one_to_all(mine)).tolist()))
    if "error" in answer:
        raise own or _error(*answer["error"])
    return answer["result"]


def exit_now(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    mirror.close_all()
    os._exit(status)


def exit_together(status: int) -> NoReturn:
    """Exits once all hosts have stopped.

    A normal exit can take minutes, while TensorFlow lets go of a stream.
    """
    _exit_within(_SECONDS_TO_LEAVE, status)
    if not joining.is_waiting():
        with contextlib.suppress(Exception):
            jax.distributed.shutdown()  # or else a host would take the first one's exit for a crash
    exit_now(status)


def _exit_within(seconds: float, status: int) -> None:
    timer = threading.Timer(seconds, exit_now, [status])
    timer.daemon = True
    timer.start()


def leave_soon(status: int) -> None:
    """Makes sure that the process ends after a failure that the other hosts may not share.

    A normal exit would wait for them at JAX's last barrier, while they wait in a collective.
    """
    if several():
        atexit.register(exit_now, status)
        _exit_within(_SECONDS_TO_LEAVE, status)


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
                leave_soon(LostHostError.exit_status)
                _log.error(
                    "No progress for %g s (HOST_TIMEOUT_SECONDS): a host has died or hangs. "
                    "Start every host again to go on from the last checkpoint.",
                    seconds,
                )
                self._before_exit()
                exit_now(LostHostError.exit_status)
