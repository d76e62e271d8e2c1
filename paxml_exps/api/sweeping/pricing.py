"""What the trials of a sweep will cost on a TPU slice."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from paxml_exps import notes
from paxml_exps.api import planning
from paxml_exps.catalog.starting import first_step
from paxml_exps.sweeps import foresight, seeds
from paxml_exps.sweeps.measures import Measure
from paxml_exps.sweeps.space import identity
from paxml_exps.sweeps.vetting import Candidate


def _chip_hours(
    candidates: Sequence[Candidate], plans: Sequence[planning.Plan], halve_at: Sequence[int]
) -> float:
    """Counts the most that it can take, as if the dearest trials survived each halving."""
    groups: dict[Measure, Counter[str]] = {}  # the number of trials of each setting
    for each in candidates:
        setting = identity({k: v for k, v in each.point.items() if not seeds.is_seed(k)})
        groups.setdefault(foresight.expected_measure(each), Counter())[setting] += 1
    firsts = [first_step(each.checked.spec) or 0 for each in candidates]
    total = 0.0
    for halvings, (start, end) in enumerate(itertools.pairwise([0, *halve_at, math.inf])):
        kept = (g.most_common(math.ceil(len(g) / 2**halvings)) for g in groups.values())
        going = sum(count for settings in kept for _, count in settings)
        stages = (
            p.chip_hours * max(min(end, p.steps) - max(start, first), 0) / max(p.steps, 1)
            for first, p in zip(firsts, plans, strict=True)
        )
        total += sum(sorted(stages, reverse=True)[:going])
    return total


def priced(
    candidates: Sequence[Candidate],
    target: str,
    slices: int | None,
    price: float | None,
    halve_at: Sequence[int],
) -> tuple[list[planning.Plan], float, float | None]:
    """Returns the plan of each trial, and the chip-hours and the cost of all of them."""
    with notes.withheld() as noted:
        plans = [planning.plan(each.entry, target, slices) for each in candidates]
    for text in dict.fromkeys(noted):
        if noted.count(text) >= len(plans):  # the others only say what is swept
            notes.note(text)
    cost = planning.cost_of(hours := _chip_hours(candidates, plans, halve_at), price)
    notes.progress(
        f"By the estimates of `plan`, the {len(plans)} trials take "
        f"{'at most ' * bool(halve_at)}{planning.bill(hours, cost)} on {plans[0].hardware}."
    )
    return plans, hours, cost
