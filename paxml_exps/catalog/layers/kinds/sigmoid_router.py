"""DeepSeek-V3's router: a sigmoid for each expert, groups, and a bias that evens out the loads."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence

from paxml_exps.catalog.layers.kind import Kind, Miniature, Surroundings
from paxml_exps.catalog.layers.kinds.biased_experts import BiasedExperts
from paxml_exps.catalog.layers.kinds.experts import ExpertBlock, Experts
from paxml_exps.catalog.layers.parts import BLOCK, Addition, Layer
from paxml_exps.catalog.layers.weights import Weight
from paxml_exps.catalog.terms.finding import Finding, error
from paxml_exps.catalog.terms.rows import Fact, row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import BOOL, COUNT, NON_NEGATIVE, POSITIVE

BIAS = "choice_bias"
RANKED_BY = 2  # a group ranks by the sum of this many of its best experts


@dataclasses.dataclass(frozen=True)
class ChoiceBias(Addition):
    def weights(self, layer: Layer) -> Iterator[Weight]:
        if isinstance(layer.block, ExpertBlock):
            sizes = ((layer.block.experts, None),)
            yield Weight(f"{BLOCK}.{BIAS}", sizes, trains=False, is_parameter=False)

    def changed(self, layer: Layer, weights: list[Weight]) -> Iterator[Weight]:
        """Every device holds the whole router, which counts with DeepSeek's hundreds of experts."""
        for weight in super().changed(layer, weights):
            whole = tuple((size, None) for size in weight.sizes)
            is_router = weight.name == f"{BLOCK}.router"
            yield dataclasses.replace(weight, dimensions=whole) if is_router else weight


class SigmoidRouter(Kind):
    FAMILY = Trait.LLAMA
    MODULE = "paxml_exps.modeling.kinds.sigmoid_router"

    SIGMOID_ROUTER: bool = row(
        BOOL,
        "Score each expert by a sigmoid, and choose with a bias that evens out the loads.",
        Fact.SHAPES,
        needs="NUM_EXPERTS",
        default=False,
    )
    ROUTER_GROUPS: int = row(
        COUNT.up_to(4096),
        "Equal groups of consecutive experts, each ranked by its best two.",
        needs="SIGMOID_ROUTER",
        default=1,
    )
    GROUPS_PER_TOKEN: int = row(
        COUNT.up_to(4096),
        "The best groups, among which a token's experts are chosen.",
        needs="SIGMOID_ROUTER",
        default=1,
    )
    ROUTED_SCALE: float = row(
        POSITIVE, "Factor on the chosen experts' results.", needs="SIGMOID_ROUTER", default=1.0
    )
    ROUTER_BIAS_RATE: float = row(
        NON_NEGATIVE,
        "How far each update moves an expert's bias towards an even load.",
        Fact.SAME_SCORES,
        needs="SIGMOID_ROUTER",
        default=0.001,
    )

    def pattern(self) -> Sequence[Hashable]:
        return [True] if self.SIGMOID_ROUTER and Experts(self.experiment).NUM_EXPERTS else []

    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        return layer.adding(ChoiceBias())

    def check(self, around: Surroundings) -> Iterator[Finding]:
        if not self.pattern():
            return
        if BiasedExperts(self.experiment).pattern():
            yield error(
                "SIGMOID_ROUTER",
                "SIGMOID_ROUTER does not go with EXPERT_BIAS or GATE_LIMIT. Turn one side off.",
            )
        experts, groups, kept = Experts(self.experiment), self.ROUTER_GROUPS, self.GROUPS_PER_TOKEN
        size, rest = divmod(experts.NUM_EXPERTS or 0, groups)
        if rest or (groups > 1 and size < RANKED_BY):
            yield error(
                "ROUTER_GROUPS",
                f"ROUTER_GROUPS ({groups}) must divide NUM_EXPERTS ({experts.NUM_EXPERTS}) into "
                f"groups of at least {RANKED_BY}. Change one of them.",
            )
        elif kept > groups:
            yield error(
                "GROUPS_PER_TOKEN",
                f"GROUPS_PER_TOKEN ({kept}) is over ROUTER_GROUPS. Use at most {groups}.",
            )
        elif kept < groups and kept * size < experts.EXPERTS_PER_TOKEN:
            yield error(
                "GROUPS_PER_TOKEN",
                f"GROUPS_PER_TOKEN ({kept}) leaves {kept * size} experts, and EXPERTS_PER_TOKEN "
                f"is {experts.EXPERTS_PER_TOKEN}. Use more groups for each token.",
            )

    def miniature(self, small: Miniature) -> dict[str, object]:
        if self.ROUTER_GROUPS == 1:
            return {}
        kept = 1 if self.GROUPS_PER_TOKEN < self.ROUTER_GROUPS else 2
        return {"NUM_EXPERTS": 8, "ROUTER_GROUPS": 2, "GROUPS_PER_TOKEN": kept}
