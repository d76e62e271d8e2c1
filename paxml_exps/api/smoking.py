"""Training a miniature of an experiment, in a process of its own."""

import concurrent.futures
import dataclasses
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable

from paxml_exps.api.results import Result, with_notes
from paxml_exps.catalog import checks, miniature
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.spec import Trait
from paxml_exps.errors import ExpsError, InputError, LeakError, StoppedError
from paxml_exps.lookup.entries import Entry
from paxml_exps.stack.state import require_pax
from paxml_exps.training.environment import collect_garbage_seldom, flags_for_tiny_models
from paxml_exps.workers import ByValue, end_with_parent, without_main_module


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


def _train(mini: Miniature) -> Smoke:
    """The job folder is kept only if training fails."""
    mesh, job_dir = mini.small.require_figures().mesh, tempfile.mkdtemp(prefix="paxml-exps-smoke-")
    devices = mesh.devices if mesh else miniature.PMAP_DEVICES
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, end_with_parent, (job_dir,)) as child:
        try:
            packed = ByValue(mini.entry)
            with without_main_module():
                training = child.submit(_train_in_child, packed, devices, job_dir)
            result = training.result()
        except concurrent.futures.BrokenExecutor:
            raise ExpsError(f"Training crashed. The log is {job_dir}/train.log") from None
        except (InputError, LeakError, KeyboardInterrupt):
            shutil.rmtree(job_dir)
            raise
    shutil.rmtree(job_dir)
    return result


def failed(entry: Entry, problem: ExpsError) -> Smoke:
    return Smoke(name=entry.name, passed=False, error=str(problem))


@with_notes
def smoke(
    entry: Entry,
    passed: dict[str, Smoke] | None = None,
    announce: Callable[[Miniature], None] = lambda _: None,
) -> Smoke:
    """`passed` remembers miniatures from call to call, so that equal ones are trained once."""
    require_pax()
    passed, name = {} if passed is None else passed, entry.name
    try:
        announce(mini := _shrink(entry))
        if twin := passed.get(mini.identity):
            return dataclasses.replace(twin, name=name, changes=mini.changes, same_as=twin.name)
        started, trained = time.monotonic(), _train(mini)
    except (InputError, StoppedError):
        raise
    except ExpsError as problem:
        return failed(entry, problem)
    seconds = round(time.monotonic() - started, 1)
    result = dataclasses.replace(trained, changes=mini.changes, seconds=seconds)
    return passed.setdefault(mini.identity, result)
