"""First layers that have a plain feed-forward block, in a model whose others have experts."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence

from paxml_exps.catalog.layers.kind import Kind, Miniature, Rung, Surroundings, nearest_multiple
from paxml_exps.catalog.layers.kinds.experts import Experts
from paxml_exps.catalog.layers.kinds.feed_forward import DenseBlock
from paxml_exps.catalog.layers.parts import Layer
from paxml_exps.catalog.terms.axes import Role
from paxml_exps.catalog.terms.finding import Finding, either, error, multiples_near, warning
from paxml_exps.catalog.terms.rows import Fact, row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import DEPTH, SIZE, WHOLE


class DenseLayers(Kind):
    FAMILY = Trait.LLAMA
    MODULE = "paxml_exps.modeling.kinds.dense_layers"
    PER_LAYER = True
    VARIES_BY = "DENSE_LAYERS"

    DENSE_LAYERS: int = row(
        WHOLE.up_to(DEPTH.limit),
        "The first layers, which have no experts.",
        Fact.SHAPES,
        needs="NUM_EXPERTS",
        default=0,
    )
    DENSE_HIDDEN_DIMS: int | None = row(
        SIZE.or_none(),
        "Width of their feed-forward block. None: HIDDEN_DIMS.",
        Fact.SHAPES,
        needs="DENSE_LAYERS",
    )

    def pattern(self) -> Sequence[Hashable]:
        if not (self.DENSE_LAYERS and Experts(self.experiment).NUM_EXPERTS):
            return []
        return [number < self.DENSE_LAYERS for number in range(self.NUM_LAYERS)]

    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        hidden = self.DENSE_HIDDEN_DIMS or self.HIDDEN_DIMS
        return dataclasses.replace(layer, block=DenseBlock(hidden, bool(self.USE_GATED_ACTIVATION)))

    def check(self, around: Surroundings) -> Iterator[Finding]:
        if not self.pattern():
            return
        if self.DENSE_LAYERS >= self.NUM_LAYERS:
            yield error(
                "DENSE_LAYERS",
                f"DENSE_LAYERS ({self.DENSE_LAYERS}) leaves none of the {self.NUM_LAYERS} layers "
                f"with experts. Use at most {self.NUM_LAYERS - 1}, or NUM_EXPERTS=None.",
            )
        if (hidden := self.DENSE_HIDDEN_DIMS or 0) % (mdl := around.splits[Role.TENSOR]):
            yield warning(
                "DENSE_HIDDEN_DIMS",
                f"DENSE_HIDDEN_DIMS ({hidden}) is no multiple of the mesh's mdl axis ({mdl}), so "
                f"Pax pads it. What fits: {either(multiples_near(hidden, mdl))}.",
            )

    def miniature(self, small: Miniature) -> dict[str, object]:
        """Two layers of experts follow the dense one, so that a scan still has groups."""
        return {
            "NUM_LAYERS": min(self.NUM_LAYERS, 3),
            "DENSE_LAYERS": 1,
            "DENSE_HIDDEN_DIMS": self.DENSE_HIDDEN_DIMS and 6 * small.width,
        }

    def scaled(self, rung: Rung) -> dict[str, object]:
        return {
            "DENSE_LAYERS": nearest_multiple(self.DENSE_LAYERS * rung.share, 1),
            "DENSE_HIDDEN_DIMS": rung.scaled(self.DENSE_HIDDEN_DIMS or 1),
        }
