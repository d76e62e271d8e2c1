"""Training the trials of a sweep, and finding what they would be made of, in this process."""

import contextlib
import functools
import gc
import logging
from collections.abc import Generator, Iterator, Sequence

from paxml_exps import notes, storage
from paxml_exps.api import training
from paxml_exps.api.session import prepared
from paxml_exps.catalog.attributes import source_of_weights
from paxml_exps.errors import ExpsError, InputError, StoppedError
from paxml_exps.formats.checkpoint_files import find_checkpoint
from paxml_exps.formats.record import Makeup
from paxml_exps.provenance import makeup
from paxml_exps.sweeps import vetting
from paxml_exps.sweeps.scheduler import Trainer, TrialScheduler, TrialStage
from paxml_exps.sweeps.vetting import Candidate
from paxml_exps.training import conditions
from paxml_exps.training.conditions import expected
from paxml_exps.training.tracking.trackers import Tracker


def makeup_of(each: Candidate, job_dir: str, *, builds: bool) -> Makeup | None:
    """Returns None for a trial that has errors today. It knows raw files only if it `builds`."""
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
    trackers: Sequence[Tracker], stages: Sequence[TrialStage]
) -> Generator[tuple[TrialStage, str | None]]:
    for stage in stages:
        notes.progress(stage.title)
        error = None
        try:
            with _preflight_warnings():
                training.train(stage.entry, stage.job_dir, trackers=trackers)
        except ExpsError as problem:
            if problem.exit_status == StoppedError.exit_status:
                raise
            error = str(problem)
        gc.collect()  # the next trial needs the devices' memory
        yield stage, error


def _preflight(scheduler: TrialScheduler) -> None:
    """Checks what only Pax can tell, such as whether this machine has the devices."""
    job_dirs = {id(each): job_dir for each, job_dir in scheduler.unended}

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

    vetting.require_all([each for each, _ in scheduler.unended], vet)


def trainer(scheduler: TrialScheduler, trackers: Sequence[Tracker], *, dry_run: bool) -> Trainer:
    """Refuses the trials that it could not start."""
    if not dry_run:
        _preflight(scheduler)
    return functools.partial(_train_here, trackers)
