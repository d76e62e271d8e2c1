"""The options that several commands share."""

from collections.abc import Callable, Sequence

import click

from paxml_exps.catalog.spec import Trait
from paxml_exps.errors import InputError
from paxml_exps.lookup.entries import Catalog, Entry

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
        chosen.append(entry.with_options(sets, *inputs))
    return chosen


def choice_of_run(command: Callable[..., None]) -> Callable[..., None]:
    """The arguments of `find_run`, but for `data`."""
    for option in (
        modules,
        sets,
        tokenizer,
        click.option("--experiment", "name", metavar="NAME", help="Default: the one in run.json."),
        click.option(
            "--step", type=click.IntRange(min=0), metavar="N", help="Default: the newest."
        ),
        click.argument("folder", metavar="DIR"),
    ):
        command = option(command)
    return command
