"""Pax's executor, with validation on by default and everything recorded."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from paxml import eval_lib, executors, programs

from paxml_exps.training.recorder import DivergedError, Recorder
from paxml_exps.training.trackers import RunState, Tracker
from paxml_exps.training.validation import ValidationProgram

_log = logging.getLogger(__name__)


def _state_after(problem: BaseException) -> RunState:
    if isinstance(problem, DivergedError):
        return RunState.DIVERGED
    # Pax exits after its checkpoint on a preemption notice.
    stopped = isinstance(problem, KeyboardInterrupt | SystemExit)
    return RunState.PREEMPTED if stopped else RunState.FAILED


class _RecordedProgram:
    """Stands in for any train program, and reports each of its steps."""

    def __init__(self, program: Any, recorder: Recorder, before_first: Callable[..., None]) -> None:
        self._program = program
        self._recorder = recorder
        self._before_first: Callable[..., None] | None = before_first

    def __getattr__(self, name: str) -> Any:
        return getattr(self._program, name)

    def setup(self, task: Any, train_input: Any, partitioner: Any, *args: Any) -> None:
        self._program.setup(task, train_input, partitioner, *args)
        self._train_p = task.train
        self._rate_at = jax.jit(task.learners[0].optimizer.get_learning_rate)
        ids = getattr(partitioner.train_inputs_shape_dtype, "ids", None)
        length = 1 if ids is None else math.prod(ids.shape[1:])
        self._tokens = self._program.train_unpadded_global_batch_size * length

    def run(self, state: Any, step: int) -> programs.TrainProgramOutput:
        if self._before_first:
            self._before_first(state, step)
            self._before_first = None
            self._recorder.restart_clock()
        output = self._program.run(state, step)
        done, train_p = output.new_train_step, self._train_p
        is_summary = done % train_p.summary_interval_steps == 0 or done >= train_p.num_train_steps
        rate = self._rate_at(done - 1) if is_summary else None
        self._recorder.step(done, output.loss, self._tokens * (done - step), rate)
        return output


class _StopWatcher:
    """Remembers whether an early-stopping function ended the run."""

    def __init__(self, should_stop: Callable[..., bool]) -> None:
        self._should_stop = should_stop
        self.train_to_end = getattr(should_stop, "train_to_end", False)
        self.stopped = False

    def __call__(self, *args: Any) -> bool:
        self.stopped = bool(self._should_stop(*args))
        return self.stopped


class Executor(executors.DefaultExecutor):
    def __init__(
        self,
        *,
        eval_programs: Callable[[], Sequence[programs.BaseEvalProgram]],
        trackers: Callable[[Any], Sequence[Tracker]],
        validates_before: Callable[[int], bool],
    ) -> None:
        super().__init__()
        self._make_eval_programs = eval_programs
        self._make_trackers = trackers
        self._validates_before = validates_before
        self._watcher: _StopWatcher | None = None

    def setup(
        self,
        jax_task: Any,
        job_log_dir: Any,
        checkpointer: Any,
        partitioner: Any,
        input_specs_provider: Any,
        train_input_p: Any,
        train_program: Any,
        eval_programs: Sequence[Any],
        decode_programs: Sequence[Any],
        early_stopping_fn: Callable[..., bool] | None,
        **options: Any,
    ) -> None:
        step, total = checkpointer.step_to_restore or 0, int(jax_task.train.num_train_steps)
        if 0 < step < total and not jax_task.train.enable_input_checkpointing:
            _log.warning(
                "Resuming from the checkpoint of step %d. The training data starts again from its "
                "beginning, so the training loss will read low until it passes that point.",
                step,
            )
        if not eval_programs and jax_task.train.eval_interval_steps:  # no --eval_on_test
            eval_programs = self._make_eval_programs()
        trackers = self._make_trackers(job_log_dir) if jax.process_index() == 0 else []
        self._recorder = Recorder(trackers, step, total)
        for program in eval_programs:
            if isinstance(program, ValidationProgram):
                program.report = self._recorder.validation
        self._watcher = early_stopping_fn and _StopWatcher(early_stopping_fn)
        try:
            super().setup(
                jax_task,
                job_log_dir,
                checkpointer,
                partitioner,
                input_specs_provider,
                train_input_p,
                _RecordedProgram(train_program, self._recorder, self._validate_initial_weights),
                eval_programs,
                decode_programs,
                self._watcher,
                **options,
            )
        except BaseException as problem:
            self._recorder.finish(_state_after(problem))
            raise

    def _validate_initial_weights(self, state: Any, step: int) -> None:
        if self._eval_programs and self._validates_before(step):
            use_ema = self._task.train.eval_use_ema_states
            eval_lib.run_eval_programs(
                eval_programs=self._eval_programs,
                train_state=programs.get_eval_train_state(self._task, state, use_ema),
                step=step,
            )

    def start(self) -> None:
        try:
            super().start()
            self._recorder.wait()
        except BaseException as problem:
            self._recorder.finish(_state_after(problem))
            raise
        reached = self._watcher is not None and self._watcher.stopped
        self._recorder.finish(RunState.TARGET_REACHED if reached else RunState.FINISHED)
