"""`paxml-exps setup`."""

import click


@click.command("setup")
@click.option("--force", is_flag=True, help="Replace a Pax that paxml-exps did not install.")
def command(force: bool) -> None:
    """Install Pax, ported to this Python and today's JAX."""
    from paxml_exps.stack.port import set_up

    set_up(force=force, say=lambda text: print(text, flush=True))
