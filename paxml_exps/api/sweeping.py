"""Sweeps and scaling ladders: checking their trials, pricing them, and training them."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from paxml_exps import notes, storage
from paxml_exps.api import checking, planning, targets, training
from paxml_exps.api import trials as training_trials
from paxml_exps.api.results import BESIDE_JSON, Result, with_notes
from paxml_exps.catalog import checks, inputs
from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.checks.data import from_environment
from paxml_exps.catalog.overrides import Path
from paxml_exps.catalog.starting import first_step
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.formats import job_folder
from paxml_exps.formats.checkpoint_files import find_checkpoint
from paxml_exps.formats.record import Makeup
from paxml_exps.lookup.continuing import continuing, with_defaults_of
from paxml_exps.lookup.entries import Entry
from paxml_exps.lookup.stored_run import with_parents_data
from paxml_exps.provenance import makeup
from paxml_exps.sweeps import law, record, space, vetting, widening
from paxml_exps.sweeps.course import Course
from paxml_exps.sweeps.ladder import flops_of, rungs_of
from paxml_exps.sweeps.launcher import Launcher
from paxml_exps.sweeps.outcomes import ENDED, PENDING, STOPPED_EARLY, Outcome
from paxml_exps.sweeps.ranking import Edge, Ranking
from paxml_exps.sweeps.record import SweepRecord
from paxml_exps.sweeps.sources import Sources
from paxml_exps.sweeps.vetting import Candidate
from paxml_exps.training import environment
from paxml_exps.training.tracking.trackers import Tracker


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conduct:
    """How the trials of a sweep or a ladder are priced and trained."""

    job_dir: Path | None = None
    target: str | None = None
    slices: int | None = None
    price: float | None = None  # of a chip-hour
    launch: str | Sequence[str] | None = None  # what follows `paxml-exps launch`. None: here
    at_once: int = 1
    dry_run: bool = False
    trackers: Sequence[Tracker] = ()  # they hear of each trial that trains here

    def __post_init__(self) -> None:
        planning.require_price(self.price)
        if self.price is not None and not self.target:
            raise InputError("--price is that of a chip-hour, so it needs a --target.")
        if self.at_once < 1 or (self.at_once > 1 and self.launch is None):
            raise InputError("--at-once is 1 or more, and more than 1 only with --launch.")
        if self.trackers and self.launch is not None:
            raise InputError("Trackers cannot hear a launched trial. Add them in its class.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial(Result):
    overrides: dict[str, Any]  # those that are its own
    state: str
    eval_log_pplx: float | None
    job_dir: str | None
    rank: int | None  # from 1, within its group
    group: int | None  # from 1. Losses can be compared only within one
    step: int
    steps: int  # these four are of the whole trial, however far it has come
    params: int
    tokens: int | None
    flops: float | None
    chip_hours: float | None
    error: str | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trials(Result):
    name: str
    job_dir: str | None
    runs: list[Trial]
    chip_hours: float | None
    cost: float | None

    @property
    def is_complete(self) -> bool:
        return all(each.state in (*ENDED, STOPPED_EARLY) for each in self.runs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep(Trials):
    """Its `runs` come best first."""

    edges: list[Edge]  # where the best lies at the end of the values that were tried

    @property
    def best(self) -> Trial | None:
        """None if no trial has a loss, or if their losses cannot all be compared."""
        firsts = [each for each in self.runs if each.rank == 1]
        return firsts[0] if len(firsts) == 1 else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ladder(Trials):
    """Its `runs` come smallest first. Without a `forecast`, `problem` says why."""

    full_flops: float
    forecast: law.Forecast | None
    held_out: law.HeldOut | None
    problem: str | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Done(Trials):
    outcomes: list[Outcome] = dataclasses.field(metadata=BESIDE_JSON)  # in the order of `runs`

    def shared(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Trials)}


def _chip_hours(
    candidates: Sequence[Candidate], plans: Sequence[planning.Plan], halve_at: Sequence[int]
) -> float:
    """At the most: as if the dearest trials of each group survived each halving."""
    groups: dict[str, list[tuple[int, planning.Plan]]] = {}
    for each, plan in zip(candidates, plans, strict=True):
        groups.setdefault(each.measure, []).append((first_step(each.checked.spec) or 0, plan))
    total = 0.0
    for group in groups.values():
        going = len(group)
        for start, end in itertools.pairwise([0, *halve_at, math.inf]):
            legs = (
                p.chip_hours * max(min(end, p.steps) - max(start, first), 0) / max(p.steps, 1)
                for first, p in group
            )
            total += sum(sorted(legs, reverse=True)[:going])
            going = math.ceil(going / 2)
    return total


def _placed(entry: Entry, conduct: Conduct) -> Entry:
    """So that the trials train on the mesh that was priced."""
    return targets.spread(entry, conduct.target, conduct.slices) if conduct.target else entry


def _findings(conduct: Conduct, entry: Entry) -> list[checks.Finding]:
    found = checking.check(entry, conduct.target, conduct.slices)
    spec = entry.spec
    has_data = not spec.reads_data or inputs.chosen_corpora(spec.values, spec.overrides)
    if not (found.errors or has_data or conduct.dry_run):
        raise InputError("No data is given. Pass --data PATH or --data demo, or set DATA.")
    return found


def _folder_for(entry: Entry, conduct: Conduct) -> str | None:
    given = None if conduct.job_dir is None else os.fspath(conduct.job_dir)
    needs_folder = conduct.launch is not None or not conduct.dry_run or given is not None
    return training.job_folder_for(entry, given) if needs_folder else None


def _as_begun(entry: Entry, conduct: Conduct) -> Entry:
    """With the defaults of the release that began the sweep, or else its parent."""
    environment.keep_off_metadata_server(job_dir := _folder_for(entry, conduct), entry.overrides)
    if earlier := job_dir and SweepRecord.read(storage.at(job_dir)):
        return with_defaults_of(earlier.shared, with_parents_data(entry))
    return continuing(entry, None, fresh=True)


def _recording(
    entry: Entry, folder: storage.Location, new: SweepRecord, sources: Sources, *, here: bool
) -> Callable[[SweepRecord | None], SweepRecord]:
    """What a Course makes of the record that it finds."""
    known: dict[str, Makeup | None] = {}

    def record_for(earlier: SweepRecord | None) -> SweepRecord:
        def makeup_of(trial: record.Trial, before: Makeup) -> Makeup | None:
            if trial.folder not in known:
                today = Candidate.of(entry, trial.overrides, sources)
                job_dir = str(folder / trial.folder)
                builds = here and bool(before.input.data or entry.spec.has_own_code)
                known[trial.folder] = training_trials.makeup_of(today, job_dir, builds=builds)
            return known[trial.folder]

        fresh = dataclasses.replace(new, trials=[], sources=sources.recorded)
        return (
            widening.continued(folder, earlier, fresh, entry.spec, makeup_of) if earlier else fresh
        )

    return record_for


def _new_record(entry: Entry, halve_at: Sequence[int], full_flops: float | None) -> SweepRecord:
    shared, figures = makeup.of_spec(entry.spec), entry.examine().figures
    return SweepRecord(
        shared.experiment,
        shared.attributes | from_environment(entry.spec),
        list(halve_at),
        full_flops,
        stated=shared.stated,
        release=shared.release,
        global_batch=figures.global_batch if figures else None,
    )


def _tokens(each: Candidate) -> int | None:
    """Of a whole trial. A branch's parent may have had another batch."""
    whole, parent = each.checked.require_figures(), each.checked.spec.attributes.get("BRANCH_FROM")
    with contextlib.suppress(ExpsError):
        if parent and whole.tokens:
            step, checkpoint = find_checkpoint(parent)
            theirs = job_folder.read_typed(checkpoint.parent.parent)
            if before := theirs and theirs.tokens_at(step):
                return before + whole.tokens * (whole.steps - step) // whole.steps
    return whole.tokens


