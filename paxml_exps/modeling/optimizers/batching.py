"""Running one layer's linear algebra on many layers, in one piece of compiled code."""

import collections
from collections.abc import Callable
from typing import Any

import jax
from jax import numpy as jnp
from praxis import pytypes

from paxml_exps.modeling import meshes
from paxml_exps.modeling.optimizers.stacks import Stack, Stacks

Function = Callable[..., Any]


def mapped(function: Function, at_once: int | None = None) -> Function:
    """Over the leading axis. What `function` closes over stays unbatched, as `lax.cond` needs.

    A CPU takes one at a time. Its batched LAPACK calls wait for threads of the pool that they run
    in, so as many of them at once as it has threads never end.
    """
    if not (on_cpu := meshes.is_for_cpu()) and at_once is None:
        return jax.vmap(function)
    size = None if on_cpu or at_once == 1 else at_once
    return lambda *args: jax.lax.map(lambda one: function(*one), args, batch_size=size)


def map_alike(
    function: Function, stacks: Stacks, *trees: pytypes.NestedJTensor
) -> pytypes.NestedJTensor:
    """Calls `function(stack, *parts)` once for all the weights of one shape and sharding.

    Its arguments and results have an axis in front that runs over those weights.
    """
    leaves: list[Stack]
    leaves, structure = jax.tree.flatten(stacks)
    parts = list(zip(*map(structure.flatten_up_to, trees), strict=True))
    groups, results = collections.defaultdict(list), {}
    for index, stack in enumerate(leaves):
        kind = stack.layers, stack.stored_shape, stack.layer_axes, stack.axes, stack.decays
        groups[repr(kind)].append(index)
    for members in groups.values():
        together = jax.tree.map(lambda *arrays: jnp.stack(arrays), *(parts[i] for i in members))
        result = function(leaves[members[0]], *together)
        for position, index in enumerate(members):
            results[index] = jax.tree.map(lambda array, at=position: array[at], result)
    return structure.unflatten(results[index] for index in range(len(leaves)))
