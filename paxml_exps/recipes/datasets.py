"""Dataset mixins."""

from typing import Any

import jax
from paxml import seqio_input
from praxis import pax_fiddle

from paxml_exps.catalog import inputs, mesh
from paxml_exps.catalog.spec import Trait
from paxml_exps.data import c4_tasks, synthetic
from paxml_exps.data.c4_input import C4Input
from paxml_exps.data.readers.corpus import C4_VALIDATION
from paxml_exps.data.store_input import StoreInput
from paxml_exps.training.experiment import Experiment

GPT_EOS_ID = 1  # in MLPerf's tokenizer and in T5's


def input_settings(experiment: Any, *, training: bool) -> dict[str, Any]:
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


def set_decoder_for_c4(experiment: Any, task_p: Any) -> None:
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

    def datasets(self) -> list[Any]:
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

    PERCORE_BATCH_SIZE: float = 1
    PERCORE_EVAL_BATCH_SIZE: float | None = None
    MAX_SEQ_LEN = 1024
    TRAINING_SEED = 9876
    TRAINING_NUM_BATCHES_TO_SKIP: int | None = None

    DATA: str | None = None
    TOKENIZER: str | None = None
    DEFAULT_TOKENIZER = inputs.T5
    TRAIN_MIXTURE: str | None = None
    TRAIN_SPLIT = "train"
    EVAL_MIXTURE: str | None = None
    EVAL_SPLIT = "validation"

    def _inputs(self) -> inputs.Inputs:
        return inputs.chosen_inputs(self, getattr(self, "_overrides", ()))

    def _through_seqio(self, cls: type, training: bool, **fields: Any) -> Any:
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

    def _source(self, training: bool) -> Any:
        if mixture := self.TRAIN_MIXTURE if training else self.EVAL_MIXTURE:
            split = self.TRAIN_SPLIT if training else self.EVAL_SPLIT
            return self._through_seqio(
                seqio_input.SeqIOInput, training, mixture_name=mixture, split_name=split
            )
        chosen = self._inputs()
        fields = {"split_name": c4_tasks.TRAIN if training else c4_tasks.VALIDATION, **vars(chosen)}
        if inputs.store_of(chosen.data):
            return pax_fiddle.Config(StoreInput, seq_len=self.MAX_SEQ_LEN, **fields)
        return self._through_seqio(C4Input, training, **fields)

    def _dataset(self, training: bool) -> Any:
        return self._source(training).set(
            name="C4Train" if training else C4_VALIDATION,
            input_random_seed=self.TRAINING_SEED if training else None,
            num_batches_to_skip=self.TRAINING_NUM_BATCHES_TO_SKIP if training else None,
            **input_settings(self, training=training),
        )

    def datasets(self) -> list[Any]:
        return [self._dataset(training=True), self._dataset(training=False)]

    def fit_task_to_data(self, task_p: Any) -> None:
        set_decoder_for_c4(self, task_p)

    def resolved_attributes(self) -> dict[str, Any]:
        chosen = self._inputs()
        return {"DATA": chosen.data, "TOKENIZER": chosen.tokenizer}
