"""Gradient accumulation inside one train step."""

from collections.abc import Callable
from typing import TypeAlias

import jax
from jax import numpy as jnp
from paxml import sgf
from praxis import base_layer, py_utils, pytypes

Batch: TypeAlias = py_utils.NestedMap
Weights: TypeAlias = pytypes.NestedJTensor
Result = tuple[jax.Array, sgf.GradAuxInfo]  # the loss, and all else that Pax's loss function gives
LossOfPart = Callable[[Weights, Batch, jax.Array], Result]

_COUNTS = ("num_predictions", "num_unpadded_tokens")  # of Praxis's figures, those that add up
_NEXT_TO_NOTHING = 1e-20


class AccumulatedGradient(sgf.BaseStochasticGradient):
    """The gradient of the whole batch, from `passes` parts of it taken one after another.

    Each part counts by the tokens that it scores, so the result is that of one large pass.
    Per-example outputs, batch statistics and summaries other than scalars are the last part's.
    """

    passes: int = 1
    loss_name: str = "total_loss"

    def grad_fn(
        self,
        loss_fn: Callable[..., Result],
        weights: Weights,
        fixed_and_inputs: tuple[Weights, Batch],
        key: jax.Array,
    ) -> tuple[Result, Weights]:
        fixed, inputs = fixed_and_inputs
        # Every `passes`-th row makes a part, so that each device keeps its own rows.
        parts = jax.tree.map(
            lambda x: jnp.moveaxis(x.reshape(-1, self.passes, *x.shape[1:]), 1, 0), inputs
        )
        keys = jax.random.split(key, self.passes)

        def loss_of(weights: Weights, part: Batch, key: jax.Array) -> Result:
            return loss_fn(weights, (fixed, _with_some_weight(part)), key)

        share_of = self._shares(loss_of, weights, parts, keys)

        def add(total: Weights, part_and_key: tuple[Batch, jax.Array]) -> tuple[Weights, Result]:
            share, result = share_of(*part_and_key)
            return jax.tree.map(jnp.add, total, share), result

        zeros = jax.tree.map(lambda w: jnp.zeros_like(w, jnp.float32), weights)
        total, (losses, auxes) = jax.lax.scan(add, zeros, (parts, keys))
        tokens = total_of(self._tokens(auxes))
        grads = jax.tree.map(lambda t, w: (t / tokens).astype(w.dtype), total, weights)
        return self._merged(losses, auxes), grads

    def _tokens(self, aux: sgf.GradAuxInfo) -> jax.Array:
        return jnp.asarray(aux.aux_info[1][self.loss_name][1], jnp.float32)

    def _shares(
        self, loss_of: LossOfPart, weights: Weights, parts: Batch, keys: jax.Array
    ) -> Callable[[Batch, jax.Array], tuple[Weights, Result]]:
        """Returns a function for a part's share of the gradient, times the batch's tokens."""
        gradient = jax.value_and_grad(loss_of, has_aux=True, allow_int=True)

        def share_of(part: Batch, key: jax.Array) -> tuple[Weights, Result]:
            (loss, aux), grads = gradient(weights, part, key)
            tokens = self._tokens(aux)
            return jax.tree.map(lambda slope: tokens * slope, grads), (loss, aux)

        return share_of

    def _merged(self, losses: jax.Array, auxes: sgf.GradAuxInfo) -> Result:
        """Makes the batch's result from those of its parts, which are stacked."""
        tokens, last = self._tokens(auxes), jax.tree.map(lambda x: x[-1], auxes)
        mean_losses, scalars, _, summaries, *_ = auxes.aux_info

        def scalar(name: str, values: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
            if name in _COUNTS:
                return values.sum(0), weights[-1]
            if name == "aux_loss":  # Praxis gives it a weight of 1, but it is part of the loss
                return mean_of(values, tokens), weights[-1]
            return mean_of(values, weights), weights.sum(0)

        def summary(name: str, values: jax.Array) -> jax.Array:
            kind = base_layer.get_summary_base_type(base_layer.get_summary_type_from_key(name))
            if kind != base_layer.SummaryType.SCALAR:
                return values[-1]
            is_count = base_layer.trim_summary_type_from_key(name).endswith(_COUNTS)
            return values.sum(0) if is_count else mean_of(values, tokens)

        info = (
            mean_of(mean_losses, tokens),
            type(scalars)({name: scalar(name, *pair) for name, pair in scalars.items()}),
            last.aux_info[2],
            {name: summary(name, values) for name, values in summaries.items()},
            *last.aux_info[4:],
        )
        return mean_of(losses, tokens), last.replace(aux_info=info)


def _with_some_weight(part: Batch) -> Batch:
    """Praxis's z-loss of a part that scores no token is 0 / 0, which would spoil the whole step."""
    weights = getattr(part, "weights", None)
    if weights is None or not jnp.issubdtype(weights.dtype, jnp.floating):
        return part
    part = part.copy()
    part.weights = jnp.where(weights.any(), weights, _NEXT_TO_NOTHING)
    return part


def total_of(counts: jax.Array) -> jax.Array:
    """Adds up the parts' counts, to a number that is safe to divide by."""
    return jnp.maximum(counts.astype(jnp.float32).sum(0), 1e-8)


def mean_of(values: jax.Array, counts: jax.Array) -> jax.Array:
    """Averages over the parts. The axes of `counts` are the first ones of `values`."""
    counts = jnp.expand_dims(counts, range(counts.ndim, values.ndim))
    return (values.astype(jnp.float32) * counts).sum(0) / total_of(counts)
