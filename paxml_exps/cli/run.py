"""`paxml-exps run`."""

import os
from typing import Annotated

import typer

from paxml_exps.catalog import checks
from paxml_exps.catalog.spec import Trait
from paxml_exps.cli import options, output
from paxml_exps.cli.lookup import Catalog
from paxml_exps.errors import InputError


def command(
    name: options.Name,
    job_dir: Annotated[
        str, typer.Option(metavar="DIR", help="For checkpoints, metrics and the log.")
    ],
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop at step N.")] = None,
    data: options.Data = None,
    tokenizer: options.Tokenizer = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Move an earlier run aside.")] = False,
    sets: options.Sets = None,
    modules: options.Modules = None,
) -> None:
    """Train an experiment with Pax's trainer, or resume it."""
    from paxml_exps.cli.training import train
    from paxml_exps.training.trackers import RunState

    if not job_dir.strip():
        raise InputError("--job-dir is empty. Name a folder for the run.")
    entry = Catalog(modules).find(name)
    entry = entry.with_assignments(options.assignments(entry.base, sets, data, tokenizer, steps))
    if not entry.base.has(Trait.CUSTOM):  # at once, before the slow import
        checks.require_no_errors(checks.check(entry.spec))
    for change in entry.consequences():
        output.note(change)
    folder = job_dir if "://" in job_dir else os.path.abspath(os.path.expanduser(job_dir))
    if outcome := train(entry, folder, fresh=fresh):
        state, step = outcome
        ended = "Reached the target" if state is RunState.TARGET_REACHED else "Finished"
        print(f"{ended} at step {step:,}. Checkpoints, metrics.jsonl and the log are in {job_dir}")
