"""A learned logit in each head's softmax, which lets a head attend to nothing."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence

from paxml_exps.catalog.layers.kind import Kind
from paxml_exps.catalog.layers.parts import ATTENTION, Addition, Layer
from paxml_exps.catalog.layers.weights import Weight
from paxml_exps.catalog.terms.rows import Fact, row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import BOOL


@dataclasses.dataclass(frozen=True)
class SinkLogits(Addition):
    def weights(self, layer: Layer) -> Iterator[Weight]:
        yield Weight(f"{ATTENTION}.sinks", ((layer.attention.heads, None),))


class Sinks(Kind):
    FAMILY = Trait.LLAMA
    MODULE = "paxml_exps.modeling.kinds.sinks"

    ATTENTION_SINKS: bool = row(
        BOOL, "Each head's softmax has a learned logit without a value.", Fact.SHAPES, default=False
    )

    def pattern(self) -> Sequence[Hashable]:
        return [True] if self.ATTENTION_SINKS else []

    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        return layer.adding(SinkLogits())
