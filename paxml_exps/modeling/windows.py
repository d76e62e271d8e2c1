"""A stack in which only some layers have a sliding window."""

from typing import Any

import fiddle as fdl
from flax import linen as nn
from praxis import layers


class PatternedStack(layers.StackedTransformer):
    """Layer i keeps its template's window if letter i of the repeated pattern is an L."""

    window_pattern: str = "L"

    @nn.nowrap
    def create_children(self, name: str, params: Any) -> Any:
        for number, layer in enumerate(params):
            if self.window_pattern[number % len(self.window_pattern)] != "L":
                layer.tr_atten_tpl = layer.tr_atten_tpl.clone().set(window=None)
        return super().create_children(name, params)


def add_pattern(stack: Any, experiment: Any) -> None:
    fdl.update_callable(stack, PatternedStack)
    stack.window_pattern = experiment.WINDOW_PATTERN
