"""LoRA: two thin matrices beside each chosen one, whose product is added to it."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence

from paxml_exps.catalog.layers import patterns
from paxml_exps.catalog.layers.kind import Kind, Miniature, Surroundings
from paxml_exps.catalog.layers.parts import Addition, Layer
from paxml_exps.catalog.layers.weights import Weight
from paxml_exps.catalog.terms.finding import Finding, error
from paxml_exps.catalog.terms.rows import Fact, row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import BOOL, COUNT, POSITIVE

# These end the names of a matrix's two factors. One has its rows, and the other its columns.
ROWS, COLUMNS = "_lora_rows", "_lora_columns"
ADAPTERS = (f"*{ROWS}", f"*{COLUMNS}")
LINEAR_LAYERS = ("w", "experts_*")  # Praxis's projections and dense layers, and the experts


def is_adapter(name: str) -> bool:
    return name.endswith((ROWS, COLUMNS))


def scale_of(rank: int, alpha: float | None, is_stabilized: bool) -> float:
    """What the product of the two factors is multiplied by."""
    return (alpha or rank) / (rank**0.5 if is_stabilized else rank)


@dataclasses.dataclass(frozen=True)
class Adapters(Addition):
    rank: int
    targets: tuple[patterns.Pattern, ...]

    def changed(self, layer: Layer, weights: list[Weight]) -> Iterator[Weight]:
        """A part that was measured in the real model lists its adapters already."""
        for weight in (each for each in weights if not is_adapter(each.name)):
            yield weight
            if weight.is_matrix and patterns.any_matches(self.targets, weight.name):
                yield from self._factors(weight)

    def _factors(self, matrix: Weight) -> Iterator[Weight]:
        stack, rank = matrix.dimensions[: matrix.is_of_experts], (self.rank, None)
        rows, *columns = matrix.dimensions[len(stack) :]
        for ending, own in {ROWS: (rows, rank), COLUMNS: (rank, *columns)}.items():
            yield dataclasses.replace(
                matrix,
                name=matrix.name + ending,
                dimensions=(*stack, *own),
                result=matrix.result and "adapter",
            )


class Lora(Kind):
    FAMILY = Trait.SPMD
    MODULE = "paxml_exps.modeling.kinds.lora"
    NEEDS_BASE = "LORA_RANK"

    LORA_RANK: int | None = row(
        COUNT.up_to(4096).or_none(),
        "Train adapters of this rank, and freeze the first weights.",
        Fact.SHAPES,
        field="lm.lora_rank",
    )
    LORA_ALPHA: float | None = row(
        POSITIVE.or_none(),
        "Their product is scaled by this over the rank. None: the rank.",
        field="lm.lora_alpha",
        needs="LORA_RANK",
    )
    LORA_RANK_STABILIZED: bool = row(
        BOOL,
        "Scale by LORA_ALPHA over the rank's root, as rsLoRA does.",
        field="lm.lora_rank_stabilized",
        needs="LORA_RANK",
        default=False,
    )
    LORA_TARGETS: str | list[str] | None = row(
        patterns.PATTERNS.or_none(),
        "The matrices that get adapters. None: all linear layers and experts.",
        Fact.SHAPES,
        field="lm.lora_targets",
        needs="LORA_RANK",
    )

    @property
    def scale(self) -> float:
        return scale_of(self.LORA_RANK or 1, self.LORA_ALPHA, self.LORA_RANK_STABILIZED)

    @property
    def targets(self) -> tuple[patterns.Pattern, ...]:
        return patterns.listed(self.LORA_TARGETS or LINEAR_LAYERS)

    def pattern(self) -> Sequence[Hashable]:
        return [True] if self.LORA_RANK else []

    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        return layer.adding(Adapters(self.LORA_RANK or 1, self.targets))

    def new_weights(self) -> list[str]:
        return list(ADAPTERS)

    def check(self, around: Surroundings) -> Iterator[Finding]:
        if self.LORA_RANK and any(each.layers is not None for each in self.targets):
            yield error(
                "LORA_TARGETS",
                "LORA_TARGETS holds in all layers, so it takes no numbers. To leave some layers as "
                "they are, name them in FROZEN_WEIGHTS.",
            )

    def check_weights(self, weights: Sequence[Weight]) -> Iterator[Finding]:
        own = [w.name for w in weights if w.layers and w.is_matrix and not is_adapter(w.name)]
        names = [(name, None) for name in own]
        yield from patterns.unmatched("LORA_TARGETS", self.LORA_TARGETS, names, "matrix of a layer")
        chosen = {patterns.any_matches(self.targets, n) for n in own if patterns.is_projection(n)}
        if self.COMBINE_QKV and len(chosen) > 1:
            yield error(
                "LORA_TARGETS",
                "Under COMBINE_QKV, one matrix makes the queries, keys and values. Put query, key "
                "and value in LORA_TARGETS, or none of them.",
            )

    def miniature(self, small: Miniature) -> dict[str, object]:
        """It keeps the scale, which a large LORA_ALPHA over a small rank would not."""
        rank = min(self.LORA_RANK or 1, small.head_width)
        alpha = self.scale / scale_of(rank, 1, self.LORA_RANK_STABILIZED)
        return {"LORA_RANK": rank, "LORA_ALPHA": self.LORA_ALPHA and alpha}
