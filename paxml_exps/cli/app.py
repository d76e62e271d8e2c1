"""`paxml-exps`."""

import importlib.util
import os
import sys

import click

import paxml_exps
from paxml_exps.errors import ExpsError

_COMMANDS = (
    *("setup", "doctor", "list", "show", "diff", "check", "smoke", "golden", "plan", "compile"),
    *("data", "run", "eval", "report"),
)
_MODULES = {"list": "listing"}


class _Commands(click.Group):
    """Imports only the command that is asked for."""

    def list_commands(self, context: click.Context) -> list[str]:
        return [name for name in _COMMANDS if self.get_command(context, name)]

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        module = f"paxml_exps.cli.{_MODULES.get(name, name)}"
        if name not in _COMMANDS or not importlib.util.find_spec(module):
            return None
        return importlib.import_module(module).command


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(paxml_exps.__version__)
@click.pass_context
def app(context: click.Context) -> None:
    """Define, prove and run language-model experiments on Pax."""
    if context.invoked_subcommand not in ("run", "eval", "doctor"):
        os.environ["JAX_PLATFORMS"] = "cpu"  # so as not to take a running job's chips


def main() -> None:
    try:
        app(prog_name="paxml-exps")
    except ExpsError as problem:
        print(problem.report, file=sys.stderr)
        sys.exit(problem.exit_status)
