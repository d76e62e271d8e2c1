"""The options that several commands share."""

from typing import Annotated

import typer

from paxml_exps.catalog.spec import STEPS, Spec
from paxml_exps.errors import InputError

Name = Annotated[str, typer.Argument(metavar="NAME", help="An experiment's short or full name.")]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override an attribute. Repeatable."),
]
Modules = Annotated[
    list[str] | None,
    typer.Option("--module", metavar="MODULE", help="Your module of experiments. Repeatable."),
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
Data = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="C4 as JSON lines or TFDS, local or gs://; or demo."),
]
Tokenizer = Annotated[
    str | None, typer.Option(metavar="FILE", help="A SentencePiece model, or t5.")
]


def assignments(
    spec: Spec,
    sets: list[str] | None,
    data: str | None = None,
    tokenizer: str | None = None,
    steps: int | None = None,
) -> list[str]:
    """The `--set` values, followed by those that the other flags stand for."""
    if (data, tokenizer) != (None, None) and "DATA" not in spec.settings:
        raise InputError(
            f"{spec.name} brings its own input, so --data and --tokenizer would do nothing. "
            "Leave them out, or use a C4 experiment such as C4SpmdGpt3Tiny."
        )
    flags = {"DATA": data, "TOKENIZER": tokenizer, STEPS: steps}
    return [*(sets or ()), *(f"{k}={v!r}" for k, v in flags.items() if v is not None)]
