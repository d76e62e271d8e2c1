"""`paxml-exps eval`."""

from typing import Any

import click

from paxml_exps.api import stored
from paxml_exps.cli import options, output
from paxml_exps.cli.progress import Display
from paxml_exps.errors import InputError
from paxml_exps.lookup.stored_run import find_run

_NO_FILE = "\0"  # --hellaswag alone


@click.command("eval")
@options.choice_of_run
@options.data
@click.option(
    "--hellaswag",
    metavar="[FILE]",
    is_flag=False,
    flag_value=_NO_FILE,
    help="Score HellaSwag instead. Without FILE: the run's own, or else the public set.",
)
@click.option("--items", type=click.IntRange(min=1), metavar="N", help="Only its first N items.")
@options.as_json
def command(hellaswag: str | None, items: int | None, as_json: bool, **chosen: Any) -> None:
    """Score a checkpoint on the validation set, or on HellaSwag."""
    if items and hellaswag is None:
        raise InputError("--items counts HellaSwag's items. Add --hellaswag, or leave it out.")
    if hellaswag == "":
        raise InputError("The name after --hellaswag is empty. Name a file, or give no name.")
    run = find_run(**chosen)
    result: stored.Evaluation | stored.HellaSwagScore
    with Display(quiet=as_json) as display:
        if hellaswag:
            result = stored.hellaswag(run, None if hellaswag == _NO_FILE else hellaswag, items)
        else:
            result = stored.evaluate(run)
        if as_json:
            output.print_json(result.to_json())
        elif isinstance(result, stored.HellaSwagScore):
            display.evaluated(result)
        else:
            for validation in result.validations:
                display.validation(validation)
