"""A transformer's shape: its weights, and what it computes with them.

Parameters, FLOPs, a device's share, the optimizer's state and Hugging Face's tensors all follow
from it. Tests hold it against the real models.
"""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Set
from typing import Any

from paxml_exps.catalog.attributes import Attributes, lenient
from paxml_exps.catalog.mesh import Role
from paxml_exps.catalog.spec import Spec, Trait

Sides = tuple[int, int]  # of a matrix
Dimension = tuple[int, Role | None]  # its size, and the role of the axes that split it

SAME_MODEL = 0.01  # a class's code may add this share of weights before formulas are refused
PAX_NORM_EPSILON = 1e-6
ATTENTION, BLOCK = "self_attention", "ff_layer"
_RELATIVE_BUCKETS = 32
_DCONV_KERNEL = 3
_FP8_STATE = 3 * (1 + 1024)  # of a product: a scale and a history for input, kernel and gradient


class Family(enum.Enum):
    PAX = "Praxis's defaults, with a learned scale on queries and a bias on the logits"
    GPT3 = "neither of those"
    LLAMA = "neither, nor biases in norms and feed-forward blocks"


@dataclasses.dataclass(frozen=True)
class Weight:
    """Named as in Pax, but with queries, keys and values apart even where one array holds them."""

    name: str
    dimensions: tuple[Dimension, ...]
    layers: int | None = None  # how many have one. None: it belongs to no layer
    is_matrix: bool = False

    @property
    def is_of_experts(self) -> bool:
        """Its first dimension then runs over them, and each has a matrix of its own."""
        return self.dimensions[0][1] is Role.EXPERTS

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(size for size, _ in self.dimensions)

    @property
    def copies(self) -> int:
        """Of its matrix or vector, in the whole model."""
        return (self.layers or 1) * (self.sizes[0] if self.is_of_experts else 1)

    @property
    def count(self) -> int:
        """Its numbers, in the whole model."""
        return math.prod(self.sizes) * (self.layers or 1)

    @property
    def sides(self) -> Sides:
        rows, *columns = self.sizes[self.is_of_experts :]
        return rows, math.prod(columns)

    def share(self, splits: Mapping[Role, int]) -> int:
        """The numbers of one layer's that a device holds. Uneven shares are padded."""
        parts = ((size, splits.get(role, 1) if role else 1) for size, role in self.dimensions)
        return math.prod(math.ceil(size / count) for size, count in parts)


