"""`paxml-exps setup`."""

from typing import Annotated

import typer


def command(
    force: Annotated[
        bool, typer.Option("--force", help="Replace a Pax that paxml-exps did not install.")
    ] = False,
) -> None:
    """Install Pax, ported to this Python and today's JAX."""
    from paxml_exps.stack.port import set_up

    set_up(force=force, say=lambda text: print(text, flush=True))
