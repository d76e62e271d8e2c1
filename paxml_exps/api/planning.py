"""Estimating memory, speed and cost on a TPU slice."""

import dataclasses
import math

from paxml_exps import notes
from paxml_exps.api import targets
from paxml_exps.api.results import BESIDE_JSON, Result, with_notes
from paxml_exps.catalog.budgets.outcome import Budget
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.corpora import chats
from paxml_exps.catalog.schedule import Schedule
from paxml_exps.catalog.spec import Trait
from paxml_exps.errors import InputError
from paxml_exps.lookup.entries import Entry
from paxml_exps.planning import advice
from paxml_exps.planning.estimate import basis_of, estimate, range_of
from paxml_exps.planning.workload import workload_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimated(Result):
    hbm_bytes: int
    hbm_parts: dict[str, int]
    offloaded_bytes: int  # that one device keeps in its host's memory
    fits: bool
    is_close: bool
    splits_axes: bool
    step_seconds: float
    step_seconds_range: list[float]  # the least and the most to expect, nine times in ten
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
    cost: float | None  # at the price of a chip-hour, if one was given
    cost_range: list[float] | None
    days_range: list[float]
    budget: Budget | None
    steps: int = dataclasses.field(metadata=BESIDE_JSON)
    schedule: Schedule | None = dataclasses.field(repr=False, metadata=BESIDE_JSON)


def require_price(price: float | None) -> None:
    if price is not None and not (isinstance(price, int | float) and 0 < price < math.inf):
        raise InputError(f"The price of a chip-hour is a number above 0, not {price!r}.")


def cost_of(chip_hours: float, price: float | None) -> float | None:
    return None if price is None else chip_hours * price


def cost_range_of(chip_hours: float, price: float | None) -> list[float] | None:
    return None if price is None else range_of(chip_hours * price)


def amount(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def bill(chip_hours: float, cost: float | None) -> str:
    """The cost is in the price's own currency."""
    money = "" if cost is None else f" (which cost {cost:,.2f})"
    return f"{amount(chip_hours)} chip-hours{money}"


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
    if chats.has_pairs(checked.spec):
        notes.note("The estimates leave out the one forward pass that DPO's reference takes.")
    return checked


@with_notes
def plan(entry: Entry, target: str, slices: int | None = None, price: float | None = None) -> Plan:
    require_price(price)
    checked = for_estimates(entry := targets.spread(entry, target, slices))
    spec, figures = checked.spec, checked.require_figures()
    targets.require_match(checked, where := targets.chosen(target, slices, figures))
    found = estimate(workload_of(spec, figures), where)
    if found.splits_axes:
        notes.note(advice.split_axes_note(spec, where))
    verdict = advice.verdict(found)
    if not found.fits:
        verdict += f"\n{advice.remedy_for(spec, found)}"
    return Plan(
        **targets.identity(entry, where),
        **found.flat(),
        capacity_bytes=where.chip.usable_bytes,
        verdict=verdict,
        basis=basis_of(found.work),
        cost=cost_of(found.chip_hours, price),
        cost_range=cost_range_of(found.chip_hours, price),
        days_range=range_of(found.days),
        budget=checked.budget,
        steps=figures.steps,
        schedule=figures.schedule,
    )
