"""The shapes of a batch, from an input's config. Pax would build the whole pipeline for them."""

import math

import jax
import numpy as np
from paxml import seqio_input
from praxis import base_input, pax_fiddle, py_utils

from paxml_exps import pax_adapter
from paxml_exps.catalog import inputs
from paxml_exps.data.store_input import StoreInput
from paxml_exps.data.synthetic import SyntheticInput
from paxml_exps.formats.stored_chats import PAIR_SIDES, REFERENCE_GAPS


class TokenBatchSpecs(base_input.BaseInputSpecsProvider):
    rows: int = 1
    length: int = 1
    has_sample_weights: bool = False
    has_pairs: bool = False

    def get_input_specs(self) -> py_utils.NestedMap:
        integers = jax.ShapeDtypeStruct((self.rows, self.length), np.int32)
        floats = jax.ShapeDtypeStruct((self.rows, self.length), np.float32)
        specs = py_utils.NestedMap(
            ids=integers,
            labels=integers,
            segment_ids=integers,
            segment_pos=integers,
            weights=floats,
            paddings=floats,
        )
        if self.has_sample_weights:
            specs.eval_sample_weights = jax.ShapeDtypeStruct((self.rows,), np.float32)
        if self.has_pairs:
            specs[PAIR_SIDES] = specs[REFERENCE_GAPS] = integers
        return specs


def static_specs(input_p: pax_fiddle.Config) -> pax_fiddle.Config | None:
    """Returns a config of TokenBatchSpecs, or None if the batches may hold anything else."""
    is_seqio = issubclass(input_p.cls, seqio_input.SeqIOInput)
    if input_p.cls in (SyntheticInput, StoreInput):
        length = input_p.seq_len
    elif (
        is_seqio
        and type(input_p.feature_converter) is seqio_input.LanguageModelFeatures
        and not pax_adapter.passes_features_through(input_p.feature_converter)
        and list(input_p.task_feature_lengths) == ["targets"]
    ):
        length = input_p.task_feature_lengths["targets"]
    else:
        return None
    # Pax initialises the model on `rows` from each host. That must be a multiple of the global
    # batch, for microbatches to divide it; Pax's own figure includes a fractional batch's padding.
    hosts = jax.process_count()
    batch = input_p.batch_size * (input_p.num_infeed_hosts or hosts)
    rows = batch // math.gcd(batch, hosts)
    weighted = input_p.cls is not SyntheticInput
    specs = pax_fiddle.Config(
        TokenBatchSpecs, rows=rows, length=length, has_sample_weights=weighted
    )
    store = inputs.whole_store(input_p.data) if input_p.cls is StoreInput else None
    return specs.set(has_pairs=True) if store and store.holds_pairs else specs