@dataclasses.dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    positions: int  # the longest sequence, and the rows of a learned table of positions
    epsilon: float
    activation: str  # as ACTIVATION_CLS names it
    is_tied: bool
    attention_bias: bool
    rope_theta: float | None = None  # None: no rotary embedding
    scales_embedding: bool = False
    attention_cap: float | None = None
    logit_cap: float | None = None
    family: Family = Family.GPT3
    stated_head_width: int | None = None  # None: the heads share out the model's width
    gated: bool = False
    learns_positions: bool = False
    has_post_norms: bool = False  # beside those before each block
    has_relative_bias: bool = False
    relative_width: int | None = None
    has_convolution: bool = False
    fp8_products: int = 0  # in a layer
    has_qk_norm: bool = False
    rope_scaling: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)
    window: int | None = None
    window_pattern: str = "L"
    local_rope_theta: float | None = None
    query_scale_width: float | None = None
    experts: int | None = None
    experts_per_token: int = 2
    normalizes_routing: bool = True

    @classmethod
    def of(cls, experiment: Attributes, traits: Set[Trait] = frozenset()) -> "Shape":
        """Without `traits`, it is right but for the biases and the scales."""
        a, family = lenient(experiment), Family.PAX
        for trait, each in {Trait.GPT3: Family.GPT3, Trait.LLAMA: Family.LLAMA}.items():
            family = each if trait in traits else family
        heads, gated = a.NUM_HEADS or a.MODEL_DIMS // (a.DIMS_PER_HEAD or 1), a.USE_GATED_ACTIVATION
        return cls(
            layers=a.NUM_LAYERS,
            width=a.MODEL_DIMS,
            hidden=a.HIDDEN_DIMS,
            heads=heads,
            kv_heads=a.NUM_KV_HEADS or heads,
            vocabulary=a.VOCAB_SIZE,
            positions=a.TRAINABLE_PE_MAX_SEQ_LEN if a.TRAINABLE_POSITION_EMB else a.MAX_SEQ_LEN,
            epsilon=PAX_NORM_EPSILON if a.LAYERNORM_EPSILON is None else a.LAYERNORM_EPSILON,
            activation=a.ACTIVATION_CLS,
            is_tied=not a.SEPARATE_EMBEDDING,
            attention_bias=bool(a.USE_BIAS),
            rope_theta=(a.ROPE_THETA or 10_000) if a.USE_ROTARY_POSITION_EMB else None,
            scales_embedding=family is Family.PAX
            if a.SCALE_EMBEDDING is None
            else bool(a.SCALE_EMBEDDING),
            attention_cap=max(a.ATTEN_LOGIT_CAP or 0, 0) or None,
            logit_cap=abs(a.SOFTMAX_CAP_LOGITS or 0) or None,
            family=family,
            stated_head_width=a.DIMS_PER_HEAD,
            gated=bool(gated),
            learns_positions=bool(a.TRAINABLE_POSITION_EMB),
            has_post_norms=a.NORM_POLICY == "primer_hybrid",
            has_relative_bias=bool(a.RELATIVE_BIAS),
            relative_width=a.REL_POS_EMB_DIM,
            has_convolution=bool(a.ENABLE_DCONV),
            fp8_products=(2 if a.COMBINE_QKV else 4) + (3 if gated else 2) if a.USE_FP8 else 0,
            has_qk_norm=bool(a.QK_NORM),
            rope_scaling=a.ROPE_SCALING,
            window=a.SLIDING_WINDOW,
            window_pattern=a.WINDOW_PATTERN,
            local_rope_theta=a.LOCAL_ROPE_THETA,
            query_scale_width=a.QUERY_SCALE_WIDTH,
            experts=a.NUM_EXPERTS,
            experts_per_token=a.EXPERTS_PER_TOKEN,
            normalizes_routing=bool(a.NORMALIZE_ROUTING),
        )

    @property
    def head_width(self) -> int:
        return self.stated_head_width or self.width // self.heads

    @functools.cached_property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's. None: it sees all earlier tokens."""
        kinds = itertools.islice(itertools.cycle(self.window_pattern), self.layers)
        return tuple(self.window if kind == "L" else None for kind in kinds)

    @property
    def period(self) -> int:
        """The fewest layers whose repeats make up the model."""
        sizes = (n for n in range(1, self.layers + 1) if self.layers % n == 0)
        return next(n for n in sizes if self.windows[:n] * (self.layers // n) == self.windows)

    def _dense(
        self, name: str, rows: Dimension, columns: Dimension, *, bias: bool
    ) -> Iterator[Weight]:
        yield Weight(f"{name}.linear.w", (rows, columns), is_matrix=True)
        if bias:
            yield Weight(f"{name}.bias.b", (columns,))

    def _norm(self, name: str) -> Iterator[Weight]:
        for part in ("scale",) if self.family is Family.LLAMA else ("scale", "bias"):
            yield Weight(f"{name}.{part}", ((self.width, None),))

    def _attention(self) -> Iterator[Weight]:
        width, head = (self.width, Role.WEIGHTS), (self.head_width, None)
        queries, keys = (self.heads, Role.TENSOR), (self.kv_heads, Role.TENSOR)
        for name, heads in {"query": queries, "key": keys, "value": keys, "post": queries}.items():
            yield Weight(f"{name}.w", (width, heads, head), is_matrix=True)
            if self.attention_bias:
                yield Weight(f"{name}.b", (width,) if name == "post" else (heads, head))
        for name in ("query", "key") if self.has_qk_norm else ():
            yield Weight(f"{name}.{name}_norm.scale", (head,))
        if self.family is Family.PAX:
            yield Weight("per_dim_scale.per_dim_scale", (head,))
        if self.has_relative_bias:
            yield Weight("relative_bias.wrb", (queries, (_RELATIVE_BUCKETS, None)))
        if self.has_convolution:
            yield Weight("dconv", ((3 * _DCONV_KERNEL, None), queries, head))
        if self.relative_width:
            rows = self.relative_width + 2 * self.attention_bias
            yield Weight("pos_proj", ((rows, None), queries, head))

    def _block(self) -> Iterator[Weight]:
        width, hidden = (self.width, Role.WEIGHTS), (self.hidden, Role.TENSOR)
        if self.experts:
            experts = self.experts, Role.EXPERTS
            yield Weight("router", (width, (self.experts, None)), is_matrix=True)
            for name in ("experts_up", "experts_gate")[: 1 + self.gated]:
                yield Weight(name, (experts, width, hidden), is_matrix=True)
            yield Weight("experts_down", (experts, hidden, width), is_matrix=True)
            return
        bias = self.family is not Family.LLAMA
        for name in ("ffn_layer1", "ffn_layer1_gate")[: 1 + self.gated]:
            yield from self._dense(name, width, hidden, bias=bias)
        yield from self._dense("ffn_layer2", hidden, width, bias=bias)

    def _layer(self) -> Iterator[Weight]:
        for part, weights in {ATTENTION: self._attention(), BLOCK: self._block()}.items():
            yield from (dataclasses.replace(w, name=f"{part}.{w.name}") for w in weights)
        for name in (
            ("pre_layer_norm", "post_layer_norm") if self.has_post_norms else ("layer_norm",)
        ):
            yield from (*self._norm(name), *self._norm(f"{BLOCK}.{name}"))
        if self.fp8_products:
            yield Weight("fp8_scales", ((self.fp8_products, None), (_FP8_STATE, None)))

    def _ends(self) -> Iterator[Weight]:
        width, vocabulary = (self.width, Role.WEIGHTS), (self.vocabulary, Role.TENSOR)
        has_bias = self.family is Family.PAX
        yield from self._dense("softmax.logits_ffn", width, vocabulary, bias=has_bias)
        if not self.is_tied:
            yield Weight("embedding_lookup.emb_var", (vocabulary, width), is_matrix=True)
        if self.learns_positions:
            rows = self.positions, Role.TENSOR
            yield Weight("position_emb.emb_var", (rows, width), is_matrix=True)
        yield from self._norm("final_ln")

    @functools.cached_property
    def weights(self) -> tuple[Weight, ...]:
        in_layers = (dataclasses.replace(weight, layers=self.layers) for weight in self._layer())
        return (*self._ends(), *in_layers)

    @functools.cached_property
    def matrices(self) -> tuple[Weight, ...]:
        return tuple(weight for weight in self.weights if weight.is_matrix)

    @functools.cached_property
    def layer_matrices(self) -> tuple[Weight, ...]:
        return tuple(weight for weight in self.matrices if weight.layers)

    @property
    def params(self) -> int:
        """Before any padding for the mesh."""
        return sum(weight.count for weight in self.weights)

    def _active(self, weight: Weight) -> int:
        """The numbers of it that one token meets."""
        return (
            weight.count // weight.sizes[0] * self.experts_per_token
            if weight.is_of_experts
            else weight.count
        )

    @property
    def active_params(self) -> int:
        return sum(map(self._active, self.weights))

    def attended(self, seq_len: int) -> int:
        """Over all layers, twice the positions that a token sees on average."""
        spans = (min(window or seq_len, seq_len) for window in self.windows)
        return sum(2 * span - span**2 // seq_len for span in spans)

    def attention_flops(self, seq_len: int) -> int:
        """A token's, forward and backward, and as many again for what the causal mask hides."""
        return 12 * self.heads * self.head_width * self.attended(seq_len)

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward matrix products, as PaLM counts them for MFU."""
        products = sum(map(self._active, self.layer_matrices)) + self.vocabulary * self.width
        return 6 * products + self.attention_flops(seq_len)


def shape_of(spec: Spec) -> Shape:
    return Shape.of(spec.values, spec.traits)


def _mlp_matrices(a: Attributes) -> list[Sides]:
    widths = [a.INPUT_DIM, *[a.HIDDEN_DIM] * (a.NUM_LAYER - 1), a.OUTPUT_DIM]
    return [*itertools.pairwise(widths), (a.INPUT_DIM, a.INPUT_DIM)]


def count_params(spec: Spec) -> int:
    """Of an MLP too."""
    if spec.has(Trait.MLP):
        return sum((rows + 1) * columns for rows, columns in _mlp_matrices(spec.values))
    return shape_of(spec).params


def flops_per_token(spec: Spec) -> int:
    if spec.has(Trait.MLP):
        return 6 * sum(map(math.prod, _mlp_matrices(spec.values)))
    return shape_of(spec).flops_per_token(spec.values.MAX_SEQ_LEN)
