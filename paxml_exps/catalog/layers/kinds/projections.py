"""Changes to attention's projections that a few families make."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence

from paxml_exps.catalog.layers.kind import Kind
from paxml_exps.catalog.layers.parts import ATTENTION, Addition, Layer
from paxml_exps.catalog.layers.weights import Weight
from paxml_exps.catalog.terms.rows import Fact, row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import BOOL


@dataclasses.dataclass(frozen=True)
class WithoutOutputBias(Addition):
    def changed(self, layer: Layer, weights: list[Weight]) -> Iterable[Weight]:
        return (weight for weight in weights if weight.name != f"{ATTENTION}.post.b")


class UnbiasedOutput(Kind):
    """Only the queries, keys and values have biases, as in Qwen2."""

    FAMILY = Trait.LLAMA

    USE_OUTPUT_BIAS: bool = row(
        BOOL,
        "False leaves out the bias of attention's output projection.",
        Fact.SHAPES,
        field="attention.use_output_bias",
        needs="USE_BIAS",
        default=True,
        formerly=True,
    )

    def pattern(self) -> Sequence[Hashable]:
        return [True] if self.USE_BIAS and not self.USE_OUTPUT_BIAS else []

    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        return layer.adding(WithoutOutputBias())


@dataclasses.dataclass(frozen=True)
class NormsOfAllHeads(Addition):
    def changed(self, layer: Layer, weights: list[Weight]) -> Iterable[Weight]:
        each = layer.attention
        widths = {
            f"{ATTENTION}.{name}.{name}_norm.scale": heads * each.head_width
            for name, heads in (("query", each.heads), ("key", each.kv_heads))
        }
        for weight in weights:
            width = widths.get(weight.name)
            yield dataclasses.replace(weight, dimensions=((width, None),)) if width else weight


class WholeQkNorm(Kind):
    """One norm spans all the queries of a token, and another all its keys, as in OLMo."""

    FAMILY = Trait.LLAMA
    MODULE = "paxml_exps.modeling.kinds.whole_qk_norm"

    QK_NORM_ACROSS_HEADS: bool = row(
        BOOL,
        "QK_NORM takes all heads together, and not each by itself.",
        Fact.SHAPES,
        needs="QK_NORM",
        default=False,
    )

    def pattern(self) -> Sequence[Hashable]:
        return [True] if self.QK_NORM and self.QK_NORM_ACROSS_HEADS else []

    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        return layer.adding(NormsOfAllHeads())
