"""`paxml-exps launch local`."""

import click

from paxml_exps.api.launching.local import Local
from paxml_exps.cli.launch_job import flag, launcher


@click.command("local")
@launcher(Local)
@flag(Local, "--processes", "N", "They share out the devices of the mesh.")
@flag(Local, "--gpus", text="Use this machine's GPUs, not virtual CPU devices.")
@flag(Local, "--fresh", text="Move an earlier run in DIR aside.")
def command() -> None:
    """Train in several processes on this machine, as the hosts of a pod would."""
