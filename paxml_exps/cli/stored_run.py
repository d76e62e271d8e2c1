"""From a job folder on the command line to a checkpoint, and the experiment that made it."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import click

from paxml_exps.catalog import imported, inputs
from paxml_exps.catalog.spec import Spec
from paxml_exps.cli import options
from paxml_exps.cli.lookup import Catalog, Entry
from paxml_exps.errors import InputError

# The whole set is scored, whatever the run did, unless --set says otherwise.
_WHOLE_SET = {"EVAL_STEPS": -1, "EVAL_TIMEOUT_SECONDS": None}
_PATHS = ("DATA", "TOKENIZER", "HELLASWAG_FILE")


@dataclasses.dataclass(frozen=True)
class StoredRun:
    entry: Entry
    step: int
    checkpoint: Any
    tokenizer_digest: str | None


def choice_of_run(command: Callable[..., None]) -> Callable[..., None]:
    """The arguments of `find_run`, but for `data`."""
    for option in (
        options.modules,
        options.sets,
        options.tokenizer,
        click.option("--experiment", "name", metavar="NAME", help="Default: the one in run.json."),
        click.option(
            "--step", type=click.IntRange(min=0), metavar="N", help="Default: the newest."
        ),
        click.argument("folder", metavar="DIR"),
    ):
        command = option(command)
    return command


def _as_trained(spec: Spec, record: dict[str, Any]) -> dict[str, Any]:
    """The overrides that turn today's class into the run's experiment."""
    trained = {**record.get("attributes", {}), **_WHOLE_SET}
    for name in _PATHS:
        path = os.path.join(record.get("working_directory", ""), str(trained.get(name)))
        if trained.get(name) not in (None, *inputs.PIECES) and os.path.exists(path):
            trained[name] = path
    now = spec.attributes
    # Only as overrides do DATA and TOKENIZER come before the environment's.
    return {
        name: value
        for name, value in trained.items()
        if now.get(name, value) != value or (name in inputs.VARIABLES and value)
    }


def _entry(record: dict[str, Any], name: str | None, modules: Sequence[str], given: str) -> Entry:
    if not (name or record):
        raise InputError(f"{given} has no run.json to say what it is. Pass --experiment NAME.")
    try:
        return Catalog(modules).find(name or record["experiment"])
    except InputError as problem:
        if name or modules:
            raise
        raise InputError(
            f"{problem}\nRun this from {record.get('working_directory', 'where it was trained')}, "
            "or pass --module."
        ) from None


def find_run(
    folder: str,
    step: int | None,
    name: str | None,
    tokenizer: str | None,
    sets: Sequence[str],
    modules: Sequence[str],
    data: str | None = None,
) -> StoredRun:
    from paxml_exps.training import checkpoint_files, environment, job_folder

    environment.keep_off_metadata_server(folder)
    step, checkpoint = checkpoint_files.find_checkpoint(folder, step)
    record = job_folder.read_record(checkpoint.parent.parent)
    if imported.KEY in record:
        record["attributes"] = imported.attributes(record, str(checkpoint.parent.parent))
    entry = _entry(record, name, modules, folder)
    trained = _as_trained(entry.base, record)
    given = entry.with_assignments(options.assignments(entry.base, sets, data, tokenizer))
    entry = dataclasses.replace(entry, overrides={**trained, **given.overrides})
    return StoredRun(entry, step, checkpoint, record.get("input", {}).get("tokenizer"))
