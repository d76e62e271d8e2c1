"""`paxml-exps launch`."""

import click

from paxml_exps.cli import launch_local, launch_slurm, launch_tpu


@click.group("launch")
def command() -> None:
    """Check an experiment, then start it on TPUs, a Slurm cluster or several local processes."""


for launcher in (launch_tpu, launch_slurm, launch_local):
    command.add_command(launcher.command)
for control in (launch_tpu.status, launch_tpu.logs, launch_tpu.stop):
    command.add_command(control)
