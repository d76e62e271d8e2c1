"""Blocked Shampoo and CASPR, with the length of RMSProp's step.

Praxis's Shampoo has no CASPR, and keeps all its statistics in one array for the whole model.
"""

import functools
import math
from typing import NamedTuple, TypeAlias

import jax
import optax
from jax import numpy as jnp

from paxml_exps.modeling.optimizers.batching import map_alike
from paxml_exps.modeling.optimizers.owners import Arrays, at_owners
from paxml_exps.modeling.optimizers.stacks import Axes, Stack, Stacks

_RANK_TOLERANCE = 1e-6  # of the largest eigenvalue; below it, float32 holds only noise
_LEAST_EIGENVALUE = 1e-24  # so that the products of roots cannot overflow

_Blocks: TypeAlias = jax.Array | tuple[()]  # a weight without a preconditioner has none
_times = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


class ShampooState(NamedTuple):
    seen: jax.Array  # gradients so far; not named `count`, which INITIAL_STEP would move
    graft: optax.OptState
    statistics: (
        optax.OptState
    )  # a weight's (left, right), each [*layers, blocks, side, side], or ()
    roots: optax.OptState


def _grid(stack: Stack, block_size: int) -> tuple[int, int, int, int]:
    """The blocks down the matrix, a block's height, the blocks across, and a block's width."""
    height, width = (min(side, block_size) for side in stack.shape)
    return math.ceil(stack.shape[0] / height), height, math.ceil(stack.shape[1] / width), width


def _cut(stack: Stack, matrices: _Blocks, *, block_size: int) -> _Blocks:
    """Each matrix's owner cuts it into [blocks, height, width], and deals those out.

    Zeros fill the blocks at the edges. A weight without a preconditioner has () for matrices.
    """
    if isinstance(matrices, tuple):
        return ()
    down, height, across, width = grid = _grid(stack, block_size)

    def cut(matrix: jax.Array) -> Arrays:
        missing = [(0, down * height - stack.shape[0]), (0, across * width - stack.shape[1])]
        padded = jnp.pad(matrix.reshape(stack.shape), missing)
        return (padded.reshape(grid).swapaxes(1, 2).reshape(-1, height, width),)

    leading, dealt = (None, *stack.layer_axes), (stack.sharers, None, None)
    return at_owners(cut, (matrices,), leading=leading, takes=[stack.stored_axes], gives=[dealt])[0]


def _join(stack: Stack, blocks: _Blocks, *, block_size: int) -> _Blocks:
    """Undoes `_cut`."""
    if isinstance(blocks, tuple):
        return ()
    down, height, across, width = _grid(stack, block_size)

    def join(own: jax.Array) -> Arrays:
        padded = own.reshape(down, across, height, width).swapaxes(1, 2).reshape(down * height, -1)
        return (padded[: stack.shape[0], : stack.shape[1]].reshape(stack.stored_shape),)

    leading, dealt = (None, *stack.layer_axes), (stack.sharers, None, None)
    return at_owners(join, (blocks,), leading=leading, takes=[dealt], gives=[stack.stored_axes])[0]


def _inverse_square_root(matrix: jax.Array, ridge: float) -> jax.Array:
    """Every eigenvalue is first raised by `ridge` times the largest.

    Rounding moves each eigenvalue by about 1e-7 of the largest, and differs from mesh to mesh. The
    smallest ones weigh most in the root, so without a ridge the rounding would steer the step. A
    higher cut-off would not do, since some eigenvalue always lies close enough to cross it.
    """
    values, vectors = jnp.linalg.eigh(matrix)
    values += ridge * values.max()
    least = jnp.maximum(_RANK_TOLERANCE * values.max(), _LEAST_EIGENVALUE)
    scales = jnp.where(values > least, jax.lax.rsqrt(jnp.maximum(values, least)), 0)
    return _times(vectors * scales, vectors.T)


def _roots(stack: Stack, sides: Arrays, ridge: float) -> Arrays:
    """Each block's statistics lie whole on one device already, so nothing travels."""
    if not sides:
        return ()
    whole = [(None, None)] * len(sides)
    return at_owners(
        lambda *own: tuple(_inverse_square_root(side, ridge) for side in own),
        sides,
        leading=(None, *stack.layer_axes, stack.sharers),
        takes=whole,
        gives=whole,
    )


def factor_axes(stack: Stack) -> Axes:
    """The devices that share a matrix each take some of its blocks."""
    return tuple(name for name in stack.sharers if isinstance(name, str)) or None, None, None


def scale_by_shampoo(
    stacks: Stacks,
    graft: optax.GradientTransformation,
    *,
    caspr: bool,
    block_size: int,
    decay: float,
    ridge: float,
    root_interval: int,
    max_size: int,
) -> optax.GradientTransformation:
    """Vectors, and matrices with a side over `max_size`, take the step of `graft` as it is."""

    def zeros(stack: Stack) -> tuple[jax.Array, ...]:
        if len(stack.shape) < 2 or max(stack.shape) > max_size:
            return ()
        down, height, across, width = _grid(stack, block_size)
        return tuple(jnp.zeros((*stack.layers, down * across, n, n)) for n in (height, width))

    def init(weights: optax.Params) -> ShampooState:
        statistics, roots = jax.tree.map(zeros, stacks), jax.tree.map(zeros, stacks)
        return ShampooState(jnp.zeros((), jnp.int32), graft.init(weights), statistics, roots)

    def observe(_: Stack, blocks: jax.Array, sides: Arrays) -> Arrays:
        if not sides:
            return ()
        seen = (_times(blocks, blocks.mT), _times(blocks.mT, blocks))
        return optax.incremental_update(seen, sides, 1 - decay)

    def precondition(_: Stack, blocks: jax.Array, roots: Arrays) -> _Blocks:
        if not roots:
            return ()
        left, right = roots
        if not caspr:
            return _times(_times(left, blocks), right)
        once = _times(left, blocks) + _times(blocks, right)
        return _times(left, once) + _times(once, right)

    def direction(stack: Stack, step: _Blocks, grafted: jax.Array) -> jax.Array:
        if isinstance(step, tuple):
            return grafted
        length = stack.norms(step)
        return step * jnp.where(length > 0, stack.norms(grafted) / length, 0)

    def update(
        gradients: optax.Updates, state: ShampooState, _: object = None
    ) -> tuple[optax.Updates, ShampooState]:
        grafted, graft_state = graft.update(gradients, state.graft)
        matrices = jax.tree.map(lambda g, sides: g if sides else (), gradients, state.roots)
        blocks = map_alike(functools.partial(_cut, block_size=block_size), stacks, matrices)
        statistics = jax.tree.map(observe, stacks, blocks, state.statistics)
        is_due = state.seen % root_interval == 0
        roots_of = functools.partial(_roots, ridge=ridge)
        roots = jax.lax.cond(
            is_due, lambda: map_alike(roots_of, stacks, statistics), lambda: state.roots
        )
        blocks = jax.tree.map(precondition, stacks, blocks, roots)
        matrices = map_alike(functools.partial(_join, block_size=block_size), stacks, blocks)
        directions = jax.tree.map(direction, stacks, matrices, grafted)
        return directions, ShampooState(state.seen + 1, graft_state, statistics, roots)

    return optax.GradientTransformation(init, update)
