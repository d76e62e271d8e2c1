"""Any train program, with our checks between its steps."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
from etils import epath
from paxml import partitioning, programs, tasks_lib, trainer_lib
from paxml.train_states import TrainState
from praxis import base_input

from paxml_exps.modeling.losses import dpo
from paxml_exps.training import hosts
from paxml_exps.training.checkpoints.checkpointer import Checkpointer
from paxml_exps.training.hosts.agreement import StepAgreement
from paxml_exps.training.spikes.guard import GuardingPartitioner
from paxml_exps.training.spikes.watch import Bounds
from paxml_exps.training.tracking import expert_loads
from paxml_exps.training.tracking.profiler import Profiler
from paxml_exps.training.tracking.recorder import Recorder
from paxml_exps.training.tracking.timeline import Activity, Timeline
from paxml_exps.training.tracking.updates import Gradients


class GuardedProgram:
    """Reports each step, and ends Pax's loop on a request, so that Pax itself saves and closes."""

    def __init__(
        self,
        program: programs.BaseTrainProgram,
        *,
        last_step: int,
        recorder: Recorder,
        checkpointer: Checkpointer,
        agreement: StepAgreement,
        watchdog: hosts.Watchdog,
        timeline: Timeline,
        before_first: Callable[[TrainState, int], None],
        after_step: Callable[[TrainState, int], bool],
        job_dir: object = None,
    ) -> None:
        """`after_step` says whether it did any work."""
        self._after_step, self._did_more = after_step, False
        self._program, self._last_step = program, last_step
        self._recorder, self._checkpointer = recorder, checkpointer
        self._agreement, self._watchdog, self._before_first = agreement, watchdog, before_first
        self._steps_run, self._job_dir, self._timeline = 0, job_dir, timeline
        self._summaries: Mapping[str, jax.Array] | None = None
        self.profiler: Profiler | None = None
        self.stopped_by: str | None = None
        self.state: TrainState | None = None  # after the newest step that was dispatched
        self._done = 0  # the steps before the one that is being dispatched
        if train_step := getattr(program, "train_step", None):

            def timed(
                *args: object, **kwargs: object
            ) -> tuple[int, TrainState, trainer_lib.StepFnOutput]:
                agreement.step_is_dispatched()
                timeline.step_is_dispatched()
                result = train_step(*args, **kwargs)
                self._summaries = getattr(result[-1], "summary_tensors", None)
                return result

            program.train_step = timed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._program, name)

    def setup(
        self,
        task: tasks_lib.SingleTask,
        train_input: base_input.BaseInput,
        partitioner: partitioning.Partitioner,
        job_dir: epath.Path,
        *args: object,
    ) -> None:
        """Pax calls this again after each rollback. The program keeps its compiled step."""
        if self._recorder.watch:
            partitioner = GuardingPartitioner(partitioner, self._bounds)
        self._program.setup(task, train_input, partitioner, job_dir, *args)
        self._train_p, self._steps_run, self.state = task.train, 0, None
        self.profiler = self.profiler or Profiler(task.train, job_dir, self._job_dir)
        self._rate_at = jax.jit(task.learners[0].optimizer.get_learning_rate)
        ids = getattr(partitioner.train_inputs_shape_dtype, "ids", None)
        length = 1 if ids is None else math.prod(ids.shape[1:])
        self._tokens = self._program.train_unpadded_global_batch_size * length

    def _bounds(self) -> Bounds:
        return self._recorder.watch.bounds(self._done) if self._recorder.watch else Bounds()

    def _was_plain(self, step: int) -> bool:
        interval = self._train_p.eval_interval_steps
        validated = self._did_more or (bool(interval) and step % interval == 0)
        saved = self._checkpointer.saved_step == step or self._checkpointer.is_writing
        return self._steps_run > 1 and not validated and not saved

    def _rate(self, step: int) -> Callable[[int], jax.Array]:
        """The schedule follows the optimizer's own count, which leaves out skipped updates."""
        known = self._recorder.updates.skipped
        likely = self._rate_at(step - 1 - known)  # from the other thread, it would wait its turn
        return lambda skipped: likely if skipped == known else self._rate_at(step - 1 - skipped)

    def should_run(self, state: TrainState, step: int) -> bool:
        if step >= self._last_step or not self._program.should_run(state, step):
            return False
        self._timeline.turn_to(Activity.OTHER if self._steps_run else Activity.STARTING)
        self.stopped_by = self.stopped_by or self._agreement.hold(
            was_plain_step=self._was_plain(step), wants_save=self._checkpointer.is_overdue
        )
        # The wish is a step old, so a save since then has fulfilled it.
        if self._agreement.save_is_wanted and self._checkpointer.saved_step != step:
            self._checkpointer.save_after_next_step()
        if not self.stopped_by and self._checkpointer.reached_preemption(step):
            self.stopped_by = "a preemption notice"
        # Hosts must learn of a bad loss at the same step, and a watch needs all but the newest.
        watch = self._recorder.watch
        self._recorder.check(wait_for_loss=hosts.several() or watch is not None)
        self._checkpointer.check()
        if watch:
            proved = watch.proved  # which the recorder's thread may raise at any moment
            self._checkpointer.drop_old(proved, watch.regular_step(proved))
        else:
            self._checkpointer.drop_old(self._recorder.last_applied)
        self._watchdog.arm() if self._steps_run else self._watchdog.progress()
        return not self.stopped_by

    def run(self, state: TrainState, step: int) -> programs.TrainProgramOutput:
        self._done = step
        if not self._steps_run:
            self._before_first(state, step)
            self._recorder.restart_clock()
        if self.profiler:
            self.profiler.before_step(step, state)
        self._timeline.turn_to(Activity.INPUT)
        output = self._program.run(state, step)
        self._steps_run, self.state = self._steps_run + 1, output.state
        done, train_p = output.new_train_step, self._train_p
        is_summary = done % train_p.summary_interval_steps == 0 or done >= train_p.num_train_steps
        rate, tokens = self._rate(done) if is_summary else None, self._tokens * (done - step)
        gradients = Gradients.among(self._summaries)
        loads = expert_loads.among(self._summaries if is_summary else None)
        scalars = (is_summary and output.weighted_scalars) or {}
        of_pairs = {name: scalars[name][0] for name in dpo.FIGURES if name in scalars}
        self._recorder.step(done, output.loss, tokens, rate, gradients, loads, of_pairs)
        self._timeline.turn_to(Activity.VALIDATING)  # as Pax does next, if that is due
        self._did_more = self._after_step(output.state, done)
        return output
