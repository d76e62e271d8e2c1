"""Causal attention that never holds all its logits. It needs only JAX and NumPy, and not Pax.

Queries are [batch, length, heads, width], and already scaled. Keys and values may have fewer heads,
each of which serves a run of consecutive query heads. Values may have a width of their own. A
token sees the earlier ones of its segment.
"""

import dataclasses
import enum
import math
from collections.abc import Callable

import jax
import numpy as np
from jax import numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxml_exps.modeling.flash.common import SAVED_AS, balanced_order
from paxml_exps.modeling.flash.products import product
from paxml_exps.modeling.target_chip import TargetChip

Axes = str | tuple[str, ...] | None

TPU_LANES = 128
_QUERY_BLOCK = 256
_QUERY_RUNS = 4  # each is compiled by itself. Four leave 5/8 of the logits, where half are visible


class Kernel(enum.Enum):
    SPLASH = "splash"
    SPLASH_INTERPRETED = "splash_interpreted"  # the TPU's kernel on any device, slowly
    CUDNN = "cudnn"
    BLOCKWISE = "blockwise"  # plain JAX, a block of queries at a time


def choose_kernel(
    chip: TargetChip, query: jax.Array, *, cap: float | None, in_vmap: bool
) -> Kernel:
    """The best kernel on the chip that the program is compiled for, attached or not."""
    if chip.platform == "tpu":
        return Kernel.SPLASH
    if not chip.compute_capability or cap or in_vmap:  # JAX cannot batch cuDNN's mask
        return Kernel.BLOCKWISE
    generation, width = chip.compute_capability, query.shape[-1]
    fits = generation >= 8 and width % 8 == 0 and width <= (256 if generation >= 9 else 128)
    is_half = query.dtype in (jnp.bfloat16, jnp.float16)
    return Kernel.CUDNN if fits and is_half else Kernel.BLOCKWISE


def padded(array: jax.Array, axis: int, multiple: int) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths) if widths[axis][1] else array


def equally_wide(*arrays: jax.Array) -> list[jax.Array]:
    """Pads heads with zeros, for an attention that takes only one width."""
    return [padded(array, -1, max(each.shape[-1] for each in arrays)) for array in arrays]


@dataclasses.dataclass(frozen=True)
class _Sight:
    """Who sees whom, on one device. It has all the keys, and perhaps only some queries."""

    cap: float | None
    window: int | None
    places: jax.Array  # of its queries in the sequence
    segments: jax.Array  # of the whole sequence
    splash: object  # the TPU's kernel, with this device's part of its mask
    extra_logits: jax.Array | None  # of its heads


def _splash_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype == jnp.float16 else dtype


def _splash(query: jax.Array, key: jax.Array, value: jax.Array, sight: _Sight) -> jax.Array:
    from paxml_exps.modeling.flash import splash as tpu

    native = _splash_dtype(query.dtype)
    operands = tuple(array.swapaxes(1, 2).astype(native) for array in (query, key, value))
    if sight.extra_logits is not None:
        operands += (sight.extra_logits.astype(native),)
    is_whole = query.shape[1] == key.shape[1]
    own = sight.segments if is_whole else sight.segments[:, sight.places]
    output = tpu.attend(sight.splash, operands, tpu.pallas.SegmentIds(own, sight.segments))
    return output.swapaxes(1, 2).astype(query.dtype)


def _cudnn(query: jax.Array, key: jax.Array, value: jax.Array, sight: _Sight) -> jax.Array:
    """Its packed layout needs a bound on the number of segments, so they go in as a mask."""
    if sight.cap:
        raise ValueError("cuDNN's attention has no logit cap.")
    segments = sight.segments
    length, width = value.shape[1], value.shape[-1]
    query, key, value = equally_wide(query, key, value)
    query, key, value, segments = (padded(x, 1, 8) for x in (query, key, value, segments))
    together = segments[:, None, :, None] == segments[:, None, None, :]
    output = jax.nn.dot_product_attention(
        query, key, value, mask=together, scale=1.0, is_causal=True, implementation="cudnn"
    )
    return checkpoint_name(output[:, :length, :, :width], SAVED_AS)


