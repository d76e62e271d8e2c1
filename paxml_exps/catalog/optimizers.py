"""The optimizers that OPTIMIZER names: one descriptor each, and what follows from it."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paxml_exps.catalog.attributes import Attributes
    from paxml_exps.catalog.shape import Shape, Sides

_FLOAT32 = 4
_LEAST_KRON_SCALE = 10.0  # of a miniature, whose factors have no time to grow


@dataclasses.dataclass(frozen=True)
class OptimizerCost:
    """Memory, in bytes for each of the model's weights."""

    moments: float
    triangles: float = 0  # Kron's, which the mesh splits as it does the weights
    blocks: tuple[tuple[int, float], ...] = ()  # Shampoo's: a matrix's count, and bytes for each
    is_preconditioned: bool = False

    def _factors(self, shards: int) -> float:
        padded = (math.ceil(count / shards) * shards * each for count, each in self.blocks)
        return self.triangles + sum(padded)

    def state(self, shards: int) -> float:
        """`shards` devices share each matrix."""
        return self.moments + self._factors(shards)

    def scratch(self, shards: int) -> float:
        """During the update, beside the gradients: new factors, and the preconditioned step."""
        return self._factors(shards) + _FLOAT32 * self.is_preconditioned


ADAM = OptimizerCost(moments=2 * _FLOAT32)


@dataclasses.dataclass(frozen=True)
class Limit:
    """On the sides of the matrices that an optimizer preconditions."""

    attribute: str
    fate: str  # completes "matrices with a side over it ..."
    sides: "Callable[[Attributes, Sides], list[int]]" = lambda _, sides: list(sides)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """Attributes:
    implementation: Its class, below `modeling.optimizers`.
    cost: Its state, with momentum and without schedule-free's averages.
    prefix: That of its own attributes, whose rows hold their defaults and fields.
    fixed: Fields of its class that no attribute sets.
    miniature: Its attributes in a miniature of this width and warm-up.
    exports_as_adamw: `export megatron` puts AdamW in its place and says so. Else it refuses.
    """

    label: str
    implementation: str
    cost: "Callable[[Attributes, Shape], OptimizerCost]"
    prefix: str | None = None
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    has_second_moment: bool = True
    limit: Limit | None = None
    miniature: "Callable[[Attributes, int, int], dict[str, Any]]" = lambda *_: {}
    exports_as_adamw: bool = False

    def reads(self, name: str) -> bool:
        return self.prefix is not None and name.startswith(self.prefix)


def _per_weight(total: float, shape: "Shape") -> float:
    return total / sum(matrix.count for matrix in shape.matrices)


def kron_sides(a: "Attributes", sides: "Sides") -> list[int]:
    """The sides of a matrix that KRON_MEMORY_SAVE leaves a triangular factor, if short enough."""
    return sorted(sides)[: {None: 2, "one_diag": 1, "all_diag": 0}[a.KRON_MEMORY_SAVE]]


def _kron_cost(a: "Attributes", shape: "Shape") -> OptimizerCost:
    count = sum(
        side**2 * matrix.copies
        for matrix in shape.matrices
        for side in kron_sides(a, matrix.sides)
        if side <= a.KRON_MAX_TRIANGULAR_SIZE
    )
    size = count * (2 if a.KRON_DTYPE == "bfloat16" else _FLOAT32)
    return OptimizerCost(_FLOAT32, _per_weight(size, shape), is_preconditioned=True)


def _shampoo_cost(a: "Attributes", shape: "Shape") -> OptimizerCost:
    size, by_count = a.SHAMPOO_BLOCK_SIZE, collections.Counter[int]()
    for matrix in shape.matrices:
        if max(matrix.sides) <= a.SHAMPOO_MAX_SIZE:
            count = math.prod(math.ceil(side / size) for side in matrix.sides)
            statistics = sum(min(side, size) ** 2 for side in matrix.sides)
            by_count[count] += 2 * _FLOAT32 * statistics * matrix.copies  # and as many roots
    blocks = tuple((count, _per_weight(each, shape)) for count, each in by_count.items())
    return OptimizerCost(ADAM.moments, blocks=blocks, is_preconditioned=True)


def _muon_cost(a: "Attributes", shape: "Shape") -> OptimizerCost:
    """Only the embeddings have a second moment."""
    tables = sum(matrix.count for matrix in shape.matrices if not matrix.layers)
    return OptimizerCost(_FLOAT32 * (1 + _per_weight(tables, shape)), is_preconditioned=True)


_SHAMPOO = Optimizer(
    "Shampoo",
    "layerwise.Shampoo",
    _shampoo_cost,
    prefix="SHAMPOO_",
    exports_as_adamw=True,
    fixed={"caspr": False},
    limit=Limit("SHAMPOO_MAX_SIZE", "take RMSProp's step"),
    miniature=lambda a, width, warmup: {  # several blocks, and several roots
        "SHAMPOO_BLOCK_SIZE": min(a.SHAMPOO_BLOCK_SIZE, width),
        "SHAMPOO_ROOT_INTERVAL": min(a.SHAMPOO_ROOT_INTERVAL, warmup),
    },
)
OPTIMIZERS = {
    "adamw": Optimizer("AdamW", "layerwise.AdamW", lambda *_: ADAM),
    "kron": Optimizer(
        "Kron",
        "layerwise.Kron",
        _kron_cost,
        prefix="KRON_",
        exports_as_adamw=True,
        has_second_moment=False,
        limit=Limit(
            "KRON_MAX_TRIANGULAR_SIZE", "get only a diagonal factor for that side", kron_sides
        ),
        miniature=lambda a, *_: {
            "KRON_INITIAL_SCALE": max(a.KRON_INITIAL_SCALE, _LEAST_KRON_SCALE)
        },
    ),
    "shampoo": _SHAMPOO,
    "caspr": dataclasses.replace(_SHAMPOO, label="CASPR", fixed={"caspr": True}),
    "muon": Optimizer("Muon", "muon.Muon", _muon_cost, prefix="MUON_"),
}


def _has_a_choice(experiment: "Attributes") -> bool:
    """Only our transformers do. Another class may mean something else by these names."""
    return hasattr(experiment, "SCHEDULE_FREE_BETA")


def is_schedule_free(experiment: "Attributes") -> bool:
    return _has_a_choice(experiment) and bool(experiment.SCHEDULE_FREE)


def optimizer_of(experiment: "Attributes") -> str | None:
    """None is Pax's own Adam, which has no schedule-free form."""
    if not _has_a_choice(experiment):
        return None
    return experiment.OPTIMIZER or ("adamw" if experiment.SCHEDULE_FREE else None)


def descriptor_of(experiment: "Attributes") -> Optimizer | None:
    return OPTIMIZERS.get(optimizer_of(experiment) or "")


def readers_of(name: str) -> list[str]:
    """The optimizers that an attribute belongs to. None for one that all share."""
    return [key for key, optimizer in OPTIMIZERS.items() if optimizer.reads(name)]


def cost_of(a: "Attributes", shape: "Shape") -> OptimizerCost:
    if (optimizer := descriptor_of(a)) is None:
        return ADAM
    cost = optimizer.cost(a, shape)
    more = _FLOAT32 * is_schedule_free(a)  # two averages in place of momentum
    return dataclasses.replace(cost, moments=cost.moments + more)
