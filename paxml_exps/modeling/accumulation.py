"""Gradient accumulation inside one train step."""

from collections.abc import Callable
from typing import Any

import jax
from jax import numpy as jnp
from paxml import sgf


class AccumulatedGradient(sgf.BaseStochasticGradient):
    """The gradient of the whole batch, from `passes` parts of it taken one after another.

    Each part counts by the tokens that it scores, so the result is that of one large pass.
    Summaries, per-example outputs and batch statistics are those of the last part.
    """

    passes: int = 1
    loss_name: str = "total_loss"

    def grad_fn(
        self, loss_fn: Callable[..., Any], weights: Any, fixed_and_inputs: Any, prng_key: Any
    ) -> Any:
        fixed, inputs = fixed_and_inputs
        # Every `passes`-th row makes a part, so that each device keeps its own rows.
        parts = jax.tree.map(
            lambda x: jnp.moveaxis(x.reshape(-1, self.passes, *x.shape[1:]), 1, 0), inputs
        )
        gradient = jax.value_and_grad(loss_fn, has_aux=True, allow_int=True)

        def add(total: Any, part_and_key: Any) -> Any:
            part, key = part_and_key
            (loss, aux), grads = gradient(weights, (fixed, part), key)
            count = jnp.asarray(aux.aux_info[1][self.loss_name][1], jnp.float32)
            return jax.tree.map(lambda t, g: t + count * g, total, grads), (loss, aux, count)

        zeros = jax.tree.map(lambda w: jnp.zeros_like(w, jnp.float32), weights)
        keys = jax.random.split(prng_key, self.passes)
        total, (losses, auxes, counts) = jax.lax.scan(add, zeros, (parts, keys))
        grads = jax.tree.map(lambda t, w: (t / _sum(counts)).astype(w.dtype), total, weights)

        last = jax.tree.map(lambda x: x[-1], auxes)
        mean_losses, scalars = auxes.aux_info[:2]
        merged = type(scalars)({k: (_mean(v, w), w.sum(0)) for k, (v, w) in scalars.items()})
        aux = last.replace(aux_info=(_mean(mean_losses, counts), merged, *last.aux_info[2:]))
        return (_mean(losses, counts), aux), grads


def _sum(counts: Any) -> Any:
    return jnp.maximum(counts.astype(jnp.float32).sum(0), 1e-8)


def _mean(values: Any, counts: Any) -> Any:
    return (values.astype(jnp.float32) * counts).sum(0) / _sum(counts)
