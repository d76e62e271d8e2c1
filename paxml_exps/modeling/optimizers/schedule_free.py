"""Optax's schedule-free averaging, with the average where Pax looks for weights to evaluate.

The model trains at y = beta x + (1 - beta) z. Optax stores z. Pax evaluates the `ema` entry of
the optimizer's state, so x is kept there.
"""

from collections.abc import Iterable

import jax
import optax
from jax import numpy as jnp
from praxis import py_utils

from paxml_exps import storage


def schedule_free(
    base: optax.GradientTransformation, rate: optax.Schedule, beta: float, is_state: optax.Params
) -> optax.GradientTransformation:
    """`is_state` marks the arrays that no gradient trains. They are evaluated as they stand."""
    # Optax counts its steps from 1, and `base` from 0.
    inner = optax.contrib.schedule_free(base, lambda count: rate(count - 1), beta)

    def init(weights: optax.Params) -> optax.OptState:
        return (py_utils.NestedMap(ema=jax.tree.map(jnp.copy, weights), free=inner.init(weights)),)

    def update(
        gradients: optax.Updates, state: optax.OptState, weights: optax.Params = None
    ) -> tuple[optax.Updates, optax.OptState]:
        # Optax finds x from y and z. The model's own y may be rounded, or of another beta.
        free, is_first = state[0].free, state[0].free.step_count == 1
        x, z = (optax.tree_utils.tree_where(is_first, weights, t) for t in (state[0].ema, free.z))
        y, free = optax.incremental_update(x, z, beta), free._replace(z=z, b1=jnp.float32(beta))
        steps, free = inner.update(gradients, free, y)
        y = optax.apply_updates(y, steps)
        x = optax.contrib.schedule_free_eval_params(free, y)
        x = jax.tree.map(lambda is_kept, now, mean: now if is_kept else mean, is_state, weights, x)
        return optax.tree_utils.tree_sub(y, weights), (py_utils.NestedMap(ema=x, free=free),)

    return optax.GradientTransformation(init, update)


def started_at(weights: optax.Params, opt_states: list[optax.OptState]) -> list[optax.OptState]:
    """A new run's optimizer states, with any average at `weights` even before the first step."""
    by_path = dict(jax.tree_util.tree_flatten_with_path(weights)[0])

    def moved(state: optax.OptState) -> optax.OptState:
        entry = state[0] if isinstance(state, tuple) and len(state) == 1 else None
        if not (isinstance(entry, dict) and "free" in entry):
            return state
        average = jax.tree_util.tree_map_with_path(
            lambda path, old: jnp.array(by_path[path], old.dtype), entry["ema"]
        )
        return (py_utils.NestedMap(ema=average, free=entry["free"]),)

    return list(map(moved, opt_states))


_TELLTALE = ".free.b1"  # how the name of one of its arrays ends in a checkpoint


def averages_among(names: Iterable[str]) -> dict[str, str]:
    """Of a checkpoint's arrays, the average of each weight, by that weight's name.

    The optimizer within may have an `ema` too, such as that of its gradients.
    """
    split = {name: name.partition(".ema.") for name in names}
    return {
        f"mdl_vars.{weight}": name
        for name, (holder, _, weight) in split.items()
        if weight and "free" not in holder.split(".")
    }


def is_saved_in(checkpoint: storage.Address) -> bool:
    """By the names of its arrays: in our note, or else those of their folders."""
    checkpoint = storage.at(checkpoint)
    note = (checkpoint / "note.json").read_if_present() or b""
    folders = (checkpoint / "state").children()
    return f'{_TELLTALE}"'.encode() in note or any(name.endswith(_TELLTALE) for name in folders)
