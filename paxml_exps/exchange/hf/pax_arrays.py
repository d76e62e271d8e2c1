"""Where Pax's arrays are not the weights that `Shape` lists.

One array may hold queries, keys and values. A weight that no gradient trains may be in a collection
of its own.
"""

import functools
import re
from collections.abc import Iterator, Mapping

import numpy as np
from praxis import base_layer

from paxml_exps.catalog.layers.kinds import lora

COLLECTIONS = (base_layer.PARAMS, base_layer.NON_TRAINABLE)
_PROJECTIONS = ("query", "key", "value")
_COMBINED = re.compile(
    rf"(.*\.)combined_qkv\.(w|w{lora.ROWS}|w{lora.COLUMNS}|b|(query|key)_norm\..*)"
)


def _merged(trees: list[Mapping[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key in {key for tree in trees for key in tree}:
        values = [tree[key] for tree in trees if key in tree]
        branches = [value for value in values if isinstance(value, Mapping)]
        found[key] = _merged(branches) if branches else values[0]
    return found


def in_one_tree(variables: Mapping[str, Mapping[str, object]]) -> dict[str, object]:
    """Returns the collections that hold weights, laid over each other."""
    return _merged([variables[name] for name in COLLECTIONS if name in variables])


def held_by(array: str) -> list[str]:
    """Returns the weights that an array holds. Several are stacked along its first axis."""
    if not (found := _COMBINED.fullmatch(array)):
        return [array]
    attention, rest, normed = found.groups()
    return [f"{attention}{name}.{rest}" for name in ([normed] if normed else _PROJECTIONS)]


def array_of(weights: Mapping[str, np.ndarray], array: str) -> np.ndarray:
    held = [weights[name] for name in held_by(array)]
    return held[0] if len(held) == 1 else np.stack(held)


class Apart(Mapping[str, np.ndarray]):
    """The weights in Pax's arrays. If they are asked for in order, each array is read once."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._array = functools.lru_cache(1)(arrays.__getitem__)
        self._homes = {name: array for array in arrays for name in held_by(array)}

    def __getitem__(self, name: str) -> np.ndarray:
        array, held = self._array(home := self._homes[name]), held_by(home)
        return array if len(held) == 1 else array[held.index(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)
