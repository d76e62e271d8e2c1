"""One device's share of a transformer's arrays, in elements, and which of them are kept."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Set
from typing import NamedTuple

from paxml_exps.catalog.layers.parts import Costs, Layer, Portion
from paxml_exps.catalog.mesh import Role
from paxml_exps.catalog.shape import Shape
from paxml_exps.planning.hardware import Chip
from paxml_exps.planning.program import Blocks, attention_blocks
from paxml_exps.planning.workload import StepChoices, Workload

QKV = frozenset({"query", "key", "value"})
_PROJECTIONS = (*QKV, "out")
_RESIDUALS = ("input", "out", "down")  # the activations that have the size of the residual stream
# What each of Praxis's checkpoint policies keeps of a layer, beside its input. It recomputes the
# rest. Policies that are not here keep nothing. "traced" is what a trace of a layer has shown.
_KEPT = {
    "SAVE_CONTEXT": ("context",),
    "SAVE_OUT_PROJ": ("out",),
    "SAVE_CONTEXT_AND_OUT_PROJ": ("context", "out"),
    "SAVE_QKV_OUT_PROJ": _PROJECTIONS,
    "SAVE_QKV_OUT_PROJ_SEPARATE": _PROJECTIONS,
    "SAVE_QUANTIZED": (*_PROJECTIONS, "context"),
    "SAVE_DOT_FOR_MLPERF_200B": (*_PROJECTIONS, "context"),
    "SAVE_DOT_EXCEPT_LOGITS_FFN1": (*_PROJECTIONS, "context", "down"),
    "SAVE_DOT_EXCEPT_LOGITS": (*_PROJECTIONS, "context", "up", "down"),
    "SAVE_DOT_ONLY": ("context", "scores"),
    "SAVE_EVERYTHING": ("context", "scores", "traced", "rest"),
}
# These go by the operation and not by a name, and also keep the result of every matrix.
_BY_OPERATION = ("SAVE_DOT_WITH_NO_BATCH_DIM", "SAVE_DOT_ONLY", "SAVE_EVERYTHING")


class Product(NamedTuple):
    """The products with one of a layer's matrices, or with those of a device's experts."""

    result: str
    copies: int
    rows: float  # that go through each
    weights: int
    activations: float  # the numbers that go into each and come out of it
    is_grouped: bool
    trains: bool


class Footprint(NamedTuple):
    """One layer on one device, for one microbatch, whatever the policy keeps of it.

    Attributes:
        weights: The numbers in its matrices as products use them, gathered over the data axis.
        expert_weights: Those of them that are not gathered over the expert axis.
        stored: The numbers in its matrices as they are stored.
        trained: The share of those that have gradients.
    """

    activations: Mapping[str, int]
    products: tuple[Product, ...]
    costs: Costs  # of all its parts together
    flops: float  # of the forward pass, beside those products and attention's logits
    weights: int
    expert_weights: int
    stored: int
    trained: float


def _costs(layer: Layer, portion: Portion) -> Costs:
    each = [part.costs(layer, portion) for part in layer.parts]
    return Costs(
        sum((collections.Counter(one.activations) for one in each), collections.Counter()),
        max(one.expert_rows for one in each),
        sum(one.buffers for one in each),
        (sum(one.passes[0] for one in each), sum(one.passes[1] for one in each)),
        tuple(move for one in each for move in one.moves),
    )


@functools.lru_cache(maxsize=4096)
def _footprint(layer: Layer, portion: Portion, data: int) -> Footprint:
    costs, matrices = _costs(layer, portion), [w for w in layer.weights if w.is_matrix]
    in_use = {Role.TENSOR: portion.tensor, Role.EXPERTS: portion.experts}
    activations, products = collections.Counter(costs.activations), []
    for matrix in matrices:
        if matrix.result is None:
            continue
        sizes, is_grouped = matrix.sizes_on(in_use), matrix.is_of_experts
        count, all_rows = (sizes.pop(0), costs.expert_rows) if is_grouped else (1, portion.tokens)
        rows, first, others = all_rows / count, sizes[0], math.prod(sizes[1:])
        sides = first * others, rows * (first + others)
        products.append(Product(matrix.result, count, rows, *sides, is_grouped, matrix.trains))
        activations[matrix.result] += all_rows * others
    at_rest = {Role.TENSOR: portion.tensor, Role.WEIGHTS: data}
    stored = sum(matrix.share(at_rest) for matrix in matrices)
    weights = sum(matrix.share(in_use) for matrix in matrices)
    # A router goes with its experts, since it is too small to matter.
    of_experts = weights - sum(each.weights for each in products if not each.is_grouped)
    flops = sum(part.flops(layer, portion.seq_len) for part in layer.parts)
    return Footprint(
        {**activations, **dict.fromkeys(_RESIDUALS, portion.residual)},
        tuple(products),
        costs,
        flops=portion.tokens * flops / 3 / portion.tensor,
        weights=weights,
        expert_weights=of_experts if any(each.is_grouped for each in products) else 0,
        stored=stored,
        trained=sum(w.share(at_rest) for w in matrices if w.trains) / (stored or 1),
    )


def _kept(choices: StepChoices, layer: Layer, footprint: Footprint) -> frozenset[str]:
    names = set(_KEPT.get(choices.remat, ()))
    # In a pipeline, the stage is a batch dimension of every product.
    is_batched = choices.remat == "SAVE_DOT_WITH_NO_BATCH_DIM" and choices.pipeline
    if choices.remat in _BY_OPERATION and not is_batched:
        names.update(product.result for product in footprint.products)
    elif not (choices.names_qkv or choices.offloaded):
        names -= QKV
    if choices.flash:
        names.discard("scores")
        if choices.remat == "SAVE_DOT_ONLY":
            names.discard("context")  # a kernel is no dot
    names |= choices.also_kept | choices.offloaded - {"input"}
    if not layer.norms.follow_blocks:
        names.discard("down")  # only a norm after the block would read it
    return frozenset(name for name in names if name in footprint.activations or name == "rest")


@dataclasses.dataclass(frozen=True)
class Group:
    """The layers of the model that are alike, and what one of them takes of a device."""

    layer: Layer
    share: float  # of the model's layers
    footprint: Footprint
    kept: frozenset[str]  # for the backward pass, beside the input, in HBM or on the host
    offloaded: frozenset[str]  # those on the host, which may include the input

    def size(self, name: str) -> int:
        """The numbers in one of its activations, or 0 if it has none of that name."""
        return self.footprint.activations.get(name, 0)

    def count(self, names: Set[str]) -> int:
        return sum(map(self.size, names))

    @property
    def inner(self) -> int:
        """The numbers in the activations inside its attention and its block, without the logits."""
        return self.count(self.footprint.activations.keys() - {*_RESIDUALS, "scores"})


@dataclasses.dataclass(frozen=True)
class Shares:
    groups: tuple[Group, ...]
    layers: int  # that the device holds
    block: int  # layers that it runs in one iteration
    iterations: int  # of the pipeline, in one pass; 1 without one
    # The residual stream of one microbatch.
    tokens: int
    gathered: int  # tokens x width
    residual: int  # the same, split over mdl
    # The weights as they are stored, and those of them that have gradients and optimizer state.
    stored_layers: float
    stored_embeddings: float
    trained_layers: float
    trained_embeddings: float
    # The embedding and the loss work on a whole pass, which the stages share.
    vocab: int
    loss_tokens: int

    @property
    def stored(self) -> float:
        return self.stored_layers + self.stored_embeddings

    @property
    def trained(self) -> float:
        return self.trained_layers + self.trained_embeddings

    def mean(self, amount: Callable[[Group], float]) -> float:
        """The mean over the model's layers."""
        return sum(group.share * amount(group) for group in self.groups)


