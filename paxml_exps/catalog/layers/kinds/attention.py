"""Praxis's attention, which every layer has unless a later kind replaces it."""

import dataclasses
from collections.abc import Hashable, Iterator

from paxml_exps.catalog.layers.kind import Kind
from paxml_exps.catalog.layers.parts import Attention, Family, Layer
from paxml_exps.catalog.layers.weights import Weight, matrix
from paxml_exps.catalog.terms.axes import Role

_RELATIVE_BUCKETS = 32
_DCONV_KERNEL = 3


@dataclasses.dataclass(frozen=True)
class Projections(Attention):
    """One matrix each makes the queries, the keys, the values and the output."""

    has_bias: bool = False
    has_qk_norm: bool = False
    has_relative_bias: bool = False
    relative_width: int | None = None
    has_convolution: bool = False

    def weights(self, layer: Layer) -> Iterator[Weight]:
        width, head = (layer.width, Role.WEIGHTS), (self.head_width, None)
        queries, keys = (self.heads, Role.TENSOR), (self.kv_heads, Role.TENSOR)
        for name, heads in {"query": queries, "key": keys, "value": keys, "post": queries}.items():
            yield matrix(f"{name}.w", width, heads, head, result="out" if name == "post" else name)
            if self.has_bias:
                yield Weight(f"{name}.b", (width,) if name == "post" else (heads, head))
        for name in ("query", "key") if self.has_qk_norm else ():
            yield Weight(f"{name}.{name}_norm.scale", (head,))
        if layer.family is Family.PAX:
            yield Weight("per_dim_scale.per_dim_scale", (head,))
        if self.has_relative_bias:
            yield Weight("relative_bias.wrb", (queries, (_RELATIVE_BUCKETS, None)))
        if self.has_convolution:
            yield Weight("dconv", ((3 * _DCONV_KERNEL, None), queries, head))
        if self.relative_width:
            rows = self.relative_width + 2 * self.has_bias
            yield Weight("pos_proj", ((rows, None), queries, head))


class DotProduct(Kind):
    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        attention = Projections(
            self.heads,
            self.kv_heads,
            self.head_width,
            value_width=self.head_width,
            is_capped=(self.ATTEN_LOGIT_CAP or 0) > 0,
            has_bias=bool(self.USE_BIAS),
            has_qk_norm=bool(self.QK_NORM),
            has_relative_bias=bool(self.RELATIVE_BIAS),
            relative_width=self.REL_POS_EMB_DIM,
            has_convolution=bool(self.ENABLE_DCONV),
        )
        return dataclasses.replace(layer, attention=attention)
