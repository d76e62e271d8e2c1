"""`paxml-exps launch local`."""

import click

from paxml_exps.api.launching.vetting import Launch
from paxml_exps.cli.launch_job import launcher, start
from paxml_exps.launch import local
from paxml_exps.stack.state import require_pax


@click.command("local")
@launcher
@click.option(
    "--processes",
    type=click.IntRange(1, 64),
    default=2,
    show_default=True,
    metavar="N",
    help="They share out the devices of the mesh.",
)
@click.option("--gpus", is_flag=True, help="Use this machine's GPUs, not virtual CPU devices.")
@click.option("--fresh", is_flag=True, help="Move an earlier run in DIR aside.")
def command(launch: Launch, processes: int, gpus: bool, fresh: bool) -> None:
    """Train in several processes on this machine, as the hosts of a pod would."""
    launch.check_local_files(fresh=fresh)
    require_pax()
    start(launch, local.script(launch.job, processes, gpus=gpus, fresh=fresh))
