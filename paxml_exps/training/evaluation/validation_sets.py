"""From the config of a validation input to the sets that are scored, each whole and by its name."""

import dataclasses
import re

import seqio
from paxml import seqio_input
from praxis import pax_fiddle

from paxml_exps.data import seqio_tasks
from paxml_exps.data.protocols import Named
from paxml_exps.data.readers.corpus import C4_VALIDATION


@dataclasses.dataclass(frozen=True)
class ValidationSet:
    name: str  # in metrics.jsonl
    input_p: pax_fiddle.Config
    task: seqio.Task | None = None  # a SeqIO task of the user's own


def for_a_whole_pass(input_p: pax_fiddle.Config) -> pax_fiddle.Config:
    """By Pax's defaults, a validation scores one batch, and the next validation the next one."""
    if getattr(input_p, "repeat", False):
        return input_p
    whole = input_p.clone()
    # An input with a count of its own, and no reset, may well have no end.
    has_end = whole.reset_for_eval or (whole.eval_loop_num_batches or -1) <= 1
    if has_end and issubclass(input_p.cls, seqio_input.SeqIOInput):
        # Without padding, or with a count that is too low, the last batch is dropped.
        whole.set(reset_for_eval=True, eval_auto_pad=True, eval_num_examples=None)
    if whole.reset_for_eval and whole.eval_loop_num_batches == 1:
        whole.eval_loop_num_batches = -1
    return whole


def is_mixture(input_p: pax_fiddle.Config) -> bool:
    return seqio_tasks.has_own_task(input_p) and isinstance(
        seqio_tasks.mixture_or_task(input_p), seqio.Mixture
    )


def _of_task(input_p: pax_fiddle.Config, task: seqio.Task) -> ValidationSet:
    """A mixture computes no metrics, and Pax would refuse some of them for a task alone."""
    is_named = input_p.name not in (C4_VALIDATION, "", None)
    name = f"{input_p.name}.{task.name}" if is_named else task.name
    alone = input_p.clone().set(name=re.sub(r"[^A-Za-z0-9.:_+-]", "_", name), mixture_or_task=None)
    if task.score_metric_fns or task.name not in seqio.TaskRegistry.names():
        alone.set(mixture_name=None, mixture_or_task=task.replace(metric_fns=[], metric_objs=[]))
    else:
        alone.mixture_name = task.name
    return ValidationSet(name, alone, task)


def sets_of(input_p: pax_fiddle.Config) -> list[ValidationSet]:
    """A mixture ends with its first task to end, so each task is a set of its own.

    Our experiments call their input C4Validation whatever it reads, since Pax's keys and
    TensorBoard's folders follow from that. The set is named for what it holds.
    """
    if is_mixture(input_p):
        return [_of_task(input_p, task) for task in seqio_tasks.tasks_of(input_p)]
    task = seqio_tasks.mixture_or_task(input_p) if seqio_tasks.has_own_task(input_p) else None
    name = input_p.name
    if isinstance(input_p.cls, Named) and (
        name == C4_VALIDATION or getattr(input_p, "corpus_name", None)
    ):
        name = input_p.cls.validation_name(input_p)
    elif name == C4_VALIDATION and task:
        name = task.name
    return [ValidationSet(name, input_p, task)]
