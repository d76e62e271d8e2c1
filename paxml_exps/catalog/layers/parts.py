"""A layer, and the parts that it is made of. Each kind subclasses the part that it puts there."""

import dataclasses
import enum
import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from paxml_exps.catalog.layers.weights import Weight

ATTENTION, BLOCK = "self_attention", "ff_layer"  # Praxis's names for those parts of a layer
_NORM_PASSES = (10, 20)  # over the residual stream, for norms, residual sums and transposes


class Family(enum.Enum):
    PAX = "Praxis's defaults, with a learned scale on queries and a bias on the logits"
    GPT3 = "neither of those"
    LLAMA = "neither, nor biases in norms and feed-forward blocks"

    def norm(self, name: str, width: int) -> Iterator[Weight]:
        """The weights of one of its norms."""
        for part in ("scale",) if self is Family.LLAMA else ("scale", "bias"):
            yield Weight(f"{name}.{part}", ((width, None),))


class Portion(NamedTuple):
    """What one device has of a microbatch, and into how many parts the mesh's axes split."""

    tokens: int
    seq_len: int
    residual: int  # the numbers of the residual stream that it holds between layers
    tensor: int
    experts: int
    sequence: int


class Move(NamedTuple):
    """A collective on activations, which is repeated in every forward and backward pass."""

    way: Literal["gather", "all_to_all", "shift"]
    axis: str
    size: int  # the numbers in its result
    times: int = 2  # in each pass
    spared: int = 0  # how many of those times a recomputation does without


class Costs(NamedTuple):
    """What a part costs one device, beyond the products with its matrices. Sizes count numbers.

    Attributes:
        activations: Those that a policy can keep, and that are no matrix's `result`.
        expert_rows: The rows that go through the matrices of the device's experts.
        buffers: What the backward pass holds beside the activations.
        passes: What the forward and the backward pass read and write in HBM between the products.
    """

    activations: Mapping[str, int] = {}
    expert_rows: int = 0
    buffers: int = 0
    passes: tuple[float, float] = (0, 0)
    moves: tuple[Move, ...] = ()


@dataclasses.dataclass(frozen=True)
class Part:
    """Its fields must be hashable. Layers whose parts are equal count as the same layer."""

    def weights(self, layer: "Layer") -> Iterable[Weight]:
        """Those of an attention or a block are named within it, and others within the layer."""
        return ()

    def flops(self, layer: "Layer", seq_len: int) -> int:
        """A token's FLOPs, forward and backward, that are neither a matrix's nor the logits'."""
        return 0

    def costs(self, layer: "Layer", portion: Portion) -> Costs:
        return Costs()

    @property
    def surveys_batch(self) -> bool:
        """Whether an accumulated step starts with a forward pass over the whole batch for it."""
        return False


@dataclasses.dataclass(frozen=True)
class Attention(Part):
    """The logits of its heads, whatever makes their queries, keys and values."""

    heads: int = 0
    kv_heads: int = 0
    head_width: int = 0  # of a query and a key
    value_width: int = 0
    window: int | None = None  # None: a token sees all earlier ones
    is_capped: bool = False

    def logit_flops(self, seq_len: int) -> int:
        """A token's FLOPs, forward and backward, and as many again for what the mask hides."""
        span = min(self.window or seq_len, seq_len)
        attended = 2 * span - span**2 // seq_len
        return 6 * self.heads * (self.head_width + self.value_width) * attended

    def costs(self, layer: "Layer", portion: Portion) -> Costs:
        heads, keys = (
            portion.tokens * math.ceil(count / portion.tensor)
            for count in (self.heads, self.kv_heads)
        )
        activations = {"context": heads * self.value_width, "scores": heads * portion.seq_len}
        if portion.sequence == 1:
            return Costs(activations)
        # Keys and values are gathered and get gradients. Queries and their results change places.
        width = (self.head_width + self.value_width) // 2
        all_keys = portion.sequence * keys * width
        moves = Move("gather", "sequence", all_keys), Move("shift", "sequence", heads * width)
        return Costs(activations, buffers=4 * all_keys, moves=moves)


@dataclasses.dataclass(frozen=True)
class Norms(Part):
    """Where the norms of a layer stand."""

    precede_blocks: bool = True
    follow_blocks: bool = False

    def costs(self, layer: "Layer", portion: Portion) -> Costs:
        count = portion.residual * (1 + (self.precede_blocks and self.follow_blocks) / 2)
        return Costs(passes=(_NORM_PASSES[0] * count, _NORM_PASSES[1] * count))


@dataclasses.dataclass(frozen=True)
class Addition(Part):
    """A part that goes with any attention, block and norms, and may change their weights."""

    def changed(self, layer: "Layer", weights: list[Weight]) -> Iterable[Weight]:
        """The layer's weights, given those that it has without this addition."""
        return [*weights, *self.weights(layer)]


@dataclasses.dataclass(frozen=True)
class Layer:
    """`variants` has an entry from the pattern of each chosen kind, and tells layers apart."""

    width: int
    family: Family
    variants: tuple[Hashable, ...] = ()
    attention: Attention = Attention()
    block: Part = Part()
    norms: Norms = Norms()
    additions: tuple[Addition, ...] = ()

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.norms, self.block, self.attention, *self.additions

    def adding(self, addition: Addition) -> "Layer":
        return dataclasses.replace(self, additions=(*self.additions, addition))

    def _own_weights(self) -> Iterator[Weight]:
        for name, part in ((ATTENTION, self.attention), (BLOCK, self.block)):
            yield from (dataclasses.replace(w, name=f"{name}.{w.name}") for w in part.weights(self))
        yield from self.norms.weights(self)

    @functools.cached_property
    def weights(self) -> tuple[Weight, ...]:
        weights = list(self._own_weights())
        for addition in self.additions:
            weights = list(addition.changed(self, weights))
        return tuple(weights)
