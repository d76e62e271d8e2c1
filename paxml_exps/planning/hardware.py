"""Facts about TPU chips and the slices that they come in. Nothing here knows of models.

The rates of the matrix units, HBM and the DCN are from Google Cloud's page on each generation, and
VMEM is from JAX's `pallas/mosaic/tpu_info.py`. The rates of the ICI and of the link to the host are
from the chapter on TPUs in "How to Scale Your Model" (jax-ml/scaling-book). A clock is the one at
which the matrix units give their published peak. Two rates are assumed: v4 has the DCN of v5p, and
tpu7x has the host link of v6e. A host's memory is that of Google Cloud's machine with four chips.
"""

import dataclasses
import math
import re

from paxml_exps.catalog.terms.value_types import MOST_DEVICES
from paxml_exps.errors import InputError

MIB, GIB = 2**20, 2**30
_CUBE = 4  # larger 3D slices are made of 4x4x4 cubes, and only those wrap round
_POD_SIDE = 16  # the only length at which an axis of a 2D slice wraps round

_SHAPES_3D = (
    *((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4), (4, 4, 4), (4, 4, 8), (4, 4, 12), (4, 8, 8)),
    *((8, 8, 8), (8, 8, 12), (8, 8, 16), (8, 12, 16), (8, 16, 16), (16, 16, 16)),
)
_SHAPES_2D = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))


@dataclasses.dataclass(frozen=True)
class Chip:
    """One generation. Rates are a whole chip's, as Google publishes them."""

    name: str
    flops: float  # bfloat16, a second
    hbm_bytes: int
    hbm_bytes_per_second: float
    ici_bytes_per_second: float  # one link, one way
    usable_gib: float  # of a device: what the compiler lets a program have
    mxu: int  # the side of its matrix unit
    cores: int  # as the N of NAME-N counts them
    devices: int  # as JAX counts them
    shapes: tuple[tuple[int, ...], ...]
    compiler_name: str
    dcn_bytes_per_second: float  # its share of its host's network, one way
    host_bytes_per_second: float  # to or from its host's memory, one way
    host_bytes: float  # its share of its host's memory
    clock_hz: float
    vmem_bytes: int  # of one TensorCore, which is what a kernel runs on

    @property
    def usable_bytes(self) -> int:
        return int(self.usable_gib * GIB)

    @property
    def is_megacore(self) -> bool:
        return self.cores > self.devices


CHIPS = {
    chip.name: chip
    for chip in (
        Chip(
            *("v4", 275e12, 32 * GIB, 1200e9, 45e9, 30.75, 128, 2, 1, _SHAPES_3D, "v4"),
            dcn_bytes_per_second=6.25e9,
            host_bytes_per_second=16e9,
            host_bytes=407e9 / 4,
            clock_hz=1.05e9,
            vmem_bytes=16 * MIB,
        ),
        Chip(
            *("v5e", 197e12, 16 * GIB, 810e9, 45e9, 15.75, 128, 1, 1, _SHAPES_2D, "v5e"),
            dcn_bytes_per_second=3.125e9,
            host_bytes_per_second=16e9,
            host_bytes=192e9 / 4,
            clock_hz=1.5e9,
            vmem_bytes=128 * MIB,
        ),
        Chip(
            *("v5p", 459e12, 95 * GIB, 2765e9, 90e9, 95.74, 128, 2, 1, _SHAPES_3D, "v5"),
            dcn_bytes_per_second=6.25e9,
            host_bytes_per_second=16e9,
            host_bytes=448e9 / 4,
            clock_hz=1.75e9,
            vmem_bytes=64 * MIB,
        ),
        Chip(
            *("v6e", 918e12, 32 * GIB, 1638e9, 90e9, 31.25, 256, 1, 1, _SHAPES_2D, "v6e"),
            dcn_bytes_per_second=12.5e9,
            host_bytes_per_second=32e9,
            host_bytes=720e9 / 4,
            clock_hz=1.75e9,
            vmem_bytes=128 * MIB,
        ),
        Chip(
            *("tpu7x", 2307e12, 192 * GIB, 7380e9, 100e9, 94.75, 256, 2, 2, _SHAPES_3D, "tpu7x"),
            dcn_bytes_per_second=12.5e9,
            host_bytes_per_second=32e9,
            host_bytes=960e9 / 4,
            clock_hz=2.2e9,
            vmem_bytes=64 * MIB,
        ),
    )
}
_ALIASES = {"v5litepod": "v5e", "v7x": "tpu7x"}


