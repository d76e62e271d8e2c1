"""`paxml-exps chat`."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator

import click

from paxml_exps.api.generating import Chat
from paxml_exps.cli import options
from paxml_exps.cli.generate import sampling_options
from paxml_exps.cli.progress import Display
from paxml_exps.lookup.stored_run import StoredRun
from paxml_exps.training.evaluation.sampling import Sampling


def _messages() -> Iterator[str]:
    """Yields each line of the input that is not blank."""
    while True:
        if is_typed := sys.stdin.isatty():
            click.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.buffer.readline().decode(errors="replace")):
            click.echo(nl=is_typed, err=True)
            return
        if line.strip():
            yield line.rstrip("\r\n")


@click.command("chat", context_settings={"show_default": True})
@options.choice_of_run
@click.option("--system", metavar="TEXT", help="A system message.")
@sampling_options
@click.option("--json", "as_json", is_flag=True, help="Print each answer as one line of JSON.")
def command(
    system: str | None, sampling: Sampling, as_json: bool, find: Callable[[], StoredRun]
) -> None:
    """Talk to a checkpoint through its chat template. Each line of input is a message."""
    with Display(quiet=True):
        chat = Chat(find(), sampling, system)
        with contextlib.suppress(KeyboardInterrupt):  # within an answer, it is a StoppedError
            for message in _messages():
                answer = chat.say(message)
                click.echo(json.dumps(answer.to_json()) if as_json else answer.text)
