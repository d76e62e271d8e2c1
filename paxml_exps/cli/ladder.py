"""`paxml-exps ladder`."""

import click

from paxml_exps.api.sweeping import studies
from paxml_exps.api.sweeping.options import TrialOptions
from paxml_exps.cli import output, trials
from paxml_exps.errors import ExpsError
from paxml_exps.lookup.entries import Entry
from paxml_exps.sweeps.ladder import LARGEST, RUNGS, SPAN


@click.command("ladder")
@click.option("--rungs", default=RUNGS, show_default=True, metavar="N", help="At most so many.")
@click.option(
    "--largest",
    type=float,
    metavar="SHARE",
    help=f"The largest rung's share of the experiment's compute. Default: {LARGEST[0]}.",
)
@click.option(
    "--smallest", type=float, metavar="SHARE", help=f"Default: {SPAN} times less than --largest."
)
@trials.of_an_experiment
def command(
    entry: Entry,
    how: TrialOptions,
    rungs: int,
    largest: float | None,
    smallest: float | None,
    as_json: bool,
) -> None:
    """Train smaller versions of an experiment as a sweep, and forecast its loss from theirs.

    It exits 1 if they fail the coordinate check, or if their losses cannot support a fit.
    """
    found = trials.shown(
        lambda how: studies.ladder(entry, how, rungs=rungs, smallest=smallest, largest=largest),
        how,
        as_json,
    )
    if as_json:
        output.print_json(found.to_json())
    else:
        trials.print_table(found, ranked=False)
        share = sum(each.flops or 0 for each in found.runs) / found.full_flops
        print(f"\nTogether the rungs take {share:.1%} of the compute of {found.name}.")
        if check := found.coordinates:
            print(f"They have PARAMETRIZATION={check.parametrization}. {check.verdict}")
        if found.forecast:
            print(f"The fit is {found.forecast.law}.")
            if found.held_out:
                print(found.held_out)
            print(f"The forecast for {found.name} is {found.forecast}.")
    trials.require_no_failures(found)
    if found.problem and found.is_complete and not how.dry_run:
        raise ExpsError(found.problem)
