"""The options that every launcher takes."""

import dataclasses
import functools
import math
from collections.abc import Callable

import click

from paxml_exps.api.launching.flags import settings_for
from paxml_exps.api.launching.launcher import (
    BOUNDS,
    OWN_PROCESS,
    POLL_BOUNDS,
    POLL_SECONDS,
    Launcher,
)
from paxml_exps.api.launching.tpu import LOG_LINES
from paxml_exps.api.launching.vetting import Request
from paxml_exps.cli import options
from paxml_exps.cli.options import Decorator

dry_run = click.option("--dry-run", is_flag=True, help="Print what would run, and run nothing.")
includes = click.option(
    "--include", multiple=True, metavar="PATH", help="Also ship this. Repeatable."
)
it_fits = click.option("--it-fits", is_flag=True, help="Overrule the estimate of its memory.")
now = click.option("--now", is_flag=True, help="Kill the run, without a new checkpoint.")
_OPTIONS = (
    click.argument("name"),
    click.option(
        "--job-dir",
        metavar="DIR",
        help="For checkpoints, metrics and log. Default: JOB_DIR, or except on TPUs, runs/NAME.",
    ),
    click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop at step N."),
    options.budget,
    options.data,
    options.tokenizer,
    options.branch,
    options.accept,
    options.sets,
    options.modules,
    click.option(
        "--env",
        multiple=True,
        metavar="KEY[=VALUE]",
        help="A variable for the run; without VALUE, as it is here. Repeatable.",
    ),
    dry_run,
)


def choice_of_log(command: Callable[..., None]) -> Callable[..., None]:
    index, lines = click.IntRange(min=0), click.IntRange(min=1)
    for option in (
        click.option("--worker", type=index, metavar="I", help="Of that slice, from 0."),
        click.option("--slice", type=index, metavar="I", help="From 0."),
        click.option("--follow", is_flag=True, help="Keep printing new lines."),
        click.option("--lines", type=lines, default=LOG_LINES, show_default=True, metavar="N"),
    ):
        command = option(command)
    return command


def finite(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    """click's ranges let nan through."""
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number.")
    return value


poll = click.option(
    "--poll",
    type=click.FloatRange(*POLL_BOUNDS[BOUNDS]),
    default=POLL_SECONDS,
    show_default=True,
    metavar="SECONDS",
    callback=finite,
    help="Between looks at the run.",
)


def flag(kind: type[Launcher], name: str, metavar: str | None = None, text: str = "") -> Decorator:
    """Returns the option for a launcher's field, which has its type and its default."""
    [field] = (f for f in dataclasses.fields(kind) if f.name == name[2:].replace("-", "_"))
    settings = settings_for(field)
    shown = "default" in settings
    return click.option(name, metavar=metavar, help=text or None, show_default=shown, **settings)


def launcher(kind: Callable[..., Launcher]) -> Decorator:
    """Makes a command that starts that kind of launcher, with the options that all of them take.

    The function that it decorates gives only its help and the launcher's own options.
    """

    def decorate(described: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(described)
        def start(**values: object) -> None:
            make_request: Callable[..., Request] = Request
            request = make_request(
                **{field.name: values.pop(field.name) for field in dataclasses.fields(Request)}
            )
            launched = kind(**values).launch(request, OWN_PROCESS)
            if request.dry_run:
                print(launched.script, end="")

        command: Callable[..., None] = start
        for option in reversed(_OPTIONS):
            command = option(command)
        return command

    return decorate