def _conduct(
    entry: Entry,
    points: Sequence[space.Point],
    conduct: Conduct,
    halve_at: Sequence[int] = (),
    full_flops: float | None = None,
) -> _Done:
    launcher = None if conduct.launch is None else Launcher.of(conduct.launch, conduct.at_once)
    if launcher and conduct.target and launcher.target not in (None, conduct.target):
        raise InputError(
            f"The trials would be priced for {conduct.target}, and launched on {launcher.target}. "
            "Give the same --target to both."
        )
    job_dir = _folder_for(entry, conduct)
    environment.keep_off_metadata_server(job_dir, entry.overrides, points)
    folder = None if job_dir is None else storage.at(job_dir)
    sources = Sources(folder, SweepRecord.in_folder(folder) if folder else None)
    candidates = vetting.sound(entry, points, sources, functools.partial(_findings, conduct))
    vetting.require_halvable(candidates, halve_at)
    plans, hours, cost = list[planning.Plan](), None, None
    if conduct.target:
        with notes.withheld() as noted:
            plans = [planning.plan(c.entry, conduct.target, conduct.slices) for c in candidates]
        for text in dict.fromkeys(noted):
            if noted.count(text) >= len(plans):  # the others only say what is swept
                notes.note(text)
        cost = planning.cost_of(hours := _chip_hours(candidates, plans, halve_at), conduct.price)
        notes.progress(
            f"By the estimates of `plan`, the {len(plans)} trials take "
            f"{'at most ' * bool(halve_at)}{planning.bill(hours, cost)} on {plans[0].hardware}."
        )
    outcomes, errors = [Outcome(str(n)) for n in range(len(candidates))], dict[str, str]()
    if folder:
        new, here = _new_record(entry, halve_at, full_flops), not (launcher or conduct.dry_run)
        course = Course(folder, _recording(entry, folder, new, sources, here=here), candidates)
        if not conduct.dry_run:
            folder.require_usable(writes=True)
        train = training_trials.trainer(course, launcher, conduct.trackers, dry_run=conduct.dry_run)
        if not conduct.dry_run:
            if launcher:
                begun = (found.name for found in course.outcomes if found.state != PENDING)
                launcher.note_unwatched([storage.absolute(str(folder / name)) for name in begun])
            sources.keep()
            course.run(train, halve_at)
            if course.is_waiting:
                notes.note("Trials are still under way. The same command takes the sweep further.")
        outcomes, errors = course.outcomes, course.errors
        for caveat in course.caveats():
            notes.note(caveat)
    places = {
        each.name: (number, rank)
        for number, group in enumerate(Ranking.of(outcomes).groups, 1)
        for rank, each in enumerate(group, 1)
    }
    runs = [
        Trial(
            overrides=each.point,
            state=found.state,
            eval_log_pplx=found.loss,
            job_dir=job_dir and str(storage.at(job_dir) / found.name),
            rank=rank,
            group=group,
            step=found.step,
            steps=whole.steps,
            params=whole.params,
            tokens=_tokens(each),
            flops=float((_tokens(each) or 0) * (whole.flops_per_token or 0)) or None,
            chip_hours=plans[index].chip_hours if plans else None,
            error=errors.get(found.name),
        )
        for index, (each, found) in enumerate(zip(candidates, outcomes, strict=True))
        for whole, (group, rank) in [
            (each.checked.require_figures(), places.get(found.name, (None, None)))
        ]
    ]
    return _Done(
        name=entry.name,
        job_dir=job_dir and storage.absolute(job_dir),
        runs=runs,
        chip_hours=hours,
        cost=cost,
        outcomes=outcomes,
    )


