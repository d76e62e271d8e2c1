"""What run.json says of the devices, and of what `plan` expected of them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.errors import InputError
from paxml_exps.modeling.target_chip import GENERATIONS
from paxml_exps.planning.estimate import Estimate, estimate
from paxml_exps.planning.hardware import CHIPS, Target
from paxml_exps.planning.workload import workload_of

if TYPE_CHECKING:
    import jax


def slices(devices: Sequence[jax.Device]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices})


def _target(devices: Sequence[jax.Device]) -> Target | None:
    if (chip := CHIPS.get(GENERATIONS.get(devices[0].device_kind, ""))) is None:
        return None
    axes = zip(*(device.coords for device in devices), strict=True)
    shape = tuple(len(set(axis)) for axis in axes)[: len(chip.shapes[0])]
    shape = next((usual for usual in chip.shapes if sorted(usual) == sorted(shape)), shape)
    target = Target(chip, shape, slices(devices))
    return target if target.devices == len(devices) else None


def planned(spec: Spec, devices: Sequence[jax.Device]) -> Estimate | None:
    """The formulas know nothing of a class's own code, so such a class gets no estimate."""
    if (target := _target(devices)) and not spec.has(Trait.CUSTOM):
        with contextlib.suppress(InputError):  # a model that they do not cover
            return estimate(workload_of(spec), target)
    return None


def peak_bytes(devices: Sequence[jax.Device]) -> int:
    """Returns the most memory that one of the first host's devices has used, or 0 if none tells.

    A TPU counts only arrays as in use. A program's temporary buffers are what it has reserved.
    """
    every = (device.memory_stats() or {} for device in devices if device.process_index == 0)
    return max(
        max(
            stats.get("peak_bytes_in_use", 0),
            stats.get("bytes_in_use", 0) + stats.get("peak_bytes_reserved", 0),
        )
        for stats in every
    )


def to_record(spec: Spec, devices: Sequence[jax.Device]) -> dict[str, object]:
    target, plan = _target(devices), planned(spec, devices)
    hardware = {
        "kind": devices[0].device_kind,
        "devices": len(devices),
        "target": target and target.name,
        "slices": target and target.slices,
    }
    return {"hardware": hardware, "plan": plan and plan.speed()}
