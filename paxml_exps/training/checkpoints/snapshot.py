"""The pieces of arrays that one host holds, in its own memory."""

import dataclasses
import types
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from praxis import py_utils

from paxml_exps.training import hosts

Shape = tuple[int, ...]


def corner(index: Sequence[slice]) -> Shape:
    return tuple(part.start or 0 for part in index)


def within(piece: np.ndarray, start: Shape, limits: Shape) -> np.ndarray:
    """Returns a view of the part of a piece at `start` that lies inside an array of that shape."""
    sizes = (max(limit - first, 0) for limit, first in zip(limits, start, strict=True))
    region: tuple[slice | types.EllipsisType, ...] = (*map(slice, sizes), ...)
    return piece[region]


@dataclasses.dataclass
class HostArray:
    name: str
    dtype: np.dtype
    shape: Shape
    unpadded: Shape
    piece_shape: Shape
    pieces: dict[Shape, np.ndarray]  # by where each starts
    own: set[Shape]  # those that no host before this one has too

    def own_values(self) -> Iterator[np.ndarray]:
        for start in self.own:
            yield within(self.pieces[start], start, self.unpadded)


def copy_to_host(
    names: Sequence[str],
    leaves: Sequence[jax.Array],
    unpadded: Sequence[jax.ShapeDtypeStruct],
    *,
    is_pmap: bool,
) -> list[HostArray]:
    """Copies each piece to one host only. The devices are free for the next step afterwards."""
    if is_pmap:
        leaves = py_utils.maybe_unreplicate_for_fully_replicated(list(leaves))

    def own_pieces(leaf: jax.Array) -> dict[Shape, jax.Array]:
        if is_pmap or not isinstance(leaf, jax.Array):
            return {(0,) * leaf.ndim: leaf} if hosts.is_first() else {}
        return {corner(s.index): s.data for s in leaf.addressable_shards if s.replica_id == 0}

    on_devices = [own_pieces(leaf) for leaf in leaves]
    for piece in jax.tree.leaves(on_devices):
        if isinstance(piece, jax.Array):
            piece.copy_to_host_async()
    # On a CPU, NumPy would share the memory that the next step writes to.
    copy = np.array if jax.default_backend() == "cpu" else np.asarray
    return [
        HostArray(
            name,
            np.dtype(leaf.dtype),
            leaf.shape,
            tuple(plain.shape),
            leaf.sharding.shard_shape(leaf.shape) if isinstance(leaf, jax.Array) else leaf.shape,
            {start: copy(piece) for start, piece in pieces.items()},
            set(pieces),
        )
        for name, leaf, plain, pieces in zip(names, leaves, unpadded, on_devices, strict=True)
    ]
