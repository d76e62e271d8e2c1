"""Which layers an array of a real model holds, whether they are unrolled, scanned or in stages."""

import collections
import math
import re
from typing import NamedTuple

import jax
from praxis import base_layer, pytypes

_IN_A_LAYER = re.compile(r"(transformer\.(?:.*\.)?)x_layers_(\d+)\.(.*)")


class Held(NamedTuple):
    """What one array holds."""

    name: str  # within its layer, or below `lm` for an array that belongs to no layer
    layers: tuple[int, ...]  # in the order of its leading axes, flattened

    @property
    def names(self) -> list[str]:
        """Its weights' names. A layer's start with its number, as in `3.layer_norm.scale`."""
        return [f"{number}.{self.name}" for number in self.layers] or [self.name]


def _name(path: tuple[object, ...]) -> str:
    names = [str(getattr(key, "key", key)) for key in path]
    return ".".join(names[names.index("lm") + 1 :] if "lm" in names else names)


def in_order(path: str) -> list[int]:
    """A key that sorts the stacks of a model, or the layers of one, in the order that they run."""
    return [int(number) for number in re.findall(r"\d+", path)]


def held_by(variables: pytypes.Nested[base_layer.WeightHParams]) -> list[Held]:
    """One entry for each leaf of a tree of WeightHParams, in the order of the leaves.

    The tree has the model's parameters, or all its collections. Only then can state that some
    layers lack be numbered. The leading axes of an array are the circular repeat, the stage and
    the scan, so they count the blocks in the order in which they run.
    """
    leaves = jax.tree_util.tree_flatten_with_path(variables)[0]
    matches = [_IN_A_LAYER.fullmatch(_name(path)) for path, _ in leaves]
    sizes, blocks = collections.Counter[str](), dict[str, int]()
    for found, (_, weight) in zip(matches, leaves, strict=True):
        if found:
            sizes[found[1]] = max(sizes[found[1]], int(found[2]) + 1)
            blocks[found[1]] = math.prod(weight.repeat_prefix or ())
    ends, depth = {}, 0
    for stack in sorted(sizes, key=in_order):
        ends[stack] = depth, (depth := depth + sizes[stack] * blocks[stack])

    def held(path: tuple[object, ...], found: re.Match[str] | None) -> Held:
        if not found:
            return Held(_name(path), ())
        first, end = ends[found[1]]
        return Held(found[3], tuple(range(first + int(found[2]), end, sizes[found[1]])))

    return [held(path, found) for found, (path, _) in zip(matches, leaves, strict=True)]
