"""`paxml-exps setup`."""

import click

from paxml_exps.api.installation import setup


@click.command("setup")
@click.option("--force", is_flag=True, help="Replace a Pax that paxml-exps did not install.")
def command(force: bool) -> None:
    """Install Pax, ported to this Python and today's JAX."""
    setup(force=force, progress=lambda text: print(text, flush=True))
