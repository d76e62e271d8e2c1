"""Estimating memory, speed and cost on a TPU slice."""

import dataclasses

from paxml_exps import notes
from paxml_exps.api import targets
from paxml_exps.api.results import BESIDE_JSON, Result, with_notes
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.schedule import Schedule
from paxml_exps.catalog.spec import Trait
from paxml_exps.lookup.entries import Entry
from paxml_exps.planning import advice
from paxml_exps.planning.estimate import basis_of, estimate
from paxml_exps.planning.workload import workload_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimated(Result):
    hbm_bytes: int
    hbm_parts: dict[str, int]
    fits: bool
    is_close: bool
    splits_axes: bool
    step_seconds: float
    step_parts: dict[str, float]
    mfu: float
    mfu_palm: float
    tokens_per_second: float
    days: float
    chip_hours: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(Estimated, targets.OnTarget):
    capacity_bytes: int
    verdict: str
    basis: str
    steps: int = dataclasses.field(metadata=BESIDE_JSON)
    schedule: Schedule | None = dataclasses.field(repr=False, metadata=BESIDE_JSON)


def for_estimates(entry: Entry) -> CheckedExperiment:
    """Notes what estimates will leave out."""
    checked = targets.examine(entry)
    if checked.spec.has(Trait.CUSTOM):
        notes.note(
            f"{entry.base.name} has code of its own. This is for the shape and the optimizer that "
            "it builds, and only `compile` sees what else it does to memory."
        )
    get = checked.spec.attributes.get
    if not get("ALLOW_TF32", True) and get("FPROP_DTYPE") == "float32":
        notes.note("The estimates leave out ALLOW_TF32=False, which makes products much slower.")
    if get("USE_FP8"):
        notes.note("The estimates leave out USE_FP8, and count its products as bfloat16 ones.")
    return checked


@with_notes
def plan(entry: Entry, target: str, slices: int | None = None) -> Plan:
    checked = for_estimates(entry := targets.spread(entry, target, slices))
    spec, figures = checked.spec, checked.require_figures()
    targets.require_match(checked, where := targets.chosen(target, slices, figures))
    found = estimate(workload_of(spec, figures), where)
    if found.splits_axes:
        notes.note(advice.split_axes_note(spec, where))
    verdict = advice.verdict(found)
    if not found.fits:
        verdict += f"\n{advice.remedy(spec, where, found.hbm_bytes)}"
    return Plan(
        **targets.identity(entry, where),
        **found.flat(),
        capacity_bytes=where.chip.usable_bytes,
        verdict=verdict,
        basis=basis_of(found.work),
        steps=figures.steps,
        schedule=figures.schedule,
    )
