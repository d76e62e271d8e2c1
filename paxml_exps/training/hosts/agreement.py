"""What the hosts settle between steps: whether to stop or save, and who keeps the others waiting.

They act on what they sent a step earlier, so the devices always have a step to work on.
"""

import dataclasses
import logging
import signal
import time

import jax
import numpy as np
from jax import numpy as jnp

from paxml_exps.training import hosts
from paxml_exps.training.hosts.signals import StopRequest
from paxml_exps.training.hosts.slow_hosts import SlowHostDetector, Timing
from paxml_exps.training.steps.controls import RunControls

_log = logging.getLogger(__name__)

_PROBE_ROUNDS = 7


def _probe() -> np.ndarray:
    size = 768 if jax.default_backend() == "cpu" else 4096
    work = jax.jit(lambda x: jax.lax.fori_loop(0, 8, lambda _, y: y @ x, x).sum())
    seconds = []
    with jax.sharding.Mesh(np.empty((), object), ()):  # these run outside the run's mesh
        matrices = [
            jax.device_put(np.eye(size, dtype=jnp.bfloat16), device)
            for device in jax.local_devices()
        ]
        for _ in range(1 + _PROBE_ROUNDS):  # the first one compiles
            began = time.monotonic()
            jax.block_until_ready([work(matrix) for matrix in matrices])
            seconds.append(time.monotonic() - began)
    return hosts.gather(seconds[1:])


class StepAgreement:
    def __init__(self, request: StopRequest, controls: RunControls) -> None:
        self._request, self._action = request, controls.slow_host_action
        self._detector = SlowHostDetector(controls.slow_host_window, _probe)
        self._exchange = hosts.DeferredGather()
        self._ended: float | None = None
        self._before_step = 0.0
        self.save_is_wanted = False  # by the first host, whose clock decides for all

    def step_is_dispatched(self) -> None:
        self._before_step = time.monotonic() - (self._ended or 0)

    def hold(self, *, was_plain_step: bool, wants_save: bool) -> str | None:
        """Returns why the run stops. A plain step had no compilation, validation or checkpoint."""
        if not hosts.several():
            self.save_is_wanted = wants_save
            return self._request.signal.name if self._request.signal else None
        if self._ended is None:  # a stop that came during the start should not wait for a compile
            self._send(Timing(), wants_save=False)
        began, rows, ended = time.monotonic(), self._exchange.receive(), time.monotonic()
        timing = Timing()
        if was_plain_step and self._ended:
            timing = Timing(ended - self._ended, self._before_step, ended - began)
        self.save_is_wanted, rows = bool(rows[0, -1]), rows[:, :-1]
        if (reason := self._verdict(rows)) is None:
            self._send(timing, wants_save=wants_save)
        self._ended = time.monotonic()
        return reason

    def _send(self, timing: Timing, *, wants_save: bool) -> None:
        self._exchange.send([self._request.signal or 0, *dataclasses.astuple(timing), wants_save])

    def _verdict(self, rows: np.ndarray) -> str | None:
        was_timed = bool(rows[:, 1].all())
        if signalled := np.flatnonzero(rows[:, 0]).tolist():
            return f"{signal.Signals(int(rows[signalled[0], 0])).name} on host {signalled[0]}"
        slow = self._detector.add(rows[:, 1:]) if was_timed and self._action != "ignore" else None
        if slow is None:
            return None
        _log.log(logging.INFO if slow.host is None else logging.WARNING, "%s", slow.message)
        return (
            f"slow host {slow.host}" if slow.host is not None and self._action == "exit" else None
        )
