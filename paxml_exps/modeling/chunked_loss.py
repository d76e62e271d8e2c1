"""Cross-entropy over a large vocabulary, a chunk of tokens at a time. It imports only JAX.

The gradient of the weighted sum is known up to a factor as soon as a chunk's logits are. So it is
taken in the same pass, and the logits are neither kept nor computed twice.
"""

import dataclasses
import functools
import math
from typing import NamedTuple, TypeAlias

import jax
from jax import numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from praxis import pytypes

from paxml_exps.modeling.flash import Axes, shard_count

_EXACT_IN_FLOAT32 = 2**24
_Arrays: TypeAlias = pytypes.NestedJTensor

_GROUP = 128  # of logits, whose largest is found first


class Head(NamedTuple):
    """What the loss is differentiated by. The logits are `inputs @ matrix + bias`."""

    inputs: jax.Array  # [batch, length, width]
    matrix: jax.Array  # [width, vocabulary]
    bias: jax.Array | None


class Scores(NamedTuple):
    total: jax.Array  # the weighted sum of `xent`
    xent: jax.Array  # [batch, length]
    argmax: jax.Array
    # The weighted sum of the z-loss, if it has a weight. Add it to `total` as it is, or not at all.
    z_total: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    chunk_tokens: int  # of each shard of the batch
    cap: float | None = None
    mesh: Mesh | None = None
    batch_axes: Axes = None
    vocab_axes: Axes = None
    width_axes: Axes = None  # of the stored matrix
    z_weight: float = 0.0
    on_cpu: bool = False

    @property
    def shards(self) -> int:
        return 1 if self.mesh is None else shard_count(self.mesh, self.batch_axes)

    def place(self, array: jax.Array, *axes: Axes) -> jax.Array:
        if self.mesh is None or self.mesh.size == 1:
            return array
        sharding = NamedSharding(self.mesh, PartitionSpec(*axes))
        return jax.lax.with_sharding_constraint(array, sharding)


def _to_chunks(plan: Plan, array: jax.Array) -> jax.Array:
    """[batch, length, ...] to [chunks, shards, tokens, ...]. Each token stays on its devices."""
    rest, whole = array.shape[2:], [(0, 0)] * (array.ndim - 2)
    array = jnp.pad(array, [(0, -len(array) % plan.shards), (0, 0), *whole])
    array = array.reshape(plan.shards, -1, *rest)
    chunks = math.ceil(array.shape[1] / plan.chunk_tokens)
    array = jnp.pad(array, [(0, 0), (0, -array.shape[1] % chunks), *whole])
    array = array.reshape(plan.shards, chunks, -1, *rest).swapaxes(0, 1)
    return plan.place(array, None, plan.batch_axes, None, *[plan.vocab_axes] * len(rest))


def _from_chunks(plan: Plan, array: jax.Array, batch: int, length: int) -> jax.Array:
    rest, tokens = array.shape[3:], math.ceil(batch / plan.shards) * length
    array = array.swapaxes(0, 1).reshape(plan.shards, -1, *rest)[:, :tokens]
    return array.reshape(-1, length, *rest)[:batch]


def _product(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)


def _transposed(inputs: jax.Array) -> jax.Array:
    """In memory. Folded into a product, the transposition takes a CPU off its fast kernel."""
    barrier = getattr(jax.lax, "optimization_barrier", lambda array: array)  # Python 3.10 has none
    return barrier(inputs.swapaxes(1, 2))


def _by_reductions(logits: jax.Array, label: jax.Array) -> tuple[jax.Array, ...]:
    """Each token's largest logit, the first place that has it, and its label's logit.

    These are plain reductions of floats, which shard, and which an accelerator fuses.
    """
    ids, vocabulary = jax.lax.broadcasted_iota(jnp.int32, logits.shape, 2), logits.shape[-1]
    top = logits.max(-1, keepdims=True)
    places = ids.astype(jnp.float32) if vocabulary <= _EXACT_IN_FLOAT32 else ids
    argmax = jnp.where(logits == top, places, vocabulary - 1).min(-1).astype(jnp.int32)
    return top, argmax, jnp.where(ids == label[..., None], logits, 0).sum(-1)


def _by_lookups(logits: jax.Array, label: jax.Array) -> tuple[jax.Array, ...]:
    """The same in one pass over the logits, where a CPU would make seven for the reductions."""
    groups = logits.reshape(*label.shape, -1, _GROUP)
    tops = groups.max(-1)
    best = tops.argmax(-1)
    within = jnp.take_along_axis(groups, best[..., None, None], -2)[..., 0, :].argmax(-1)
    of_label = jnp.take_along_axis(logits, label[..., None], -1, mode="clip")[..., 0]
    return tops.max(-1, keepdims=True), (best * _GROUP + within).astype(jnp.int32), of_label


