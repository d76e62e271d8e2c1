"""Weights as the optimizers see them: stacks of single layers' matrices or vectors.

So an update is the same whether layers are unrolled, scanned or pipelined, and whether queries,
keys and values share a weight. Each expert's matrix counts by itself too.
"""

import dataclasses
import math
from typing import Any

import jax
from praxis import base_layer

_EMBEDDINGS = {"softmax", "embedding_lookup", "position_emb", "relative_bias"}


@dataclasses.dataclass(frozen=True)
class Stack:
    weight: base_layer.WeightHParams
    layers: tuple[int, ...]  # the leading dimensions
    shape: tuple[int, ...]  # of one layer's matrix or vector
    layer_axes: tuple[Any, ...]  # the mesh axes of `layers`
    axes: tuple[Any, ...]  # and those of `shape`
    decays: bool

    def view(self, array: jax.Array) -> jax.Array:
        return array.reshape(self.layers + self.shape)

    def norms(self, array: jax.Array) -> jax.Array:
        """Of each layer, in a shape that broadcasts against the weight's."""
        within = tuple(range(len(self.layers), array.ndim))
        return (array * array).sum(within, keepdims=True) ** 0.5


def _stack(path: Any, weight: base_layer.WeightHParams) -> Stack:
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


def stacks_of(weights: Any) -> Any:
    """A Stack for each of a tree of WeightHParams."""
    return jax.tree_util.tree_map_with_path(_stack, weights)
