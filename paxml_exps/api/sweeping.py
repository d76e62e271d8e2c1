"""Sweeps and scaling ladders: checking their trials, pricing them, and training them."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import logging
import math
import os
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from paxml_exps import notes, storage
from paxml_exps.api import checking, launching, planning, targets, training
from paxml_exps.api.results import BESIDE_JSON, Result, with_notes
from paxml_exps.api.session import prepared
from paxml_exps.catalog import checks, inputs, source
from paxml_exps.catalog.checks.data import from_environment
from paxml_exps.catalog.corpora.supply import HEAVY_REPEATS
from paxml_exps.catalog.overrides import Path, as_sets
from paxml_exps.catalog.starting import first_step
from paxml_exps.errors import ExpsError, InputError, StoppedError
from paxml_exps.launch.job import Job
from paxml_exps.lookup.entries import ClassEntry, Entry
from paxml_exps.lookup.stored_run import with_parents_data
from paxml_exps.sweeps import law, space, vetting
from paxml_exps.sweeps.course import Course, Leg, Trainer
from paxml_exps.sweeps.ladder import flops_of, rungs_of
from paxml_exps.sweeps.launcher import Launcher
from paxml_exps.sweeps.outcomes import ENDED, PENDING, STOPPED_EARLY, Outcome
from paxml_exps.sweeps.ranking import Edge, Ranking
from paxml_exps.sweeps.record import SweepRecord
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


@contextlib.contextmanager
def _preflight_warnings() -> Iterator[list[str]]:
    """Keeps them from the terminal. A run that pauses would warn that it ends before its decay."""
    logger, warnings = logging.getLogger("paxml_exps.training.preflight"), list[str]()

    def passes(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING:
            warnings.append(record.getMessage())
        return record.levelno != logging.WARNING

    logger.addFilter(passes)
    try:
        yield warnings
    finally:
        logger.removeFilter(passes)


def _train_here(
    trackers: Sequence[Tracker], legs: Sequence[Leg]
) -> Generator[tuple[Leg, str | None]]:
    for leg in legs:
        notes.progress(leg.title)
        error = None
        try:
            with _preflight_warnings():
                training.train(leg.entry, leg.job_dir, trackers=trackers)
        except ExpsError as problem:
            if problem.exit_status == StoppedError.exit_status:
                raise
            error = str(problem)
        gc.collect()  # the next trial needs the devices' memory
        yield leg, error


def _preflight(course: Course) -> None:
    """What only Pax can tell, such as whether this machine has the devices."""
    job_dirs = {id(each): job_dir for each, job_dir in course.unended}

    def vet(each: Candidate) -> None:
        with (
            prepared(each.entry, job_dirs[id(each)], joins_hosts=True),
            _preflight_warnings() as warnings,
        ):
            from paxml_exps.training import conditions, hosts
            from paxml_exps.training.checkpoints import fit

            if hosts.several():
                raise InputError("A sweep trains on one host. For several, use --launch.")
            experiment = each.entry.load()
            experiment.follow(job_dirs[id(each)])
            experiment.validate()
            asked = conditions.of_a_run(
                each.checked.spec,
                job_dirs[id(each)],
                global_batch=each.checked.require_figures().global_batch,
                misfits=functools.partial(fit.misfits, experiment),
                sees=conditions.seen_here(job_dirs[id(each)]),
            )
            for condition in asked.values():
                condition()
        for text in warnings:
            if all(text != known.message for known in each.checked.findings):
                notes.note(text)

    vetting.require_all([each for each, _ in course.unended], vet)


def _job(entry: Entry, job_dir: str, launcher: Launcher) -> Job:
    if isinstance(entry, ClassEntry):
        raise InputError("A launcher needs a class that a module registers. Find it by its name.")
    request = launching.Request(
        name=entry.base.path,
        job_dir=job_dir,
        steps=None,
        data=None,
        tokenizer=None,
        sets=tuple(as_sets(entry.overrides)),
        modules=() if source.is_library(entry.module) else (entry.module,),
        variables=(),
        dry_run=False,
    )
    with notes.withheld():  # the trials were checked, and the launcher says it all again
        return launching.prepare(request, runs_here=launcher.runs_here).job


def _trainer(course: Course, conduct: Conduct, launcher: Launcher | None) -> Trainer:
    """Refuses the trials that it could not start."""
    if launcher is None:
        if not conduct.dry_run:
            _preflight(course)
        return functools.partial(_train_here, conduct.trackers)
    job_dirs = {id(each): job_dir for each, job_dir in course.unended}
    vetting.require_all(
        [each for each, _ in course.unended],
        lambda each: launcher.rehearse(_job(each.entry, job_dirs[id(each)], launcher)),
    )
    return lambda legs: launcher.train(
        [(leg, _job(leg.entry, leg.job_dir, launcher)) for leg in legs]
    )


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
    given = None if conduct.job_dir is None else os.fspath(conduct.job_dir)
    needs_folder = launcher or not conduct.dry_run or given is not None
    job_dir = training.job_folder_for(entry, given) if needs_folder else None
    environment.keep_off_metadata_server(job_dir, entry.overrides, points)
    candidates = vetting.sound(entry, points, functools.partial(_findings, conduct))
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
    if job_dir is not None:
        folder, spec = storage.at(job_dir), entry.spec
        attributes = spec.attributes | from_environment(spec)
        new = SweepRecord(spec.path, attributes, list(halve_at), full_flops)
        course = Course(folder, new, candidates)
        if not conduct.dry_run:
            folder.require_usable(writes=True)
        train = _trainer(course, conduct, launcher)
        if not conduct.dry_run:
            if launcher:
                begun = (found.name for found in course.outcomes if found.state != PENDING)
                launcher.note_unwatched([storage.absolute(str(folder / name)) for name in begun])
            course.run(train)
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
            tokens=whole.tokens,
            flops=flops_of(whole) or None,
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
    entry = _placed(with_parents_data(entry), conduct)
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
    entry = _placed(entry, conduct)
    checks.require_no_errors((checked := entry.examine()).findings)
    points = rungs_of(checked, rungs, smallest, largest)
    for text in checked.notes:
        notes.note(text)
    for supply in checked.supplies:
        if supply.epochs > HEAVY_REPEATS:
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
