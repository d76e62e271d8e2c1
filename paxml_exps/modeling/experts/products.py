"""Grouped matrix products: each run of consecutive rows meets a matrix of its own.

`jax.lax.ragged_dot` serves only on a CPU. On a GPU, XLA may multiply every row with every matrix.
JAX 0.10.2 has an option for a Triton kernel, but its wheel lacks it, and JAX 0.12.1 has neither.
"""

import contextlib
import enum
import functools
import math
from collections.abc import Callable

import jax
from jax import numpy as jnp

from paxml_exps.errors import InputError
from paxml_exps.modeling import target_chip
from paxml_exps.modeling.flash import TPU_LANES, padded
from paxml_exps.modeling.kinds.lora import Adapted

_TPU_TILE_ROWS = 512
_TPU_TILE_BYTES = 2048  # of a tile's row. The kernel's buffers then take 12 of 16 MiB of VMEM
# Megablox assigns tiles to groups by a float32 histogram, which miscounts 5,000 of them.
_TPU_MOST_TILES = 2048
_LOOP_TILE_ROWS = 16, 4096  # the fewest and the most

_Operands = tuple[jax.Array, jax.Array, jax.Array]
_Tiling = Callable[[int, int, int], tuple[int, int, int]]


class Kernel(enum.Enum):
    MEGABLOX = "megablox"
    MEGABLOX_INTERPRETED = "megablox_interpreted"  # the TPU's kernel on any device, slowly
    TILE_LOOP = "tile_loop"  # plain products, each of some rows with their one matrix
    RAGGED_DOT = "ragged_dot"


def choose_kernel() -> Kernel:
    kernels = {"tpu": Kernel.MEGABLOX, "cpu": Kernel.RAGGED_DOT}
    return kernels.get(target_chip.current().platform, Kernel.TILE_LOOP)


def _power_of_two(near: float, least: int, most: int) -> int:
    return 2 ** int(math.log2(min(max(near, least), most)))


@functools.cache  # JAX traces the kernel anew for each function that it has not seen
def _tiling(rows: int, columns: int) -> _Tiling:
    """Cuts both sides of a matrix into the fewest even tiles, anew for each of the gradients."""

    def side(size: int) -> int:
        return TPU_LANES * math.ceil(size / math.ceil(size / columns) / TPU_LANES)

    return lambda _, inner, outer: (rows, side(inner), side(outer))


