"""`paxml-exps check`."""

import dataclasses
import os
from collections.abc import Iterator

import click

from paxml_exps.catalog import checks
from paxml_exps.catalog.checks.data import lacking_a_store
from paxml_exps.catalog.checks.finding import Finding, error
from paxml_exps.catalog.inputs import DEMO
from paxml_exps.cli import options, output, targets
from paxml_exps.cli.lookup import Entry
from paxml_exps.errors import InputError
from paxml_exps.planning import advice


def tokenizer_findings(entry: Entry) -> Iterator[Finding]:
    """For a command that is about to read the data."""
    if chosen := lacking_a_store(entry.spec):
        from paxml_exps.data import tokenizers

        yield error("TOKENIZER", tokenizers.only_in_a_store(chosen))


def data_findings(entry: Entry) -> Iterator[Finding]:
    """For local data given to this command. A path in a class may well be the pod's."""
    data = entry.overrides.get("DATA")
    if not data or data == DEMO or "://" in data:
        return
    from paxml_exps.data import discovery

    try:
        corpus = discovery.find_corpus(os.path.expanduser(data))
        if entry.spec.attributes.get("EVAL_INTERVAL_STEPS") and not corpus.tokenized_validation:
            discovery.require_validation(corpus)
    except InputError as problem:
        yield error("DATA", str(problem))


def _findings(entry: Entry, target: str | None, slices: int | None) -> list[Finding]:
    examined = entry.examine()
    found = [*examined.findings, *(list(tokenizer_findings(entry)) or data_findings(entry))]
    if target is not None:
        found += advice.findings(examined, targets.chosen(target, slices, examined.figures))
    return checks.errors_first(found)


def _tally(findings: list[Finding]) -> str:
    errors = len(checks.errors_in(findings))
    return f"{errors} error(s), {len(findings) - errors} warning(s)"


@click.command("check")
@options.name_or_all
@targets.options(required=False)
@options.data
@options.tokenizer
@options.sets
@options.modules
@options.as_json
def command(
    name: str | None,
    everything: bool,
    target: str | None,
    slices: int | None,
    data: str | None,
    tokenizer: str | None,
    sets: tuple[str, ...],
    modules: tuple[str, ...],
    as_json: bool,
) -> None:
    """Find an experiment's mistakes, without devices. Exits 1 if there is an error.

    With --target, also whether its mesh suits that slice and whether it fits there.
    """
    if slices and not target:
        raise InputError("--slices needs a --target, such as v5p-128.")
    entries = options.chosen_entries(name, everything, modules, sets, data, tokenizer)
    results = [(entry.base, _findings(entry, target, slices)) for entry in entries]
    found = [finding for _, findings in results for finding in findings]
    if as_json:
        rows = [
            {"experiment": spec.name, **dataclasses.asdict(finding)}
            for spec, findings in results
            for finding in findings
        ]
        output.print_json({"checked": [spec.path for spec, _ in results], "findings": rows})
    else:
        for spec, findings in results:
            if findings or not everything:
                print(f"{spec.name}: {_tally(findings) if findings else 'no findings'}")
            for finding in findings:
                print(f"  {finding.severity.value}: {finding.message}")
        if everything:
            print(f"{len(results)} experiment(s): {_tally(found)}")
    if checks.errors_in(found):
        raise SystemExit(1)
