"""Praxis's norms, where NORM_POLICY puts them."""

import dataclasses
from collections.abc import Hashable, Iterator

from paxml_exps.catalog.layers.kind import Kind
from paxml_exps.catalog.layers.parts import BLOCK, Layer, Norms
from paxml_exps.catalog.layers.weights import Weight


@dataclasses.dataclass(frozen=True)
class ScaledNorms(Norms):
    def weights(self, layer: Layer) -> Iterator[Weight]:
        has_both = self.precede_blocks and self.follow_blocks
        for name in ("pre_layer_norm", "post_layer_norm") if has_both else ("layer_norm",):
            yield from layer.family.norm(name, layer.width)
            yield from layer.family.norm(f"{BLOCK}.{name}", layer.width)


class PraxisNorms(Kind):
    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        policy = self.NORM_POLICY or "pre"
        norms = ScaledNorms(policy in ("pre", "primer_hybrid"), follow_blocks=policy != "pre")
        return dataclasses.replace(layer, norms=norms)
