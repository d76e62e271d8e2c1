"""A transformer's weights a layer at a time, whether they are unrolled, scanned or in stages.

Names start below `params.lm`. Those of a layer start with its number, as `3.layer_norm.scale`.
"""

import math
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import jax
import numpy as np
from praxis import base_layer, pytypes

from paxml_exps.modeling.stacking.numbering import held_by
from paxml_exps.training.checkpoints.piecewise import StoredInSlabs

_Described: TypeAlias = pytypes.Nested[base_layer.WeightHParams]


def _shape(weight_p: base_layer.WeightHParams) -> tuple[int, ...]:
    return (*(weight_p.repeat_prefix or ()), *weight_p.shape)


def by_layer(params: pytypes.NestedJTensor, params_p: _Described) -> dict[str, np.ndarray]:
    """`params_p` is Praxis's tree of WeightHParams. The padding of a mesh is cut off."""
    weights = dict[str, np.ndarray]()
    leaves = jax.tree.leaves(params), jax.tree.leaves(params_p), in_order(params_p)
    for array, weight_p, names in zip(*leaves, strict=True):
        unpadded = np.asarray(array)[tuple(map(slice, _shape(weight_p)))]
        weights.update(zip(names, unpadded.reshape(-1, *weight_p.shape), strict=True))
    return weights


def shapes(params_p: _Described) -> pytypes.Nested[jax.ShapeDtypeStruct]:
    return jax.tree.map(lambda p: jax.ShapeDtypeStruct(_shape(p), p.dtype), params_p)


def in_order(params_p: _Described) -> list[list[str]]:
    """For each of the arrays, in the order of the leaves, the weights that it stacks."""
    return [held.names for held in held_by(params_p)]


class InCheckpoint(Mapping[str, np.ndarray]):
    """Reads a weight when it is asked for, and keeps those that came with it until they are.

    `arrays` is the tree of their names in the checkpoint.
    """

    def __init__(
        self, stored: StoredInSlabs, arrays: pytypes.Nested[str], params_p: _Described
    ) -> None:
        self._stored, self._waiting = stored, dict[str, np.ndarray]()
        leaves = jax.tree.leaves(arrays), jax.tree.leaves(params_p), in_order(params_p)
        self._homes = {
            name: (array, weight_p, names)
            for array, weight_p, names in zip(*leaves, strict=True)
            for name in names
        }

    def outside_base(self) -> list[str]:
        """Returns the weights that the checkpoint holds itself, and does not leave to a base."""
        note = self._stored.note
        left = note.base.arrays if note and note.base else {}
        return [name for name, (array, _, _) in self._homes.items() if array not in left]

    def __getitem__(self, name: str) -> np.ndarray:
        array, weight_p, names = self._homes[name]
        if not weight_p.repeat_prefix:
            return self._stored.whole(array)
        if name not in self._waiting:
            in_a_row = math.prod(weight_p.repeat_prefix[1:])
            first, slab = self._stored.slab(array, names.index(name) // in_a_row)
            weights = slab.reshape(-1, *weight_p.shape)
            self._waiting.update(zip(names[first * in_a_row :], weights, strict=False))
        return self._waiting.pop(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)
