"""The tasks behind a SeqIO input of the user's own, and what SeqIO leaves out of them."""

import dataclasses
import logging
from typing import Any

import numpy as np
import seqio
from paxml import seqio_input

from paxml_exps.data.c4_input import C4Input
from paxml_exps.errors import InputError

_log = logging.getLogger(__name__)

_TRAINING_EXAMPLES_SEEN = 256


def has_own_task(input_p: Any) -> bool:
    return issubclass(input_p.cls, seqio_input.SeqIOInput) and not issubclass(input_p.cls, C4Input)


def mixture_or_task(input_p: Any) -> Any:
    try:
        return input_p.mixture_or_task or seqio.get_mixture_or_task(input_p.mixture_name)
    except ValueError:
        raise InputError(
            f"SeqIO has no task or mixture {input_p.mixture_name!r}. Import the module that "
            "registers it."
        ) from None


def tasks_of(input_p: Any) -> list[Any]:
    """Those that have the input's split. A mixture skips the others, so they get a warning."""
    whole, split = mixture_or_task(input_p), input_p.split_name
    if not isinstance(whole, seqio.Mixture):
        return [whole]
    found = [task for task in whole.tasks if split in task.splits]
    if not found:
        raise InputError(
            f"No task of the mixture {whole.name} has a split {split!r}. Name another."
        )
    if lacking := [task.name for task in whole.tasks if task not in found]:
        said = "The mixture %s leaves out %s, for lack of a split %r."
        _log.warning(said, whole.name, ", ".join(lacking), split)
    return found


@dataclasses.dataclass
class LeftOut:
    """Of the tokens that a task's preprocessors give, those that the model is never scored on."""

    tokens: int = 0  # in all
    cut: int = 0  # beyond the length of their feature
    zeros: int = 0  # taken for padding, though other ids follow

    def __bool__(self) -> bool:
        return bool(self.cut or self.zeros)

    def warn(self, where: str) -> None:
        if self.cut:
            _log.warning(
                "SeqIO cuts off %s of %s tokens in %s, since examples are longer than the "
                "sequence. End the task's preprocessors with c4_tasks.INTO_WINDOWS.",
                *(f"{self.cut:,}", f"{self.tokens:,}", where),
            )
        if self.zeros:
            _log.warning(
                "SeqIO takes %s of %s tokens in %s for padding, since their id is 0. Use a "
                "vocabulary in which no text gives id 0, or a token store as --data.",
                *(f"{self.zeros:,}", f"{self.tokens:,}", where),
            )


def _untrimmed(task: Any) -> Any:
    trims, keeps = seqio.preprocessors.append_eos_after_trim, seqio.preprocessors.append_eos
    if trims not in task.preprocessors:
        return task
    return task.replace(preprocessors=[keeps if s is trims else s for s in task.preprocessors])


def left_out(task: Any, input_p: Any, most_examples: int = -1) -> LeftOut:
    """Reads the input's split of `task` in order, or only its first examples."""
    lengths, found = input_p.task_feature_lengths, LeftOut()
    examples = _untrimmed(task).get_dataset(
        sequence_length=lengths,
        split=input_p.split_name,
        use_cached=input_p.use_cached,
        shuffle=False,
        seed=0,
        trim_output_features=False,
        try_in_mem_cache=False,
    )
    names = [name for name in lengths if name in examples.element_spec]
    features = examples.take(most_examples).map(lambda row: {name: row[name] for name in names})
    for example in features.as_numpy_iterator():
        for name, ids in example.items():
            if np.ndim(ids) == 1 and np.issubdtype(ids.dtype, np.integer):
                real = np.trim_zeros(ids, "b")
                found.tokens += len(real)
                found.cut += len(real[lengths[name] :])
                found.zeros += int(np.sum(real[: lengths[name]] == 0))
    return found


def warn_of_training_left_out(input_p: Any) -> None:
    for task in tasks_of(input_p):
        found = left_out(task, input_p, _TRAINING_EXAMPLES_SEEN)
        found.warn(f"the first training examples of {task.name}")
