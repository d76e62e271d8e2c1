"""The declared mesh, and the batch that follows from it.

The functions take an experiment, or any object with its attributes.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

from paxml_exps.catalog.attributes import Attributes
from paxml_exps.catalog.terms.axes import ROLES, MeshShape, Role
from paxml_exps.errors import InputError

# What a list of three sizes stands for, and a list of four.
AXES = ("replica", "data", "mdl")
PIPELINE_AXES = ("stage", *AXES)


@dataclasses.dataclass(frozen=True)
class Mesh:
    axes: tuple[str, ...]
    ici: tuple[int, ...]
    dcn: tuple[int, ...]

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: i * d for axis, i, d in zip(self.axes, self.ici, self.dcn, strict=False)}

    @property
    def devices(self) -> int:
        return math.prod(self.ici) * math.prod(self.dcn)

    @property
    def is_listed(self) -> bool:
        """Whether a list can state it. Every other axis needs its name."""
        return self.axes in (AXES, PIPELINE_AXES)

    def written(self, sizes: Sequence[int]) -> list[int] | dict[str, int]:
        """Its ICI or DCN sizes, as an attribute takes them."""
        named = {axis: size for axis, size in zip(self.axes, sizes, strict=False) if size > 1}
        return list(sizes) if self.is_listed else named

    def axes_for(self, role: Role) -> tuple[str, ...]:
        return tuple(axis for axis in self.axes if role in ROLES.get(axis, ()))

    @functools.cached_property
    def splits(self) -> dict[Role, int]:
        """Into how many parts the axes of each role split."""
        return {role: math.prod(self.sizes[axis] for axis in self.axes_for(role)) for role in Role}


def mesh_attribute(experiment: Attributes) -> str:
    """The MLPs name their mesh differently."""
    is_mlp = hasattr(experiment, "MESH_SHAPE") and not hasattr(experiment, "DCN_MESH_SHAPE")
    return "MESH_SHAPE" if is_mlp else "ICI_MESH_SHAPE"


def declared_mesh(experiment: Attributes) -> Mesh | None:
    """None means pmap: data parallelism over whatever devices are attached."""
    ici: MeshShape | None = getattr(experiment, mesh_attribute(experiment), None)
    if ici is None:
        return None
    has_stages = hasattr(experiment, "NUM_STAGES") if isinstance(ici, Mapping) else len(ici) == 4
    listed = PIPELINE_AXES if has_stages else AXES
    shapes = ici, getattr(experiment, "DCN_MESH_SHAPE", None) or {}
    if not any(isinstance(shape, Mapping) and shape for shape in shapes) and not isinstance(
        ici, Mapping
    ):
        return Mesh(listed, tuple(ici), tuple(shapes[1] or [1] * len(ici)))
    named = [s if isinstance(s, Mapping) else dict(zip(listed, s, strict=False)) for s in shapes]
    axes = tuple(a for a in ROLES if a in listed or any(each.get(a, 1) > 1 for each in named))
    return Mesh(axes, *(tuple(each.get(axis, 1) for axis in axes) for each in named))


def per_device_batch(experiment: Attributes, *, training: bool = True) -> float:
    in_validation = None if training else getattr(experiment, "PERCORE_EVAL_BATCH_SIZE", None)
    return in_validation or experiment.PERCORE_BATCH_SIZE


def batch_on(devices: int, per_device: float) -> int:
    return int(per_device * devices + 1e-6)  # so that 1/3 on 3 devices is 1


def accumulation_steps(experiment: Attributes) -> int:
    """The forward and backward passes that make one update."""
    return getattr(experiment, "GRADIENT_ACCUMULATION_STEPS", 1)


def global_batch(experiment: Attributes, *, training: bool = True) -> int | None:
    """The sequences of one update, or of one validation batch."""
    mesh = declared_mesh(experiment)
    if mesh is None:
        return None
    at_once = batch_on(mesh.devices, per_device_batch(experiment, training=training))
    return at_once * (accumulation_steps(experiment) if training else 1)


def microbatch_problem(a: Attributes, batch: int, value: int) -> str | None:
    """Says why `value`, as MICROBATCH_SIZE or else NUM_MICROBATCHES, does not suit the batch."""
    if batch % value:
        return "does not divide it"
    count = value if a.NUM_MICROBATCHES else batch // value
    if a.STREAM_IO and count % a.NUM_STAGES:
        return f"gives {count} microbatches; STREAM_IO needs a multiple of {a.NUM_STAGES} stages"
    if a.CIRCULAR_REPEAT > 1 and count < a.NUM_STAGES:
        return f"gives {count} microbatches; CIRCULAR_REPEAT needs one for each of {a.NUM_STAGES}"
    return None


@dataclasses.dataclass(frozen=True)
class Infeed:
    hosts: int  # how many hosts read data
    batch_per_host: int


def plan_infeed(batch: int, *, hosts: int, devices_per_host: int) -> Infeed:
    """Spreads a global batch over as many hosts as Pax can feed it from.

    Among several hosts, each one's share must be below its device count or a multiple of it.
    """
    for feeding in range(hosts, 0, -1):
        share, rest = divmod(batch, feeding)
        if not rest and (hosts == 1 or share < devices_per_host or share % devices_per_host == 0):
            return Infeed(feeding, share)
    devices = hosts * devices_per_host
    raise InputError(
        f"A global batch of {batch} cannot be fed from {hosts} hosts of {devices_per_host} "
        f"devices. Use a batch a device of {math.ceil(batch / devices)}."
    )
