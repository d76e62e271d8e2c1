"""`paxml-exps`."""

import os
import sys
from typing import Annotated

import typer

import paxml_exps
from paxml_exps.cli import doctor, listing, run, setup
from paxml_exps.errors import ExpsError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("setup")(setup.command)
app.command("doctor")(doctor.command)
app.command("list")(listing.command)
app.command("run")(run.command)


def _print_version(asked: bool) -> None:
    if asked:
        print(paxml_exps.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Define, prove and run language-model experiments on Pax."""


def main() -> None:
    try:
        app(prog_name="paxml-exps")
    except ExpsError as problem:
        print(f"Error: {problem}", file=sys.stderr)
        sys.exit(problem.exit_status)
    except BrokenPipeError:  # such as `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
