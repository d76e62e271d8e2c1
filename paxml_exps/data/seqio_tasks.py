"""The tasks behind a SeqIO input of the user's own, and what SeqIO leaves out of them."""

import contextlib
import dataclasses
import hashlib
import logging
import math
import os
from collections.abc import MutableMapping

import numpy as np
import seqio
from paxml import seqio_input
from praxis import pax_fiddle

from paxml_exps import storage
from paxml_exps.data.c4_input import C4Input
from paxml_exps.data.store import file_digests
from paxml_exps.data.store_source import StoreSource
from paxml_exps.digests import digest_of
from paxml_exps.errors import InputError

_log = logging.getLogger(__name__)

_TRAINING_EXAMPLES_SEEN = 256
_IDS_DECODED_AT_ONCE = 4096


def has_own_task(input_p: pax_fiddle.Config) -> bool:
    return issubclass(input_p.cls, seqio_input.SeqIOInput) and not issubclass(input_p.cls, C4Input)


def mixture_or_task(input_p: pax_fiddle.Config) -> seqio.Mixture | seqio.Task:
    try:
        return input_p.mixture_or_task or seqio.get_mixture_or_task(input_p.mixture_name)
    except ValueError:
        raise InputError(
            f"SeqIO has no task or mixture {input_p.mixture_name!r}. Import the module that "
            "registers it."
        ) from None


def _tasks_with(whole: seqio.Mixture | seqio.Task, split: str) -> list[seqio.Task]:
    if not isinstance(whole, seqio.Mixture):
        return [whole]
    if found := [task for task in whole.tasks if split in task.splits]:
        return found
    raise InputError(f"No task of the mixture {whole.name} has a split {split!r}. Name another.")


def tasks_of(input_p: pax_fiddle.Config) -> list[seqio.Task]:
    """Returns the tasks that have the input's split, and warns of those that a mixture skips."""
    whole, split = mixture_or_task(input_p), input_p.split_name
    found = _tasks_with(whole, split)
    if lacking := [task.name for task in getattr(whole, "tasks", ()) if task not in found]:
        said = "The mixture %s leaves out %s, for lack of a split %r."
        _log.warning(said, whole.name, ", ".join(lacking), split)
    return found


def _named_by(task: seqio.Task, input_p: pax_fiddle.Config) -> tuple[list[str], object]:
    """Returns the files that a task reads, and what else its source tells of its data.

    Raises LookupError if the source has files, but cannot name them yet.
    """
    source, split = task.source, input_p.split_name
    if input_p.use_cached:
        if not task.cache_dir:
            raise LookupError(task.name)
        shards = f"{seqio.utils.get_cached_tfrecord_prefix(task.cache_dir, split)}-*-of-*"
        source = seqio.TextLineDataSource({split: shards})  # only to list them
    elif split not in source.splits:
        raise LookupError(split)
    if isinstance(source, StoreSource):
        return [], source.digest(split)
    if isinstance(source, seqio.FileDataSource):
        return [*map(str, source.list_shards(split))], None
    if isinstance(source, seqio.TfdsDataSource):
        # TFDS may still have to download it, and SeqIO aborts if it is asked for no files.
        if not math.isfinite(examples := source.num_input_examples(split)):
            raise LookupError(split)
        parts = source.tfds_dataset.files(split)
        return [str(part.filename) for part in parts], [examples, *(part.skip for part in parts)]
    return [], None


def _shares(whole: seqio.Mixture, tasks: list[seqio.Task]) -> list[str]:
    rates = [whole.get_rate(task) for task in tasks]
    return [f"{rate / (sum(rates) or 1):.6g}" for rate in rates]


def contents(input_p: pax_fiddle.Config, known: MutableMapping[str, str]) -> str | None:
    """Does what `HasContents.contents` does, for the user's own task or mixture with its rates.

    It is None if no source names its data, or if a file that one names is not to be found.
    """
    if not has_own_task(input_p):
        return None
    whole = mixture_or_task(input_p)
    tasks = _tasks_with(whole, input_p.split_name)
    try:
        named = [_named_by(task, input_p) for task in tasks]
    except (LookupError, ValueError):  # as TFDS does for a split that it lacks
        return None
    paths = sorted({path for files, _ in named for path in files})
    is_readable = (path.startswith("gs://") or os.path.isfile(path) for path in paths)
    if not all(is_readable) or not any(files or told for files, told in named):
        return None
    try:
        found = file_digests.digests_of(paths, known, f"{input_p.name}/{input_p.split_name}")
    except storage.MissingError:
        return None
    digests = dict(zip(paths, found, strict=True))

    def in_order(files: list[str]) -> list[str]:
        """Sorts by name, since a list from a set or a folder has another order at each start."""
        return [digest for _, digest in sorted((os.path.basename(f), digests[f]) for f in files)]

    shares = _shares(whole, tasks) if input_p.is_training and len(tasks) > 1 else None
    return digest_of([[(in_order(files), told) for files, told in named], shares])


def _of_vocabulary(vocabulary: seqio.Vocabulary) -> str:
    if isinstance(vocabulary, seqio.SentencePieceVocabulary):
        return hashlib.sha256(vocabulary.sp_model).hexdigest()
    size, texts = int(vocabulary.vocab_size), []
    if not isinstance(vocabulary, seqio.PassThroughVocabulary):
        with contextlib.suppress(Exception):  # a user's own may not decode, or not every id
            ids = [number for number in range(1, size) if number != vocabulary.eos_id]
            for first in range(0, len(ids), _IDS_DECODED_AT_ONCE):
                text = vocabulary.decode(ids[first : first + _IDS_DECODED_AT_ONCE])
                texts.append(text if isinstance(text, str | bytes) else None)
    return digest_of([size, texts])


def vocabulary_digest(input_p: pax_fiddle.Config) -> str | None:
    """Returns a digest of what the ids of the user's own task mean, or None for other inputs.

    For a SentencePiece model without extra ids it is the SHA-256 of the file, as in an `Origin`.
    """
    if not has_own_task(input_p):
        return None
    features = mixture_or_task(input_p).output_features
    digests = {name: _of_vocabulary(features[name].vocabulary) for name in sorted(features)}
    return next(iter(digests.values())) if len({*digests.values()}) == 1 else digest_of(digests)


@dataclasses.dataclass
class LeftOut:
    """Counts the tokens that a task's preprocessors give, but that the model is never scored on."""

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


def _untrimmed(task: seqio.Task) -> seqio.Task:
    trims, keeps = seqio.preprocessors.append_eos_after_trim, seqio.preprocessors.append_eos
    if trims not in task.preprocessors:
        return task
    return task.replace(preprocessors=[keeps if s is trims else s for s in task.preprocessors])


def left_out(task: seqio.Task, input_p: pax_fiddle.Config, most_examples: int = -1) -> LeftOut:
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


def warn_of_training_left_out(input_p: pax_fiddle.Config) -> None:
    for task in tasks_of(input_p):
        found = left_out(task, input_p, _TRAINING_EXAMPLES_SEEN)
        found.warn(f"the first training examples of {task.name}")
