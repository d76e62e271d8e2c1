"""`paxml-exps run`."""

import os

import click

from paxml_exps.catalog import checks
from paxml_exps.catalog.spec import Trait
from paxml_exps.cli import options, output
from paxml_exps.cli.lookup import Catalog
from paxml_exps.errors import InputError


@click.command("run")
@click.argument("name")
@click.option("--job-dir", required=True, metavar="DIR", help="For checkpoints, metrics and log.")
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop at step N.")
@options.data
@options.tokenizer
@click.option("--fresh", is_flag=True, help="Move an earlier run in DIR aside.")
@options.sets
@options.modules
def command(
    name: str,
    job_dir: str,
    steps: int | None,
    data: str | None,
    tokenizer: str | None,
    fresh: bool,
    sets: tuple[str, ...],
    modules: tuple[str, ...],
) -> None:
    """Train an experiment with Pax's trainer, or resume it."""
    from paxml_exps.cli.training import train
    from paxml_exps.training.trackers import RunState

    if not job_dir.strip():
        raise InputError("--job-dir is empty. Name a folder for the run.")
    entry = Catalog(modules).find(name)
    entry = entry.with_assignments(options.assignments(entry.base, sets, data, tokenizer, steps))
    if not entry.base.has(Trait.CUSTOM):  # what formulas tell at once, before the slow import
        checks.require_no_errors(checks.check_structure(entry.spec))
        for change in entry.consequences():
            output.note(change)
    folder = job_dir if "://" in job_dir else os.path.abspath(os.path.expanduser(job_dir))
    if outcome := train(entry, folder, fresh=fresh):
        state, step = outcome
        ended = "Reached the target" if state is RunState.TARGET_REACHED else "Finished"
        print(f"{ended} at step {step:,}. Checkpoints, metrics.jsonl and the log are in {job_dir}")
