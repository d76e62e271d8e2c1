"""Takes one device's tokens to their experts, and adds up what comes back.

A choice is one token's pick of one expert. Choices are sorted by expert, and go through buffers
that are sized for an even load. What does not fit goes in further rounds, so none is dropped.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
from jax import numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from paxml_exps.catalog.layers.expert_buffers import Buffers, buffers_for
from paxml_exps.modeling.experts.products import Kernel, grouped_product


class _Inputs(NamedTuple):
    """The arrays that have gradients."""

    tokens: jax.Array
    shares: jax.Array  # of each token's choices in its result
    weights: list[jax.Array]  # of this device's experts: those that `units` takes, and down


class _Queue(NamedTuple):
    """The choices in the order of their experts. Each lane takes those for one device."""

    experts: jax.Array
    choices: jax.Array
    bounds: jax.Array  # where each lane starts, and where the last one ends


# From rows, and each row's expert among those of its device, to the rows' results.
_Work = Callable[[_Inputs, jax.Array], jax.Array]
_Round = Callable[[jax.Array, _Queue, _Inputs], jax.Array]
_Kept = tuple[jax.Array, _Queue, _Inputs]
_Sum = TypeVar("_Sum", jax.Array, _Inputs)


def _count_below(values: jax.Array, limits: jax.Array) -> jax.Array:
    return (values[:, None] < limits).sum(0, dtype=jnp.int32)


def _queue(chosen: jax.Array, held: int, lanes: int) -> _Queue:
    """A choice of an expert that no lane leads to comes last, beyond the bounds."""
    keys = jnp.where(chosen < 0, held * lanes, chosen).ravel()
    experts, choices = jax.lax.sort_key_val(keys, jnp.arange(keys.size))
    return _Queue(experts, choices, _count_below(keys, held * jnp.arange(lanes + 1)))


def _take(array: jax.Array, places: jax.Array, otherwise: int) -> jax.Array:
    return array.at[places].get(mode="fill", fill_value=otherwise)


def _round(
    work: _Work, size: int, start: jax.Array | int, queue: _Queue, inputs: _Inputs
) -> jax.Array:
    """What `size` choices of each lane, from `start` on, add to the tokens' results.

    Empty rows point past the tokens. So they are read as zeros, and what a kernel leaves in them
    reaches neither the result nor a gradient.
    """
    tokens, shares, weights = inputs
    held, nowhere = len(weights[0]), shares.size
    places = queue.bounds[:-1, None] + start + jnp.arange(size)
    places = jnp.where(places < queue.bounds[1:, None], places, nowhere).ravel()
    choices = _take(queue.choices, places, nowhere)
    sources = choices // shares.shape[1]
    rows = _Inputs(_take(tokens, sources, 0), _take(shares.ravel(), choices, 0)[:, None], weights)
    results = work(rows, _take(queue.experts % held, places, held))
    return jnp.zeros_like(tokens).at[sources].add(results, mode="drop")


def _sum_of_rounds(term: Callable[[jax.Array], _Sum], count: jax.Array, to: _Sum) -> _Sum:
    """The loop counts down to 0, which tells `compile` that it normally makes no turn."""

    def turn(state: tuple[jax.Array, _Sum]) -> tuple[jax.Array, _Sum]:
        left, total = state
        return left - 1, jax.tree.map(jnp.add, total, term(left - 1))

    with jax.named_scope("further_rounds"):
        return jax.lax.while_loop(lambda state: state[0] > 0, turn, (count, to))[1]


def _further_rounds_forward(
    one: _Round, count: jax.Array, queue: _Queue, inputs: _Inputs
) -> tuple[tuple[jax.Array, _Inputs], _Kept]:
    zeros = jnp.zeros_like(inputs.tokens)
    results = _sum_of_rounds(lambda number: one(number, queue, inputs), count, zeros)
    return (results, inputs), (count, queue, inputs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _further_rounds(
    one: _Round, count: jax.Array, queue: _Queue, inputs: _Inputs
) -> tuple[jax.Array, _Inputs]:
    """The sum of `count` rounds, which keep no activations, and the inputs as they were.

    The first round takes those inputs. Its gradients then arrive here, where the other rounds add
    to them in place, so the weights need no second set of gradients.
    """
    return _further_rounds_forward(one, count, queue, inputs)[0]


def _further_rounds_back(
    one: _Round, kept: _Kept, gradients: tuple[jax.Array, _Inputs]
) -> tuple[None, None, _Inputs]:
    (count, queue, inputs), (of_results, of_inputs) = kept, gradients

    def term(number: jax.Array) -> _Inputs:
        return jax.vjp(functools.partial(one, number, queue), inputs)[1](of_results)[0]

    return None, None, _sum_of_rounds(term, count, of_inputs)


_further_rounds.defvjp(_further_rounds_forward, _further_rounds_back)


@dataclasses.dataclass(frozen=True)
class Dispatch:
    """One device's part in a layer of experts. With an `axis`, call it inside `shard_map`."""

    activation: Callable[[jax.Array], jax.Array]
    kernel: Kernel
    axis: str | None = None  # of the mesh, which splits the experts
    all_axes: tuple[str, ...] = ()

    def __call__(
        self, tokens: jax.Array, chosen: jax.Array, shares: jax.Array, weights: list[jax.Array]
    ) -> jax.Array:
        """The sum of what its chosen experts make of each token. A share of 0 takes no room."""
        held, devices = len(weights[0]), jax.lax.axis_size(self.axis) if self.axis else 1
        buffers = buffers_for(len(chosen), chosen.shape[1], held * devices, devices)
        chosen = jnp.where(shares == 0, -1, chosen)
        if buffers.lanes == devices:
            work = self._on_their_devices if devices > 1 else self._through_experts
            return self._in_rounds(work, buffers, _Inputs(tokens, shares, weights), chosen)
        tokens, chosen, shares = jax.lax.all_gather((tokens, chosen, shares), self.axis, tiled=True)
        chosen -= jax.lax.axis_index(self.axis) * held
        inputs = _Inputs(tokens, shares, weights)
        results = self._in_rounds(self._through_experts, buffers, inputs, chosen)
        return jax.lax.psum_scatter(results, self.axis, tiled=True)

    def _in_rounds(
        self, work: _Work, buffers: Buffers, inputs: _Inputs, chosen: jax.Array
    ) -> jax.Array:
        queue = _queue(chosen, len(inputs.weights[0]), buffers.lanes)
        if not buffers.further:
            return _round(work, buffers.first, 0, queue, inputs)
        longest = jnp.diff(queue.bounds).max()
        if buffers.lanes > 1:  # these rounds have collectives, so all devices make as many
            longest = jax.lax.pmax(longest, self.all_axes)
        count = -((buffers.first - longest) // buffers.further)

        def further(number: jax.Array, queue: _Queue, inputs: _Inputs) -> jax.Array:
            start = buffers.first + number * buffers.further
            return _round(work, buffers.further, start, queue, inputs)

        rest, inputs = _further_rounds(further, count, queue, inputs)
        return _round(work, buffers.first, 0, queue, inputs) + rest

    def _on_their_devices(self, rows: _Inputs, experts: jax.Array) -> jax.Array:
        """Sends each lane to its device, which sorts all that it receives by expert."""
        swap = functools.partial(
            jax.lax.all_to_all, axis_name=self.axis, split_axis=0, concat_axis=0, tiled=True
        )
        received = _Inputs(swap(rows.tokens), swap(rows.shares), rows.weights)
        queue = _queue(swap(experts), len(rows.weights[0]), lanes=1)
        return swap(_round(self._through_experts, len(experts), 0, queue, received))

    def _through_experts(self, rows: _Inputs, experts: jax.Array) -> jax.Array:
        """The rows are sorted by expert, and the empty ones come last."""
        *first, down = rows.weights
        # Where no row is ours, one of zeros keeps the TPU's kernel from having an empty grid.
        ends = _count_below(experts, 1 + jnp.arange(len(down))).at[-1].max(1)
        product = functools.partial(
            grouped_product, sizes=jnp.diff(ends, prepend=0), kernel=self.kernel
        )
        hidden = self.units(functools.partial(product, rows.tokens), first, experts)
        # With the shares before it, no gradient needs the last product, and it is never recomputed.
        return product((hidden * rows.shares).astype(hidden.dtype), down)

    def units(
        self, times: Callable[[jax.Array], jax.Array], weights: list[jax.Array], experts: jax.Array
    ) -> jax.Array:
        """The rows' hidden units. `times` multiplies each row with its own one of some matrices.

        An empty row's expert is one beyond the last. Its products and their gradients are
        undefined, so a subclass must keep them out of any sum over rows.
        """
        up, *gate = weights
        hidden = checkpoint_name(times(up), "ffn1")
        if not gate:
            return self.activation(hidden)
        return hidden * self.activation(checkpoint_name(times(gate[0]), "ffn1_gate"))
