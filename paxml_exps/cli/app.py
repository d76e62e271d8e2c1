"""`paxml-exps`."""

import importlib
import logging
import os

import click

import paxml_exps
from paxml_exps import notes
from paxml_exps.catalog.names import did_you_mean
from paxml_exps.cli import output
from paxml_exps.errors import ExpsError
from paxml_exps.planning.compiler_flags import libtpu_variables
from paxml_exps.training.environment import collect_garbage_seldom, exit_without_collecting

_COMMANDS = (
    *("setup", "doctor", "list", "show", "diff", "check", "smoke", "coordinates", "golden", "plan"),
    *("compile", "data", "run", "status", "eval", "generate", "chat", "report", "sweep", "ladder"),
    *("average", "hf", "launch", "export"),
)
_ON_THE_CHIPS = ("run", "eval", "generate", "chat", "doctor", "sweep", "ladder")
_MODULES = {"list": "listing"}


class _Commands(click.Group):
    """Imports only the command that is asked for."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name in _COMMANDS:
            return importlib.import_module(f"paxml_exps.cli.{_MODULES.get(name, name)}").command
        if hint := did_you_mean(name, _COMMANDS):
            context.fail(f"There is no command {name!r}.{hint}")
        return None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(paxml_exps.__version__)
@click.pass_context
def app(context: click.Context) -> None:
    """Define, prove and run language-model experiments on Pax."""
    context.with_resource(notes.listening(output.note, output.progress))
    if context.invoked_subcommand not in _ON_THE_CHIPS:
        os.environ["JAX_PLATFORMS"] = "cpu"  # so as not to take a running job's chips
    if context.invoked_subcommand in ("list", "show", "diff", "check", "plan"):
        from paxml_exps.cli import buckets

        buckets.ask_briefly()
        exit_without_collecting()


def main() -> None:
    collect_garbage_seldom()
    # On a full disk, each of Pax's threads would print a traceback for a line that it cannot log.
    logging.raiseExceptions = False
    os.environ.update(libtpu_variables(os.environ))
    try:
        app(prog_name="paxml-exps")
    except ExpsError as problem:
        from paxml_exps.training.steps import failures

        failures.exit_with(problem)
