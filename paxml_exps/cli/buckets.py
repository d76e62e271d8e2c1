"""Paths on the command line that may be in a bucket."""

import click

from paxml_exps import storage
from paxml_exps.api.arguments import require_on_disk


def ask_briefly() -> None:
    """Keeps a command that only looks from waiting long for a bucket."""
    click.get_current_context().with_resource(storage.briefly())


def only_on_disk(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    require_on_disk(option.opts[0], value)
    return value
