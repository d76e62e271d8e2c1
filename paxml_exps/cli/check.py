"""`paxml-exps check`."""

import dataclasses

import click

from paxml_exps.api import checking
from paxml_exps.catalog import checks
from paxml_exps.catalog.overrides import Data
from paxml_exps.catalog.terms.finding import Finding
from paxml_exps.cli import options, output, targets


def _tally(findings: list[Finding]) -> str:
    errors = len(checks.errors_in(findings))
    return f"{errors} error(s), {len(findings) - errors} warning(s)"


@click.command("check")
@options.name_or_all
@targets.options(required=False)
@options.data
@options.tokenizer
@options.branch
@options.budget
@options.sets
@options.modules
@options.as_json
def command(
    name: str | None,
    everything: bool,
    target: str | None,
    slices: int | None,
    data: Data | None,
    tokenizer: str | None,
    sets: tuple[str, ...],
    modules: tuple[str, ...],
    as_json: bool,
) -> None:
    """Find an experiment's mistakes, without devices. Exits 1 if there is an error.

    With --target, also whether its mesh suits that slice and whether it fits there. Where the
    estimate leaves a doubt, it does what `compile` does, unless PAXML_EXPS_NO_COMPILE is set.
    """
    entries = options.chosen_entries(name, everything, modules, sets, data, tokenizer)
    results = [(entry, checking.check(entry, target, slices)) for entry in entries]
    found = [finding for _, findings in results for finding in findings]
    if as_json:
        rows = [
            {"experiment": entry.name, **dataclasses.asdict(finding)}
            for entry, findings in results
            for finding in findings
        ]
        checked = [entry.base.path for entry in entries]
        budgets = {entry.name: vars(each.budget) for entry, each in results if each.budget}
        more = {"budgets": budgets} if budgets else {}
        output.print_json({"checked": checked, "findings": rows, **more})
    else:
        for entry, findings in results:
            if findings or not everything:
                print(f"{entry.name}: {_tally(findings) if findings else 'no findings'}")
            for finding in findings:
                print(f"  {finding.severity.value}: {finding.message}")
        if everything:
            print(f"{len(results)} experiment(s): {_tally(found)}")
    if checks.errors_in(found):
        raise SystemExit(1)
