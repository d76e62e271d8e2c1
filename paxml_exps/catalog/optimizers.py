"""The optimizers that OPTIMIZER names: one descriptor each, and what follows from it."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from paxml_exps.catalog.attributes import Attributes
from paxml_exps.catalog.layers.weights import Sides, Weight
from paxml_exps.catalog.mesh import Role
from paxml_exps.catalog.schedule import chooses_optimizer, is_schedule_free
from paxml_exps.catalog.shape import Shape

_FLOAT32 = 4
_LEAST_KRON_SCALE = 10.0  # of a miniature, whose factors have no time to grow
# A TPU makes a more precise product out of this many in bfloat16.
_TENSORFLOAT32_PASSES, _FLOAT32_PASSES = 3, 6


@dataclasses.dataclass(frozen=True)
class Work:
    """What an optimizer's matrix work adds to AdamW's update, when the devices divide it.

    Attributes:
        flops: Those of its plain products. Eigendecompositions and triangular solves are left out.
        bfloat16_flops: The same, with a more precise product counted once for each of the passes
            that a TPU takes over it. Divide this by the chip's rate.
        traffic: The bytes in the results of its collectives. Nearly all are all-to-alls over the
            axes that split a matrix, and no computation of the model can hide them.
        memory: The bytes that it holds at its peak, on top of `OptimizerCost.scratch`.
    """

    flops: float = 0
    bfloat16_flops: float = 0
    traffic: float = 0
    memory: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(*(mine + vars(other)[name] for name, mine in vars(self).items()))

    def __mul__(self, times: float) -> "Work":
        return Work(*(times * amount for amount in vars(self).values()))


@dataclasses.dataclass(frozen=True)
class Task:
    """The same work on each of `count` matrices that are alike.

    Attributes:
        matrix: One of the weights that hold them.
        usual: The work on one matrix, at every step.
        refit: What a step that renews the preconditioner adds to that.
        parts: None if one device takes a whole matrix. Otherwise the work on each matrix has this
            many equal parts, which the devices share out.
    """

    matrix: Weight
    count: int
    usual: Work
    refit: Work = Work()
    parts: int | None = None

    def work(self, splits: Mapping[Role, int], *, refits: bool) -> Work:
        """One device's share. Where the matrices or their parts are uneven, it is the largest."""
        devices = math.prod(splits[role] for _, role in self.matrix.dimensions if role)
        apart = splits[Role.STAGE] if self.matrix.layers else 1
        if self.matrix.is_of_experts:  # their axis has the role WEIGHTS too, but splits no matrix
            apart *= splits[Role.EXPERTS]
            devices //= splits[Role.EXPERTS] ** 2
        held = math.ceil(self.count / apart)
        each = self.usual + self.refit * refits
        if devices == 1:
            each = dataclasses.replace(each, traffic=0)
        if self.parts is None:
            return each * math.ceil(held / devices)
        return each * (held * math.ceil(self.parts / devices) / self.parts)


@dataclasses.dataclass(frozen=True)
class OptimizerCost:
    """What an optimizer costs one device.

    `state` and `scratch` give memory, in bytes for each trained weight on the device. `work` and
    `mean_work` give the FLOPs, traffic and working memory of the whole update.
    """

    moments: float
    triangles: float = 0  # Kron's, which the mesh splits as it does the weights
    blocks: tuple[tuple[int, float], ...] = ()  # Shampoo's: a matrix's count, and bytes for each
    is_preconditioned: bool = False
    tasks: tuple[Task, ...] = ()
    refit_share: float = 0  # of the steps of a long run

    def work(self, splits: Mapping[Role, int], *, refits: bool = False) -> Work:
        """The matrix work of one device in one step, on a mesh with these `Mesh.splits`.

        It is all zeros for Adam. `refits` asks for a step that renews the preconditioner.
        """
        each = [task.work(splits, refits=refits) for task in self.tasks]
        peak = max((work.memory for work in each), default=0)  # the tasks run one after another
        return dataclasses.replace(sum(each, Work()), memory=peak)

    def mean_work(self, splits: Mapping[Role, int]) -> Work:
        """The mean over the steps of a long run, but the memory of the step that needs most."""
        usual, refit = self.work(splits), self.work(splits, refits=True)
        mean = usual * (1 - self.refit_share) + refit * self.refit_share
        return dataclasses.replace(mean, memory=refit.memory)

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
    sides: Callable[[Attributes, Sides], list[int]] = lambda _, sides: list(sides)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """Attributes:
    implementation: Its class, below `modeling.optimizers`.
    cost: Its matrix work, and its state with momentum and without schedule-free's averages.
    prefix: That of its own attributes, whose rows hold their defaults and fields.
    fixed: Fields of its class that no attribute sets.
    miniature: Its attributes in a miniature of this width and warm-up.
    exports_as_adamw: `export megatron` puts AdamW in its place and says so. Else it refuses.
    """

    label: str
    implementation: str
    cost: Callable[[Attributes, Shape], OptimizerCost]
    prefix: str | None = None
    fixed: Mapping[str, object] = dataclasses.field(default_factory=dict)
    has_second_moment: bool = True
    limit: Limit | None = None
    miniature: Callable[[Attributes, int, int], dict[str, object]] = lambda *_: {}
    exports_as_adamw: bool = False

    def reads(self, name: str) -> bool:
        return self.prefix is not None and name.startswith(self.prefix)