@dataclasses.dataclass(frozen=True)
class Target:
    """One or more equal slices, joined by the data-centre network (DCN)."""

    chip: Chip
    shape: tuple[int, ...]  # of one slice, in chips
    slices: int = 1

    @property
    def topology(self) -> str:
        return "x".join(map(str, self.shape))

    @property
    def name(self) -> str:
        """Of one slice, as `parse_target` reads it."""
        is_usual = self.shape in self.chip.shapes
        size = math.prod(self.shape) * self.chip.cores if is_usual else self.topology
        return f"{self.chip.name}-{size}"

    @property
    def flags(self) -> str:
        return f"--target {self.name}" + (f" --slices {self.slices}" if self.slices > 1 else "")

    @property
    def chips(self) -> int:
        return math.prod(self.shape) * self.slices

    @property
    def devices_per_slice(self) -> int:
        return math.prod(self.shape) * self.chip.devices

    @property
    def devices(self) -> int:
        return self.devices_per_slice * self.slices

    @property
    def host_bounds(self) -> tuple[int, int, int]:
        """The block of chips that one host drives."""
        return (1, 1, 1) if math.prod(self.shape) == 1 else (2, 2, 1)

    @property
    def hosts(self) -> int:
        return self.chips // math.prod(self.host_bounds)

    @property
    def wraps(self) -> tuple[bool, ...]:
        """For each axis of the slice, whether it is a ring."""
        if len(self.shape) == 2:
            return tuple(side == _POD_SIDE for side in self.shape)
        return (all(side % _CUBE == 0 for side in self.shape),) * 3

    def __str__(self) -> str:
        return self.name if self.slices == 1 else f"{self.slices} x {self.name}"


def slices_of(chip: Chip) -> list[Target]:
    """The usual sizes, smallest first."""
    return [Target(chip, shape) for shape in chip.shapes]


def slice_with(chip: Chip, devices: int) -> Target | None:
    return next((one for one in slices_of(chip) if one.devices == devices), None)


def _shape(chip: Chip, size: str) -> tuple[int, ...] | None:
    if "x" not in size:
        return next((s for s in chip.shapes if math.prod(s) * chip.cores == int(size)), None)
    shape = tuple(map(int, size.split("x")))
    of_cubes = len(shape) == len(chip.shapes[0]) == 3 and all(n and n % _CUBE == 0 for n in shape)
    in_a_pod = math.prod(shape) <= 2 * math.prod(chip.shapes[-1])
    return shape if shape in chip.shapes or (of_cubes and in_a_pod) else None


def parse_target(text: str, slices: int = 1) -> Target:
    """From `v5p-128`, or `v5p-4x4x20` for a slice of another shape."""
    generation, _, size = text.strip().lower().partition("-")
    chip = CHIPS.get(_ALIASES.get(generation, generation))
    if chip is None:
        raise InputError(
            f"{text!r} is no TPU slice. Give a generation ({', '.join(CHIPS)}) and a size, such "
            "as v5p-128."
        )
    shape = _shape(chip, size) if re.fullmatch(r"[0-9]{1,6}(x[0-9]{1,6})*", size) else None
    if shape is None:
        sizes = ", ".join(one.name for one in slices_of(chip))
        other = f", or a shape of 4x4x4 cubes such as {chip.name}-4x4x20"
        raise InputError(
            f"There is no slice {text}. Use {sizes}{other if len(chip.shapes[0]) == 3 else ''}."
        )
    if (target := Target(chip, shape, slices)).devices > MOST_DEVICES:
        raise InputError(f"{target} has over {MOST_DEVICES:,} devices. Use fewer --slices.")
    return target
