"""Training the trials of a sweep, here or through a launcher, and what they would be made of."""

import contextlib
import functools
import gc
import logging
from collections.abc import Generator, Iterator, Sequence

from paxml_exps import notes, storage
from paxml_exps.api import training
from paxml_exps.api.launching import vetting as launching
from paxml_exps.api.session import prepared
from paxml_exps.catalog import source
from paxml_exps.catalog.attributes import source_of_weights
from paxml_exps.catalog.overrides import as_sets
from paxml_exps.errors import ExpsError, InputError, StoppedError
from paxml_exps.formats.checkpoint_files import find_checkpoint
from paxml_exps.formats.record import Makeup
from paxml_exps.launch.job import Job
from paxml_exps.lookup.entries import ClassEntry, Entry
from paxml_exps.provenance import makeup
from paxml_exps.sweeps import vetting
from paxml_exps.sweeps.course import Course, Leg, Trainer
from paxml_exps.sweeps.launcher import Launcher
from paxml_exps.sweeps.vetting import Candidate
from paxml_exps.training import conditions
from paxml_exps.training.conditions import expected
from paxml_exps.training.tracking.trackers import Tracker


def makeup_of(each: Candidate, job_dir: str, *, builds: bool) -> Makeup | None:
    """None for a trial that has errors today. Only if it `builds`, it knows raw files."""
    if each.checked.figures is None:
        return None
    found = expected.of(each.checked, conditions.seen_here(job_dir))
    if builds and found.input.data is None:
        with prepared(each.entry, job_dir, joins_hosts=True), _preflight_warnings():
            from paxml_exps.training.origins.data import KnownFiles
            from paxml_exps.training.starting import claiming

            experiment = each.entry.load()
            experiment.follow(job_dir)
            experiment.prepare_data()
            known = KnownFiles(storage.at(job_dir)).known
            found = claiming.makeup_of(experiment, experiment.spec(), known)
    with contextlib.suppress(ExpsError):  # which the trial's own conditions report
        if given := source_of_weights(found.attributes):
            first = makeup.first_weights(given, *find_checkpoint(given))
            return found.replaced(first_weights=first)
    return found


@contextlib.contextmanager
def _preflight_warnings() -> Iterator[list[str]]:
    """Keeps them from the terminal. A run that pauses would warn that it ends before its decay."""
    logger, warnings = logging.getLogger("paxml_exps.training.starting.preflight"), list[str]()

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
            from paxml_exps.training import hosts
            from paxml_exps.training.checkpoints import fit

            if hosts.several():
                raise InputError("A sweep trains on one host. For several, use --launch.")
            experiment = each.entry.load()
            experiment.follow(job_dirs[id(each)])
            experiment.validate()
            asked = conditions.of_a_run(
                each.checked,
                job_dirs[id(each)],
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


def trainer(
    course: Course, launcher: Launcher | None, trackers: Sequence[Tracker], *, dry_run: bool
) -> Trainer:
    """Refuses the trials that it could not start."""
    if launcher is None:
        if not dry_run:
            _preflight(course)
        return functools.partial(_train_here, trackers)
    job_dirs = {id(each): job_dir for each, job_dir in course.unended}
    vetting.require_all(
        [each for each, _ in course.unended],
        lambda each: launcher.rehearse(_job(each.entry, job_dirs[id(each)], launcher)),
    )
    return lambda legs: launcher.train(
        [(leg, _job(leg.entry, leg.job_dir, launcher)) for leg in legs]
    )
