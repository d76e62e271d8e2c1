"""A window of steps traced by JAX's profiler. The profiler in Pax's release records nothing."""

import logging
import time

import jax
from etils import epath
from paxml import tasks_lib
from paxml.train_states import TrainState

_log = logging.getLogger(__name__)


class Profiler:
    def __init__(
        self, train_p: tasks_lib.SingleTask.Train, job_dir: epath.Path, shown_as: object = None
    ) -> None:
        """`shown_as` is the job folder, where `job_dir` is its mirror on this machine."""
        self._shown = f"{shown_as or job_dir}/summaries/train/plugins/profile"
        self._train_p, self._folder = train_p, job_dir / "summaries" / "train"
        self._began: float | None = None

    def before_step(self, step: int, state: TrainState) -> None:
        """`step` is the number of updates done."""
        first = self._train_p.profiler_capture_step
        if self._began is not None:
            is_long_enough = (
                time.monotonic() - self._began >= self._train_p.profiler_min_duration_sec
            )
            if step >= first + self._train_p.profiler_num_steps and is_long_enough:
                jax.block_until_ready(state)
                self.close()
        elif step == first and jax.process_index() < (self._train_p.profiler_max_num_hosts or 1):
            jax.block_until_ready(state)
            jax.profiler.start_trace(str(self._folder))
            self._began = time.monotonic()

    def close(self) -> None:
        if self._began is not None:
            self._began = None
            jax.profiler.stop_trace()
            _log.info("The profile is in %s.", self._shown)