def _precision_for(rows: jax.Array) -> contextlib.AbstractContextManager[object]:
    """A TPU's kernel refuses bfloat16 operands at the precision that ALLOW_TF32=False sets."""
    is_short = rows.dtype == jnp.bfloat16
    return jax.default_matmul_precision("bfloat16") if is_short else contextlib.nullcontext()


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _gmm(
    tiling: _Tiling, interpret: bool, rows: jax.Array, matrices: jax.Array, sizes: jax.Array
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm  # slow to import

    with _precision_for(rows):
        return gmm(rows, matrices, sizes, rows.dtype, tiling, interpret=interpret)


def _gmm_back(
    tiling: _Tiling, interpret: bool, operands: _Operands, gradient: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm

    rows, matrices, sizes = operands
    same = sizes, rows.dtype, tiling
    with _precision_for(rows):
        of_rows = gmm(gradient, matrices, *same, transpose_rhs=True, interpret=interpret)
        return of_rows, tgmm(rows.T, gradient, *same, interpret=interpret), None


_gmm.defvjp(lambda *arguments: (_gmm(*arguments), arguments[2:]), _gmm_back)


def _megablox(rows: jax.Array, matrices: jax.Array, sizes: jax.Array, interpret: bool) -> jax.Array:
    native = jnp.dtype(jnp.float32 if rows.dtype == jnp.float16 else rows.dtype)
    # A tile that two groups share is computed twice, so small groups get small tiles.
    groups = min(len(matrices), _TPU_MOST_TILES // 2)
    tile = _power_of_two(len(rows) / groups, TPU_LANES, _TPU_TILE_ROWS)
    if len(rows) > tile * _TPU_MOST_TILES:
        raise InputError(
            f"A device's experts would get {len(rows):,} rows at once, and the TPU's kernel takes "
            f"{tile * _TPU_MOST_TILES:,}. Lower PERCORE_BATCH_SIZE and raise "
            "GRADIENT_ACCUMULATION_STEPS, or give the mesh a sequence axis."
        )
    outputs = _gmm(
        _tiling(tile, _TPU_TILE_BYTES // native.itemsize),
        interpret,
        padded(padded(rows.astype(native), 0, tile), 1, TPU_LANES),
        padded(padded(matrices.astype(native), 1, TPU_LANES), 2, TPU_LANES),
        sizes,
    )
    return outputs[: len(rows), : matrices.shape[2]].astype(rows.dtype)


def _over_tiles(
    visit: Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array],
    result: jax.Array,
    length: int,
    sizes: jax.Array,
) -> jax.Array:
    """Calls `visit(result, group, start, is_own)` for tiles of rows that cover each group.

    `is_own` has a row for each of the tile's, and says whether this visit is to work on it.
    """
    tile = min(length, _power_of_two(length / len(sizes) / 2, *_LOOP_TILE_ROWS))
    tiles, ends = -(-sizes // tile), jnp.cumsum(sizes)
    last_turns = jnp.cumsum(tiles)

    def turn(number: jax.Array, result: jax.Array) -> jax.Array:
        group = (last_turns <= number).sum()
        first = (ends - sizes)[group] + tile * (number - (last_turns - tiles)[group])
        start = jnp.minimum(first, length - tile)
        places = start + jnp.arange(tile)[:, None]
        return visit(result, group, start, (places >= first) & (places < ends[group]))

    return jax.lax.fori_loop(0, last_turns[-1], turn, result)


def _tile(array: jax.Array, start: jax.Array, is_own: jax.Array) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(array, start, len(is_own))


@functools.partial(jax.jit, static_argnums=0)
def _rows_by_tiles(
    equation: str, rows: jax.Array, matrices: jax.Array, sizes: jax.Array
) -> jax.Array:
    def visit(result: jax.Array, group: jax.Array, start: jax.Array, own: jax.Array) -> jax.Array:
        product = jnp.einsum(equation, _tile(rows, start, own), matrices[group])
        merged = jnp.where(own, product, _tile(result, start, own))
        return jax.lax.dynamic_update_slice_in_dim(result, merged, start, 0)

    zeros = jnp.zeros_like(jax.eval_shape(lambda: jnp.einsum(equation, rows, matrices[0])))
    return _over_tiles(visit, zeros, len(rows), sizes)


@jax.custom_vjp
def _tile_loop(rows: jax.Array, matrices: jax.Array, sizes: jax.Array) -> jax.Array:
    return _rows_by_tiles("ri,io->ro", rows, matrices, sizes)


def _tile_loop_back(operands: _Operands, gradient: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    rows, matrices, sizes = operands

    def visit(result: jax.Array, group: jax.Array, start: jax.Array, own: jax.Array) -> jax.Array:
        left, right = (jnp.where(own, _tile(array, start, own), 0) for array in (rows, gradient))
        product = jnp.einsum("ri,ro->io", left, right, preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(result, result[group] + product, group, 0)

    of_matrices = _over_tiles(visit, jnp.zeros(matrices.shape, jnp.float32), len(rows), sizes)
    of_rows = _rows_by_tiles("ro,io->ri", gradient, matrices, sizes)
    return of_rows, of_matrices.astype(matrices.dtype), None


_tile_loop.defvjp(lambda *operands: (_tile_loop(*operands), operands), _tile_loop_back)


def grouped_product(
    rows: jax.Array, matrices: jax.Array | Adapted, sizes: jax.Array, kernel: Kernel
) -> jax.Array:
    """The first `sizes[0]` rows times the first matrix, and so on.

    Rows beyond the last group are undefined in the result, and also in the gradient.
    """
    if isinstance(matrices, Adapted):
        times = functools.partial(grouped_product, sizes=sizes, kernel=kernel)
        return times(rows, matrices.base) + times(times(rows, matrices.rows), matrices.columns)
    if kernel is Kernel.RAGGED_DOT:
        return jax.lax.ragged_dot(rows, matrices, sizes)
    if kernel is Kernel.TILE_LOOP:
        return _tile_loop(rows, matrices, sizes)
    return _megablox(rows, matrices, sizes, interpret=kernel is Kernel.MEGABLOX_INTERPRETED)
