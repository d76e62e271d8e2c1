"""The instant estimate: memory and time together, and what follows from them."""

import dataclasses
import functools
from typing import Any

from paxml_exps.planning import memory, timing
from paxml_exps.planning.hardware import Target
from paxml_exps.planning.placement import place
from paxml_exps.planning.workload import Workload

HBM_TOLERANCE = 0.15  # within this of the capacity, only the compiler can tell
# Nine in ten published steps took between these multiples of their estimate, each by constants
# that it had not set. benchmarks/planning/fit.py works them out.
STEP_RANGE = (0.90, 1.11)
BASIS = (
    "Times are estimates: FLOPs and bytes against the chip's published rates, with constants and a "
    "range from runs that others have published. Nothing here was timed on a TPU, and a real step "
    "may be slower than the range."
)
_KEYS = (
    *("hbm_bytes", "hbm_parts", "offloaded_bytes", "fits", "is_close", "splits_axes"),
    *("step_seconds", "step_seconds_range", "step_parts"),
    *("mfu", "mfu_palm", "tokens_per_second", "days", "chip_hours"),
)


def range_of(figure: float) -> list[float]:
    """The least and the most to expect of a figure that grows with the step, such as a cost."""
    return [figure * factor for factor in STEP_RANGE]


@dataclasses.dataclass(frozen=True)
class Estimate:
    work: Workload
    target: Target
    hbm_parts: dict[str, int]  # of one device, at the step's peak
    step_parts: dict[str, float]

    @property
    def hbm_bytes(self) -> int:
        return sum(self.hbm_parts.values())

    @property
    def hbm_share(self) -> float:
        return self.hbm_bytes / self.target.chip.usable_bytes

    @functools.cached_property
    def offloaded_bytes(self) -> int:
        return memory.offloaded_bytes(self.work)

    @property
    def host_share(self) -> float:
        """The share of a host's memory that its devices' activations take."""
        return self.offloaded_bytes * self.target.chip.devices / self.target.chip.host_bytes

    @property
    def fits(self) -> bool:
        return self.hbm_share <= 1 and self.host_share <= 1

    @property
    def is_close(self) -> bool:
        return abs(1 / self.hbm_share - 1) < HBM_TOLERANCE

    @property
    def splits_axes(self) -> bool:
        return place(self.work.layout.mesh.ici, self.target).splits_axes

    @property
    def step_seconds(self) -> float:
        return sum(self.step_parts.values())

    @property
    def step_seconds_range(self) -> list[float]:
        return range_of(self.step_seconds)

    @property
    def tokens_per_second(self) -> float:
        return self.work.batch * self.work.seq_len / self.step_seconds

    def _utilisation(self, flops_per_token: int) -> float:
        peak = self.target.chips * self.target.chip.flops
        return self.tokens_per_second * flops_per_token / peak

    @property
    def mfu(self) -> float:
        return self._utilisation(self.work.causal_flops_per_token)

    @property
    def mfu_palm(self) -> float:
        """As published figures count: also the masked half of attention, which kernels skip."""
        return self._utilisation(self.work.flops_per_token)

    @property
    def days(self) -> float:
        return self.work.steps * self.step_seconds / 86_400

    @property
    def chip_hours(self) -> float:
        return 24 * self.days * self.target.chips

    def speed(self) -> dict[str, float]:
        """What a run records, to be held against its own speed."""
        return {"mfu": self.mfu, "tokens_per_second": self.tokens_per_second}

    def flat(self) -> dict[str, Any]:
        """The figures under their keys in `--json` output."""
        return {key: getattr(self, key) for key in _KEYS}


def basis_of(work: Workload) -> str:
    unseen = {"a pipeline": work.layout.pipeline, "this optimizer": work.optimizer.tasks}
    if names := [name for name, is_used in unseen.items() if is_used]:
        return f"{BASIS} None of those runs has {' or '.join(names)}."
    return BASIS


def estimate(work: Workload, target: Target) -> Estimate:
    """The mesh must match the target."""
    return Estimate(work, target, memory.hbm_parts(work, target), timing.step_parts(work, target))
