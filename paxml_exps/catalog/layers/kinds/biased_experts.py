"""What gpt-oss adds to a mixture of experts: biases, and a gate that is clipped."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence

from paxml_exps.catalog.layers.kind import Kind, Surroundings
from paxml_exps.catalog.layers.kinds.experts import ExpertBlock, Experts
from paxml_exps.catalog.layers.parts import BLOCK, Addition, Layer
from paxml_exps.catalog.layers.weights import Weight
from paxml_exps.catalog.terms.axes import Role
from paxml_exps.catalog.terms.finding import Finding, error
from paxml_exps.catalog.terms.rows import Fact, row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import BOOL, POSITIVE


@dataclasses.dataclass(frozen=True)
class ExpertBiases(Addition):
    def weights(self, layer: Layer) -> Iterator[Weight]:
        if not isinstance(block := layer.block, ExpertBlock):  # a later kind has made it dense
            return
        yield Weight(f"{BLOCK}.router_bias", ((block.experts, None),))
        sizes = dict.fromkeys(("up", "gate")[: 1 + block.is_gated], (block.hidden, Role.TENSOR))
        for name, size in {**sizes, "down": (layer.width, None)}.items():
            dimensions = (block.experts, Role.EXPERTS), size
            yield Weight(f"{BLOCK}.experts_{name}_bias", dimensions, chosen=block.per_token)


class BiasedExperts(Kind):
    FAMILY = Trait.LLAMA
    MODULE = "paxml_exps.modeling.kinds.biased_experts"

    EXPERT_BIAS: bool = row(
        BOOL,
        "Biases in the router and in each expert's products.",
        Fact.SHAPES,
        field="block.has_expert_bias",
        needs="NUM_EXPERTS",
        default=False,
    )
    GATE_LIMIT: float | None = row(
        POSITIVE.or_none(),
        "Experts clip their gates above it, and their other units both ways before adding 1.",
        field="block.gate_limit",
        needs="NUM_EXPERTS",
    )
    GATE_GAIN: float = row(
        POSITIVE,
        "A clipped gate is multiplied by it before the activation, and divided after.",
        needs="GATE_LIMIT",
        default=1.702,
    )

    def pattern(self) -> Sequence[Hashable]:
        return Experts(self.experiment).pattern() if self.EXPERT_BIAS or self.GATE_LIMIT else []

    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        return layer.adding(ExpertBiases()) if self.EXPERT_BIAS else layer

    def check(self, around: Surroundings) -> Iterator[Finding]:
        if self.pattern() and self.GATE_LIMIT and not self.USE_GATED_ACTIVATION:
            yield error(
                "GATE_LIMIT",
                "GATE_LIMIT clips a gate, and these experts have none. Use "
                "USE_GATED_ACTIVATION=True, or GATE_LIMIT=None.",
            )
