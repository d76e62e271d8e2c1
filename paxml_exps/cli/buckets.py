"""Paths on the command line that may be in a bucket."""

from collections.abc import Iterator

import click

from paxml_exps import storage
from paxml_exps.catalog import inputs
from paxml_exps.catalog.checks.finding import Finding, error, warning
from paxml_exps.catalog.spec import Spec
from paxml_exps.errors import ExpsError, InputError

_BRIEF = 0.005  # of the usual patience: a second try, and hardly a third


def ask_briefly() -> None:
    """For a command that only looks, and can say that it got no answer."""
    click.get_current_context().with_resource(storage.patience(_BRIEF))


def only_on_disk(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    """An option's callback. Without it, gs://a/b would make a local folder `gs:`."""
    if value and ("://" in value or value.lower().startswith("gs:")):
        raise InputError(
            f"{option.opts[0]} takes a path on a disk, not {value}. Copy the result there."
        )
    return value


def finding_for(name: str, problem: ExpsError) -> Finding:
    """A bucket that does not answer shows no mistake."""
    if isinstance(problem, InputError):
        return error(name, str(problem))
    return warning(name, f"{name} was not checked. {problem}")


def findings(name: str, path: str | None, *, writes: bool = False) -> Iterator[Finding]:
    """For a URL that cannot be used."""
    if path and "://" in path:
        try:
            storage.at(path).require_usable(writes=writes)
        except ExpsError as problem:
            yield finding_for(name, problem)


def require_inputs(spec: Spec) -> None:
    """Refuses data or a tokenizer that a bucket will not give, before Pax's slow import."""
    if not spec.reads_data:
        return
    chosen = inputs.chosen_inputs(spec.values, spec.overrides)
    if problem := inputs.problem_in_bucket(chosen.data):
        raise problem
    for path in (chosen.data, chosen.tokenizer):
        if path and "://" in path:
            storage.at(path).require_usable()
