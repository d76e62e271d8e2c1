"""A transformer's shape: its ends, and groups of layers that are alike.

Parameters, FLOPs, a device's share, the optimizer's state and Hugging Face's tensors all follow
from it. Tests hold it against the real models.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set

from paxml_exps.catalog.attributes import Attributes
from paxml_exps.catalog.layers import repeats, table
from paxml_exps.catalog.layers.kind import Kind
from paxml_exps.catalog.layers.parts import Family, Layer
from paxml_exps.catalog.layers.shared_rows import Sizes
from paxml_exps.catalog.layers.weights import Sides, Weight, dense, matrix
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.axes import Role

SAME_MODEL = 0.01  # a class's code may add this share of weights before formulas are refused
_LOGITS = "softmax.logits_ffn"


@dataclasses.dataclass(frozen=True)
class Ends:
    """What stands before the first layer and after the last."""

    vocabulary: int
    is_tied: bool
    positions: int  # the rows of a learned table of positions, or 0

    def weights(self, width: int, family: Family) -> Iterator[Weight]:
        columns, vocabulary = (width, Role.WEIGHTS), (self.vocabulary, Role.TENSOR)
        yield from dense(_LOGITS, columns, vocabulary, bias=family is Family.PAX)
        if not self.is_tied:
            yield matrix("embedding_lookup.emb_var", vocabulary, columns)
        if self.positions:
            yield matrix("position_emb.emb_var", (self.positions, Role.TENSOR), columns)
        yield from family.norm("final_ln", width)


def _layer(bare: Layer, kinds: Sequence[Kind], variants: tuple[Hashable, ...]) -> Layer:
    layer = dataclasses.replace(bare, variants=variants)
    for kind, variant in zip(kinds, variants, strict=True):
        layer = kind.placed_in(layer, variant) if variant else layer
    return layer


@dataclasses.dataclass(frozen=True)
class Shape:
    """Attributes:
    groups: Each is a layer, and how many of it follow one another.
    kinds: Those that the attributes have chosen, in the order of their table.
    """

    width: int
    family: Family
    ends: Ends
    groups: tuple[tuple[Layer, int], ...]
    kinds: tuple[Kind, ...] = dataclasses.field(compare=False)

    @classmethod
    def of(
        cls,
        experiment: object,
        traits: Set[Trait] = frozenset(),
        measured: Mapping[str, object] | None = None,
    ) -> "Shape":
        """Without `traits`, it is right but for the biases and the scales."""
        a, family = Sizes(experiment), Family.PAX
        for trait, each in {Trait.GPT3: Family.GPT3, Trait.LLAMA: Family.LLAMA}.items():
            family = each if trait in traits else family
        if not isinstance(a.NUM_LAYERS, int):
            raise TypeError("Only a transformer has a shape, and this model has no NUM_LAYERS.")
        kinds = tuple(table.chosen_by(experiment, measured=measured))
        layer = functools.cache(functools.partial(_layer, Layer(a.MODEL_DIMS, family), kinds))
        runs = itertools.groupby(repeats.variants_of(kinds))
        groups = tuple((layer(variants), len(list(run))) for variants, run in runs)
        positions = a.TRAINABLE_PE_MAX_SEQ_LEN if a.TRAINABLE_POSITION_EMB else 0
        ends = Ends(a.VOCAB_SIZE, not a.SEPARATE_EMBEDDING, positions)
        return cls(a.MODEL_DIMS, family, ends, groups, kinds)

    @functools.cached_property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(layer for layer, count in self.groups for _ in range(count))

    @property
    def depth(self) -> int:
        return len(self.layers)

    @functools.cached_property
    def counts(self) -> Mapping[Layer, int]:
        """Each different layer, and how many of it the model has."""
        counts = collections.Counter[Layer]()
        for layer, count in self.groups:
            counts[layer] += count
        return counts

    @functools.cached_property
    def end_weights(self) -> tuple[Weight, ...]:
        weights = list(self.ends.weights(self.width, self.family))
        for kind in self.kinds:
            weights = list(kind.changed_ends(weights))
        return tuple(weights)

    @functools.cached_property
    def weights(self) -> tuple[Weight, ...]:
        """A weight that several layers have stands here once, with the numbers of them all."""
        numbers, first = collections.defaultdict[Weight, list[int]](list), 0
        for layer, count in self.groups:
            for weight in layer.weights:
                numbers[weight] += range(first, first + count)
            first += count
        in_layers = (dataclasses.replace(w, layers=tuple(each)) for w, each in numbers.items())
        return (*self.end_weights, *in_layers)

    @functools.cached_property
    def matrices(self) -> tuple[Weight, ...]:
        return tuple(weight for weight in self.weights if weight.is_matrix)

    @functools.cached_property
    def trained_matrices(self) -> tuple[Weight, ...]:
        return tuple(weight for weight in self.matrices if weight.trains)

    @functools.cached_property
    def logits(self) -> Weight:
        """The matrix that makes the logits."""
        return next(w for w in self.end_weights if w.name == f"{_LOGITS}.linear.w")

    @functools.cached_property
    def trained_share_of_ends(self) -> float:
        tables = [weight for weight in self.end_weights if weight.is_matrix]
        return sum(w.count for w in tables if w.trains) / sum(w.count for w in tables)

    def most_parts(self, role: Role) -> int:
        """The most parts into which axes of this role can split all layers evenly, or 0."""
        sizes = (n for w in self.matrices if w.layers for n, each in w.dimensions if each is role)
        return math.gcd(*sizes)

    @property
    def params(self) -> int:
        """The parameters, before any padding for the mesh."""
        return sum(weight.count for weight in self.weights if weight.is_parameter)

    @property
    def trained_params(self) -> int:
        return sum(w.count for w in self.weights if w.is_parameter and w.trains)

    @property
    def active_params(self) -> int:
        """The parameters that one token meets."""
        return sum(weight.active for weight in self.weights if weight.is_parameter)

    def attention_flops(self, seq_len: int) -> int:
        """A token's FLOPs for attention's logits, and as many again for what the mask hides."""
        return sum(n * layer.attention.logit_flops(seq_len) for layer, n in self.counts.items())

    def flops_per_token(self, seq_len: int) -> int:
        """The FLOPs of the forward and backward products, as PaLM counts them for MFU.

        A matrix that does not train spares the product that would make its gradient.
        """
        matrices = (self.logits, *(weight for weight in self.matrices if weight.layers))
        products = sum((4 + 2 * weight.trains) * weight.active for weight in matrices)
        others = sum(
            count * part.flops(layer, seq_len)
            for layer, count in self.counts.items()
            for part in layer.parts
        )
        return products + others + self.attention_flops(seq_len)


def shape_of(spec: Spec) -> Shape:
    """The Spec keeps it, as it would a cached property, since checks and figures ask many times."""
    if "_shape" not in (kept := vars(spec)):
        measured = spec.built.measured if spec.built else None
        kept["_shape"] = Shape.of(spec.values, spec.traits, measured)
    return kept["_shape"]


def has_experts(spec: Spec) -> bool:
    """Whether it has matrices that the mesh's expert axis would split."""
    return spec.has(Trait.TRANSFORMER) and bool(shape_of(spec).most_parts(Role.EXPERTS))


def _mlp_matrices(a: Attributes) -> list[Sides]:
    widths = [a.INPUT_DIM, *[a.HIDDEN_DIM] * (a.NUM_LAYER - 1), a.OUTPUT_DIM]
    return [*itertools.pairwise(widths), (a.INPUT_DIM, a.INPUT_DIM)]


def count_params(spec: Spec) -> int:
    """The parameters of a transformer or an MLP."""
    if spec.has(Trait.MLP):
        return sum((rows + 1) * columns for rows, columns in _mlp_matrices(spec.values))
    return shape_of(spec).params


def flops_per_token(spec: Spec) -> int:
    if spec.has(Trait.MLP):
        return 6 * sum(map(math.prod, _mlp_matrices(spec.values)))
    return shape_of(spec).flops_per_token(spec.values.MAX_SEQ_LEN)
