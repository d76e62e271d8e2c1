"""A stack in which only some layers have a sliding window."""

from collections.abc import Sequence

import fiddle as fdl
from flax import linen as nn
from praxis import base_layer, layers, pax_fiddle

from paxml_exps.catalog.layers.kinds.grouped_attention import GroupedAttention


class PatternedStack(layers.StackedTransformer):
    """Layer i keeps its template's window if letter i of the repeated pattern is an L."""

    window_pattern: str = "L"

    @nn.nowrap
    def vary(self, layer: pax_fiddle.Config, number: int) -> None:
        """Edits the config of one layer, which is a copy of the template."""
        if self.window_pattern[number % len(self.window_pattern)] != "L":
            layer.tr_atten_tpl.window = None

    @nn.nowrap
    def create_children(
        self, name: str, params: Sequence[pax_fiddle.Config]
    ) -> Sequence[base_layer.BaseLayer]:
        for number, layer in enumerate(params):
            self.vary(layer, number)
        return super().create_children(name, params)


def add_pattern(stack: pax_fiddle.Config, experiment: object) -> None:
    if not issubclass(fdl.get_callable(stack), PatternedStack):
        fdl.update_callable(stack, PatternedStack)
    stack.window_pattern = GroupedAttention(experiment).WINDOW_PATTERN
