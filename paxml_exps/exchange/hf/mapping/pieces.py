"""A family's places, worked out for one model: which numbers of which tensor each weight is."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np

from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.mapping.family import Family
from paxml_exps.exchange.hf.mapping.places import EMBEDDING, EXPERT, SOFTMAX, Place

Sizes = tuple[int, ...]
_TILE = 256  # columns that are transposed at once, so that they stay in the cache


class Tensor(Protocol):
    """An array, or a tensor that is read only when NumPy asks for it."""

    @property
    def shape(self) -> Sizes: ...

    def __getitem__(self, index: int | slice, /) -> "Tensor": ...

    def __array__(self) -> np.ndarray: ...


def _copy(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    if source.flags.c_contiguous:
        target[...] = source
    else:
        for first in range(0, source.shape[-1], _TILE):
            target[..., first : first + _TILE] = source[..., first : first + _TILE]
    return target


def _contiguous(array: np.ndarray) -> np.ndarray:
    """Returns a copy in float32."""
    return _copy(array, np.empty(array.shape, np.float32))


def _has_experts(place: Place) -> bool:
    return place.stacks_experts or EXPERT in place.tensor


def _output_axes(place: Place, sizes: Sizes) -> list[int]:
    return [axis for axis in range(len(sizes)) if axis not in place.inputs]


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """One matrix or vector of ours, within one of their tensors.

    Attributes:
        weight: Our name for it, which for a layer's weight starts with the layer's number.
        expert: Its index along the weight's first axis, if that runs over experts.
        sizes: Its own shape, which has no axis of experts.
        place: The family's entry for it.
        tensor: Their full name for the tensor.
        tensor_shape: The shape of that whole tensor.
        outputs: Where each of its outputs, flattened, lies among the tensor's outputs.
    """

    weight: str
    expert: int | None
    sizes: Sizes
    place: Place
    tensor: str
    tensor_shape: Sizes
    outputs: slice | np.ndarray

    @property
    def _axes(self) -> list[int]:
        inputs, outputs = [*self.place.inputs], _output_axes(self.place, self.sizes)
        return inputs + outputs if self.place.has_inputs_first else outputs + inputs

    @property
    def _index(self) -> tuple[slice | np.ndarray, ...]:
        return (slice(None), self.outputs) if self.place.has_inputs_first else (self.outputs,)

    def taken_from(self, tensor: Tensor) -> np.ndarray:
        """Returns it in float32. Only its own expert is read, and where possible its own rows."""
        if self.place.stacks_experts and self.expert is not None:
            tensor = tensor[self.expert]
        if isinstance(self.outputs, slice) and not self.place.has_inputs_first:
            found = np.asarray(tensor[self.outputs])
        else:
            found = np.asarray(tensor)[self._index]
        split = found.reshape([self.sizes[axis] for axis in self._axes])
        ours = _contiguous(split.transpose(np.argsort(self._axes)))
        return ours - self.place.offset if self.place.offset else ours

    def put_into(self, tensor: np.ndarray, weight: np.ndarray) -> None:
        """Copies it from the whole weight, with all its experts, to the whole tensor."""
        if self.expert is not None:
            weight = weight[self.expert]
            tensor = tensor[self.expert] if self.place.stacks_experts else tensor
        theirs = weight.reshape(self.sizes).transpose(self._axes)
        if self.place.offset:
            theirs = theirs.astype(np.float64) + self.place.offset
        target = tensor[self._index]
        if isinstance(self.outputs, slice) and target.flags.c_contiguous:
            _copy(theirs, target.reshape(theirs.shape))
        else:
            tensor[self._index] = _contiguous(theirs).reshape(target.shape)


_Part = tuple[str, Place, Sizes]  # a weight's name, its place, and its sizes without the experts


def _outputs(parts: list[_Part]) -> Iterator[tuple[slice | np.ndarray, int]]:
    """Yields where the outputs of each weight lie in their shared tensor, and how many it has."""
    shapes = [[sizes[axis] for axis in _output_axes(place, sizes)] for _, place, sizes in parts]
    total, first = sum(map(math.prod, shapes)), 0
    for (_, place, _), shape in zip(parts, shapes, strict=True):
        turns = shape[0] if place.interleaves else 1
        some = slice(first, first := first + math.prod(shape) // turns)
        if turns == 1 and place.order is None:
            yield some, total
        else:
            found = np.arange(total).reshape(turns, -1)[:, some].reshape(shape)
            yield (found if place.order is None else found[..., [*place.order]]).ravel(), total


def _in_tensor(tensor: str, parts: list[_Part], experts: int | None) -> Iterator[Piece]:
    parts = sorted(parts, key=lambda part: part[1].part)
    assert len({place.part for _, place, _ in parts}) == len(parts), f"two weights are {tensor}"
    for (weight, place, sizes), (outputs, total) in zip(parts, _outputs(parts), strict=True):
        shape: Sizes = (total,)
        if place.inputs:
            inputs = math.prod(sizes[axis] for axis in place.inputs)
            shape = (inputs, total) if place.has_inputs_first else (total, inputs)
        if experts and place.stacks_experts:
            shape = (experts, *shape)
        for expert in list[int | None](range(experts or 0)) or [None]:
            name = tensor.replace(EXPERT, str(expert))
            yield Piece(weight, expert, sizes, place, name, shape, outputs)


def weight_name(layer: int | None, name: str) -> str:
    return name if layer is None else f"{layer}.{name}"


def pieces_of(
    decoder: Decoder, family: Family, places: Mapping[str, Place] | None = None
) -> list[Piece]:
    """Returns the pieces of each weight that has a place in the family, or else in `places`."""
    tables = {
        layer: family.places_in(decoder, layer) if places is None else places
        for layer in (None, *range(decoder.values.NUM_LAYERS))
    }
    tensors: dict[tuple[str, int | None], list[_Part]] = {}
    for (layer, name), sizes in decoder.weights.items():
        if name in family.lacks or (place := tables[layer].get(name)) is None:
            continue
        tensor = place.tensor if layer is None else f"{family.layers}.{layer}.{place.tensor}"
        if name == SOFTMAX and not decoder.values.SEPARATE_EMBEDDING:
            tensor = tables[layer][EMBEDDING].tensor
        experts, own = (sizes[0], sizes[1:]) if _has_experts(place) else (None, sizes)
        tensors.setdefault((tensor, experts), []).append((weight_name(layer, name), place, own))
    return [
        piece
        for (tensor, experts), parts in tensors.items()
        for piece in _in_tensor(tensor, parts, experts)
    ]


def loaded_pieces(decoder: Decoder, family: Family) -> list[Piece]:
    """Returns the pieces as transformers 5 holds them in memory, whichever way they were saved."""
    others = pieces_of(decoder, family, family.other_places)
    moved = {piece.weight for piece in others}
    return [piece for piece in pieces_of(decoder, family) if piece.weight not in moved] + others
