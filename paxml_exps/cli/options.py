"""The options that several commands share."""

from collections.abc import Callable, Sequence

import click

from paxml_exps.catalog.spec import STEPS, Spec, Trait
from paxml_exps.cli.lookup import Catalog, Entry
from paxml_exps.errors import InputError

sets = click.option(
    "--set", "sets", multiple=True, metavar="KEY=VALUE", help="Override an attribute. Repeatable."
)
modules = click.option(
    "--module", "modules", multiple=True, help="Your module of experiments. Repeatable."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
data = click.option(
    "--data", metavar="PATH", help="A token store; a corpus, local or gs://; or demo."
)
tokenizer = click.option(
    "--tokenizer", metavar="FILE", help="A SentencePiece model, or t5. A store has its own."
)


def assignments(
    spec: Spec,
    sets: Sequence[str],
    data: str | None = None,
    tokenizer: str | None = None,
    steps: int | None = None,
) -> list[str]:
    """The `--set` values, followed by those that the other flags stand for."""
    if (data, tokenizer) != (None, None) and not spec.has(Trait.C4):
        raise InputError(
            f"{spec.name} brings its own input, so --data and --tokenizer would do nothing. "
            "Leave them out, or use a C4 experiment such as C4SpmdGpt3Tiny."
        )
    flags = {"DATA": data, "TOKENIZER": tokenizer, STEPS: steps}
    return [*sets, *(f"{k}={v!r}" for k, v in flags.items() if v is not None)]


def name_or_all(command: Callable[..., None]) -> Callable[..., None]:
    help_text = "Every experiment; with --module, every one of yours."
    command = click.option("--all", "everything", is_flag=True, help=help_text)(command)
    return click.argument("name", required=False)(command)


def chosen_entries(
    name: str | None,
    everything: bool,
    modules: Sequence[str],
    sets: Sequence[str],
    data: str | None,
    tokenizer: str | None,
) -> list[Entry]:
    """With --all, --data and --tokenizer go to the experiments that take them."""
    if bool(name) == everything:
        raise InputError("Give either an experiment's NAME or --all.")
    catalog = Catalog(modules)
    entries = [catalog.find(name)] if name else list(catalog.given.values()) or catalog.entries
    chosen = []
    for entry in entries:
        inputs = (data, tokenizer) if name or entry.base.has(Trait.C4) else (None, None)
        chosen.append(entry.with_assignments(assignments(entry.base, sets, *inputs)))
    return chosen