def _per_weight(total: float, shape: Shape) -> float:
    return total / (sum(matrix.count for matrix in shape.trained_matrices) or 1)


def _alike(matrices: Iterable[Weight]) -> Iterator[tuple[Weight, int]]:
    """One weight of each shape and sharding, and the number of such matrices in the model."""
    groups = collections.defaultdict(list)
    for matrix in matrices:
        groups[matrix.dimensions, matrix.layers].append(matrix)
    return ((group[0], len(group) * group[0].copies) for group in groups.values())


def _products(flops: float, passes: int = 1) -> Work:
    return Work(flops, passes * flops)


def kron_sides(a: Attributes, sides: Sides) -> list[int]:
    """The sides of a matrix that KRON_MEMORY_SAVE leaves a triangular factor, if short enough."""
    return sorted(sides)[: {None: 2, "one_diag": 1, "all_diag": 0}[a.KRON_MEMORY_SAVE]]


def _kron_triangles(a: Attributes, matrix: Weight) -> list[int]:
    return [side for side in kron_sides(a, matrix.sides) if side <= a.KRON_MAX_TRIANGULAR_SIZE]


def _kron_bytes(a: Attributes, matrix: Weight) -> int:
    """The size of one matrix's triangles."""
    item = 2 if a.KRON_DTYPE == "bfloat16" else _FLOAT32
    return item * sum(side**2 for side in _kron_triangles(a, matrix))


def _kron_tasks(a: Attributes, shape: Shape) -> Iterator[Task]:
    for matrix, count in _alike(shape.trained_matrices):
        if not (sides := _kron_triangles(a, matrix)):
            continue
        size, triangles = math.prod(matrix.sides), _kron_bytes(a, matrix)
        square = _FLOAT32 * max(sides) ** 2
        # A step applies each triangle and its transpose, and a refit has three such products.
        on_matrix = _products(2 * size * sum(sides))
        on_matrix += Work(traffic=2 * _FLOAT32 * size, memory=3 * _FLOAT32 * size)
        refit_on_matrix = _products(6 * size * sum(sides), _TENSORFLOAT32_PASSES)
        refit_on_matrix += Work(memory=2 * _FLOAT32 * size)
        cubes = 2 * sum(side**3 for side in sides)
        if not matrix.layers and len(sides) == 1:  # each device takes some of a table's rows
            yield Task(matrix, count, on_matrix, refit_on_matrix, parts=max(matrix.sides))
            refit = _products(cubes, _TENSORFLOAT32_PASSES) + Work(traffic=2 * square)
            yield Task(matrix, count, _products(cubes) + Work(traffic=triangles), refit)
            continue
        # Squaring a triangle first is cheaper, unless it is on the longer side.
        second = sum(2 * side * min(side**2, size) for side in sides)
        usual = _products(second) + Work(traffic=2 * triangles, memory=2 * triangles)
        refit = _products(cubes, _TENSORFLOAT32_PASSES) + Work(memory=3 * square)
        yield Task(matrix, count, on_matrix + usual, refit_on_matrix + refit)