def _in_blocks(
    query: jax.Array, key: jax.Array, value: jax.Array, sight: _Sight, keys: slice
) -> jax.Array:
    """Attends to the keys in this part of the sequence, with a block of queries at a time."""
    cap, reach, key_places = sight.cap, sight.window or key.shape[1], jnp.arange(key.shape[1])[keys]
    key, value, segments = (array[:, keys] for array in (key, value, sight.segments))
    batch, length, heads, width = query.shape
    size, key_heads = min(_QUERY_BLOCK, length), key.shape[2]
    key, value = key.transpose(0, 2, 3, 1), value.swapaxes(1, 2)
    given = sight.extra_logits
    extra = -jnp.inf if given is None else given.astype(jnp.float32).reshape(key_heads, -1, 1, 1)

    def split(array: jax.Array) -> jax.Array:
        return padded(array, 1, size).reshape(batch, -1, size, *array.shape[2:]).swapaxes(0, 1)

    def attend(block: tuple[jax.Array, ...]) -> jax.Array:
        queries, own_segments, places = block
        queries = queries.transpose(0, 2, 3, 1, 4)  # a group's heads become rows of one product
        rows = queries.shape[:-1]
        logits = product(queries.reshape(*rows[:2], -1, width), key).reshape(*rows, -1)
        if cap:
            logits = cap * jnp.tanh(logits / cap)
        back = places[0, :, None] - key_places
        visible = (back >= 0) & (back < reach) & (own_segments[:, :, None] == segments[:, None, :])
        logits = jnp.where(visible[:, None, None], logits, jnp.finfo(jnp.float32).min / 2)
        top = jax.lax.stop_gradient(jnp.maximum(logits.max(-1, keepdims=True), extra))
        weights = jnp.exp(logits - top).reshape(*rows[:2], -1, len(key_places))
        mass = weights.sum(-1).reshape(*rows, 1) + jnp.exp(extra - top)
        # Dividing the sums, and not their many weights, saves passes over the logits.
        sums = product(weights.astype(value.dtype), value).reshape(*rows, -1)
        return (sums / mass).astype(value.dtype).transpose(0, 3, 1, 2, 4)

    grouped = query.reshape(batch, length, key_heads, -1, width)
    arrays = grouped, jnp.take(sight.segments, sight.places, 1), jnp.tile(sight.places, (batch, 1))
    output = jax.lax.map(jax.checkpoint(attend), tuple(map(split, arrays))).swapaxes(0, 1)
    return output.reshape(batch, -1, heads, value.shape[-1])[:, :length]


def _blockwise(query: jax.Array, key: jax.Array, value: jax.Array, sight: _Sight) -> jax.Array:
    """Cuts the queries into a few runs, each of which skips the keys that none of it can see."""
    length = query.shape[1]
    if length < key.shape[1]:  # on a sequence axis, each device's queries have other places
        return checkpoint_name(_in_blocks(query, key, value, sight, slice(None)), SAVED_AS)
    unit = _QUERY_BLOCK if length > 2 * _QUERY_BLOCK else _QUERY_BLOCK // 2
    run, outputs = unit * math.ceil(length / unit / _QUERY_RUNS), []
    for start in range(0, length, run):
        own = slice(start, start + run)
        keys = slice(max(0, start + 1 - (sight.window or length)), start + run)
        of_run = dataclasses.replace(sight, places=sight.places[own])
        outputs.append(_in_blocks(query[:, own], key, value, of_run, keys))
    return checkpoint_name(jnp.concatenate(outputs, axis=1), SAVED_AS)


_KERNELS: dict[Kernel, Callable[[jax.Array, jax.Array, jax.Array, _Sight], jax.Array]] = {
    Kernel.SPLASH: _splash,
    Kernel.SPLASH_INTERPRETED: _splash,
    Kernel.CUDNN: _cudnn,
    Kernel.BLOCKWISE: _blockwise,
}


def shard_count(mesh: Mesh, axes: Axes) -> int:
    names = (axes,) if isinstance(axes, str) else axes or ()
    return math.prod(mesh.shape[name] for name in names)


