"""`paxml-exps check`."""

import dataclasses
import os
from collections.abc import Iterator

import click

from paxml_exps import storage
from paxml_exps.catalog import checks
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.checks import overruled
from paxml_exps.catalog.checks.data import from_environment, lacking_a_store
from paxml_exps.catalog.checks.finding import Finding, error, warning
from paxml_exps.catalog.checks.run import steps_left
from paxml_exps.catalog.inputs import DEMO, problem_in_bucket
from paxml_exps.catalog.spec import Trait
from paxml_exps.cli import buckets, options, output, targets
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.lookup.entries import Entry
from paxml_exps.planning import advice

_ELSEWHERE = "The run's machines must have it."
_FILES = ("INITIAL_CHECKPOINT", "INITIAL_WEIGHTS", "HELLASWAG_FILE")


def tokenizer_findings(entry: Entry) -> Iterator[Finding]:
    """For a command that is about to read the data."""
    if chosen := lacking_a_store(entry.spec):
        from paxml_exps.data import tokenizers

        yield error("TOKENIZER", tokenizers.only_in_a_store(chosen))


def data_findings(entry: Entry) -> Iterator[Finding]:
    """For data given to this command. A path in a class may well be the pod's."""
    data = entry.overrides.get("DATA")
    yield from buckets.findings("TOKENIZER", entry.overrides.get("TOKENIZER"))
    if not data or data == DEMO:
        return
    if unknown := problem_in_bucket(data):
        yield buckets.finding_for("DATA", unknown)
        return
    from paxml_exps.data.readers import discovery

    try:
        corpus = discovery.find_corpus(os.path.expanduser(data))
        if entry.spec.attributes.get("EVAL_INTERVAL_STEPS") and not corpus.tokenized_validation:
            discovery.require_validation(corpus)
    except ExpsError as problem:
        yield buckets.finding_for("DATA", problem)


def _data_in_effect(entry: Entry) -> Iterator[Finding]:
    """Also the data of the environment or of the class, which may be only on the run's machines."""
    spec = entry.spec
    data = from_environment(spec).get("DATA", spec.attributes.get("DATA"))
    if "DATA" in entry.overrides or not (spec.reads_data and isinstance(data, str)):
        yield from data_findings(entry)
    elif isinstance(problem := problem_in_bucket(data), storage.ForbiddenError):
        yield warning("DATA", f"DATA was not checked. {problem} {_ELSEWHERE}")
    elif data == DEMO or "://" in data or os.path.exists(os.path.expanduser(data)):
        named = dataclasses.replace(entry, overrides={**entry.overrides, "DATA": data})
        yield from data_findings(named)
    else:
        yield warning("DATA", f"DATA: {data} does not exist. {_ELSEWHERE}")


def _problems_at(name: str, path: str, examined: CheckedExperiment) -> Iterator[Finding]:
    """Raises InputError if `path` does not hold what the attribute needs."""
    if not name.startswith("INITIAL_"):
        if not os.path.exists(os.path.expanduser(path)):
            raise InputError(f"{path} does not exist.")
        return
    from paxml_exps.storage.checkpoint_files import find_checkpoint

    spec, (step, _) = examined.spec, find_checkpoint(path)
    sets_step = spec.attributes.get("INITIAL_STEP") is not None or spec.has(Trait.MLPERF)
    if name == "INITIAL_CHECKPOINT" and not sets_step:
        yield from steps_left(name, step, examined.require_figures().steps)


def path_findings(examined: CheckedExperiment) -> Iterator[Finding]:
    """No rule of a run, which needs no initial checkpoint once it has one of its own."""
    spec = examined.spec
    paths = {name: vars(spec.values).get(name) for name in _FILES}
    for name, path in paths.items():
        if path and "://" in path:
            output.note(f"{name} ({path}) is not looked at until the run starts.")
        elif path:
            try:
                yield from _problems_at(name, path, examined)
            except InputError as problem:
                if name in spec.overrides:
                    yield error(name, f"{name}: {problem}")
                else:
                    yield warning(name, f"{name}: {problem} {_ELSEWHERE}")


def _findings(entry: Entry, target: str | None, slices: int | None) -> list[Finding]:
    examined = entry.examine()
    found = [*examined.findings, *(list(tokenizer_findings(entry)) or _data_in_effect(entry))]
    if not checks.errors_in(examined.findings):
        found += path_findings(examined)
    if note := overruled.summary(examined.spec):
        output.note(note)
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
