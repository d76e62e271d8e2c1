"""Weights as the optimizers see them: stacks of single layers' matrices or vectors.

So an update is the same whether layers are unrolled, scanned or pipelined, and whether queries,
keys and values share a weight. Each expert's matrix counts by itself too.
"""

import dataclasses
import math
from typing import TypeAlias

import jax
from praxis import base_layer, pytypes

_EMBEDDINGS = {"softmax", "embedding_lookup", "position_emb", "relative_bias"}

# For each dimension, the mesh axes that split it, as Praxis writes them.
Axes: TypeAlias = tuple[pytypes.DimShardingAnnotation, ...]


@dataclasses.dataclass(frozen=True)
class Stack:
    weight: base_layer.WeightHParams
    layers: tuple[int, ...]  # the leading dimensions
    shape: tuple[int, ...]  # of one layer's matrix or vector
    layer_axes: Axes  # the mesh axes of `layers`
    axes: Axes  # and those of `shape`
    decays: bool

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """`shape` as the weight has it, where attention's columns are heads x their width.

        Merge those on one device only: on a mesh that pads the heads, it gathers the whole stack.
        """
        return tuple(self.weight.full_shape[len(self.layers) :])

    @property
    def stored_axes(self) -> Axes:
        """The mesh axes of a matrix in its `stored_shape`."""
        return self.axes + (None,) * (len(self.stored_shape) - len(self.axes))

    @property
    def sharers(self) -> Axes:
        """The mesh axes that split one matrix, those of its rows first."""
        return tuple(axis for axis in jax.tree.leaves(self.axes) if axis != -1)

    def norms(self, array: jax.Array) -> jax.Array:
        """The norm of each layer, in a shape that broadcasts against the weight's."""
        within = tuple(range(len(self.layers), array.ndim))
        return (array * array).sum(within, keepdims=True) ** 0.5


Stacks: TypeAlias = pytypes.Nested[Stack]  # with the structure of the weights


def _stack(path: tuple[object, ...], weight: base_layer.WeightHParams) -> Stack:
    names = [getattr(key, "key", None) for key in path]
    shape, axes = tuple(weight.full_shape), tuple(weight.full_split_dims_mapping)
    leading = len(weight.repeat_prefix or ()) + (names[-2:-1] == ["combined_qkv"])
    leading += str(names[-1]).startswith("experts_")
    own, own_axes = shape[leading:], axes[leading:]
    is_matrix = len(own) > 1 and names[-1] != "b"  # attention's biases are [heads, width]
    is_exempt = _EMBEDDINGS & set(names) or base_layer.var_skip_lp_regularization(weight)
    return Stack(
        weight,
        layers=shape[:leading],
        shape=(own[0], math.prod(own[1:])) if is_matrix else (math.prod(own),),
        layer_axes=axes[:leading],
        axes=own_axes[: 1 + is_matrix] or (None,),
        decays=is_matrix and not is_exempt,
    )


def stacks_of(weights: pytypes.NestedHParams) -> Stacks:
    """A Stack for each of a tree of WeightHParams."""
    stacks = jax.tree_util.tree_map_with_path(_stack, weights)
    split = [stack for stack in jax.tree.leaves(stacks) if stack.decays and stack.sharers]

    def shared_out(stack: Stack) -> Stack:
        """Every device holds a whole router, but need not hold and fit its whole preconditioner."""
        beside = [other for other in split if other.layer_axes == stack.layer_axes]
        if stack.decays and beside and not stack.sharers:
            return dataclasses.replace(stack, axes=(beside[0].axes[0], None))
        return stack

    return jax.tree.map(shared_out, stacks)