@with_notes
def sweep(
    entry: Entry,
    over: space.Over | None,
    conduct: Conduct,
    *,
    trials: int | None = None,
    seed: int = 0,
    halve_at: Sequence[int] = (),
) -> Sweep:
    entry = _placed(_as_begun(entry, conduct), conduct)
    axes = space.space_of(entry.spec, over, [n for n in entry.overrides if n not in entry.imported])
    done = _conduct(entry, space.points(axes, trials, seed), conduct, list(halve_at))
    ranking = Ranking.of(done.outcomes)
    edges = [edge for group in ranking.groups for edge in ranking.edges(group, list(axes))]
    if any(each.state != PENDING for each in done.outcomes):
        for caveat in (*ranking.caveats(), *edges):
            notes.note(str(caveat))
    by_name = dict(zip((each.name for each in done.outcomes), done.runs, strict=True))
    runs = [by_name[each.name] for each in ranking.in_order]
    return Sweep(**dataclasses.replace(done, runs=runs).shared(), edges=edges)


@with_notes
def ladder(
    entry: Entry,
    conduct: Conduct,
    *,
    rungs: int | None = None,
    smallest: float | None = None,
    largest: float | None = None,
) -> Ladder:
    entry = _placed(_as_begun(entry, conduct), conduct)
    checks.require_no_errors((checked := entry.examine()).findings)
    points = rungs_of(checked, rungs, smallest, largest)
    for text in checked.notes:
        notes.note(text)
    for supply in checked.supplies:
        if supply.epochs > ATTRIBUTES["MAX_EPOCHS"].default:
            notes.note(
                f"The full experiment reads {supply.name} {supply.epochs:,.1f} times over. Repeats "
                "teach less than new text, which the smaller rungs cannot show."
            )
    full_flops = flops_of(checked.require_figures())
    done = _conduct(entry, points, conduct, full_flops=full_flops)
    verdict = law.Verdict(problem="There is no forecast before the rungs are trained.")
    if any(each.state != PENDING for each in done.outcomes):
        verdict = law.verdict_on(done.outcomes, full_flops)
    for caveat in verdict.caveats:
        notes.note(caveat)
    return Ladder(
        **done.shared(),
        full_flops=full_flops,
        forecast=verdict.forecast,
        held_out=verdict.held_out,
        problem=verdict.problem,
    )