def _kron_cost(a: Attributes, shape: Shape) -> OptimizerCost:
    size = sum(_kron_bytes(a, matrix) * matrix.copies for matrix in shape.trained_matrices)
    return OptimizerCost(
        _FLOAT32,
        _per_weight(size, shape),
        is_preconditioned=True,
        tasks=tuple(_kron_tasks(a, shape)),
        refit_share=1 / math.ceil(1 / a.KRON_UPDATE_PROBABILITY),
    )


def _shampoo_cost(a: Attributes, shape: Shape, applications: int = 1) -> OptimizerCost:
    """`applications` says how often a step multiplies each block by its two roots."""
    by_count, tasks = collections.Counter[int](), []
    for matrix, copies in _alike(shape.trained_matrices):
        if max(matrix.sides) > a.SHAMPOO_MAX_SIZE:
            continue
        count = math.prod(math.ceil(side / a.SHAMPOO_BLOCK_SIZE) for side in matrix.sides)
        height, width = (min(side, a.SHAMPOO_BLOCK_SIZE) for side in matrix.sides)
        by_count[count] += 2 * _FLOAT32 * (height**2 + width**2) * copies  # statistics and roots
        size = count * height * width
        # One device cuts a matrix into blocks and deals them out, and later joins them.
        trips = Work(traffic=4 * _FLOAT32 * size, memory=3 * _FLOAT32 * size)
        usual = _products(2 * (1 + applications) * size * (height + width), _FLOAT32_PASSES)
        roots = _products(2 * count * (height**3 + width**3), _FLOAT32_PASSES)
        tasks += [Task(matrix, copies, trips), Task(matrix, copies, usual, roots, parts=count)]
    return OptimizerCost(
        ADAM.moments,
        blocks=tuple((count, _per_weight(each, shape)) for count, each in by_count.items()),
        is_preconditioned=True,
        tasks=tuple(tasks),
        refit_share=1 / a.SHAMPOO_ROOT_INTERVAL,
    )


def _muon_cost(a: Attributes, shape: Shape) -> OptimizerCost:
    """Only the embeddings have a second moment, and only the layers have matrix work."""
    tables, tasks = sum(matrix.count for matrix in shape.trained_matrices if not matrix.layers), []
    for matrix, count in _alike(matrix for matrix in shape.trained_matrices if matrix.layers):
        size, side = math.prod(matrix.sides), min(matrix.sides)
        work = _products(a.MUON_STEPS * (4 * side * size + 2 * side**3))
        work += Work(traffic=2 * _FLOAT32 * size, memory=_FLOAT32 * (3 * size + 2 * side**2))
        tasks.append(Task(matrix, count, work))
    moments = _FLOAT32 * (1 + _per_weight(tables, shape))
    return OptimizerCost(moments, is_preconditioned=True, tasks=tuple(tasks))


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
    "caspr": dataclasses.replace(
        _SHAMPOO,
        label="CASPR",
        cost=lambda a, shape: _shampoo_cost(a, shape, applications=2),
        fixed={"caspr": True},
    ),
    "muon": Optimizer("Muon", "muon.Muon", _muon_cost, prefix="MUON_"),
}


def optimizer_of(experiment: Attributes) -> str | None:
    """None is Pax's own Adam, which has no schedule-free form."""
    if not chooses_optimizer(experiment):
        return None
    return experiment.OPTIMIZER or ("adamw" if experiment.SCHEDULE_FREE else None)


def descriptor_of(experiment: Attributes) -> Optimizer | None:
    return OPTIMIZERS.get(optimizer_of(experiment) or "")


def readers_of(name: str) -> list[str]:
    """The optimizers that an attribute belongs to. None for one that all share."""
    return [key for key, optimizer in OPTIMIZERS.items() if optimizer.reads(name)]


def cost_of(a: Attributes, shape: Shape) -> OptimizerCost:
    if (optimizer := descriptor_of(a)) is None:
        return ADAM
    cost = optimizer.cost(a, shape)
    more = _FLOAT32 * is_schedule_free(a)  # two averages in place of momentum
    return dataclasses.replace(cost, moments=cost.moments + more)
