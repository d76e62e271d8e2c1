"""PSGD's Kron preconditioner from psgd-jax, applied to one layer at a time.

The package's own support for scans maps one leading axis and clips all its layers together.
"""

import contextlib
import dataclasses
import functools
import io
from collections.abc import Iterator
from typing import NamedTuple

import jax
import optax
from jax import numpy as jnp

from paxml_exps.modeling import target_chip
from paxml_exps.modeling.optimizers.batching import Function, map_alike, mapped
from paxml_exps.modeling.optimizers.owners import Arrays, at_owners, by_rows, placed
from paxml_exps.modeling.optimizers.stacks import Axes, Stack, Stacks


class KronState(NamedTuple):
    seen: jax.Array  # gradients so far; not named `count`, which INITIAL_STEP would move
    since_fit: jax.Array  # steps since the factors last changed
    factors: optax.OptState  # for each weight, a triangle or a diagonal for each side


@contextlib.contextmanager
def _solving_by_rows(axes: Axes) -> Iterator[None]:
    """The compiler cannot split the package's triangular solve, and would gather its operand."""
    from psgd_jax import kron as package

    solve = package._solve_triangular_right
    package._solve_triangular_right = by_rows(solve, axes)
    try:
        yield
    finally:
        package._solve_triangular_right = solve


def _on_tables(function: Function, stack: Stack, gradients: jax.Array, factors: Arrays) -> Arrays:
    """An embedding is too large for one device, so each takes a part of its diagonal side."""
    diagonal = [factor.ndim for factor in factors].index(2)
    moved = (stack.axes[diagonal], stack.axes[1 - diagonal])
    sharers = dataclasses.replace(stack, axes=moved).sharers
    axes = tuple(sharers if n == 1 + diagonal else None for n in range(gradients.ndim))
    whole = (placed(factor, (None,) * factor.ndim) for factor in factors)
    with _solving_by_rows(sharers):
        steps, *after = mapped(function, at_once=1)(placed(gradients, axes), *whole)
    # Left to itself, the compiler may also move the weights, for their decay.
    steps = placed(placed(steps, axes), (None, *stack.stored_axes))
    return steps, *(placed(factor, (None,) * factor.ndim) for factor in after)


def _in_place(
    function: Function, at_once: int | None, stack: Stack, gradients: jax.Array, factors: Arrays
) -> Arrays:
    """Maps `function` over alike weights and their layers, and lets the compiler split each call.

    Stages lie on different devices, so they never wait for each other.
    """
    scanned = len(stack.weight.repeat_prefix or ()) - 1
    for position in reversed(range(len(stack.layers))):
        takes_turns = position == scanned and stack.layer_axes[position] in (None, -1)
        function = mapped(function, at_once if takes_turns else None)
    return mapped(function, at_once and 1)(gradients, *factors)


def _divided(
    function: Function, at_once: int | None, stack: Stack, gradients: jax.Array, factors: Arrays
) -> Arrays:
    """Does the same as `_in_place`, but divides the work on triangles among the devices."""
    are_triangles = [factor.ndim - len(stack.layers) == 3 for factor in factors]
    if not any(are_triangles):
        return _in_place(function, at_once, stack, gradients, factors)
    if not (stack.decays or stack.layers or all(are_triangles)):
        return _on_tables(function, stack, gradients, factors)
    axes = [
        stack.stored_axes,
        *(stack.axes if each else (stack.sharers,) for each in are_triangles),
    ]
    leading = (None, *stack.layer_axes)
    return at_owners(
        function, (gradients, *factors), leading=leading, takes=axes, gives=axes, at_once=at_once
    )


def _is_for_tpu() -> bool:
    return target_chip.current().platform == "tpu"


@contextlib.contextmanager
def _same_numbers_on_any_mesh() -> Iterator[None]:
    """Kron fits its factors with random numbers, which a TPU's own generator lets the mesh decide.

    Threefry gives the same ones on any mesh, and in this form each device makes only its part.
    """
    if not _is_for_tpu():
        yield
        return
    with jax.default_prng_impl("threefry2x32"), jax.threefry_partitionable(True):
        yield


def factor_axes(stack: Stack, factor: jax.ShapeDtypeStruct) -> Axes:
    """A triangle is split over the mesh as its matrix is. A diagonal is small, and stays whole."""
    return stack.axes if factor.ndim - len(stack.layers) == 2 else (None,)


def scale_by_kron(
    stacks: Stacks,
    *,
    final_probability: float,
    initial_scale: float,
    max_triangular_size: int,
    memory_save_mode: str | None,
    dtype: jax.typing.DTypeLike,
    layers_at_once: int | None,
    tpu_generator: bool,
) -> optax.GradientTransformation:
    from psgd_jax.kron import precond_update_prob_schedule
    from psgd_jax.kron import scale_by_kron as authors_rule

    rule = authors_rule(
        b1=0,  # the chain's momentum comes first, which is what the package's own would do
        preconditioner_update_probability=precond_update_prob_schedule(min_prob=final_probability),
        preconditioner_init_scale=initial_scale,
        max_size_triangular=max_triangular_size,
        memory_save_mode=memory_save_mode,
        precond_dtype=dtype,
    )

    def first_factors(stack: Stack) -> tuple[jax.Array, ...]:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints its sizes
            factors = rule.init(jnp.zeros(stack.shape))["Qs_preconditioners"]
        return tuple(jnp.broadcast_to(factor, stack.layers + factor.shape) for factor in factors)

    def init(_: optax.Params) -> KronState:
        seen, since_fit = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        return KronState(seen, since_fit, jax.tree.map(first_factors, stacks))

    def update(
        gradients: optax.Updates, state: KronState, _: object = None
    ) -> tuple[optax.Updates, KronState]:
        def step(gradient: jax.Array, factors: Arrays) -> tuple[jax.Array, optax.OptState]:
            clock = {"count": state.seen, "update_counter": state.since_fit}
            with contextlib.nullcontext() if tpu_generator else _same_numbers_on_any_mesh():
                return rule.update(
                    gradient, {**clock, "mu": None, "Qs_preconditioners": list(factors)}
                )

        def one_layer(gradient: jax.Array, *factors: jax.Array) -> Arrays:
            direction, after = step(gradient.reshape([len(factor) for factor in factors]), factors)
            return direction.reshape(gradient.shape), *after["Qs_preconditioners"]

        # The chip's numbers depend on how a matrix is split, so a run that has them keeps that.
        over_layers = _in_place if tpu_generator and _is_for_tpu() else _divided
        of_alike = functools.partial(over_layers, one_layer, layers_at_once)
        results = map_alike(of_alike, stacks, gradients, state.factors)
        directions = jax.tree.map(lambda _, result: result[0], stacks, results)
        factors = jax.tree.map(lambda _, result: result[1:], stacks, results)
        # Every layer keeps the same time, so a weight of one number can tell it.
        since_fit = step(jnp.ones(1), (jnp.ones(1, dtype),))[1]["update_counter"]
        return directions, KronState(state.seen + 1, since_fit, factors)

    return optax.GradientTransformation(init, update)
