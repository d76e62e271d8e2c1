"""A mixture of experts in the place of the feed-forward block."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence

from paxml_exps.catalog.layers.expert_buffers import buffers_for
from paxml_exps.catalog.layers.kind import Kind, Miniature, Surroundings
from paxml_exps.catalog.layers.parts import Costs, Layer, Move, Part, Portion
from paxml_exps.catalog.layers.weights import Weight, matrix
from paxml_exps.catalog.terms.axes import Role
from paxml_exps.catalog.terms.finding import Finding, error, unless_multiple, warning
from paxml_exps.catalog.terms.rows import Fact, row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import BOOL, COUNT, NON_NEGATIVE

# Reads and writes of HBM in the forward and in the backward pass.
_ROUTING_PASSES = (6, 12)  # to sort the rows of experts, and to add up their results
_HIDDEN_PASSES = (3, 7)  # for their activation, which cannot be fused into a kernel


@dataclasses.dataclass(frozen=True)
class ExpertBlock(Part):
    experts: int
    per_token: int
    hidden: int
    is_gated: bool
    balances_whole_batch: bool

    def weights(self, layer: Layer) -> Iterator[Weight]:
        width, hidden = (layer.width, Role.WEIGHTS), (self.hidden, Role.TENSOR)
        experts, chosen = (self.experts, Role.EXPERTS), self.per_token
        yield matrix("router", width, (self.experts, None))
        for name in ("up", "gate")[: 1 + self.is_gated]:
            yield matrix(f"experts_{name}", experts, width, hidden, result=name, chosen=chosen)
        yield matrix("experts_down", experts, hidden, width, result="down", chosen=chosen)

    def costs(self, layer: Layer, portion: Portion) -> Costs:
        """A step waits for the device whose buffer is full."""
        buffers = buffers_for(portion.tokens, self.per_token, self.experts, portion.experts)
        routed, is_dealt = buffers.rows * layer.width, buffers.lanes > 1
        hidden = buffers.rows * -(-self.hidden // portion.tensor)
        forward, back = (  # rows that are dealt out are sorted on both devices
            routing * routed * (1 + is_dealt) + activation * hidden
            for routing, activation in zip(_ROUTING_PASSES, _HIDDEN_PASSES, strict=True)
        )
        # A recomputation sends no results back.
        all_tokens = portion.experts * portion.tokens * layer.width
        move = (
            Move("all_to_all", "expert", routed, spared=1)
            if is_dealt
            else Move("gather", "expert", all_tokens, spared=1)
        )
        return Costs(
            expert_rows=buffers.rows,
            buffers=4 * routed,  # the rows into the experts and out of them, with their gradients
            passes=(forward, back),
            moves=(move,) if portion.experts > 1 else (),
        )

    @property
    def surveys_batch(self) -> bool:
        return self.balances_whole_batch


class Experts(Kind):
    FAMILY = Trait.LLAMA
    MODULE = "paxml_exps.modeling.experts"
    RUNS_IN_PIPELINE = False

    NUM_EXPERTS: int | None = row(
        COUNT.up_to(4096).or_none(),
        "Feed-forward blocks of HIDDEN_DIMS in each layer. None: one, and no router.",
        Fact.SHAPES,
        field="block.num_experts",
    )
    EXPERTS_PER_TOKEN: int = row(
        COUNT.up_to(4096),
        "Those that the router gives each token to.",
        field="block.experts_per_token",
        needs="NUM_EXPERTS",
        default=2,
    )
    NORMALIZE_ROUTING: bool = row(
        BOOL,
        "Scale the chosen experts' probabilities to a sum of 1.",
        field="block.normalizes_routing",
        needs="NUM_EXPERTS",
        default=True,
    )
    BALANCE_LOSS: float = row(
        NON_NEGATIVE,
        "Weight of the loss that evens out the experts' loads.",
        Fact.SAME_SCORES,
        field="block.balance_weight",
        needs="NUM_EXPERTS",
        default=0.01,
    )
    BALANCE_PASSES_APART: bool = row(
        BOOL,
        "Even out the loads of each pass of an accumulated step, which is faster.",
        Fact.SAME_SCORES,
        Fact.OF_ACCUMULATION,
        needs="NUM_EXPERTS",
        default=False,
        formerly=True,
    )

    def pattern(self) -> Sequence[Hashable]:
        return [True] if self.NUM_EXPERTS else []

    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        block = ExpertBlock(
            self.NUM_EXPERTS or 1,
            self.EXPERTS_PER_TOKEN,
            self.HIDDEN_DIMS,
            is_gated=bool(self.USE_GATED_ACTIVATION),
            balances_whole_batch=not self.BALANCE_PASSES_APART,
        )
        return dataclasses.replace(layer, block=block)

    def check(self, around: Surroundings) -> Iterator[Finding]:
        groups, count = around.splits[Role.EXPERTS], self.NUM_EXPERTS
        if not count:
            if groups > 1:
                yield error(
                    "ICI_MESH_SHAPE",
                    "The mesh has an expert axis, but NUM_EXPERTS is not set. Use data.",
                )
            return
        # The experts are split by hand, so nothing is padded for them.
        mdl, others = around.splits[Role.TENSOR], around.splits[Role.WEIGHTS] // groups
        yield from unless_multiple("NUM_EXPERTS", count, groups, "expert axis")
        yield from unless_multiple("HIDDEN_DIMS", self.HIDDEN_DIMS, mdl, "mdl axis")
        yield from unless_multiple("MODEL_DIMS", self.MODEL_DIMS, others, "data and sequence axes")
        if count < self.EXPERTS_PER_TOKEN:
            yield error(
                "EXPERTS_PER_TOKEN",
                f"EXPERTS_PER_TOKEN ({self.EXPERTS_PER_TOKEN}) is over NUM_EXPERTS ({count}). "
                f"Use EXPERTS_PER_TOKEN={min(count, 2)}.",
            )
        elif self.EXPERTS_PER_TOKEN == 1 < count and self.NORMALIZE_ROUTING:
            yield warning(
                "NORMALIZE_ROUTING",
                "With one expert for each token, NORMALIZE_ROUTING makes its probability 1, so the "
                "router learns only from BALANCE_LOSS. Use NORMALIZE_ROUTING=False.",
            )
        if around.is_pipelined:
            yield error(
                "NUM_EXPERTS", "Experts cannot run in a pipeline. Use the mesh's expert axis."
            )
        if self.USE_FP8:
            yield error("USE_FP8", "The experts' products have no FP8 form. Use USE_FP8=False.")

    def miniature(self, small: Miniature) -> dict[str, object]:
        return {"NUM_EXPERTS": 4, "EXPERTS_PER_TOKEN": min(self.EXPERTS_PER_TOKEN, 2)}
