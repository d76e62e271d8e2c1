"""Dataset mixins."""

import contextlib
import logging
import re
from collections.abc import Mapping, Sequence

import jax
from paxml import seqio_input
from praxis import layers, pax_fiddle

from paxml_exps.catalog import inputs, mesh
from paxml_exps.catalog.attributes import Attributes
from paxml_exps.catalog.describe import plain
from paxml_exps.catalog.spec import Trait
from paxml_exps.data import c4_tasks, synthetic
from paxml_exps.data.c4_input import C4Input
from paxml_exps.data.readers.corpus import C4_VALIDATION
from paxml_exps.data.store import cached
from paxml_exps.data.store_input import StoreInput
from paxml_exps.errors import InputError
from paxml_exps.formats.checkpoint_files import find_checkpoint
from paxml_exps.modeling.losses import dpo
from paxml_exps.training.configs.config_parts import is_a
from paxml_exps.training.experiment import Experiment

_log = logging.getLogger(__name__)

GPT_EOS_ID = 1  # in MLPerf's tokenizer and in T5's


def input_settings(experiment: Attributes, *, training: bool) -> dict[str, object]:
    """The fields of a Praxis input that give this host its share of the declared global batch.

    A validation input gets those that make Pax read all of it.
    """
    batch = mesh.global_batch(experiment, training=training)
    if batch is None:  # pmap
        each = mesh.per_device_batch(experiment, training=training)
        batch = mesh.batch_on(jax.device_count(), each)
        batch *= mesh.accumulation_steps(experiment) if training else 1
    infeed = mesh.plan_infeed(
        batch, hosts=jax.process_count(), devices_per_host=jax.local_device_count()
    )
    whole_pass = {} if training else {"reset_for_eval": True, "eval_loop_num_batches": -1}
    return {
        "is_training": training,
        "batch_size": infeed.batch_per_host,
        "num_infeed_hosts": infeed.hosts,
        **whole_pass,
    }


def set_decoder_for_c4(experiment: Experiment, task_p: pax_fiddle.Config) -> None:
    if hasattr(task_p.model, "decoder_tpl"):
        reads_data = isinstance(experiment, C4UnsupervisedDataset) and not experiment.TRAIN_MIXTURE
        eos_id = inputs.eos_id(experiment._inputs()) if reads_data else None
        task_p.model.decoder_tpl.eos_id = GPT_EOS_ID if eos_id is None else eos_id
        task_p.model.decoder_tpl.seqlen = experiment.MAX_SEQ_LEN


class SyntheticDataset(Experiment):
    """Generated sequences, for measuring a model without any data."""

    _traits = {Trait.SYNTHETIC}

    PERCORE_BATCH_SIZE: float = 16
    PERCORE_EVAL_BATCH_SIZE: float | None = None
    MAX_SEQ_LEN = 1024

    def datasets(self) -> list[pax_fiddle.Config]:
        return [
            pax_fiddle.Config(
                synthetic.SyntheticInput,
                name="SyntheticTrain" if training else "SyntheticValidation",
                seq_len=self.MAX_SEQ_LEN,
                vocab_size=inputs.vocab_size(self) or synthetic.SYMBOLS,
                **input_settings(self, training=training),
            )
            for training in (True, False)
        ]