def _swap_runs(array: jax.Array, axis: Axes, parts: int, *, back: bool = False) -> jax.Array:
    """Between each device's own two runs and those of `balanced_order`."""
    halves = []
    for half, run in enumerate(jnp.split(array, 2, axis=1)):
        ways = [
            (part, min(2 * part + half, 2 * parts - 1 - 2 * part - half)) for part in range(parts)
        ]
        halves.append(jax.lax.ppermute(run, axis, [(b, a) for a, b in ways] if back else ways))
    return jnp.concatenate(halves, axis=1)


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array,
    *,
    kernel: Kernel,
    cap: float | None = None,
    window: int | None = None,
    extra_logits: jax.Array | None = None,
    mesh: Mesh | None = None,
    batch_axes: Axes = None,
    head_axes: Axes = None,
    sequence_axis: Axes = None,
) -> jax.Array:
    """Each device of `mesh` runs `kernel` on its own sequences, heads and queries.

    `segments` is [batch, length] of ids. Logits become `cap * tanh(logits / cap)`. With a
    `window`, a token sees only so many tokens, itself among them. `extra_logits` has a logit for
    each head, which takes part in every softmax of that head, uncapped, and has no value.
    """
    batch, length, heads, _ = query.shape
    key_heads = key.shape[2]
    if heads % key_heads:
        raise ValueError(f"{key_heads} key-value heads do not divide {heads} query heads.")
    all_axes = batch_axes, head_axes, sequence_axis
    rows, columns, parts = (1 if mesh is None else shard_count(mesh, axes) for axes in all_axes)
    window = window if window and window < length else None
    # An extra logit would need the gradient of cuDNN's softmax sums, which JAX drops.
    if kernel is Kernel.CUDNN and (window or parts > 1 or extra_logits is not None):
        kernel = Kernel.BLOCKWISE
    is_splash = _KERNELS[kernel] is _splash

    # Every device needs whole groups of heads, and an equal share: repeat and pad as need be. No
    # token sees the padding after it.
    copies = (heads if heads % columns else math.lcm(key_heads, columns)) // key_heads
    if copies > 1:
        key, value = (jnp.repeat(array, copies, axis=2) for array in (key, value))
    unit = (2 * parts if parts > 1 else 1) * (TPU_LANES if is_splash else 1)
    query, key, value = (
        padded(padded(padded(array, 0, rows), 1, unit), 2, columns) for array in (query, key, value)
    )
    segments = padded(padded(segments.astype(jnp.int32), 0, rows), 1, unit)
    extra = None if extra_logits is None else padded(extra_logits, 0, columns)
    places, splash = balanced_order(query.shape[1], parts), None
    if is_splash:
        from paxml_exps.modeling.flash import splash as tpu

        share = [size // n for size, n in zip(query.shape, (rows, parts, columns, 1), strict=True)]
        splash = tpu.kernel(
            tpu.Band(len(places), parts, window),
            jax.ShapeDtypeStruct(share, _splash_dtype(query.dtype)),
            cap,
            has_mesh=mesh is not None,
            interpret=kernel is Kernel.SPLASH_INTERPRETED,
        )

    def run(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        segments: jax.Array,
        extra: jax.Array | None,
        *own: jax.Array,
    ) -> jax.Array:
        own_places, own_kernel = own or (jnp.asarray(places), splash)
        sight = _Sight(cap, window, own_places, segments, own_kernel, extra)
        if parts == 1:
            return _KERNELS[kernel](query, key, value, sight)
        key, value = (
            jax.lax.all_gather(x, sequence_axis, axis=1, tiled=True) for x in (key, value)
        )
        output = _KERNELS[kernel](_swap_runs(query, sequence_axis, parts), key, value, sight)
        return _swap_runs(output, sequence_axis, parts, back=True)

    shared_out = (jnp.asarray(places), splash) if parts > 1 else ()
    if mesh is not None:
        spec = PartitionSpec(batch_axes, sequence_axis, head_axes, None)
        specs = (spec, spec, spec, PartitionSpec(batch_axes, None), PartitionSpec(head_axes))
        by_query = NamedSharding(mesh, PartitionSpec(None, sequence_axis))
        own = (
            (PartitionSpec(sequence_axis), splash and splash.manual_sharding_spec(by_query))
            if shared_out
            else ()
        )
        run = jax.shard_map(  # kernels do not declare what check_vma needs
            run, mesh=mesh, in_specs=(*specs, *own), out_specs=spec, check_vma=False
        )
    return run(query, key, value, segments, extra, *shared_out)[:batch, :length, :heads]
