"""The tensors that PEFT can adapt, and the way between its two factors and ours.

PEFT adds B @ A to a matrix of outputs by inputs. Here every factor has a first axis of experts,
whose size is 1 unless a tensor stacks them, and our columns are flattened.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from paxml_exps.exchange.hf.mapping.pieces import Piece


class Pair(NamedTuple):
    a: np.ndarray  # experts, rank, inputs
    b: np.ndarray  # experts, outputs, rank

    @classmethod
    def unpacked(cls, a: np.ndarray, b: np.ndarray, experts: int) -> "Pair":
        """In PEFT's tensors, A has one expert after the other, and in B the experts take turns."""
        return cls(
            a.reshape(experts, -1, a.shape[1]), b.reshape(len(b), -1, experts).transpose(2, 0, 1)
        )

    def packed(self) -> tuple[np.ndarray, np.ndarray]:
        a, b = self
        return a.reshape(-1, a.shape[2]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)

    @classmethod
    def of_ours(cls, piece: Piece, rows: np.ndarray, columns: np.ndarray) -> "Pair":
        rows = rows.reshape(-1, *rows.shape[-2:])
        columns = columns.reshape(len(rows), rows.shape[2], -1)
        if piece.place.inputs == (0,):
            return cls(rows.swapaxes(1, 2), columns.swapaxes(1, 2))
        return cls(columns, rows)

    def as_ours(self, piece: Piece) -> tuple[np.ndarray, np.ndarray]:
        """Returns the factors of the rows and of the columns."""
        if piece.place.inputs == (0,):
            return self.a.swapaxes(1, 2), self.b.swapaxes(1, 2)
        return self.b, self.a

    @property
    def rank(self) -> int:
        return int(self.a.shape[1])

    def only(self, kept: np.ndarray | np.bool_) -> "Pair":
        return Pair(self.a[:, kept], self.b[:, :, kept])


def module_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def layer_of(weight: str) -> tuple[int | None, str]:
    """Returns a weight's layer, if it has one, and its name within that."""
    first, _, rest = weight.partition(".")
    return (int(first), rest) if first.isdigit() else (None, weight)


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """A tensor that holds matrices. `parts` has one piece for each of our weights in it."""

    tensor: str
    parts: tuple[Piece, ...]

    @property
    def module(self) -> str:
        return module_of(self.tensor)

    @property
    def layer(self) -> int | None:
        return layer_of(self.parts[0].weight)[0]

    @property
    def is_linear(self) -> bool:
        """Routers and experts are no linear modules in transformers 5, but bare parameters."""
        return self.parts[0].weight.endswith(".w")

    @property
    def is_table(self) -> bool:
        return self.parts[0].weight.endswith(".emb_var")

    @property
    def is_stacked(self) -> bool:
        return self.parts[0].place.stacks_experts

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The numbers of its experts, outputs and inputs."""
        experts, first, second = (1, *self.parts[0].tensor_shape)[-3:]
        is_turned = self.parts[0].place.has_inputs_first
        return (experts, second, first) if is_turned else (experts, first, second)

    def split(self, pair: Pair) -> list[Pair]:
        """Each part gets all of A, but for the rows that only other parts' outputs use."""
        is_unused = ~pair.b.any((0, 1))
        own = (Pair(pair.a, pair.b[:, piece.outputs]) for piece in self.parts)
        return [each.only(each.b.any((0, 1)) | is_unused) for each in own]

    def joined(self, pairs: Sequence[tuple[Piece, Pair]]) -> Pair:
        """The parts' A are stacked, and each part's outputs meet only its own rows of that."""
        experts, outputs, _ = self.sizes
        blocks = [np.zeros((experts, outputs, pair.rank), np.float32) for _, pair in pairs]
        for block, (piece, pair) in zip(blocks, pairs, strict=True):
            block[:, piece.outputs] = pair.b
        return Pair(np.concatenate([pair.a for _, pair in pairs], 1), np.concatenate(blocks, 2))


def targets_among(pieces: Iterable[Piece]) -> list[Target]:
    parts: dict[str, dict[str, Piece]] = {}
    for piece in pieces:
        if piece.place.inputs:
            parts.setdefault(piece.tensor, {}).setdefault(piece.weight, piece)
    return [Target(tensor, tuple(own.values())) for tensor, own in parts.items()]


def wrappers(adapted: Iterable[Target]) -> dict[Target, str]:
    """Returns the path that each one's factors are saved under.

    PEFT wraps a module once for each of its adapted parameters, and the first ends up innermost.
    """
    paths, inner = dict[Target, str](), dict[str, str]()
    for target in reversed(list(adapted)):
        paths[target] = inner.get(target.module, target.module)
        inner[target.module] = f"{paths[target]}.base_layer"
    return paths
