"""Causal attention that never holds all its logits. This module imports only JAX.

Queries are [batch, length, heads, width], and already scaled. Keys and values may have fewer heads,
each of which serves a run of consecutive query heads. A token sees the earlier ones of its segment.
"""

import enum
import functools
import math
from typing import Any

import jax
from jax import numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, PartitionSpec

Axes = str | tuple[str, ...] | None

_SAVED_AS = "context"  # the name that Praxis's checkpoint policies know attention's output by
_TPU_LANES = 128
_SPLASH_BLOCKS = (512, 256, _TPU_LANES)
_QUERY_BLOCK = 256


class Kernel(enum.Enum):
    SPLASH = "splash"
    SPLASH_INTERPRETED = "splash_interpreted"  # the TPU's kernel on any device, slowly
    CUDNN = "cudnn"
    BLOCKWISE = "blockwise"  # plain JAX, a block of queries at a time


def choose_kernel(device: Any, query: jax.Array, *, cap: float | None, in_vmap: bool) -> Kernel:
    """The best kernel on the device that the program is compiled for, attached or not."""
    if device.platform == "tpu":
        return Kernel.SPLASH
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version
    if not is_cuda or cap or in_vmap:  # JAX cannot batch cuDNN's mask
        return Kernel.BLOCKWISE
    generation, width = float(device.compute_capability), query.shape[-1]
    fits = generation >= 8 and width % 8 == 0 and width <= (256 if generation >= 9 else 128)
    is_half = query.dtype in (jnp.bfloat16, jnp.float16)
    return Kernel.CUDNN if fits and is_half else Kernel.BLOCKWISE


def _padded(array: jax.Array, axis: int, multiple: int) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths) if widths[axis][1] else array


def _splash(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array,
    *,
    cap: float | None,
    interpret: bool = False,
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import

    (_, length, heads, _), dtype = query.shape, query.dtype
    segments = _padded(segments, 1, _TPU_LANES)  # no token sees what comes after it
    padded = segments.shape[1]
    block = next(size for size in _SPLASH_BLOCKS if padded % size == 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((padded, padded))] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            block_q_dq=block,
            block_kv_dq=block,
        ),
        attn_logits_soft_cap=cap,
        residual_checkpoint_name=_SAVED_AS,
        interpret=interpret,
    )
    native = jnp.float32 if dtype == jnp.float16 else dtype
    operands = (
        _padded(array, 1, _TPU_LANES).swapaxes(1, 2).astype(native) for array in (query, key, value)
    )
    output = jax.vmap(kernel)(*operands, splash.SegmentIds(segments, segments))
    return output.swapaxes(1, 2)[:, :length].astype(dtype)


def _cudnn(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array, *, cap: float | None
) -> jax.Array:
    """Its packed layout needs a bound on the number of segments, so they go in as a mask."""
    if cap:
        raise ValueError("cuDNN's attention has no logit cap.")
    length = query.shape[1]
    query, key, value, segments = (_padded(x, 1, 8) for x in (query, key, value, segments))
    together = segments[:, None, :, None] == segments[:, None, None, :]
    output = jax.nn.dot_product_attention(
        query, key, value, mask=together, scale=1.0, is_causal=True, implementation="cudnn"
    )
    return checkpoint_name(output[:, :length], _SAVED_AS)


def _blockwise(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array, *, cap: float | None
) -> jax.Array:
    batch, length, heads, width = query.shape
    size = min(_QUERY_BLOCK, length)

    def in_blocks(array: jax.Array) -> jax.Array:
        return _padded(array, 1, size).reshape(batch, -1, size, *array.shape[2:]).swapaxes(0, 1)

    def attend(block: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        queries, own_segments, start = block
        logits = jnp.einsum("btkgh,bskh->bkgts", queries, key, preferred_element_type=jnp.float32)
        if cap:
            logits = cap * jnp.tanh(logits / cap)
        is_earlier = jnp.arange(length) <= start + jnp.arange(size)[:, None]
        visible = is_earlier & (own_segments[:, :, None] == segments[:, None, :])
        logits = jnp.where(visible[:, None, None], logits, jnp.finfo(jnp.float32).min / 2)
        return jnp.einsum("bkgts,bskh->btkgh", jax.nn.softmax(logits).astype(value.dtype), value)

    grouped = query.reshape(batch, length, key.shape[2], -1, width)
    blocks = (in_blocks(grouped), in_blocks(segments), jnp.arange(0, length, size))
    output = jax.lax.map(jax.checkpoint(attend), blocks).swapaxes(0, 1)
    return checkpoint_name(output.reshape(batch, -1, heads, width)[:, :length], _SAVED_AS)


_KERNELS: dict[Kernel, Any] = {
    Kernel.SPLASH: _splash,
    Kernel.SPLASH_INTERPRETED: functools.partial(_splash, interpret=True),
    Kernel.CUDNN: _cudnn,
    Kernel.BLOCKWISE: _blockwise,
}


def shard_count(mesh: Mesh, axes: Axes) -> int:
    names = (axes,) if isinstance(axes, str) else axes or ()
    return math.prod(mesh.shape[name] for name in names)


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array,
    *,
    kernel: Kernel,
    cap: float | None = None,
    mesh: Mesh | None = None,
    batch_axes: Axes = None,
    head_axes: Axes = None,
) -> jax.Array:
    """Each device of `mesh` runs `kernel` on its own sequences and heads.

    `segments` is [batch, length] of ids. Logits become `cap * tanh(logits / cap)`.
    """
    batch, _, heads, _ = query.shape
    key_heads = key.shape[2]
    if heads % key_heads:
        raise ValueError(f"{key_heads} key-value heads do not divide {heads} query heads.")
    run = functools.partial(_KERNELS[kernel], cap=cap)
    segments = segments.astype(jnp.int32)
    if mesh is None:
        return run(query, key, value, segments)

    # Every device needs whole groups of heads, and an equal share: repeat and pad as need be.
    rows, columns = shard_count(mesh, batch_axes), shard_count(mesh, head_axes)
    copies = (heads if heads % columns else math.lcm(key_heads, columns)) // key_heads
    if copies > 1:
        key, value = (jnp.repeat(array, copies, axis=2) for array in (key, value))
    operands = (_padded(_padded(array, 0, rows), 2, columns) for array in (query, key, value))
    spec = PartitionSpec(batch_axes, None, head_axes, None)
    sharded = jax.shard_map(
        run,
        mesh=mesh,
        in_specs=(spec, spec, spec, PartitionSpec(batch_axes, None)),
        out_specs=spec,
        check_vma=False,  # kernels do not declare it
    )
    return sharded(*operands, _padded(segments, 0, rows))[:batch, :, :heads]