class C4UnsupervisedDataset(Experiment):
    """C4, or any corpus laid out like it, joined and cut into windows as MLPerf does."""

    _traits = {Trait.C4}
    _prepared: Mapping[str, str] = {}
    _drops_newlines = False

    PERCORE_BATCH_SIZE: float = 1
    PERCORE_EVAL_BATCH_SIZE: float | None = None
    MAX_SEQ_LEN = 1024
    TRAINING_SEED = 9876
    TRAINING_NUM_BATCHES_TO_SKIP: int | None = None

    DATA: str | Sequence[str] | Mapping[str, str] | None = None
    TOKENIZER: str | None = None
    DEFAULT_TOKENIZER: str | None = inputs.T5
    TRAIN_MIXTURE: str | None = None
    TRAIN_SPLIT = "train"
    EVAL_MIXTURE: str | None = None
    EVAL_SPLIT = "validation"

    def _inputs(self) -> inputs.Inputs:
        return inputs.chosen_inputs(self, getattr(self, "_overrides", ()))

    def _adds_separators(self) -> bool:
        """Whether raw documents get the BOS and EOS that their tokenizer asks for."""
        return True

    def prepare_data(self) -> None:
        """Makes a store in the cache for each corpus that the stream cannot give as it should."""
        if self.TRAIN_MIXTURE and self.EVAL_MIXTURE:
            return
        if not self._earlier_input and (parent := self.BRANCH_FROM):
            with contextlib.suppress(InputError):  # a branch that has started needs it no more
                self.follow(find_checkpoint(parent)[1].parent.parent)
        corpora, tokenizer = list(self.corpora().values()), self._inputs().tokenizer
        streamed = cached.streamed_data(self._earlier_input)
        is_named = inputs.names_tokenizer(self, getattr(self, "_overrides", ()))
        for path in cached.to_prepare(corpora, tokenizer, self.RESET_AT_DOCUMENTS, streamed):
            store = cached.store_for(
                path, tokenizer, separators=self._adds_separators(), is_named=is_named
            )
            self._prepared = {**self._prepared, path: store}
        if streamed and not self._prepared and not all(map(inputs.store_of, corpora)):
            self._stream_as_before(streamed)

    def _stream_as_before(self, digest: str) -> None:
        config = self._dataset(training=True)
        if config.cls is not C4Input or C4Input.origin(config).data == digest:
            return
        if C4Input.origin(config.set(drops_newlines=True)).data == digest:
            self._drops_newlines = True
            _log.warning(
                "An earlier release began this run, and dropped the newlines of its plain text. "
                "It goes on that way, so as to keep its batches. A new run keeps them."
            )

    def corpora(self) -> dict[str, str]:
        """The corpora by name. A store that was prepared for one stands in its place."""
        corpora = inputs.chosen_corpora(self, getattr(self, "_overrides", ()))
        return {name: self._prepared.get(path, path) for name, path in corpora.items()}

    def _through_seqio(self, cls: type, training: bool, **fields: object) -> pax_fiddle.Config:
        # No start token is added: a window's first token is only ever an input.
        features = seqio_input.LanguageModelFeatures(
            pack=training, reverse_bos_padding=True, eos_id=GPT_EOS_ID
        )
        return pax_fiddle.Config(
            cls,
            task_feature_lengths={"targets": self.MAX_SEQ_LEN},
            feature_converter=features,
            repeat=training,
            drop_remainder=training,
            annotate_padding_fields=True,
            **fields,
        )

    def _source(self, training: bool, corpus: str | None) -> pax_fiddle.Config:
        if mixture := self.TRAIN_MIXTURE if training else self.EVAL_MIXTURE:
            split = self.TRAIN_SPLIT if training else self.EVAL_SPLIT
            return self._through_seqio(
                seqio_input.SeqIOInput, training, mixture_name=mixture, split_name=split
            )
        chosen, corpora = self._inputs(), self.corpora()
        data = corpora[corpus] if corpus else next(iter(corpora.values()), None)
        fields = {"split_name": c4_tasks.TRAIN if training else c4_tasks.VALIDATION, **vars(chosen)}
        fields["data"] = data
        is_stored = len(corpora) > 1 or self.RESET_AT_DOCUMENTS or inputs.store_of(data)
        if not (data and is_stored):  # the stream also says what to do if no data is given
            fields |= {"drops_newlines": True} if self._drops_newlines else {}
            return self._through_seqio(C4Input, training, **fields)
        if data in self._prepared.values():
            fields["tokenizer"] = inputs.tokenizer_in_store(data)
        if self.RESET_AT_DOCUMENTS:
            fields["resets_at_documents"] = True
        if len(corpora) > 1 and training:
            fields.update(mixture=list(corpora.values()), weights=self.DATA_WEIGHTS)
        elif len(corpora) > 1:
            fields["corpus_name"] = corpus
        return pax_fiddle.Config(StoreInput, seq_len=self.MAX_SEQ_LEN, **fields)

    def _dataset(self, training: bool, corpus: str | None = None) -> pax_fiddle.Config:
        name = "C4Train" if training else C4_VALIDATION
        if corpus:  # Pax names folders and keys after it
            name = re.sub(r"[^A-Za-z0-9.:_+-]", lambda m: f"_{ord(m[0]):x}", corpus)
        return self._source(training, corpus).set(
            name=name,
            input_random_seed=self.TRAINING_SEED if training else None,
            num_batches_to_skip=self.TRAINING_NUM_BATCHES_TO_SKIP if training else None,
            **input_settings(self, training=training),
        )

    def _validated(self) -> Sequence[str | None]:
        """The corpora of a mixture that have validation data. A target reads the first."""
        if len(corpora := self.corpora()) < 2 or self.EVAL_MIXTURE:
            return [None]
        first = self.TARGET_CORPUS or next(iter(corpora))
        stores = {name: inputs.whole_store(path) for name, path in corpora.items() if name != first}
        return [first, *(n for n, store in stores.items() if not store or store.validation.tokens)]

    def datasets(self) -> list[pax_fiddle.Config]:
        return [self._dataset(True), *(self._dataset(False, name) for name in self._validated())]

    def fit_task_to_data(self, task_p: pax_fiddle.Config) -> None:
        set_decoder_for_c4(self, task_p)
        stores = map(inputs.whole_store, () if self.TRAIN_MIXTURE else self.corpora().values())
        has_pairs = any(store and store.holds_pairs for store in stores)
        if has_pairs and is_a(task_p.model, layers.LanguageModel):
            dpo.train_by_dpo(task_p.model, self.DPO_BETA)

    def resolved_attributes(self) -> dict[str, object]:
        chosen = self._inputs()
        corpora = inputs.chosen_corpora(self, getattr(self, "_overrides", ()))
        return {
            "DATA": plain(self.DATA) if len(corpora) > 1 else chosen.data,
            "TOKENIZER": chosen.tokenizer,
        }
