"""Products in FP8, whose scales Pax keeps among the parameters."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence

from paxml_exps.catalog.layers.kind import Kind
from paxml_exps.catalog.layers.parts import Addition, Layer
from paxml_exps.catalog.layers.weights import Weight

_STATE = 3 * (1 + 1024)  # a product has a scale and a history for its input, kernel and gradient


@dataclasses.dataclass(frozen=True)
class Scales(Addition):
    products: int

    def weights(self, layer: Layer) -> Iterator[Weight]:
        yield Weight("fp8_scales", ((self.products, None), (_STATE, None)))


class Fp8(Kind):
    def pattern(self) -> Sequence[Hashable]:
        return [True] if self.USE_FP8 else []

    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        in_attention, in_block = 2 if self.COMBINE_QKV else 4, 3 if self.USE_GATED_ACTIVATION else 2
        return layer.adding(Scales(in_attention + in_block))
