"""The options that several commands share."""

import functools
from collections.abc import Callable, Sequence

import click

from paxml_exps.catalog.corpora.drawing import Weights
from paxml_exps.catalog.overrides import Data, as_accepted, as_budget, as_sets
from paxml_exps.catalog.spec import Trait
from paxml_exps.errors import InputError
from paxml_exps.lookup.entries import Catalog, Entry

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

sets = click.option(
    "--set", "sets", multiple=True, metavar="KEY=VALUE", help="Override an attribute. Repeatable."
)
modules = click.option(
    "--module", "modules", multiple=True, help="Your module of experiments. Repeatable."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
tokenizer = click.option(
    "--tokenizer", metavar="FILE", help="A SentencePiece model, or t5. A store has its own."
)


def _weights(given: Sequence[str]) -> Weights:
    phases: dict[int, list[float]] = {}
    for text in given:
        step, _, numbers = text.rpartition(":")
        try:
            weights = [int(n) if n.strip().isdigit() else float(n) for n in numbers.split(",")]
            is_new = phases.setdefault(int(step or 0), weights) is weights
        except ValueError:
            is_new = False
        if not is_new:
            raise InputError(
                f"--weights takes a number for each --data, such as 3,1, and once for each later "
                f"step, such as 900:1,1. It cannot use {text!r}."
            )
    return phases[0] if list(phases) == [0] else phases


def data(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets one path or a list as `data`, and --weights among its `sets`."""

    @functools.wraps(command)
    def mixed(
        *, data: Sequence[str], weights: Sequence[str], sets: Sequence[str], **rest: object
    ) -> None:
        more = as_sets({"DATA_WEIGHTS": _weights(weights)} if weights else {})
        command(
            data=list(data) if len(data) > 1 else next(iter(data), None),
            sets=(*sets, *more),
            **rest,
        )

    text = "Each corpus's share of the rows. Repeat it with STEP: for later ones."
    with_weights = click.option("--weights", multiple=True, metavar="[STEP:]A,B", help=text)(mixed)
    text = "A token store; a corpus, local or gs://; or demo. Repeat it for a mixture."
    return click.option("--data", multiple=True, metavar="PATH", help=text)(with_weights)


def branch(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets --from among its `sets`."""

    @functools.wraps(command)
    def branched(*, parent: str | None, sets: Sequence[str], **rest: object) -> None:
        command(sets=(*sets, *as_sets({} if parent is None else {"BRANCH_FROM": parent})), **rest)

    text = "Branch: go on from this checkpoint, with its next batches."
    return click.option("--from", "parent", metavar="CHECKPOINT", help=text)(branched)


def accept(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets --accept-changes among its `sets`."""

    @functools.wraps(command)
    def accepting(*, accept_changes: bool, sets: Sequence[str], **rest: object) -> None:
        command(sets=(*sets, *as_accepted(accept_changes)), **rest)

    text = "Go on although the settings, code or data differ from the record."
    return click.option("--accept-changes", is_flag=True, help=text)(accepting)


def budget(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets --tokens and --batch-tokens among its `sets`."""

    @functools.wraps(command)
    def budgeted(
        *, tokens: str | None, batch_tokens: str | None, sets: Sequence[str], **rest: object
    ) -> None:
        command(sets=(*sets, *as_budget(tokens, batch_tokens)), **rest)

    text = "Tokens a step, on any mesh: 4194304 or 4Mi. 4M is 4,000,000."
    with_batch = click.option("--batch-tokens", metavar="N", help=text)(budgeted)
    text = "Tokens to train on: 160e9 or 160B. The steps and the schedule follow."
    return click.option("--tokens", metavar="N", help=text)(with_batch)


def name_or_all(command: Callable[..., None]) -> Callable[..., None]:
    help_text = "Every experiment; with --module, every one of yours."
    command = click.option("--all", "everything", is_flag=True, help=help_text)(command)
    return click.argument("name", required=False)(command)


def chosen_entries(
    name: str | None,
    everything: bool,
    modules: Sequence[str],
    sets: Sequence[str],
    data: Data | None,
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


def choice_of_run(command: Callable[..., None], *, takes_data: bool = False) -> Callable[..., None]:
    """Adds the options that name a checkpoint. The command gets a `find` that opens it."""

    @functools.wraps(command)
    def finding(
        *,
        folder: str,
        step: int | None,
        name: str | None,
        tokenizer: str | None,
        sets: Sequence[str],
        modules: Sequence[str],
        data: Data | None = None,
        **rest: object,
    ) -> None:
        from paxml_exps.lookup.stored_run import find_run  # which `list` and `show` do without

        command(
            find=functools.partial(find_run, folder, step, name, tokenizer, sets, modules, data),
            **rest,
        )

    chooser: Callable[..., None] = data(finding) if takes_data else finding
    for option in (
        modules,
        accept,
        sets,
        tokenizer,
        click.option("--experiment", "name", metavar="NAME", help="Default: the one in run.json."),
        click.option(
            "--step", type=click.IntRange(min=0), metavar="N", help="Default: the newest."
        ),
        click.argument("folder", metavar="DIR"),
    ):
        chooser = option(chooser)
    return chooser
