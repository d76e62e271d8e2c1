"""`paxml-exps`."""

import os
import sys

import click

import paxml_exps
from paxml_exps.cli import check, diff, doctor, golden, listing, run, setup, show, smoke
from paxml_exps.errors import ExpsError

_COMMANDS = (setup, doctor, listing, show, diff, check, smoke, golden, run)


@click.group(
    commands=[module.command for module in _COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(paxml_exps.__version__)
@click.pass_context
def app(context: click.Context) -> None:
    """Define, prove and run language-model experiments on Pax."""
    if context.invoked_subcommand not in ("run", "doctor"):
        os.environ["JAX_PLATFORMS"] = "cpu"  # so as not to take a running job's chips


def main() -> None:
    try:
        app(prog_name="paxml-exps")
    except ExpsError as problem:
        print(f"Error: {problem}", file=sys.stderr)
        sys.exit(problem.exit_status)
