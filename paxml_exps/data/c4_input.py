"""Pax's SeqIO input over the C4 tasks."""

import hashlib
from collections.abc import MutableMapping

import numpy as np
import seqio
import tensorflow as tf
from paxml import seqio_input
from praxis import pax_fiddle, py_utils

from paxml_exps import pax_adapter, storage
from paxml_exps.catalog.inputs import MLPERF, Inputs
from paxml_exps.data.c4_tasks import OPENING, TRAIN, register_c4_task, with_openings
from paxml_exps.data.protocols import Origin
from paxml_exps.data.readers.corpus import C4_VALIDATION, name_of
from paxml_exps.data.readers.documents import format_by_name
from paxml_exps.data.store import file_digests
from paxml_exps.data.tf_errors import plain_data_errors
from paxml_exps.digests import digest_of


class C4Input(pax_adapter.SeqIOInput):
    """Finds its data when it is built, so that its config needs none.

    `split_name` is "train" or "validation", whatever the corpus calls them.
    """

    data: str | None = None
    tokenizer: str = MLPERF
    vocab_size: int | None = None
    max_windows: int | None = None  # of this host; for a quick look at a large validation set
    drops_newlines: bool | None = None  # of plain text, as the first release did

    @classmethod
    def register_task(cls, config: "pax_fiddle.Config | C4Input") -> str:
        """Takes an instance or its config. Raises InputError if the data cannot be used."""
        with plain_data_errors(config.data):
            chosen = Inputs(config.data, config.tokenizer, config.vocab_size)
            return register_c4_task(chosen, config.split_name, not config.drops_newlines)

    @classmethod
    def origin(cls, config: pax_fiddle.Config) -> Origin:
        task = seqio.get_mixture_or_task(cls.register_task(config))
        tokenizer = storage.at(task.output_features["targets"].vocabulary.sentencepiece_model_file)
        # Job folders and checkpoints hold these, so they stay as they are.
        tell = task.source.signature if config.split_name == TRAIN else task.source.sampled_digest
        with plain_data_errors(config.data):
            contents = repr(tell()).encode(), tokenizer.read()
        return Origin(*(hashlib.sha256(content).hexdigest() for content in contents))

    @classmethod
    def contents(cls, config: pax_fiddle.Config, known: MutableMapping[str, str]) -> str:
        source = seqio.get_mixture_or_task(cls.register_task(config)).source
        with plain_data_errors(config.data):
            files = source.files()
        digests = file_digests.digests_of(files, known, f"{config.name}/{config.split_name}")
        told = [*zip(map(format_by_name, files), digests, strict=True)]
        return digest_of(told)

    @classmethod
    def validation_name(cls, config: pax_fiddle.Config) -> str:
        source = seqio.get_mixture_or_task(cls.register_task(config)).source
        return C4_VALIDATION if source.is_of_c4 else name_of(config.data)

    def __post_init__(self) -> None:
        self.mixture_name = self.register_task(self)
        self._openings: np.ndarray | None = None
        # Code of the user's own must not see the marks.
        converter = type(self.feature_converter)
        is_ours = type(self) is C4Input and converter is seqio_input.LanguageModelFeatures
        self._is_marked = is_ours and self.split_name != TRAIN
        if self._is_marked:
            self.mixture_name = with_openings(self.mixture_name)
        with plain_data_errors(self.data):
            super().__post_init__()

    def edit_examples(self, examples: tf.data.Dataset) -> tf.data.Dataset:
        return examples.take(self.max_windows) if self.max_windows else examples

    def get_next(self) -> py_utils.NestedMap:
        with plain_data_errors(self.data):
            batch = super().get_next()
        if self._is_marked:
            self._openings = batch.labels >= OPENING
            batch.ids, batch.labels = batch.ids % OPENING, batch.labels % OPENING
        return batch

    def openings(self) -> np.ndarray | None:
        return self._openings
