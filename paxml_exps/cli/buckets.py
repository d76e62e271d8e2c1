"""Paths on the command line that may be in a bucket."""

import click

from paxml_exps import storage
from paxml_exps.errors import InputError


def ask_briefly() -> None:
    """For a command that only looks, and can say that it got no answer."""
    click.get_current_context().with_resource(storage.briefly())


def only_on_disk(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    """An option's callback. Without it, gs://a/b would make a local folder `gs:`."""
    if value and ("://" in value or value.lower().startswith("gs:")):
        raise InputError(
            f"{option.opts[0]} takes a path on a disk, not {value}. Copy the result there."
        )
    return value
