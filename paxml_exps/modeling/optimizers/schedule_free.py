"""Optax's schedule-free averaging, with the average where Pax looks for weights to evaluate.

The model trains at y = beta x + (1 - beta) z. Optax stores z. Pax evaluates the `ema` entry of
the optimizer's state, so x is kept there.
"""

from typing import Any

import jax
import optax
from jax import numpy as jnp
from praxis import py_utils


def schedule_free(
    base: optax.GradientTransformation, rate: optax.Schedule, beta: float
) -> optax.GradientTransformation:
    # Optax counts its steps from 1, and `base` from 0.
    inner = optax.contrib.schedule_free(base, lambda count: rate(count - 1), beta)

    def init(weights: Any) -> Any:
        return (py_utils.NestedMap(ema=jax.tree.map(jnp.copy, weights), free=inner.init(weights)),)

    def update(gradients: Any, state: Any, weights: Any = None) -> Any:
        steps, free = inner.update(gradients, state[0].free, weights)
        average = optax.contrib.schedule_free_eval_params(free, optax.apply_updates(weights, steps))
        return steps, (py_utils.NestedMap(ema=average, free=free),)

    return optax.GradientTransformation(init, update)


def started_at(weights: Any, opt_states: list[Any]) -> list[Any]:
    """A new run's optimizer states, with any schedule-free x and z moved to `weights`."""
    by_path = dict(jax.tree_util.tree_flatten_with_path(weights)[0])

    def copies(tree: Any) -> Any:
        return jax.tree_util.tree_map_with_path(
            lambda path, old: jnp.array(by_path[path], old.dtype), tree
        )

    def moved(state: Any) -> Any:
        entry = state[0] if isinstance(state, tuple) and len(state) == 1 else None
        if not (isinstance(entry, dict) and "free" in entry):
            return state
        free = entry["free"]._replace(z=copies(entry["free"].z))
        return (py_utils.NestedMap(ema=copies(entry["ema"]), free=free),)

    return list(map(moved, opt_states))
