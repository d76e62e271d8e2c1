"""An eval program that scores the whole set, says how many tokens that was, and never skips."""

import copy
import dataclasses
import json
import logging
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath
from paxml import partitioning, programs, seqio_input, summary_utils, tasks_lib, trainer_lib
from paxml.train_states import TrainState
from praxis import base_layer, pax_fiddle, py_utils

from paxml_exps import pax_adapter, storage
from paxml_exps.data import seqio_tasks
from paxml_exps.data.protocols import HasOrigin
from paxml_exps.data.readers.corpus import C4_VALIDATION
from paxml_exps.errors import InputError
from paxml_exps.formats import job_folder
from paxml_exps.formats.checkpoint_files import find_checkpoint
from paxml_exps.formats.metrics_file import Row
from paxml_exps.modeling.losses import dpo
from paxml_exps.training import hosts
from paxml_exps.training.evaluation import validation_sets
from paxml_exps.training.feeding.scored_bytes import ScoredBytes
from paxml_exps.training.preferences.gaps import Pairs, Scorer
from paxml_exps.training.preferences.reference import ReferenceScores
from paxml_exps.training.starting import pax_flags
from paxml_exps.training.tracking.trackers import PairValidation, Validation

_log = logging.getLogger(__name__)

_FIRST_ROWS_BYTES = 4 << 20

Report = Callable[[Validation | PairValidation], None]


def _log_validation(validation: Validation | PairValidation) -> None:
    _log.info("%s", validation)


@dataclasses.dataclass(frozen=True)
class ValidationLimits:
    batches: int = -1  # negative: all
    seconds: float | None = None
    batches_between_lines: int | None = None


def _first_rows(job_dir: epath.Path, name: str) -> list[Row]:
    """Returns the validations of one set among the first rows of metrics.jsonl."""
    try:
        start = (storage.at(str(job_dir)) / job_folder.METRICS_FILE).read(0, _FIRST_ROWS_BYTES)
    except storage.MissingError:
        return []
    lines, quoted = start.splitlines(keepends=True), json.dumps(name).encode()
    named = (line for line in lines if quoted in line and line.endswith(b"\n"))
    return [row for row in map(json.loads, named) if row.get("dataset") == name]


def _scored_as_c4(job_dir: epath.Path) -> set[int | None]:
    """Returns the sizes of the sets called C4Validation, as earlier releases called every set."""
    return {row.get("eval_tokens") for row in _first_rows(job_dir, C4_VALIDATION)}


def _earlier_whole_tokens(job_dir: epath.Path, name: str) -> int | None:
    whole = [row for row in _first_rows(job_dir, name) if row.get("complete")]
    return whole[-1].get("eval_tokens") if whole else None


def _without_filler(batch: py_utils.NestedMap) -> py_utils.NestedMap:
    """Pax fills the last batch with copies of an example, which its models score by default."""
    if np.ndim(batch.get("weights")) == 2 and np.ndim(batch.get("eval_sample_weights")) == 1:
        batch["weights"] = batch["weights"] * (batch["eval_sample_weights"] > 0)[:, None]
    return batch