def blocks_of(work: Workload, group: Group, chip: Chip) -> Blocks:
    """The blocks of flash attention in these layers."""
    parts, size = work.layout.mesh.splits[Role.SEQUENCE], work.item_bytes
    attention = group.layer.attention
    sizes = size * attention.head_width, size * group.size("query")
    return attention_blocks(chip.name, work.seq_len, parts, attention.window, *sizes)


def shares_of(work: Workload, model: Shape) -> Shares:
    choices, splits, pipeline = work.layout, work.layout.mesh.splits, work.layout.pipeline
    stages, data, mdl = splits[Role.STAGE], splits[Role.WEIGHTS], splits[Role.TENSOR]
    microbatches, repeats = (pipeline.microbatches, pipeline.repeats) if pipeline else (1, 1)
    tokens = work.rows(microbatches=microbatches) * work.own_length
    residual = tokens * (
        math.ceil(model.width / mdl) if choices.shards_activations else model.width
    )
    portion = Portion(
        tokens, work.seq_len, residual, mdl, splits[Role.EXPERTS], splits[Role.SEQUENCE]
    )
    layers, groups, stored, trained = model.depth // stages, [], 0.0, 0.0
    for layer, count in model.counts.items():
        footprint = _footprint(layer, portion, data)
        kept = _kept(choices, layer, footprint)
        offloaded = choices.offloaded & (kept | {"input"})
        groups.append(Group(layer, count / model.depth, footprint, kept, offloaded))
        stored += (size := count * footprint.stored / stages)
        trained += size * footprint.trained
    ends, vocab = model.ends, math.ceil(model.ends.vocabulary / mdl)
    embedding_shards = math.prod(work.axes[name] for name in choices.embedding_axes)
    rows = (2 - ends.is_tied) * vocab / embedding_shards + ends.positions / (data * mdl)
    return Shares(
        groups=tuple(groups),
        layers=layers,
        block=layers // repeats,
        iterations=microbatches * repeats + stages - 1,
        tokens=tokens,
        gathered=tokens * model.width,
        residual=residual,
        stored_layers=stored,
        stored_embeddings=rows * model.width,
        trained_layers=trained,
        trained_embeddings=rows * model.width * model.trained_share_of_ends,
        vocab=vocab,
        loss_tokens=work.rows(stages=stages) * work.own_length,
    )
