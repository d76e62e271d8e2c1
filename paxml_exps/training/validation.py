"""An eval program that scores the whole set, says how many tokens that was, and never skips."""

import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from paxml import programs, seqio_input
from praxis import py_utils

from paxml_exps.errors import InputError
from paxml_exps.training import hosts
from paxml_exps.training.trackers import Validation

_log = logging.getLogger(__name__)


def _log_validation(validation: Validation) -> None:
    _log.info("%s", validation)


@dataclasses.dataclass(frozen=True)
class Limits:
    batches: int = -1  # negative: all
    seconds: float | None = None
    batches_between_lines: int | None = None


class ValidationProgram(programs.SingleTaskEvalProgram):
    def __init__(self, input_p: Any, limits: Limits | None = None) -> None:
        is_finite = input_p.reset_for_eval and not getattr(input_p, "repeat", False)
        if is_finite and input_p.eval_loop_num_batches == 1:  # Pax's default scores one batch
            input_p = input_p.clone().set(eval_loop_num_batches=-1)
        super().__init__(input_p)
        self.report: Callable[[Validation], None] = _log_validation
        self.progress: Callable[[], None] = lambda: None
        self._limits = limits or Limits()
        self._score: tuple[float, int] | None = None
        self._batches, self._began = 0, 0.0
        self._is_cut = self._timed_out = False

    def setup(self, *args: Any, **kwargs: Any) -> None:
        super().setup(*args, **kwargs)
        # Pax lets the input end the loop only if the loop has no count of its own.
        self._own_count, self._eval_num_steps = self._eval_num_steps, -1  # type: ignore[has-type]
        self._read, self.eval_input.get_next_padded = self.eval_input.get_next_padded, self._next

    def _next(self) -> Any:
        limits, done = self._limits, self._batches
        if done == self._own_count:
            raise StopIteration
        batch = self._read()
        self.progress()
        if done <= 1:  # the first batch may compile
            self._began = time.monotonic()
        elapsed = time.monotonic() - self._began
        if limits.seconds and done > 1:
            self._timed_out = bool(hosts.those_where(elapsed > limits.seconds))
        if self._timed_out or done == limits.batches:
            self._is_cut = True
            raise StopIteration
        if done and limits.batches_between_lines and done % limits.batches_between_lines == 0:
            _log.info("Validating on %s: %d batches in %.0f s.", self._name, done, elapsed)
        self._batches += 1
        return batch

    @property
    def _needs_examples(self) -> bool:
        """Whether SeqIO metrics are computed from each example's output."""
        if not isinstance(self.eval_input, seqio_input.SeqIOInput):
            return False
        return bool(getattr(self.eval_input.mixture_or_task_inst, "metric_objs", None))

    def eval_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().eval_step(*args, **kwargs)
        # Pax would write every label of the set to disk, at every validation.
        return (
            output if self._needs_examples else output.replace(per_example_out=py_utils.NestedMap())
        )

    def _run_eval_loop(self, state: Any) -> tuple[Any, ...]:
        steps, losses, summaries, metrics, examples, clu_metrics = super()._run_eval_loop(state)
        scored = metrics.get("log_pplx") or metrics.get(self._task.learners[0].loss_name)
        if scored or not steps:
            values, weights = np.array(scored or [(0, 0)], dtype=np.float64).T
            if not weights.sum():
                raise InputError(f"The validation set {self._name} has no token to score.")
            self._score = (float(np.average(values, weights=weights)), round(weights.sum()))
            # Pax's plain mean would count a nearly empty last batch as a full one.
            losses = [np.average(np.array(losses, dtype=np.float64), weights=weights)]
        examples = examples if self._needs_examples else []
        return steps, losses, summaries, metrics, examples, clu_metrics

    def run(self, state: Any, step: int) -> programs.EvalProgramOutput:
        # Pax skips a step whose outputs it finds, though they may be of other weights.
        folder = self._job_log_dir / "eval_out" / self._name
        if jax.process_index() == 0 and folder.exists():
            for stale in folder.glob(f"eval_out_{step}_shard_*"):
                stale.unlink()
        self._score, self._batches, self._is_cut, self._timed_out = None, 0, False, False
        output = super().run(state, step)
        if self._timed_out:
            _log.warning(
                "The validation at step %d was cut short after %d batches by EVAL_TIMEOUT_SECONDS. "
                "Its score is not held against the target.",
                step,
                self._batches,
            )
            output = dataclasses.replace(output, eval_metrics={})
        if self._score:
            self.report(Validation(step, *self._score, self._name, complete=not self._is_cut))
        return output
