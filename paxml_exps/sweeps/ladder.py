"""Smaller versions of an experiment, each with as many tokens a parameter as the experiment has."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

from paxml_exps import notes
from paxml_exps.catalog import checks, figures
from paxml_exps.catalog.attributes import FLAT, source_of_weights
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.figures import Figures
from paxml_exps.catalog.layers import table
from paxml_exps.catalog.layers.kind import Rung, nearest_multiple
from paxml_exps.catalog.layers.shared_rows import Sizes
from paxml_exps.catalog.mesh import Role
from paxml_exps.catalog.schedule import PREFIXES, Schedule
from paxml_exps.catalog.shape import flops_per_token, shape_of
from paxml_exps.catalog.spec import STEPS, Spec, Trait
from paxml_exps.catalog.terms.finding import divisors
from paxml_exps.errors import InputError
from paxml_exps.sweeps.law import FEWEST_POINTS, LEAST_SPAN
from paxml_exps.sweeps.space import Point

RUNGS, SPAN = 6, 100  # by default
LARGEST = (0.05, 0.15, 0.5)  # by default the first; a tiny model has no shapes so far below it
_MOST_RUNGS = 50
_FEWEST_STEPS = 10
_LEAST_SHARE = 1e-15
_OVERSHOOT = 1.5  # how much more than its share of the compute the largest rung may take


@dataclasses.dataclass(frozen=True)
class _Rung:
    overrides: Point
    flops: float


def flops_of(found: Figures) -> float:
    return float((found.flops_per_token or 0) * (found.tokens or 0))


def _size(spec: Spec, full: Figures, heads: int, head_width: int) -> Point:
    """The depth and the feed-forward blocks shrink as the width does."""
    a, kinds = Sizes(spec.values), table.chosen_by(spec.values, spec.traits)
    splits = full.mesh.splits if full.mesh else dict.fromkeys(Role, 1)
    stages = full.pipeline.stages * full.pipeline.repeats if full.pipeline else 1
    depth_unit = math.lcm(stages, *(kind.depth_unit for kind in kinds))
    share = heads * head_width / (a.heads * a.head_width)
    rung = Rung(share, head_width, depth := nearest_multiple(a.NUM_LAYERS * share, depth_unit))
    groups = [n for n in divisors(heads) if n % math.gcd(a.kv_heads, splits[Role.TENSOR]) == 0]
    wanted_groups = heads * a.kv_heads / a.heads
    size = {
        "NUM_LAYERS": depth,
        "MODEL_DIMS": nearest_multiple(a.MODEL_DIMS * rung.share, 2),
        "HIDDEN_DIMS": rung.scaled(a.HIDDEN_DIMS),
        "NUM_HEADS": heads,
        "NUM_KV_HEADS": min(groups or [heads], key=lambda n: abs(n - wanted_groups)),
        "DIMS_PER_HEAD": head_width,
        **{name: value for kind in kinds for name, value in kind.scaled(rung).items()},
    }
    return {name: value for name, value in size.items() if spec.attributes.get(name)}


def _sizes(spec: Spec, full: Figures) -> list[Iterator[Point]]:
    """Tries two ways to shrink: fewer heads of one width, which chips prefer, or narrower ones."""
    a = Sizes(spec.values)
    unit = math.gcd(a.heads, full.mesh.splits[Role.TENSOR] if full.mesh else 1)
    return [
        (_size(spec, full, heads, a.head_width) for heads in range(unit, a.heads, unit)),
        (_size(spec, full, a.heads, width) for width in range(2, a.head_width, 2)),
    ]


def _shortened(spec: Spec, schedule: Schedule, share: float) -> Point:
    """Fits the same schedule into that share of its steps."""
    prefix = PREFIXES[spec.values.LR_SCHEDULE]
    short = schedule.stretched(share, share, share)
    parts = {"WARMUP": short.warmup_steps}
    if schedule.kind != FLAT:
        if spec.attributes[f"{prefix}_DECAY_START"] is not None:
            parts["DECAY_START"] = short.decay_start
        parts["DECAY_END"] = short.decay_end
    return {f"{prefix}_{part}": step for part, step in parts.items()}


def _sound(spec: Spec, full: Figures, sizes: Iterable[Point]) -> Iterator[_Rung]:
    assert full.schedule
    for size in sizes:
        share = shape_of(spec.overridden(size)).active_params / shape_of(spec).active_params
        point = {**size, STEPS: round(full.steps * share), **_shortened(spec, full.schedule, share)}
        if spec.values.TRAIN_TOKENS:
            point["TRAIN_TOKENS"] = point[STEPS] * (full.tokens or 0) // full.steps
        if spec.attributes.get("TARGET_LOG_PPLX") is not None:
            point["TARGET_LOG_PPLX"] = None
        small = spec.overridden(point)
        if point[STEPS] >= _FEWEST_STEPS and not checks.errors_in(checks.check_structure(small)):
            yield _Rung(point, flops_of(figures.derive(small)))


def _nearest(found: Iterable[_Rung], budgets: list[float]) -> list[_Rung]:
    allowed = [rung for rung in found if rung.flops <= _OVERSHOOT * budgets[-1]]
    chosen = [
        min(allowed, key=lambda rung: abs(math.log(rung.flops / budget)))
        for budget in (budgets if allowed else ())
    ]
    return [rung for rung in allowed if rung in chosen]


def _between(spec: Spec, full: Figures, count: int, smallest: float, largest: float) -> list[_Rung]:
    if not _LEAST_SHARE <= smallest < largest < 1:
        raise InputError(
            "--smallest and --largest are shares of the experiment's compute that rise from "
            f"{_LEAST_SHARE:g} to below 1, such as 0.0005 and 0.05, "
            f"not {smallest:g} and {largest:g}."
        )
    shares = [smallest * (largest / smallest) ** (n / (count - 1)) for n in range(count)]
    budgets = [share * flops_of(full) for share in shares]
    families = (_nearest(_sound(spec, full, sizes), budgets) for sizes in _sizes(spec, full))
    return max(families, key=lambda rungs: min(len(rungs), max(count - 1, FEWEST_POINTS + 1)))


def _require_scalable(spec: Spec, full: Figures) -> None:
    has_recipe = spec.has(Trait.TRANSFORMER) and spec.has(Trait.CHOSEN_SCHEDULE)
    if not (has_recipe and full.schedule and flops_of(full)):
        raise InputError(
            f"A ladder needs a transformer with a mesh and an LR_SCHEDULE to shorten, which "
            f"{spec.name} is not. Build on a C4 experiment, such as C4SpmdGpt3Tiny or Smol125M."
        )
    if weights := source_of_weights(spec.attributes):
        raise InputError(
            f"{spec.name} starts from the weights of {weights}, which no smaller model can load. "
            "A ladder forecasts a run from random weights."
        )


def rungs_of(
    checked: CheckedExperiment, count: int | None, smallest: float | None, largest: float | None
) -> list[Point]:
    """Returns the overrides of each rung, smallest first. The bounds are shares of its compute."""
    spec, full = checked.spec, checked.require_figures()
    count = RUNGS if count is None else count
    if not FEWEST_POINTS <= count <= _MOST_RUNGS:
        raise InputError(f"A ladder has from {FEWEST_POINTS} to {_MOST_RUNGS} rungs, not {count}.")
    _require_scalable(spec, full)
    if spec.built and spec.built.measured:
        # What was measured holds only at full size. Without it the rungs are those of the base
        # model, which suits a comparison. Each rung is measured by itself later.
        spec = dataclasses.replace(spec, built=None)
        full = dataclasses.replace(full, flops_per_token=flops_per_token(spec))
    for most in LARGEST if largest is None else (largest,):
        least = most / SPAN if smallest is None else smallest
        rungs = _between(spec, full, count, least, most)
        if len(rungs) >= FEWEST_POINTS and rungs[-1].flops >= LEAST_SPAN * rungs[0].flops:
            break
    else:
        raise InputError(
            f"{spec.name} has {len(rungs)} smaller shape(s) near {least:g} to {most:g} of its "
            f"compute that suit its mesh and train for {_FEWEST_STEPS} steps or more. A fit needs "
            f"{FEWEST_POINTS}, which span {LEAST_SPAN} times in compute. Raise --largest or "
            "--rungs, lower --smallest, or give it more --steps."
        )
    if largest is None and most != LARGEST[0]:
        notes.note(f"{spec.name} has few smaller shapes, so the ladder takes --largest {most:g}.")
    if len(rungs) < count:
        notes.note(f"Only {len(rungs)} different shapes lie near the {count} budgets.")
    if full.schedule and full.schedule.kind != FLAT and full.schedule.decay_end < full.steps / 2:
        notes.note(
            f"{spec.name} trains for {full.steps:,} steps, long after its decay ends at "
            f"{full.schedule.decay_end:,.0f}, and so do the rungs. --steps sets its length."
        )
    return [rung.overrides for rung in rungs]
