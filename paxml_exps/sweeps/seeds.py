"""Runs that repeat one setting with other seeds, and how far chance alone moves a score."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from paxml_exps.formats.record import Makeup
from paxml_exps.provenance.comparison import differences
from paxml_exps.sweeps.outcomes import Outcome

CONFIDENCE = 0.95


def is_seed(name: str) -> bool:
    """Takes an attribute's name, which may be one of the user's own."""
    return name.rpartition("_")[2] == "SEED"


def _are_made_alike(one: Makeup, other: Makeup) -> bool:
    found = differences(one, other)
    return all(each.attributes and all(map(is_seed, each.attributes)) for each in found)


def differ_only_in_seed(one: Outcome, other: Outcome) -> bool:
    """Their code, data and first weights must have had the same content too, at every step."""
    ours, theirs = one.attributes, other.attributes
    if not (one.record and other.record):
        return False
    changed = {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]}
    if not (changed and all(map(is_seed, changed))):
        return False
    step = min(one.step, other.step) or 1
    first, second = one.record.up_to(step), other.record.up_to(step)
    return len(first) == len(second) and all(
        a.until == b.until and _are_made_alike(a.made_of, b.made_of)
        for a, b in zip(first, second, strict=True)
    )


def repeats_among(runs: Sequence[Outcome]) -> list[list[Outcome]]:
    """Puts together the runs that differ only in their seed, and were scored at the same step."""
    seeds = {repr([v for name, v in each.attributes.items() if is_seed(name)]) for each in runs}
    if len(seeds) == 1:
        return [[each] for each in runs]
    found: list[list[Outcome]] = []
    for run in runs:
        for repeats in found:
            is_as_far = run.scored_step == repeats[0].scored_step
            if is_as_far and all(differ_only_in_seed(run, each) for each in repeats):
                repeats.append(run)
                break
        else:
            found.append([run])
    return found


@dataclasses.dataclass(frozen=True)
class Setting:
    """Runs that differ only in their seed, best first. Most settings have one run."""

    runs: list[Outcome]
    scores: list[float]

    @property
    def name(self) -> str:
        return self.runs[0].name

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def spread(self) -> float | None:
        """Returns the standard deviation. Seeds that changed nothing at all do not tell it."""
        return statistics.stdev(self.scores) if len(set(self.scores)) > 1 else None


@dataclasses.dataclass(frozen=True)
class Gap:
    """How far one setting's mean lies behind another's."""

    difference: float
    margin: float | None  # which seeds alone exceed 1 time in 20. None if no setting has repeats

    @property
    def is_within_spread(self) -> bool | None:
        return None if self.margin is None else self.difference <= self.margin


def gap_between(best: Setting, other: Setting, among: Sequence[Setting]) -> Gap:
    """Applies Student's test for two samples, whose margin is wide if the seeds are few.

    The spread is that of the two settings, since a bad setting elsewhere may scatter far more.
    If neither has repeats, it is that of the setting `among` the others that scores most like them.
    """
    difference, middle = other.mean - best.mean, (other.mean + best.mean) / 2
    repeated = sorted((s for s in among if s.spread), key=lambda s: abs(s.mean - middle))
    if not (known := [each for each in (best, other) if each.spread] or repeated[:1]):
        return Gap(difference, None)
    from scipy import special

    freedom = sum(len(each.runs) - 1 for each in known)
    variance = sum((len(s.runs) - 1) * statistics.variance(s.scores) for s in known) / freedom
    shares = sum(1 / len(each.runs) if each.spread else 1 for each in (best, other))
    factor = float(special.stdtrit(freedom, (1 + CONFIDENCE) / 2))
    return Gap(difference, factor * math.sqrt(variance * shares))
