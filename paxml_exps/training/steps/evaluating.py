"""Validation and the other evaluations, as a run calls for them between its steps."""

from collections.abc import Callable, Sequence

from paxml import eval_lib, programs, summary_utils
from paxml.train_states import TrainState
from praxis import base_layer

from paxml_exps import pax_adapter
from paxml_exps.training.evaluation.hooks import Evaluation, EvaluationSchedule
from paxml_exps.training.evaluation.validation import ValidationProgram
from paxml_exps.training.preferences.reference import ReferenceScores
from paxml_exps.training.tracking.recorder import Recorder


class Evaluations(EvaluationSchedule):
    """Sends the scores of the executor's programs, and those of `hooks`, to the recorder."""

    def __init__(
        self,
        executor: pax_adapter.Executor,
        hooks: Sequence[Evaluation],
        recorder: Recorder,
        progress: Callable[[], None],
        reference: ReferenceScores | None,
    ) -> None:
        super().__init__(hooks, executor.task.train.num_train_steps, self._evaluate)
        self._executor, self._recorder = executor, recorder
        for each in executor.eval_programs:
            if isinstance(each, ValidationProgram):
                each.report, each.progress = recorder.validation, progress
                each.reference = reference
        for hook in hooks:
            hook.setup(executor.task, executor.partitioner, progress)

    def _weights(self, state: TrainState) -> TrainState:
        task = self._executor.task
        return programs.get_eval_train_state(task, state, task.train.eval_use_ema_states)

    def of_first_weights(self, state: TrainState, step: int) -> None:
        self.run_all(state, step)
        if validations := self._executor.eval_programs:
            eval_lib.run_eval_programs(
                eval_programs=validations, train_state=self._weights(state), step=step
            )

    def _evaluate(self, hook: Evaluation, state: TrainState, step: int) -> None:
        self._recorder.wait()  # which raises if the training loss is not finite
        self._recorder.evaluated(scores := hook.run(self._weights(state), step))
        with self._executor.train_program.summary_writer.as_default():
            for name, value in scores.curves().items():
                summary_utils.write_summary_tensor(step, name, value, base_layer.SummaryType.SCALAR)
