"""Praxis's feed-forward block, which every layer has unless a later kind replaces it."""

import dataclasses
from collections.abc import Hashable, Iterator

from paxml_exps.catalog.layers.kind import Kind
from paxml_exps.catalog.layers.parts import Family, Layer, Part
from paxml_exps.catalog.layers.weights import Weight, dense
from paxml_exps.catalog.terms.axes import Role


@dataclasses.dataclass(frozen=True)
class DenseBlock(Part):
    hidden: int
    is_gated: bool

    def weights(self, layer: Layer) -> Iterator[Weight]:
        width, hidden = (layer.width, Role.WEIGHTS), (self.hidden, Role.TENSOR)
        bias = layer.family is not Family.LLAMA
        yield from dense("ffn_layer1", width, hidden, bias=bias, result="up")
        if self.is_gated:
            yield from dense("ffn_layer1_gate", width, hidden, bias=bias, result="gate")
        yield from dense("ffn_layer2", hidden, width, bias=bias, result="down")


class FeedForward(Kind):
    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        block = DenseBlock(self.HIDDEN_DIMS, bool(self.USE_GATED_ACTIVATION))
        return dataclasses.replace(layer, block=block)
