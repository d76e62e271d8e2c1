"""Experts that every token goes through, beside those that the router chooses."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence

from paxml_exps.catalog.layers.kind import Kind, Miniature, Surroundings
from paxml_exps.catalog.layers.kinds.biased_experts import BiasedExperts
from paxml_exps.catalog.layers.kinds.experts import ExpertBlock, Experts
from paxml_exps.catalog.layers.kinds.feed_forward import DenseBlock
from paxml_exps.catalog.layers.parts import BLOCK, Addition, Layer
from paxml_exps.catalog.layers.weights import Weight
from paxml_exps.catalog.terms.finding import Finding, error
from paxml_exps.catalog.terms.rows import Fact, row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import WHOLE


@dataclasses.dataclass(frozen=True)
class SharedBlock(Addition):
    """Together they are one plain block, whose weights have the usual names."""

    count: int

    def weights(self, layer: Layer) -> Iterator[Weight]:
        if isinstance(block := layer.block, ExpertBlock):
            for weight in DenseBlock(self.count * block.hidden, block.is_gated).weights(layer):
                yield dataclasses.replace(weight, name=f"{BLOCK}.{weight.name}")


class SharedExperts(Kind):
    FAMILY = Trait.LLAMA
    MODULE = "paxml_exps.modeling.kinds.shared_experts"

    SHARED_EXPERTS: int = row(
        WHOLE.up_to(4096),
        "Further experts, which every token goes through.",
        Fact.SHAPES,
        field="block.shared_experts",
        needs="NUM_EXPERTS",
        default=0,
    )

    def pattern(self) -> Sequence[Hashable]:
        return [True] if self.SHARED_EXPERTS and Experts(self.experiment).NUM_EXPERTS else []

    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        return layer.adding(SharedBlock(self.SHARED_EXPERTS))

    def check(self, around: Surroundings) -> Iterator[Finding]:
        if self.pattern() and BiasedExperts(self.experiment).pattern():
            yield error(
                "SHARED_EXPERTS",
                "SHARED_EXPERTS does not go with EXPERT_BIAS or GATE_LIMIT. Turn one side off.",
            )

    def miniature(self, small: Miniature) -> dict[str, object]:
        """Such models have narrow experts."""
        return {"SHARED_EXPERTS": min(self.SHARED_EXPERTS, 2), "HIDDEN_DIMS": small.width}
