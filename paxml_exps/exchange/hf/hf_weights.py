"""Between our weights and transformers' tensors, each of which is made when it is asked for.

Weights have the names that `Shape` gives them, after the layer's number if they have one.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from paxml_exps.errors import InputError
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.families import FAMILIES
from paxml_exps.exchange.hf.mapping.family import Family
from paxml_exps.exchange.hf.mapping.pieces import Piece, Tensor, pieces_of, weight_name
from paxml_exps.exchange.hf.mapping.places import EMBEDDING, SOFTMAX

_FINAL_SCALE = "final_ln.scale"


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def _by_weight(pieces: Iterable[Piece]) -> dict[str, list[Piece]]:
    found: dict[str, list[Piece]] = {}
    for piece in pieces:
        found.setdefault(piece.weight, []).append(piece)
    return found


def _sizes(decoder: Decoder) -> dict[str, tuple[int, ...]]:
    return {weight_name(*key): sizes for key, sizes in decoder.weights.items()}


def lacked(decoder: Decoder, kind: str) -> dict[str, str]:
    """Returns the weights that this family takes to be zeros, with what a message calls each."""
    lacks = FAMILIES[kind].lacks
    return {weight_name(i, name): lacks[name] for i, name in decoder.weights if name in lacks}


class ToPax(Mapping[str, np.ndarray]):
    """Makes each weight when it is asked for, from tensors that need not have been read yet.

    Raises InputError unless the tensors are just those that the config describes.
    """

    def __init__(
        self, decoder: Decoder, kind: str, tensors: Mapping[str, Tensor], source: str
    ) -> None:
        family, self._source, self._tensors = FAMILIES[kind], source, tensors
        self._sizes = _sizes(decoder)
        self._saved: dict[str, str] = {}  # the name in the files, by the full name
        for name in family.wanted(list(tensors), decoder, source):
            if (first := self._saved.setdefault(family.full_name(name), name)) != name:
                raise self._twice(first, name)
        self._pieces = _by_weight(pieces_of(decoder, family))
        if odd := sorted(self._sizes.keys() - self._pieces.keys() - lacked(decoder, kind).keys()):
            raise InputError(f"These weights have no counterpart in {kind}: {listed(odd)}.")
        self._take_where_saved(_by_weight(pieces_of(decoder, family, family.other_places)))
        if not decoder.values.SEPARATE_EMBEDDING:
            self._drop_head(family.places[SOFTMAX].tensor, family.places[EMBEDDING].tensor)
        pieces = [piece for each in self._pieces.values() for piece in each]
        self._require({piece.tensor: piece.tensor_shape for piece in pieces})
        buffers = {piece.weight for piece in pieces if piece.place.is_buffer}
        self.params = sum(math.prod(s) for name, s in self._sizes.items() if name not in buffers)
        self.parameter_tensors = {self._saved[p.tensor] for p in pieces if not p.place.is_buffer}

    def _twice(self, first: str, second: str) -> InputError:
        return InputError(
            f"{self._source} has one weight under two names, {first} and {second}. Save the "
            "model again with only the one that you mean."
        )

    def _take_where_saved(self, others: Mapping[str, list[Piece]]) -> None:
        for weight, pieces in others.items():
            usual, other = self._pieces[weight][0].tensor, pieces[0].tensor
            if other != usual and other in self._saved:
                if usual in self._saved:
                    raise self._twice(self._saved[usual], self._saved[other])
                self._pieces[weight] = pieces

    def _drop_head(self, head: str, table: str) -> None:
        if head not in self._saved:
            return
        head = self._saved.pop(head)
        table = self._saved.setdefault(table, head)
        if not np.array_equal(np.asarray(self._tensors[head]), np.asarray(self._tensors[table])):
            raise InputError(
                f"{self._source} has tie_word_embeddings, but {head} differs from {table}. Set it "
                "to false in config.json."
            )

    def _require(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        saved, source = self._saved, self._source
        if absent := [name for name in shapes if name not in saved]:
            raise InputError(f"{source} lacks {listed(absent)}. Get the whole model again.")
        if extra := sorted(saved[name] for name in saved.keys() - shapes.keys()):
            raise InputError(
                f"{source} has tensors that its config.json does not describe, and that would be "
                f"lost: {listed(extra)}. Save it as a plain causal language model."
            )
        for name, shape in shapes.items():
            if (found := self._tensors[saved[name]].shape) != shape:
                raise InputError(
                    f"{saved[name]} of {source} has the shape {list(found)}, but its config.json "
                    f"gives {list(shape)}. Use the config.json that was saved with it."
                )

    def _read(self, piece: Piece) -> np.ndarray:
        name = self._saved[piece.tensor]
        if not np.isfinite(found := piece.taken_from(self._tensors[name])).all():
            raise InputError(f"{name} of {self._source} is not finite. Get the model again.")
        return found

    def __getitem__(self, name: str) -> np.ndarray:
        pieces = self._pieces.get(name, [])
        if pieces and pieces[0].expert is None:
            return self._read(pieces[0])
        weight = np.zeros(self._sizes[name], np.float32)
        for piece in pieces:
            weight[piece.expert] = self._read(piece)
        return weight

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)


class FromPax:
    """Makes each tensor, in float32, when it is asked for.

    `shapes` lists them in the order of the weights. Raises InputError for one that has no place.
    """

    def __init__(
        self,
        decoder: Decoder,
        kind: str,
        weights: Mapping[str, np.ndarray],
        layout: Callable[[Decoder, Family], list[Piece]] = pieces_of,
    ) -> None:
        self._decoder, self._family = decoder, (family := FAMILIES[kind])
        self._weight = functools.lru_cache(1)(weights.__getitem__)
        padded = decoder.changed({name: family.fixed[name] for name in family.pads})
        self._zeros = _sizes(padded).keys() - _sizes(decoder).keys()
        self.pieces: dict[str, list[Piece]] = {}
        for piece in (pieces := layout(padded, family)):
            self.pieces.setdefault(piece.tensor, []).append(piece)
        places = {name: place for place, name in enumerate(weights)}
        used = ({piece.weight for piece in pieces} - self._zeros) | lacked(decoder, kind).keys()
        if odd := sorted(used ^ places.keys()):
            raise InputError(f"These weights have no counterpart in {kind}: {listed(odd)}.")
        order = sorted(
            self.pieces, key=lambda name: min(places.get(p.weight, 0) for p in self.pieces[name])
        )
        self.shapes = {name: self.pieces[name][0].tensor_shape for name in order}
        self.buffers = {piece.tensor for piece in pieces if piece.place.is_buffer}
        self.params = sum(math.prod(s) for n, s in self.shapes.items() if n not in self.buffers)

    def tensor(self, name: str) -> np.ndarray:
        """If only one side scales its embedding, the factor is folded into the weights."""
        a, tensor = self._decoder.values, np.zeros(self.shapes[name], np.float32)
        power = bool(a.SCALE_EMBEDDING) - bool(self._family.fixed.get("SCALE_EMBEDDING"))
        factor, is_tied = a.MODEL_DIMS ** (power / 2), not a.SEPARATE_EMBEDDING
        for piece in self.pieces[name]:
            if piece.weight in self._zeros:
                continue
            weight = self._weight(piece.weight)
            if power and is_tied and piece.weight == _FINAL_SCALE:  # takes it out of the logits
                weight = (1 + weight.astype(np.float64)) / factor - 1
            if piece.place.is_lifted:
                weight = weight - min(weight.min(), 0)
            piece.put_into(tensor, weight)
            if power and piece.weight == (SOFTMAX if is_tied else EMBEDDING):
                tensor *= factor
        return tensor
