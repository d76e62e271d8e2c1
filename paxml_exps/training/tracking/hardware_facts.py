"""What run.json says of the devices, and of what `plan` expected of them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.errors import InputError
from paxml_exps.modeling.target_chip import GENERATIONS
from paxml_exps.planning.estimate import estimate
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


def to_record(spec: Spec, devices: Sequence[jax.Device]) -> dict[str, object]:
    """The formulas know nothing of a class's own code, so such a class gets no `plan`."""
    target, plan = _target(devices), None
    if target and not spec.has(Trait.CUSTOM):
        with contextlib.suppress(InputError):  # a model that they do not cover
            plan = estimate(workload_of(spec), target).speed()
    hardware = {
        "kind": devices[0].device_kind,
        "devices": len(devices),
        "target": target and target.name,
        "slices": target and target.slices,
    }
    return {"hardware": hardware, "plan": plan}
