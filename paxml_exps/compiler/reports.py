"""What `compile` finds, and reading it from the reports that the TPU's compiler writes."""

import dataclasses
import enum
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paxml_exps.compiler.hlo import Collective, shape_bytes
from paxml_exps.errors import ExpsError
from paxml_exps.planning.hardware import GIB, Target

# The compiler writes this once it has placed every buffer and found that they fit.
PLACED = "*.after_optimizations_after_buffer_assignment.txt"
LARGEST = 3  # of the temporaries, which are named
MARGIN = 0.15  # the partitioner's figure for memory is mostly this near to the compiler's


class Program(str, enum.Enum):
    """A run compiles these programs, and must have room for each."""

    TRAIN = "the train step"
    INIT = "the initialisation"
    VALIDATION = "the validation step"


class Basis(str, enum.Enum):
    """Says where the figures for memory and collectives come from."""

    COMPILER = "tpu compiler"
    PARTITIONER = "partitioner"


class Part(str, enum.Enum):
    """The time of a step is divided into these parts."""

    PRODUCTS = "products"
    KERNELS = "kernels"
    FUSIONS = "fusions"  # the work between products. With the compiler's cycles, the products too
    ICI = "ICI"
    DCN = "DCN"
    HOST = "host"


@dataclasses.dataclass(frozen=True)
class CompileRequest:
    """Says for which slice, and how, an experiment is compiled."""

    target: Target
    batch: int | None  # the global one, which under pmap follows from the input
    options: Mapping[str, str]  # for the TPU's compiler
    basis: Basis = Basis.PARTITIONER
    memory_only: bool = False


class KernelError(ExpsError):
    """Pallas refuses to lower one of the program's kernels for the TPU."""


@dataclasses.dataclass(frozen=True)
class Operation:
    """Sums up all the calls of one operation in a step, on one device."""

    kind: str  # "product", "kernel", "fusion", a kind of collective, "to host" or "from host"
    part: str  # a Part
    layer: str
    phase: str  # "forward", "recomputation", "backward" or "update"
    shape: str  # of its result. Empty for the fusions of a layer, which count as one
    calls: int
    flops: int
    bytes: int  # that it reads and writes. Of a transfer, those of its result
    seconds: float  # that it adds to the step, so without what computation hides of a transfer
    axes: list[str] = dataclasses.field(default_factory=list)  # of the mesh, for a collective

    def times(self, turns: int) -> "Operation":
        return dataclasses.replace(
            self,
            calls=self.calls * turns,
            flops=self.flops * turns,
            bytes=self.bytes * turns,
            seconds=self.seconds * turns,
        )


@dataclasses.dataclass(frozen=True)
class Rematerialization:
    """Every device gathers this array whole, since two of its shardings do not go together."""

    layer: str
    phase: str
    shape: str


@dataclasses.dataclass(frozen=True)
class Compiled:
    """Holds the findings for one program, or for the train step `with_others`."""

    fits: bool
    hbm_parts: dict[str, int]  # of one device
    capacity_bytes: int
    largest_temporaries: list[str]  # as shapes, such as f32[8,20,4096,4096]
    collectives: list[Collective]
    splits_axes: bool  # Pax's own builder has no arrangement of the mesh on this slice
    generated_code: bool  # False if it stopped after placing the buffers
    versions: dict[str, str]
    seconds: float
    cpu_seconds: float
    host_bytes: int
    init_bytes: int | None = None
    validation_bytes: int | None = None  # None without validation
    too_large: str | None = None  # the first Program that does not fit
    basis: str = Basis.COMPILER.value
    flags: dict[str, str] = dataclasses.field(default_factory=dict)  # the compiler's options
    flop_parts: dict[str, int] = dataclasses.field(default_factory=dict)  # of one device
    operations: list[Operation] = dataclasses.field(default_factory=list)  # slowest first
    rematerializations: list[Rematerialization] = dataclasses.field(default_factory=list)
    kernel_refusals: list[str] = dataclasses.field(default_factory=list)

    @property
    def flops(self) -> int:
        return sum(self.flop_parts.values())

    @property
    def is_close(self) -> bool:
        """Says whether the TPU's compiler might give the other answer."""
        is_near = abs(self.peak_bytes / self.capacity_bytes - 1) < MARGIN
        return is_near and self.basis == Basis.PARTITIONER

    @property
    def hbm_bytes(self) -> int:
        return sum(self.hbm_parts.values())

    def with_others(self, init: "Compiled", validation: "Compiled | None") -> "Compiled":
        """An experiment fits only if all of its programs do."""
        programs = [each for each in (self, init, validation) if each]
        culprit = next((each for each in programs if not each.fits), self)
        return dataclasses.replace(
            self,
            fits=culprit.fits,
            too_large=culprit.too_large,
            largest_temporaries=culprit.largest_temporaries,
            kernel_refusals=list(dict.fromkeys(r for p in programs for r in p.kernel_refusals)),
            init_bytes=init.hbm_bytes,
            validation_bytes=validation.hbm_bytes if validation else None,
            seconds=round(sum(each.seconds for each in programs), 1),
            cpu_seconds=round(sum(each.cpu_seconds for each in programs), 1),
            host_bytes=max(each.host_bytes for each in programs),
        )

    @property
    def peak_bytes(self) -> int:
        return max(self.hbm_bytes, self.init_bytes or 0, self.validation_bytes or 0)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Compiled":
        """Rebuilds it from what `dataclasses.asdict` gave."""
        rows = {
            "collectives": [Collective(**row) for row in data.get("collectives", ())],
            "operations": [Operation(**row) for row in data.get("operations", ())],
            "rematerializations": [
                Rematerialization(**row) for row in data.get("rematerializations", ())
            ],
        }
        return cls(**{**data, **rows})


def _report(folder: Path, ending: str) -> str:
    found = list(folder.glob(f"*.after_optimizations{ending}.txt"))
    return found[0].read_text(encoding="utf-8") if found else ""


def program_text(folder: Path) -> str:
    return _report(folder, "")


@dataclasses.dataclass(frozen=True)
class Buffers:
    """Holds the compiler's placement in HBM, which it reports even if the program does not fit.

    JAX's `memory_analysis()` is no substitute: it needs a program that fits, and with libtpu
    0.0.42 its parts add up to more than the compiler allocates.
    """

    total: int
    temporaries: int
    largest: list[str]

    @classmethod
    def read(cls, folder: Path) -> "Buffers | None":
        usage = _report(folder, "-memory-usage-report")
        hbm = re.search(r"\(color=0\)\nTotal bytes\D*(\d+)(.*?)(?:Memory Space|\Z)", usage, re.S)
        if not hbm:
            return None
        temporaries = re.findall(  # memories other than HBM have a colour
            r"^allocation \d+: size (\d+), (?:page \d+, )?preallocated-temp",
            _report(folder, "-buffer-assignment"),
            re.M,
        )
        # A row is a place in memory, with the shapes that take turns in it.
        rows = (re.findall(r"\w+\[[\d,]*\]", row) for row in hbm[2].splitlines())
        shapes = (max(row, key=shape_bytes) for row in rows if row)
        return cls(int(hbm[1]), sum(map(int, temporaries)), list(dict.fromkeys(shapes))[:LARGEST])


def is_out_of_hbm(message: str) -> bool:
    return "RESOURCE_EXHAUSTED" in message and "hbm" in message.partition("\n")[0].lower()


def stated_capacity(message: str) -> int | None:
    found = re.search(r"(?:available HBM \(|Used \S+ of )([\d.]+)G", message)
    return int(float(found[1]) * GIB) if found else None
