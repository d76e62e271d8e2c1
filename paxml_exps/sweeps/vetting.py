"""Checking every trial before the first one starts, so that none is wasted."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from paxml_exps import notes
from paxml_exps.catalog import checks, overrides
from paxml_exps.catalog.budgets import outcome
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.checks import Finding, effect
from paxml_exps.catalog.spec import STEPS
from paxml_exps.catalog.starting import first_step
from paxml_exps.errors import InputError
from paxml_exps.lookup.entries import Entry
from paxml_exps.sweeps.sources import Sources
from paxml_exps.sweeps.space import Point, identity

_MOST_LISTED = 5


def label(point: Point) -> str:
    return " ".join(f"{name}={value}" for name, value in point.items())


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A trial that has not been given a folder yet."""

    point: Point
    entry: Entry
    checked: CheckedExperiment

    @classmethod
    def of(cls, shared: Entry, point: Point, sources: Sources) -> "Candidate":
        entry = sources.fixed(shared.with_values(point))
        return cls(point, entry, entry.examine())

    def until(self, step: int | None) -> Entry:
        """Returns its entry, made to end at a halving. No default follows that earlier end."""
        overrides = {**self.entry.overrides, **({} if step is None else {STEPS: step})}
        return dataclasses.replace(self.entry, overrides=overrides, tuning=None)

    def idle(self) -> dict[str, str]:
        """Says why, for each of its values that changes nothing."""
        spec = self.checked.spec
        found = {str(f.attribute): f.message for f in effect.idle(spec)}
        if STEPS not in self.point:  # A ladder's rungs state their length in both ways.
            found |= {n: f"{n} has no effect: {why}" for n, why in outcome.idle(spec).items()}
        for name in spec.stated:
            found[name] = f"{name} has no effect: the code of {spec.name} overrules it."
        return {name: why for name, why in found.items() if name in self.point}


def require_all(candidates: Sequence[Candidate], vet: Callable[[Candidate], object]) -> None:
    """Raises what `vet` raises, for all trials at once. What it notes is said once."""
    problems: dict[str, list[Candidate]] = {}
    with notes.without_repeats():
        for each in candidates:
            try:
                vet(each)
            except InputError as problem:
                problems.setdefault(str(problem), []).append(each)
    if not problems:
        return
    failing = sum(map(len, problems.values()))
    lines = [f"{failing} of the {len(candidates)} trials would fail, so none was started."]
    for said, those in list(problems.items())[:_MOST_LISTED]:
        more = f", and {len(those) - 1} more" * (len(those) > 1)
        lines.append(f"With {label(those[0].point)}{more}: {said}")
    raise InputError("\n".join(lines))


def _without_twins(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Keeps only the first of the trials that differ only in values which they ignore."""
    idle = [each.idle() for each in candidates]
    for name, why in idle[0].items():
        if all(name in each for each in idle):
            raise InputError(f"Every trial would ignore its {name}. {why}")
    kept: dict[str, Candidate] = {}
    for each, ignored in zip(candidates, idle, strict=True):
        kept.setdefault(identity({k: v for k, v in each.point.items() if k not in ignored}), each)
    if twins := len(candidates) - len(kept):
        names = " and ".join(sorted({name for each in idle for name in each}))
        notes.note(f"{twins} trial(s) are left out, since they differ only in an idle {names}.")
    return list(kept.values())


def sound(
    shared: Entry,
    points: Sequence[Point],
    sources: Sources,
    check: Callable[[Entry], Iterable[Finding]],
) -> list[Candidate]:
    """Raises InputError if `check` finds an error in any. Notes one warning for each attribute."""
    candidates = [Candidate.of(shared, point, sources) for point in points]
    warnings: dict[object, dict[str, list[Candidate]]] = {}

    def vet(each: Candidate) -> None:
        checks.require_no_errors(findings := list(check(each.entry)))
        if not each.checked.spec.attributes.get("EVAL_INTERVAL_STEPS", True):
            raise InputError("Trials are ranked by validation, so set EVAL_INTERVAL_STEPS above 0.")
        said = [(found.attribute or found.message, found.message) for found in findings]
        stale = overrides.left_behind(shared.base, each.entry.overrides)
        if stale != overrides.left_behind(shared.base, shared.overrides):
            said += [(text.partition(":")[0], text) for text in stale]
        for topic, text in said:
            warnings.setdefault(topic, {}).setdefault(text, []).append(each)

    require_all(candidates, vet)
    kept = _without_twins(candidates)
    for texts in warnings.values():
        text, those = next(iter(texts.items()))
        count = len({id(each) for those in texts.values() for each in those})
        more = f", and likewise in {count - 1} more" * (count > 1)
        is_shared = len(those) == len(candidates)
        notes.note(text if is_shared else f"With {label(those[0].point)}{more}: {text}")
    return kept


def require_halvable(candidates: Sequence[Candidate], steps: Sequence[int]) -> None:
    if list(steps) != sorted(set(steps)) or not all(type(s) is int and s > 0 for s in steps):
        raise InputError(f"--halve-at takes rising steps above 0, such as 100,300, not {steps}.")

    def vet(each: Candidate) -> None:
        whole = each.checked.require_figures()
        if each.checked.spec.epochs:
            raise InputError("--halve-at counts in steps, so give the run's length as --steps.")
        if steps[-1] >= whole.steps:
            raise InputError(f"It ends at step {whole.steps:,}, so halve before that.")
        if steps[0] <= (first := first_step(each.checked.spec) or 0):
            raise InputError(f"It starts at step {first:,}, so halve after that.")
        if each.until(steps[0]).examine().require_figures().schedule != whole.schedule:
            raise InputError(
                f"Its code computes the schedule from {STEPS}, so a pause would change the rate. "
                "State the schedule's steps as attributes, or leave out --halve-at."
            )

    if steps:
        require_all(candidates, vet)
