"""Training a miniature of an experiment, in a process of its own."""

import concurrent.futures
import dataclasses
import functools
import gc
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing import forkserver
from multiprocessing.context import BaseContext

from paxml_exps.api.results import Result, with_notes
from paxml_exps.catalog import checks, miniature
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.spec import Trait
from paxml_exps.errors import ExpsError, InputError, LeakError, StoppedError
from paxml_exps.lookup.entries import Entry
from paxml_exps.stack.state import require_pax
from paxml_exps.training.environment import (
    collect_garbage_seldom,
    flags_for_tiny_models,
    keep_off_metadata_server,
)
from paxml_exps.training.tracking.log_capture import capture_log
from paxml_exps.workers import ByValue, in_a_worker, without_main_module

_MOST_AT_ONCE = 4  # each takes over a gigabyte


@dataclasses.dataclass(frozen=True, kw_only=True)
class Smoke(Result):
    name: str
    passed: bool
    error: str | None = None
    changes: dict[str, tuple[object, object]] | None = None  # the original's and the miniature's
    measure: str | None = None  # which loss the next two are
    first_loss: float | None = None
    last_loss: float | None = None
    devices: int | None = None
    independent_of: list[str] | None = None  # the kinds of leak that the model was found free of
    declared: list[str] | None = None  # the layers that mean to depend on more, and on what
    unchecked: str | None = None  # why it could not be checked for leaks
    seconds: float | None = None
    same_as: str | None = None  # another experiment, whose miniature was trained in its place

    def to_json(self) -> dict[str, object]:
        return {key: value for key, value in super().to_json().items() if value is not None}


@dataclasses.dataclass(frozen=True)
class Miniature:
    entry: Entry
    original: CheckedExperiment
    small: CheckedExperiment

    @property
    def changes(self) -> dict[str, tuple[object, object]]:
        before, after = self.original.spec.attributes, self.small.spec.attributes
        return {name: (old, after[name]) for name, old in before.items() if old != after[name]}

    @property
    def identity(self) -> str:
        """Returns the same text for miniatures that are one experiment under different names."""
        spec = self.small.spec
        code = spec.path if spec.has(Trait.CUSTOM) else sorted(spec.traits - {Trait.MLPERF})
        return json.dumps([code, spec.attributes])


def _shrink(entry: Entry) -> Miniature:
    original = entry.examine()
    if errors := checks.errors_in(original.findings):  # which shrinking would hide
        raise ExpsError("\n".join(finding.message for finding in errors))
    overrides = {**entry.overrides, **miniature.shrink(original.spec.as_stated())}
    entry = dataclasses.replace(entry, overrides=overrides)
    small = entry.examine()
    if small.figures is None:
        said = checks.errors_in(small.findings)[0].message
        raise ExpsError(f"Its own code does not work at a small size. {said}")
    if small.figures.params > miniature.MOST_PARAMS:
        raise ExpsError(
            f"Its miniature still has {small.figures.params:,} parameters, since its "
            "own code sets sizes. Compute them from MODEL_DIMS, or lower its attributes with --set."
        )
    return Miniature(entry, original, small)


def _train_in_child(packed: ByValue[Entry], devices: int, job_dir: str) -> Smoke:
    """JAX fixes its number of devices when it starts, so each miniature needs a new process."""
    gc.freeze()  # what a fork finds imported would be searched again and again
    collect_garbage_seldom()
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["XLA_FLAGS"] = flags_for_tiny_models(devices)
    from paxml_exps.api.session import logged

    with logged(None, job_dir):
        entry = packed.open()
    with logged(entry, job_dir) as capture:
        capture.move_to(os.path.join(job_dir, "train.log"))
        from paxml_exps.inspection.smoke import smoke

        return Smoke(name=entry.name, passed=True, **dataclasses.asdict(smoke(entry.load, job_dir)))


def _train(mini: Miniature, context: BaseContext) -> Smoke:
    """The job folder is kept only if training fails."""
    mesh, job_dir = mini.small.require_figures().mesh, tempfile.mkdtemp(prefix="paxml-exps-smoke-")
    devices = mesh.devices if mesh else miniature.PMAP_DEVICES
    started = time.monotonic()
    try:
        work = functools.partial(_train_in_child, ByValue(mini.entry), devices, job_dir)
        crashed = f"Training crashed. The log is {job_dir}/train.log"
        result = in_a_worker(context, work, if_it_crashes=crashed, folder=job_dir)
    except (InputError, LeakError, StoppedError, KeyboardInterrupt):
        shutil.rmtree(job_dir)
        raise
    shutil.rmtree(job_dir)
    seconds = round(time.monotonic() - started, 1)
    return dataclasses.replace(result, changes=mini.changes, seconds=seconds)


def _failed(entry: Entry, problem: ExpsError) -> Smoke:
    return Smoke(name=entry.name, passed=False, error=str(problem))


@with_notes
def smoke(entry: Entry, announce: Callable[[Miniature], None] = lambda _: None) -> Smoke:
    require_pax()
    try:
        announce(mini := _shrink(entry))
        return _train(mini, multiprocessing.get_context("spawn"))
    except (InputError, StoppedError):
        raise
    except ExpsError as problem:
        return _failed(entry, problem)


def _forks_with_pax() -> BaseContext:
    """Returns a source of processes that find Pax already imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["paxml_exps.inspection.smoke"])
    keep_off_metadata_server()
    with capture_log():
        forkserver.ensure_running()
    return context


def _outcome(mini: Miniature, training: concurrent.futures.Future[Smoke]) -> Smoke:
    """The training may be that of another experiment, which has the same miniature."""
    try:
        trained, name = training.result(), mini.entry.name
    except StoppedError:
        raise
    except ExpsError as problem:
        return _failed(mini.entry, problem)
    same_as = None if trained.name == name else trained.name
    return dataclasses.replace(trained, name=name, changes=mini.changes, same_as=same_as)


def smoke_all(entries: Sequence[Entry], report: Callable[[Smoke], None]) -> list[Smoke]:
    """Trains a miniature on each core, and equal ones once. `report` gets the results in order."""
    require_pax()
    shrunk = list[Miniature | Smoke]()
    for entry in entries:
        try:
            shrunk.append(_shrink(entry))
        except ExpsError as problem:
            shrunk.append(_failed(entry, problem))
    context, results = _forks_with_pax(), []
    trainings = dict[str, concurrent.futures.Future[Smoke]]()
    pool = concurrent.futures.ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE))
    with without_main_module():  # whose uses in the threads may overlap
        try:
            for each in shrunk:
                if isinstance(each, Miniature) and each.identity not in trainings:
                    trainings[each.identity] = pool.submit(_train, each, context)
            for each in shrunk:
                if isinstance(each, Miniature):
                    each = _outcome(each, trainings[each.identity])
                results.append(each)
                report(each)
        finally:
            pool.shutdown(cancel_futures=True)
    return results
