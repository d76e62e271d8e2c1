"""Checksums of a train state, taken where it lies.

TensorStore reads a missing chunk as zeros without a word, so only the values tell that a checkpoint
is whole. A sum of bit patterns is the same on any mesh, and costs one pass over the state.
"""

import dataclasses
import hashlib
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from praxis import py_utils


@dataclasses.dataclass(frozen=True)
class Checksum:
    digest: str
    is_finite: bool


def _sums(xp: Any, leaves: list[Any], shapes: list[tuple[int, ...]]) -> tuple[Any, Any]:
    sums, finite = [xp.uint32(0)], [xp.bool_(True)]
    for padded, shape in zip(leaves, shapes, strict=True):
        leaf = xp.asarray(padded[tuple(map(slice, shape))])
        bits = leaf.view(f"uint{8 * leaf.dtype.itemsize}")
        sums.append(bits.astype(xp.uint32).sum(dtype=xp.uint32))
        finite.append(xp.isfinite(leaf).all())
    return xp.stack(sums), xp.stack(finite).all()


_sums_on_devices = jax.jit(lambda leaves, shapes: _sums(jnp, leaves, shapes), static_argnums=1)


def checksum(tree: Any, unpadded: Any, *, is_pmap: bool = False) -> Checksum:
    """`unpadded` has the shapes of `tree` without the padding that a mesh adds."""
    leaves, shapes = jax.tree.leaves(tree), [x.shape for x in jax.tree.leaves(unpadded)]
    if is_pmap:
        leaves = py_utils.maybe_unreplicate_for_fully_replicated(leaves)
    if is_pmap or (jax.default_backend() == "cpu" and jax.process_count() == 1):
        sums, finite = _sums(np, [np.asarray(leaf) for leaf in leaves], shapes)  # no compilation
    else:
        results = _sums_on_devices(leaves, tuple(shapes))
        sums, finite = (np.asarray(x.addressable_data(0)) for x in results)
    return Checksum(hashlib.sha256(np.sort(sums).tobytes()).hexdigest()[:16], bool(finite))
