"""DeepSeek's attention, whose keys and values are made from one narrow vector for each token."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence

from paxml_exps.catalog.layers.kind import Kind, Miniature, Rung, Surroundings, nearest_multiple
from paxml_exps.catalog.layers.kinds.grouped_attention import GroupedAttention
from paxml_exps.catalog.layers.kinds.rotary import PartialRotary
from paxml_exps.catalog.layers.kinds.sinks import Sinks
from paxml_exps.catalog.layers.parts import Attention, Costs, Layer, Portion
from paxml_exps.catalog.layers.weights import Weight, dense, matrix
from paxml_exps.catalog.terms.axes import Role
from paxml_exps.catalog.terms.finding import Finding, error, warning
from paxml_exps.catalog.terms.rows import Fact, row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import BOOL, NON_NEGATIVE, SIZE

_JOINING_PASSES = (4, 4)  # over the queries and the keys, to join their parts and to split them
_EXCLUDED = ("COMBINE_QKV", "ENABLE_DCONV", "RELATIVE_BIAS", "QK_NORM", "USE_FP8")


@dataclasses.dataclass(frozen=True)
class Latents(Attention):
    """The rotary part of the keys comes with their latent vector, and all heads share it."""

    kv_rank: int = 0
    query_rank: int | None = None
    rotary_width: int = 0
    has_bias: bool = False

    def _latent(self, name: str, layer: Layer, rank: int, more: int = 0) -> Iterator[Weight]:
        width, columns = (layer.width, Role.WEIGHTS), (rank + more, None)
        yield from dense(f"{name}_latent", width, columns, bias=self.has_bias, result="latent")
        yield Weight(f"{name}_latent_norm.scale", ((rank, None),))

    def weights(self, layer: Layer) -> Iterator[Weight]:
        if self.query_rank:
            yield from self._latent("query", layer, self.query_rank)
        yield from self._latent("kv", layer, self.kv_rank, self.rotary_width)
        for name, result, rows, width in (
            ("query", "query", self.query_rank or layer.width, self.head_width),
            ("key", "key", self.kv_rank, self.head_width - self.rotary_width),
            ("value", "value", self.kv_rank, self.value_width),
            ("post", "out", layer.width, self.value_width),
        ):
            heads = (self.heads, Role.TENSOR)
            yield matrix(f"{name}.w", (rows, Role.WEIGHTS), heads, (width, None), result=result)
        if self.has_bias:
            yield Weight("post.b", ((layer.width, Role.WEIGHTS),))

    def costs(self, layer: Layer, portion: Portion) -> Costs:
        whole = portion.tokens * -(-self.heads // portion.tensor) * self.head_width
        forward, back = (count * whole for count in _JOINING_PASSES)
        return super().costs(layer, portion)._replace(passes=(forward, back))


class LatentAttention(Kind):
    FAMILY = Trait.LLAMA
    MODULE = "paxml_exps.modeling.kinds.latent_attention"

    KV_RANK: int | None = row(
        SIZE.or_none(),
        "Width of the latent vector that keys and values are made from. None: no latent attention.",
        Fact.SHAPES,
        field="attention.kv_rank",
    )
    QUERY_RANK: int | None = row(
        SIZE.or_none(),
        "The same for queries. None: one matrix makes them.",
        Fact.SHAPES,
        field="attention.query_rank",
        needs="KV_RANK",
    )
    ROTARY_DIMS: int = row(
        SIZE,
        "The last dimensions of a latent head, which alone are rotated.",
        Fact.SHAPES,
        field="attention.rotary_dims",
        needs="KV_RANK",
        default=64,
    )
    VALUE_DIMS: int = row(
        SIZE,
        "Width of a latent head's values.",
        Fact.SHAPES,
        field="attention.value_dims",
        needs="KV_RANK",
        default=128,
    )
    ROTARY_INTERLEAVED: bool = row(
        BOOL,
        "Rotate neighbours among ROTARY_DIMS together, and not their two halves.",
        field="attention.interleaves_rotary",
        needs="KV_RANK",
        default=False,
    )
    ROPE_LOGIT_GAIN: float = row(
        NON_NEGATIVE,
        "Latent logits grow by the square of 1 + 0.1 x this x the log of ROPE_SCALING's factor.",
        field="attention.logit_gain",
        needs="KV_RANK",
        default=0.0,
    )

    def pattern(self) -> Sequence[Hashable]:
        return [True] if self.KV_RANK else []

    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        attention = Latents(
            self.heads,
            self.heads,
            self.head_width,
            self.VALUE_DIMS,
            layer.attention.window,
            layer.attention.is_capped,
            kv_rank=self.KV_RANK or 0,
            query_rank=self.QUERY_RANK,
            rotary_width=self.ROTARY_DIMS,
            has_bias=bool(self.USE_BIAS),
        )
        return dataclasses.replace(layer, attention=attention)

    def check(self, around: Surroundings) -> Iterator[Finding]:
        if not self.KV_RANK:
            return
        excluded: dict[str, tuple[object, object]]
        excluded = {name: (getattr(self, name), False) for name in _EXCLUDED}
        excluded["ATTENTION_SINKS"] = Sinks(self.experiment).pattern(), False
        excluded["ROTARY_FRACTION"] = PartialRotary(self.experiment).pattern(), 1
        for name, (is_on, off) in excluded.items():
            if is_on:
                yield error(name, f"Latent attention (KV_RANK) has no {name}. Use {name}={off}.")
        if self.kv_heads != self.heads:
            yield error(
                "NUM_KV_HEADS",
                f"Latent attention (KV_RANK) makes keys for each of the {self.heads} heads, not "
                f"for {self.kv_heads}. Use NUM_KV_HEADS=None.",
            )
        if self.ROTARY_DIMS % 2 or self.head_width <= self.ROTARY_DIMS:
            yield error(
                "ROTARY_DIMS",
                f"ROTARY_DIMS ({self.ROTARY_DIMS}) must be even, and less than a head's width "
                f"({self.head_width}). Change it or DIMS_PER_HEAD.",
            )
        if self.ROPE_LOGIT_GAIN and not GroupedAttention(self.experiment).ROPE_SCALING:
            yield warning(
                "ROPE_LOGIT_GAIN",
                "ROPE_LOGIT_GAIN has no effect: ROPE_SCALING is None. Use ROPE_LOGIT_GAIN=0.",
            )

    def miniature(self, small: Miniature) -> dict[str, object]:
        return {
            "KV_RANK": small.width // 2,
            "QUERY_RANK": self.QUERY_RANK and 3 * small.width // 4,
            "ROTARY_DIMS": small.head_width // 2,
            "VALUE_DIMS": small.head_width,
        }

    def scaled(self, rung: Rung) -> dict[str, object]:
        share = rung.head_width / self.head_width
        return {
            "KV_RANK": rung.scaled(self.KV_RANK or 1),
            "QUERY_RANK": rung.scaled(self.QUERY_RANK or 1),
            "ROTARY_DIMS": nearest_multiple(self.ROTARY_DIMS * share, 2),
            "VALUE_DIMS": nearest_multiple(self.VALUE_DIMS * share, 1),
        }
