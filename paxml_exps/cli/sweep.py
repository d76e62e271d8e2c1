"""`paxml-exps sweep`."""

import click

from paxml_exps.api.sweeping import studies
from paxml_exps.api.sweeping.options import TrialOptions
from paxml_exps.api.sweeping.results import Sweep
from paxml_exps.catalog.overrides import as_flags
from paxml_exps.cli import options, output, trials
from paxml_exps.errors import ExpsError
from paxml_exps.lookup.entries import Entry
from paxml_exps.sweeps import space
from paxml_exps.sweeps.seeds import is_seed


def _steps(context: click.Context, option: click.Parameter, text: str | None) -> list[int]:
    try:
        return [] if text is None else [int(step) for step in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"it takes steps, such as 100,300, not {text!r}.") from None


def _print_winner(found: Sweep) -> None:
    """Of trials that differ only in their seed, none is named as better than another."""
    lines, ranks = list(found.verdicts), [each.rank for each in found.runs]
    has_repeats = ranks.count(1) > 1
    if (best := found.best) and (2 in ranks or not has_repeats):
        values = {k: v for k, v in best.overrides.items() if not (has_repeats and is_seed(k))}
        so_far = "" if found.is_complete else " so far"
        lines.insert(0, f"The best{so_far} is {best.job_dir}: {as_flags(values)}")
    if lines:
        print("", *lines, sep="\n")


@click.command("sweep")
@click.option(
    "--over",
    multiple=True,
    metavar="KEY=VALUES",
    help="V1,V2, or a range: LOW..HIGH or LOW..HIGH:log. Repeatable. Default: the class's SWEEP.",
)
@click.option(
    "--trials", "count", type=int, metavar="N", help="Draw N at random. Default: the whole grid."
)
@click.option("--seed", default=0, show_default=True, metavar="N", help="Of those draws.")
@click.option(
    "--halve-at",
    metavar="STEP,STEP",
    callback=_steps,
    help="At each of these steps, stop the worse half of the trials.",
)
@options.branch
@trials.of_an_experiment
def command(
    entry: Entry,
    how: TrialOptions,
    over: tuple[str, ...],
    count: int | None,
    seed: int,
    halve_at: list[int],
    as_json: bool,
) -> None:
    """Check a trial for each combination of values, train them all, and rank them.

    The same command resumes it. It exits 1 if a trial failed, or if all diverged.
    """
    axes = space.from_flags(over)
    found = trials.shown(
        lambda how: studies.sweep(entry, axes, how, trials=count, seed=seed, halve_at=halve_at),
        how,
        as_json,
    )
    if as_json:
        output.print_json(found.to_json())
    else:
        trials.print_table(found, ranked=True)
        _print_winner(found)
    trials.require_no_failures(found)
    if found.is_complete and not any(each.rank for each in found.runs):
        raise ExpsError("No trial has a validation loss, so there is no best one.")