def _sweep(
    plan: Plan,
    head: Head,
    labels: jax.Array,
    weights: jax.Array,
    z_weights: jax.Array,
    *,
    with_gradients: bool,
) -> tuple[Scores, Head | None]:
    """One pass over the chunks: the scores, and the gradients of both their totals."""
    (batch, length), (width, vocabulary) = labels.shape, head.matrix.shape
    rows, columns, dtype = plan.batch_axes, plan.vocab_axes, head.inputs.dtype
    # Without the first of these, XLA would gather the float32 weights and round them afterwards.
    matrix = plan.place(head.matrix.astype(dtype), plan.width_axes, columns)
    matrix = plan.place(matrix, None, columns)  # gathered once, not a chunk
    is_whole = plan.mesh is None or shard_count(plan.mesh, columns) == 1
    looks_up = plan.on_cpu and is_whole and vocabulary % _GROUP == 0

    def step(sums: _Arrays, chunk: tuple[jax.Array, ...]) -> tuple[_Arrays, _Arrays]:
        inputs, label, weight, z_weight = chunk
        inputs = plan.place(inputs, rows, None, None)
        logits = plan.place(_product("std,dv->stv", inputs, matrix), rows, None, columns)
        if head.bias is not None:
            logits += head.bias
        if plan.cap:
            logits = plan.cap * jnp.tanh(logits / plan.cap)
        top, argmax, of_label = (_by_lookups if looks_up else _by_reductions)(logits, label)
        exps = jnp.exp(logits - top)
        mass = exps.sum(-1, keepdims=True)
        counts = (label >= 0) & (label < vocabulary)  # as Praxis's one-hot labels have it
        log_z = (top + jnp.log(mass))[..., 0]
        xent = counts * (log_z - of_label)
        z = plan.z_weight * jnp.square(log_z)
        if not with_gradients:
            return sums, (xent, z, argmax, None)
        is_label = jax.lax.broadcasted_iota(jnp.int32, logits.shape, 2) == label[..., None]
        slopes = (exps / mass - is_label) * (counts * weight)[..., None]
        if plan.z_weight:
            slopes += exps / mass * (2 * plan.z_weight * log_z * z_weight)[..., None]
        if plan.cap:
            slopes *= 1 - jnp.square(logits / plan.cap)
        by_matrix, by_bias = sums
        if by_bias is not None:
            by_bias += slopes.sum(1)
        slopes = slopes.astype(dtype)
        by_matrix += _product("sdt,stv->sdv", _transposed(inputs), slopes)
        by_inputs = plan.place(_product("stv,dv->std", slopes, matrix), rows, None, columns)
        sums = (plan.place(by_matrix, rows, None, columns), by_bias)
        return sums, (xent, z, argmax, by_inputs.astype(dtype))

    # Each shard of the batch keeps sums of its own, so that they cross the network only once.
    zeros = (
        plan.place(jnp.zeros((plan.shards, width, vocabulary)), rows, None, columns),
        None if head.bias is None else jnp.zeros((plan.shards, vocabulary)),
    )
    chunks = tuple(_to_chunks(plan, array) for array in (head.inputs, labels, weights, z_weights))
    sums, by_chunk = jax.lax.scan(step, zeros if with_gradients else None, chunks)
    xent, z, argmax, by_inputs = jax.tree.map(
        lambda x: _from_chunks(plan, x, batch, length), by_chunk
    )
    scores = Scores(
        (xent * weights).sum(), xent, argmax, (z * z_weights).sum() if plan.z_weight else None
    )
    if not with_gradients:
        return scores, None
    by_matrix, by_bias = jax.tree.map(lambda array: array.sum(0), sums)
    return scores, Head(by_inputs, plan.place(by_matrix, plan.width_axes, columns), by_bias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def cross_entropy(plan: Plan, head: Head, labels: jax.Array, weights: jax.Array) -> Scores:
    """Of int32 `labels` under float32 `weights`, both [batch, length]."""
    return _sweep(plan, head, labels, weights, weights, with_gradients=False)[0]


def _forward(plan: Plan, *primals: object) -> tuple[Scores, _Arrays]:
    head, labels, weights = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    scores, gradients = _sweep(plan, head, labels, weights, weights, with_gradients=True)
    return scores, (head, labels, weights, scores.xent, gradients)


def _backward(plan: Plan, saved: _Arrays, by: Scores) -> tuple[Head, None, jax.Array]:
    head, labels, weights, xent, gradients = saved
    by_total = factor = 0.0 if isinstance(by.total, SymbolicZero) else by.total
    by_xent, by_z = (
        0.0 if isinstance(x, SymbolicZero | None) else x for x in (by.xent, by.z_total)
    )
    parts_ways = plan.z_weight and isinstance(by.z_total, SymbolicZero) != isinstance(
        by.total, SymbolicZero
    )
    if parts_ways or not isinstance(by.xent, SymbolicZero):  # it weighs the tokens in its own way
        factor, effective = 1.0, by_total * weights + by_xent
        _, gradients = _sweep(plan, head, labels, effective, by_z * weights, with_gradients=True)
    by_head = jax.tree.map(
        lambda slope, like: (factor * slope.astype(jnp.float32)).astype(like.dtype), gradients, head
    )
    return by_head, None, by_total * xent


cross_entropy.defvjp(_forward, _backward, symbolic_zeros=True)
