"""Stacks of layers that differ. They have one template, which kinds edit for each layer.

So code that changes the template, ours or a user's, reaches every layer.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import fiddle as fdl
import jax
from flax import linen as nn
from praxis import base_layer, layers, pax_fiddle

from paxml_exps.catalog.layers import repeats
from paxml_exps.catalog.layers.kind import Kind
from paxml_exps.errors import InputError
from paxml_exps.modeling import kinds, offload
from paxml_exps.modeling.windows import PatternedStack

_FOLLOW_ATTRIBUTES = "Its layers differ, so set their number with NUM_LAYERS and not in task()."


class _Settings:
    """An experiment that has only these attributes. To ask for another is a fault in the kind."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values = values

    def __getattr__(self, name: str) -> object:
        return self._values[name]


class MixedStack(PatternedStack):
    """Attributes:
    settings: The attributes of the kinds that are built layer by layer.
    variants: By the name of each such kind, the entry of its pattern for every layer.
    first_layer: The place in those lists at which this stack starts.
    """

    settings: Mapping[str, object] | None = None
    variants: Mapping[str, Sequence[Hashable]] | None = None
    first_layer: int = 0

    @nn.nowrap
    def vary(self, layer: pax_fiddle.Config, number: int) -> None:
        number += self.first_layer
        super().vary(layer, number)
        for kind, edit_layer in kinds.having("edit_layer"):
            variants = (self.variants or {}).get(kind.__name__, ())
            if 0 < len(variants) <= number:
                raise InputError(f"The stack was made too deep. {_FOLLOW_ATTRIBUTES}")
            if variants and variants[number]:
                edit_layer(layer, kind(_Settings(self.settings or {})), variants[number])


def _repeat_in_blocks(scan: pax_fiddle.Config, size: int, times: int) -> None:
    """Each layer of a block is recomputed by itself."""
    scan.x_times, scan.block.num_layers = times, size
    if size > 1:
        scan.block.set(remat=True, checkpoint_policy=scan.checkpoint_policy)
        policy = offload.Policy.of(scan.checkpoint_policy)
        scan.checkpoint_policy = dataclasses.replace(policy, keeps_layer_outputs=True)


class Scans(layers.StackedTransformerRepeated):
    """Runs the layers of `block`, which is a MixedStack, as one scan after another.

    Attributes:
        groups: For each scan, the layers of its block, and how often that repeats.
    """

    groups: Sequence[repeats.Scan] = ()

    def setup(self) -> None:
        if (self.x_times, self.block.num_layers) != (1, sum(n * times for n, times in self.groups)):
            raise InputError(f"The scans were given another depth. {_FOLLOW_ATTRIBUTES}")
        scans, first = [], 0
        for size, times in self.groups:
            scan = pax_fiddle.Config(
                layers.StackedTransformerRepeated,
                block=self.block.clone().set(first_layer=first),
                checkpoint_policy=self.checkpoint_policy,
                unroll_in_decode=self.unroll_in_decode,
            )
            _repeat_in_blocks(scan, size, times)
            scans.append(scan)
            first += size * times
        self.create_children("scans", scans)

    def __call__(self, inputs: jax.Array, *args: object, **kwargs: object) -> jax.Array:
        for scan in self.scans:
            inputs = scan(inputs, *args, **kwargs)
        return inputs

    def extend_step(self, inputs: jax.Array, **kwargs: object) -> jax.Array:
        for scan in self.scans:
            inputs = scan.extend_step(inputs, **kwargs)
        return inputs

    def transform_decode_state(self, transform_fn: base_layer.DecodeStateTransformFn) -> None:
        for scan in self.scans:
            scan.transform_decode_state(transform_fn)

    def lazy_broadcast_prefix(self, num_suffix_samples: int, suffix_length: int) -> None:
        for scan in self.scans:
            scan.lazy_broadcast_prefix(num_suffix_samples, suffix_length)

    def right_align_decode_state_with_prefix(
        self, max_prefix_size: int, right_align_fn: base_layer.DecodeStateTransformFn
    ) -> None:
        for scan in self.scans:
            scan.right_align_decode_state_with_prefix(max_prefix_size, right_align_fn)


def arrange(
    chosen: Sequence[Kind],
    pipeline: pax_fiddle.Config | None,
    scan: pax_fiddle.Config | None,
    stack: pax_fiddle.Config,
) -> None:
    """Makes the configs that Pax's builder has written run the layers of these kinds."""
    if each_layer := [kind for kind in chosen if kind.PER_LAYER]:
        fdl.update_callable(stack, MixedStack)
        stack.settings = {name: getattr(kind, name) for kind in each_layer for name in kind.rows()}
        stack.variants = {type(kind).__name__: tuple(kind.variants()) for kind in each_layer}
    if scan is None:
        return
    groups = repeats.scans(chosen)
    if pipeline is None and len(groups) > 1:
        fdl.update_callable(scan, Scans)
        stack.num_layers = scan.x_times
        scan.set(x_times=1, groups=tuple(groups))
    elif (size := repeats.period(repeats.variants_of(chosen))) > 1:
        _repeat_in_blocks(scan, size, scan.x_times // size)  # a stage has whole periods
