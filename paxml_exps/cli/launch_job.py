"""The options that every launcher takes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import click

from paxml_exps.api.launching.vetting import Launch, Request, prepare
from paxml_exps.cli import buckets, options
from paxml_exps.launch import shell

dry_run = click.option("--dry-run", is_flag=True, help="Print what would run, and run nothing.")
includes = click.option(
    "--include", "includes", multiple=True, metavar="PATH", help="Also ship this. Repeatable."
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
    options.data,
    options.tokenizer,
    options.branch,
    options.accept,
    options.sets,
    options.modules,
    click.option(
        "--env",
        "variables",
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
        click.option("--slice", "index", type=index, metavar="I", help="From 0."),
        click.option("--follow", is_flag=True, help="Keep printing new lines."),
        click.option("--lines", type=lines, default=50, show_default=True, metavar="N"),
    ):
        command = option(command)
    return command


def start(launch: Launch, script: str) -> None:
    run_or_print(script, launch.dry_run, launch.environment)


def run_or_print(script: str, is_dry: bool, environment: Mapping[str, str]) -> None:
    if is_dry:
        print(script, end="")
    else:
        shell.become(script, environment)


def finite(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    """click's ranges let nan through."""
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number.")
    return value


poll = click.option(
    "--poll",
    type=click.FloatRange(0.1, 3600),
    default=60,
    show_default=True,
    metavar="SECONDS",
    callback=finite,
    help="Between looks at the run.",
)


def launcher(command: Callable[..., None], *, runs_here: bool = True) -> Callable[..., None]:
    """Adds the shared options, and calls `command` with a Launch that has passed `check`.

    A job that `runs_here`, in the current folder, has a default job folder below it.
    """

    @functools.wraps(command)
    def checked(**values: Any) -> None:
        shared = {field.name: values.pop(field.name) for field in dataclasses.fields(Request)}
        if shared["dry_run"]:
            buckets.ask_briefly()
        fresh = values.get("fresh", False)
        command(prepare(Request(**shared), runs_here=runs_here, fresh=fresh), **values)

    result: Callable[..., None] = checked
    for option in reversed(_OPTIONS):
        result = option(result)
    return result
