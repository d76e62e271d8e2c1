"""Direct preference optimization (Rafailov et al., 2023), on rows that hold whole pairs.

A pair's gap is the log-probability of its chosen answer, less that of its rejected one. The loss
needs nothing of the reference model but its gaps, and the batch brings those.
"""

import functools

import fiddle as fdl
import jax
from jax import numpy as jnp
from praxis import layers, pax_fiddle, py_utils, pytypes

from paxml_exps.formats.stored_chats import PAIR_SIDES, REFERENCE_GAPS

LOSS, MARGIN, ACCURACY = FIGURES = "dpo_loss", "dpo_margin", "dpo_accuracy"


def gaps_of(predictions: py_utils.NestedMap, sides: jax.Array) -> jax.Array:
    """Returns [rows, length], with the gap of a row's kth pair at place k, and 0 elsewhere."""
    signed = -jnp.sign(sides) * predictions.per_token_xent.astype(jnp.float32)
    add_up = functools.partial(jax.ops.segment_sum, num_segments=sides.shape[1])
    return jax.vmap(add_up)(signed, jnp.abs(sides))


class DpoLanguageModel(layers.LanguageModel):
    """On a batch of pairs, its loss is DPO's mean over the pairs. Other batches score as usual."""

    dpo_beta: float = 0.1

    def compute_loss(
        self, predictions: py_utils.NestedMap, input_batch: py_utils.NestedMap
    ) -> tuple[pytypes.WeightedScalars, py_utils.NestedMap]:
        usual, by_example = super().compute_loss(predictions, input_batch)
        if PAIR_SIDES not in input_batch:
            return usual, by_example
        sides = input_batch[PAIR_SIDES]
        places = jnp.arange(sides.shape[1])
        is_pair = (places > 0) & (places <= sides.max(1, keepdims=True))
        reference = jax.lax.bitcast_convert_type(input_batch[REFERENCE_GAPS], jnp.float32)
        margins = self.dpo_beta * (gaps_of(predictions, sides) - reference)
        pairs = is_pair.sum(dtype=jnp.float32)
        by_pair = {LOSS: -jax.nn.log_sigmoid(margins), MARGIN: margins, ACCURACY: margins > 0}
        means = {
            name: jnp.where(is_pair, values, 0.0).sum() / jnp.maximum(pairs, 1)
            for name, values in by_pair.items()
        }
        means["total_loss"] = means[LOSS] + predictions.aux_loss
        # The others are left out, so that nothing takes a loss of both sides for a perplexity.
        kept = {name: usual[name] for name in ("aux_loss", "num_predictions")}
        metrics = py_utils.NestedMap(kept | {name: (mean, pairs) for name, mean in means.items()})
        return metrics, by_example


@functools.cache
def _with_dpo(cls: type) -> type:
    if cls is layers.LanguageModel:
        return DpoLanguageModel
    return type(f"Dpo{cls.__name__}", (DpoLanguageModel, cls), {"__module__": __name__})


def train_by_dpo(model_p: pax_fiddle.Config, beta: float) -> None:
    if not issubclass(cls := fdl.get_callable(model_p), DpoLanguageModel):
        fdl.update_callable(model_p, _with_dpo(cls))
    model_p.dpo_beta = beta
