"""`paxml-exps run`."""

import re

import click

from paxml_exps import storage
from paxml_exps.catalog import checks
from paxml_exps.catalog.spec import Trait
from paxml_exps.cli import buckets, options, output
from paxml_exps.cli.check import tokenizer_findings
from paxml_exps.errors import InputError
from paxml_exps.lookup.entries import Catalog


@click.command("run")
@click.argument("name")
@click.option("--job-dir", metavar="DIR", help="For checkpoints, metrics and log.")
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop at step N.")
@options.data
@options.tokenizer
@click.option("--fresh", is_flag=True, help="Move an earlier run in DIR aside.")
@click.option("--coordinator", metavar="HOST:PORT", help="Of host 0, for several hosts off TPU.")
@click.option("--hosts", type=click.IntRange(min=1), metavar="N", help="How many there are.")
@click.option("--host", type=click.IntRange(min=0), metavar="I", help="Which this is, from 0.")
@options.sets
@options.modules
def command(
    name: str,
    job_dir: str | None,
    steps: int | None,
    data: str | None,
    tokenizer: str | None,
    fresh: bool,
    coordinator: str | None,
    hosts: int | None,
    host: int | None,
    sets: tuple[str, ...],
    modules: tuple[str, ...],
) -> None:
    """Train an experiment with Pax's trainer, or resume it."""
    from paxml_exps.cli.training import Peers, train
    from paxml_exps.training.tracking.trackers import RunState

    if (coordinator, hosts, host) != (None, None, None) and not (
        re.fullmatch(r".+:\d+", coordinator or "") and hosts and host in range(hosts)
    ):
        raise InputError(
            "Several hosts each need --coordinator HOST:PORT, --hosts N and --host I below N."
        )
    entry = Catalog(modules).find(name)
    entry = entry.with_assignments(options.assignments(entry.base, sets, data, tokenizer, steps))
    job_dir = entry.spec.attributes.get("JOB_DIR") if job_dir is None else job_dir
    if not (isinstance(job_dir, str) and job_dir.strip()):
        raise InputError("Name a folder for the run: pass --job-dir DIR, or set JOB_DIR.")
    if not entry.base.has(Trait.CUSTOM):  # what formulas tell at once, before the slow import
        checks.require_no_errors(checks.check_structure(entry.spec))
        checks.require_no_errors(tokenizer_findings(entry))
        buckets.require_inputs(entry.spec)
        for change in entry.consequences():
            output.note(change)
    folder = storage.absolute(job_dir)
    if outcome := train(entry, folder, fresh=fresh, peers=Peers(coordinator, hosts, host)):
        state, step = outcome
        ended = "Reached the target" if state is RunState.TARGET_REACHED else "Finished"
        print(f"{ended} at step {step:,}. Checkpoints, metrics.jsonl and the log are in {job_dir}")
