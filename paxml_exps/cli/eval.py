"""`paxml-exps eval`."""

import dataclasses
import math
import os
from typing import Any

import click

from paxml_exps.catalog import inputs
from paxml_exps.catalog.spec import Spec
from paxml_exps.cli import options, output
from paxml_exps.cli.lookup import Catalog, Entry
from paxml_exps.errors import ExpsError, InputError

# The whole set is scored, whatever the run did, unless --set says otherwise.
_WHOLE_SET = {"EVAL_STEPS": -1, "EVAL_TIMEOUT_SECONDS": None}


def _as_trained(spec: Spec, record: dict[str, Any]) -> dict[str, Any]:
    """The overrides that turn today's class into the run's experiment."""
    trained = {**record.get("attributes", {}), **_WHOLE_SET}
    for name in ("DATA", "TOKENIZER"):
        path = os.path.join(record.get("working_directory", ""), str(trained.get(name)))
        if trained.get(name) not in (None, "demo", "t5", "mlperf") and os.path.exists(path):
            trained[name] = path
    now = spec.attributes
    # Only as overrides do DATA and TOKENIZER come before the environment's.
    return {
        name: value
        for name, value in trained.items()
        if now.get(name, value) != value or (name in inputs.VARIABLES and value)
    }


def _entry(record: dict[str, Any], name: str | None, modules: tuple[str, ...], given: str) -> Entry:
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


@click.command("eval")
@click.argument("folder", metavar="DIR")
@click.option("--step", type=click.IntRange(min=0), metavar="N", help="Default: the newest.")
@click.option("--experiment", "name", metavar="NAME", help="Default: the one in run.json.")
@options.data
@options.tokenizer
@options.sets
@options.modules
@options.as_json
def command(
    folder: str,
    step: int | None,
    name: str | None,
    data: str | None,
    tokenizer: str | None,
    sets: tuple[str, ...],
    modules: tuple[str, ...],
    as_json: bool,
) -> None:
    """Score a checkpoint on the validation set."""
    from paxml_exps.cli.training import displayed
    from paxml_exps.training import checkpoint_files, environment, job_folder

    environment.keep_off_metadata_server(folder)
    step, checkpoint = checkpoint_files.find_checkpoint(folder, step)
    record = job_folder.read_record(checkpoint.parent.parent)
    entry = _entry(record, name, modules, folder)
    trained = _as_trained(entry.base, record)
    given = entry.with_assignments(options.assignments(entry.base, sets, data, tokenizer))
    entry = dataclasses.replace(entry, overrides={**trained, **given.overrides})
    with displayed(entry, folder) as (_, display):
        from paxml_exps.training import evaluation, hosts, trainer

        display.quiet = as_json
        hosts.join(None, None, None)
        trainer.prepare()
        digest = record.get("input", {}).get("tokenizer")
        scores = evaluation.evaluate(entry.load(), step, checkpoint, digest)
        for score in () if as_json else scores:
            display.validation(score)
    if not scores or not all(math.isfinite(score.eval_log_pplx) for score in scores):
        raise ExpsError(f"The checkpoint of step {step} gives no finite validation loss.")
    if as_json:
        rows = [dataclasses.asdict(score) for score in scores]
        output.print_json({**rows[0], "validations": rows})
