"""`paxml-exps launch slurm`."""

import click

from paxml_exps.api.launching.slurm import Slurm
from paxml_exps.cli.launch_job import flag, includes, launcher


@click.command("slurm")
@launcher(Slurm)
@flag(Slurm, "--time", text="The limit of one allocation.")
@flag(
    Slurm,
    "--gpus-per-node",
    "N",
    "One task each. With 0, a node has one task, on virtual CPU devices.",
)
@flag(Slurm, "--nodes", "N", "Default: the mesh's need.")
@flag(Slurm, "--cpus-per-task", "N")
@flag(Slurm, "--partition", "NAME", "Default: the cluster's.")
@flag(Slurm, "--account", "NAME", "To charge the job to. Default: your own.")
@flag(Slurm, "--grace", "SECONDS", "Checkpoint so long before the limit.")
@flag(Slurm, "--requeues", "N", "At most so many.")
@flag(Slurm, "--sbatch", "OPTION", "Such as --mem=0. Repeatable.")
@flag(Slurm, "--setup", "COMMAND", "Such as 'module load cuda'. Repeatable.")
@includes
def command() -> None:
    """Submit a job that checkpoints before its time limit, and requeues itself.

    It runs in this folder and with this Python, which the nodes must share.
    """
