"""`paxml-exps smoke`."""

import concurrent.futures
import dataclasses
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from typing import Any

import click

from paxml_exps.catalog import checks, miniature
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.spec import Trait
from paxml_exps.cli import options, output
from paxml_exps.errors import ExpsError, InputError, StoppedError
from paxml_exps.lookup.entries import Entry
from paxml_exps.workers import end_with_parent

_MOST_PARAMS = 50_000_000


@dataclasses.dataclass(frozen=True)
class _Miniature:
    entry: Entry
    original: CheckedExperiment
    small: CheckedExperiment

    @property
    def changes(self) -> dict[str, tuple[Any, Any]]:
        before, after = self.original.spec.attributes, self.small.spec.attributes
        return {name: (old, after[name]) for name, old in before.items() if old != after[name]}

    @property
    def identity(self) -> str:
        """Equal for miniatures that are the same experiment under different names."""
        spec = self.small.spec
        code = spec.path if spec.has(Trait.CUSTOM) else sorted(spec.traits - {Trait.MLPERF})
        return json.dumps([code, spec.attributes])


def _shrink(entry: Entry) -> _Miniature:
    original = entry.examine()
    if errors := checks.errors_in(original.findings):  # which shrinking would hide
        raise ExpsError("\n".join(finding.message for finding in errors))
    overrides = {**entry.overrides, **miniature.shrink(original.spec.as_stated())}
    entry = dataclasses.replace(entry, overrides=overrides)
    small = entry.examine()
    if small.figures is None:
        said = checks.errors_in(small.findings)[0].message
        raise ExpsError(f"Its own code does not work at a small size. {said}")
    if small.figures.params > _MOST_PARAMS:
        raise ExpsError(
            f"Its miniature still has {output.count(small.figures.params)} parameters, since its "
            "own code sets sizes. Compute them from MODEL_DIMS, or lower its attributes with --set."
        )
    return _Miniature(entry, original, small)


def _describe(mini: _Miniature) -> None:
    before, after = mini.original.require_figures(), mini.small.require_figures()
    rows = [(name, str(old), str(new)) for name, (old, new) in mini.changes.items()]
    output.print_table(("Attribute", "Original", "Miniature"), rows)
    print(f"\nParameters go from {output.count(before.params)} to {output.count(after.params)}.")
    if before.global_batch != after.global_batch:
        print(f"The global batch goes from {before.global_batch} to {after.global_batch}.")
    was = before.schedule
    instead = f", not {was.peak:g} after {was.warmup_steps}" if was else ""
    print(
        f"The rate is {miniature.LEARNING_RATE} ({miniature.SGD_RATE} for SGD) after "
        f"{miniature.WARMUP} steps of warm-up{instead}."
        f"\nTraining {miniature.STEPS} steps, then restoring the checkpoint ...",
        flush=True,
    )


def _train_in_child(entry: Entry, devices: int, job_dir: str) -> dict[str, Any]:
    """JAX fixes its number of devices when it starts, so each miniature needs a new process."""
    os.environ["XLA_FLAGS"] = (
        f"--xla_force_host_platform_device_count={devices} --xla_backend_optimization_level=0"
    )
    from paxml_exps.cli.training import logged

    with logged(entry, job_dir) as capture:
        capture.move_to(os.path.join(job_dir, "train.log"))
        from paxml_exps.inspection.smoke import smoke

        return dataclasses.asdict(smoke(entry.load, job_dir))


def _train(mini: _Miniature) -> dict[str, Any]:
    """The job folder is kept only if something fails."""
    mesh, job_dir = mini.small.require_figures().mesh, tempfile.mkdtemp(prefix="paxml-exps-smoke-")
    devices = mesh.devices if mesh else miniature.PMAP_DEVICES
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, end_with_parent, (job_dir,)) as child:
        try:
            result = child.submit(_train_in_child, mini.entry, devices, job_dir).result()
        except concurrent.futures.BrokenExecutor:
            raise ExpsError(f"Training crashed. The log is {job_dir}/train.log") from None
        except (InputError, KeyboardInterrupt):
            shutil.rmtree(job_dir)
            raise
    shutil.rmtree(job_dir)
    return result


def _smoke(entry: Entry, passed: dict[str, dict[str, Any]], verbose: bool) -> dict[str, Any]:
    mini = _shrink(entry)
    if verbose:
        _describe(mini)
    record = {"name": entry.base.name, "passed": True, "changes": mini.changes}
    if twin := passed.get(mini.identity):
        return twin | record | {"same_as": twin["name"]}
    started = time.monotonic()
    record |= _train(mini) | {"seconds": round(time.monotonic() - started, 1)}
    passed[mini.identity] = record
    return record


def _verdict(record: dict[str, Any]) -> str:
    if not record["passed"]:
        return f"FAILED {record['name']}: {record['error']}"
    if "same_as" in record:
        return f"passed {record['name']}: the same miniature as {record['same_as']}"
    return (
        "passed {name}: {measure} {first_loss:.3f} -> {last_loss:.3f}, saved and restored, "
        "on {devices} CPU device(s) in {seconds:.0f} s"
    ).format(**record)


@click.command("smoke")
@options.name_or_all
@options.data
@options.tokenizer
@options.sets
@options.modules
@options.as_json
def command(
    name: str | None,
    everything: bool,
    data: str | None,
    tokenizer: str | None,
    sets: tuple[str, ...],
    modules: tuple[str, ...],
    as_json: bool,
) -> None:
    """Train a miniature on virtual CPU devices. Exits 1 unless its loss falls and it restores."""
    from paxml_exps.stack.state import require_pax

    require_pax()
    passed: dict[str, dict[str, Any]] = {}
    records = []
    for entry in options.chosen_entries(name, everything, modules, sets, data, tokenizer):
        try:
            records.append(_smoke(entry, passed, verbose=not (everything or as_json)))
        except ExpsError as problem:
            if isinstance(problem, StoppedError) or (isinstance(problem, InputError) and name):
                raise
            records.append({"name": entry.base.name, "passed": False, "error": str(problem)})
        if not as_json:
            print(_verdict(records[-1]), flush=True)
    failed = sum(not record["passed"] for record in records)
    if as_json:
        output.print_json(records if everything else records[0])
    elif everything:
        print(f"{len(records) - failed} of {len(records)} experiments passed.")
    if failed:
        raise SystemExit(1)