class ValidationProgram(pax_adapter.EvalProgram):
    """Reports a row for each set. Its metrics, which a target reads, cover all of them."""

    def __init__(self, input_p: pax_fiddle.Config, limits: ValidationLimits | None = None) -> None:
        super().__init__(validation_sets.for_a_whole_pass(input_p))
        self.report: Report = _log_validation
        self.reference: ReferenceScores | None = None  # for pairs. By default, the job folder's
        self._of_pairs: tuple[float, float, float, int] | None = None
        self.progress: Callable[[], None] = lambda: None
        self._limits = limits or ValidationLimits()
        self._parts: list[ValidationProgram] = []  # of a mixture
        self._score: tuple[float, int] | None = None
        self._whole_tokens: int | None = None  # of the last pass that read to the end
        self._batches, self._began = 0, 0.0
        self._is_cut = self._timed_out = False

    def setup(self, *args: object, **kwargs: object) -> None:
        sets = validation_sets.sets_of(self.input_p)
        if not validation_sets.is_mixture(self.input_p):
            self._open(sets[0], *args, **kwargs)
            return
        parts = [copy.copy(self) for _ in sets]
        for part, one in zip(parts, sets, strict=True):
            part._open(one, *args, **kwargs)
            part.partitioned_step = self.partitioned_step  # so that it is compiled once
            part.progress = lambda: self.progress()
        self._parts = parts
        self.input_p = self.input_p.clone().set(eval_auto_pad=False)  # which would read it all
        super().setup(*args, **kwargs)

    def _open(self, one: validation_sets.ValidationSet, *args: object, **kwargs: object) -> None:
        self.input_p = one.input_p
        super().setup(*args, **kwargs)
        if Pairs.read_by(one.input_p):
            self.cover_pairs(self.task, self.partitioner).give_to(self.eval_input)
        self._set_name = one.name or self.input_name
        is_renamed = self._set_name != self.input_name and hosts.is_first()
        self._scored_as_c4 = _scored_as_c4(self.job_dir) if is_renamed else set()
        if hosts.is_first() and not isinstance(one.input_p.cls, HasOrigin):  # else that tells
            self._whole_tokens = _earlier_whole_tokens(self.job_dir, self._set_name)
        # Pax lets the input end the loop only if the loop has no count of its own.
        self._own_count, self.batch_count = self.batch_count, -1
        self._read, self.eval_input.get_next_padded = self.eval_input.get_next_padded, self._next
        self._bytes = ScoredBytes(self.eval_input)
        self._lacks_tokens = self._has_log_pplx = False
        if getattr(one.input_p, "repeat", False):
            self._require_an_end()
        elif one.task and one.input_p.reset_for_eval:
            counts = hosts.from_first(lambda: vars(seqio_tasks.left_out(one.task, one.input_p)))
            (left_out := seqio_tasks.LeftOut(**counts)).warn(f"the validation set {self._set_name}")
            self._lacks_tokens = bool(left_out)

    def cover_pairs(
        self, task: tasks_lib.SingleTask, partitioner: partitioning.Partitioner
    ) -> ReferenceScores:
        """Gets the reference's scores of its pairs, which may need the reference's weights."""
        if self.reference is None:  # under paxml.main --mode=eval
            folder = str(pax_flags.value("restore_checkpoint_dir") or self.job_dir)
            self.reference = ReferenceScores.of(hosts.together(lambda: find_checkpoint(folder))[1])
        batch = self.input_p.batch_size * self.input_p.num_infeed_hosts
        self.reference.cover([self.input_p], task, Scorer(partitioner, batch, self.progress))
        return self.reference

    def _require_an_end(self) -> None:
        if max(self._own_count, self._limits.batches) < 0 and not self._limits.seconds:
            raise InputError(
                f"The validation set {self._set_name} repeats, so its validation would never end. "
                "Give its input repeat=False."
            )

    def _next(self) -> py_utils.NestedMap:
        limits, done = self._limits, self._batches
        if done == self._own_count and not self.eval_input.reset_for_eval:
            self._is_cut = True  # the next batch is the next validation's
            raise StopIteration
        batch = self._read()
        self.progress()
        if done <= 1:  # the first batch may compile
            self._began = time.monotonic()
        elapsed = time.monotonic() - self._began
        if limits.seconds and done > 1:
            self._timed_out = bool(hosts.those_where(elapsed > limits.seconds))
        if self._timed_out or done in (limits.batches, self._own_count):
            self._is_cut = True
            raise StopIteration
        if done and limits.batches_between_lines and done % limits.batches_between_lines == 0:
            _log.info("Validating on %s: %d batches in %.0f s.", self._set_name, done, elapsed)
        self._batches += 1
        self._bytes.add(batch := _without_filler(batch))
        return batch

    @property
    def _needs_examples(self) -> bool:
        """Tells whether SeqIO's metrics are computed from each example's output."""
        if not isinstance(self.eval_input, seqio_input.SeqIOInput):
            return False
        return bool(getattr(self.eval_input.mixture_or_task_inst, "metric_objs", None))

    def eval_step(self, *args: object, **kwargs: object) -> trainer_lib.StepFnOutput:
        output = super().eval_step(*args, **kwargs)
        # Pax would write every label of the set to disk, at every validation.
        return (
            output if self._needs_examples else output.replace(per_example_out=py_utils.NestedMap())
        )

    def after_loop(self, *results: Any) -> tuple[object, ...]:
        steps, losses, summaries, metrics, examples, clu_metrics = results
        scored = metrics.get("log_pplx") or metrics.get(self.task.learners[0].loss_name)
        if scored or not steps:
            values, weights = np.array(scored or [(0, 0)], dtype=np.float64).T
            if not weights.sum():
                raise InputError(f"The validation set {self._set_name} has no token to score.")
            count = round(weights.sum())
            if dpo.LOSS in metrics:
                by_batch = np.array([metrics[name] for name in dpo.FIGURES], np.float64)[..., 0]
                loss, margin, accuracy = np.average(by_batch, 1, weights).tolist()
                self._of_pairs = loss, margin, accuracy, count
            else:
                self._score = float(np.average(values, weights=weights)), count
                self._has_log_pplx = "log_pplx" in metrics  # another loss is not in nats
            # Pax's plain mean would count a nearly empty last batch as a full one.
            losses = [np.average(np.array(losses, dtype=np.float64), weights=weights)]
        examples = examples if self._needs_examples else []
        return steps, losses, summaries, metrics, examples, clu_metrics

    def _row(self, step: int, loss: float, tokens: int) -> Validation:
        if not self._is_cut:
            if self._whole_tokens not in (None, tokens):
                _log.warning(
                    "The validation set %s gave %s tokens at step %d, and %s before. Its scores "
                    "are not of the same text.",
                    *(self._set_name, f"{tokens:,}", step, f"{self._whole_tokens:,}"),
                )
            self._whole_tokens = tokens
        name = C4_VALIDATION if tokens in self._scored_as_c4 else self._set_name
        is_complete = not (self._is_cut or self._lacks_tokens)
        of_bytes = self._bytes.figures(loss, tokens) if self._has_log_pplx else {}
        return Validation(step, loss, tokens, name, is_complete, **of_bytes)

    def _draw_bits_per_byte(self, row: Validation) -> None:
        """Adds it to TensorBoard, beside the metrics that Pax has written."""
        if (bits := row.eval_bits_per_byte) is not None:
            name = f"{self.task.decode.metrics_prefix}bits_per_byte"
            with self.writer.as_default():
                summary_utils.write_summary_tensor(
                    row.step, name, bits, base_layer.SummaryType.SCALAR
                )
            self.writer.flush()

    def _run_set(self, state: TrainState, step: int, report: Report) -> programs.EvalProgramOutput:
        # Pax skips a step whose outputs it finds, though they may be of other weights.
        folder = self.job_dir / "eval_out" / self.input_name
        if jax.process_index() == 0 and folder.exists():
            for stale in folder.glob(f"eval_out_{step}_shard_*"):
                stale.unlink()
        self._score, self._batches, self._is_cut, self._timed_out = None, 0, False, False
        self._bytes.reset()
        output = super().run(state, step)
        if self._timed_out:
            _log.warning(
                "The validation at step %d was cut short after %d batches by EVAL_TIMEOUT_SECONDS. "
                "Its score is not held against the target.",
                step,
                self._batches,
            )
        if self._score:
            self._draw_bits_per_byte(row := self._row(step, *self._score))
            report(row)
        elif self._of_pairs:
            report(PairValidation(step, *self._of_pairs, self._set_name, not self._is_cut))
        return output

    def _run_mixture(self, state: TrainState, step: int) -> programs.EvalProgramOutput:
        outputs = [part._run_set(state, step, self.report) for part in self._parts]
        metrics = {}
        if scores := [part._score for part in self._parts if part._score]:
            losses, tokens = zip(*scores, strict=True)
            metrics["log_pplx"] = mean = float(np.average(losses, weights=tokens))
            _log.info(
                "Over all %s tokens of the mixture, the validation loss is %.4f. That is what a "
                "target is held against.",
                *(f"{sum(tokens):,}", mean),
            )
            summary_utils.write_summary_entry(
                *(self.writer, step, mean, {"log_pplx": scores}, {}, {}),
                metrics_prefix=self.task.decode.metrics_prefix,
            )
        steps = sum(output.num_eval_steps for output in outputs)
        return programs.EvalProgramOutput(state, eval_metrics=metrics, num_eval_steps=steps)

    def run(self, state: TrainState, step: int) -> programs.EvalProgramOutput:
        if self._parts:
            output = self._run_mixture(state, step)
        else:
            output = self._run_set(state, step, self.report)
        parts = self._parts or [self]
        if any(part._timed_out for part in parts):
            return dataclasses.replace(output, eval_metrics={})
        by_name = {
            f"{part._set_name}/log_pplx": part._score[0]
            for part in parts
            if part._score and part._set_name != self.input_name
        }
        return dataclasses.replace(output, eval_metrics={**output.eval_metrics, **by_name})
