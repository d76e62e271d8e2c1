"""`paxml-exps run`."""

import signal

import click

from paxml_exps import storage
from paxml_exps.api import training
from paxml_exps.catalog.overrides import Data
from paxml_exps.cli import options
from paxml_exps.cli.progress import Display
from paxml_exps.lookup.continuing import continuing
from paxml_exps.lookup.entries import Catalog
from paxml_exps.training.tracking.trackers import RunState


@click.command("run")
@click.argument("name")
@click.option("--job-dir", metavar="DIR", help="For checkpoints, metrics and log.")
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop at step N.")
@options.data
@options.tokenizer
@options.branch
@options.accept
@click.option("--fresh", is_flag=True, help="Move an earlier run in DIR aside.")
@click.option("--coordinator", metavar="HOST:PORT", help="Of host 0, for several hosts off TPU.")
@click.option("--hosts", type=click.IntRange(min=1), metavar="N", help="How many there are.")
@click.option("--host", type=click.IntRange(min=0), metavar="I", help="Which this is, from 0.")
@options.budget
@options.sets
@options.modules
def command(
    name: str,
    job_dir: str | None,
    steps: int | None,
    data: Data | None,
    tokenizer: str | None,
    fresh: bool,
    coordinator: str | None,
    hosts: int | None,
    host: int | None,
    sets: tuple[str, ...],
    modules: tuple[str, ...],
) -> None:
    """Train an experiment with Pax's trainer, or resume it."""
    peers = training.Peers(coordinator, hosts, host)
    entry = Catalog(modules).find(name).with_options(sets, data, tokenizer, steps)
    entry = continuing(entry, job_dir, fresh=fresh)
    job_dir = training.job_folder_for(entry, job_dir)
    training.refuse_early(entry)
    folder = storage.absolute(job_dir)
    with Display() as display:
        signal.signal(signal.SIGTERM, lambda *_: None)  # for the moments after training
        outcome = training.train(entry, folder, fresh=fresh, peers=peers, trackers=[display])
    if outcome:
        state, step = outcome
        ended = "Reached the target" if state is RunState.TARGET_REACHED else "Finished"
        print(f"{ended} at step {step:,}. Checkpoints, metrics.jsonl and the log are in {job_dir}")
