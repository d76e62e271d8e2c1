"""`paxml-exps launch slurm`."""

import importlib.util
import os
import subprocess

import click

from paxml_exps.api.checking import report
from paxml_exps.api.launching.vetting import Launch
from paxml_exps.catalog import checks
from paxml_exps.cli import output
from paxml_exps.cli.launch_job import includes, launcher
from paxml_exps.errors import ExpsError
from paxml_exps.launch import shell, slurm
from paxml_exps.launch.slurm.copies import Packages
from paxml_exps.stack.state import require_pax


def _submit(script: str, launch: Launch, packages: Packages) -> str:
    sbatch = shell.require_program(
        "sbatch", "Run this on the cluster's login node. --dry-run prints the script."
    )
    if subprocess.run(["/bin/bash", "-ec", packages.copying], check=False).returncode:
        raise ExpsError(f"The job needs a copy of this package in {packages.copy}. See above.")
    result = subprocess.run(
        [sbatch, "--parsable"],
        input=os.fsencode(script),
        env=launch.environment,
        stdout=subprocess.PIPE,
        check=False,
    )
    if result.returncode:
        raise ExpsError("sbatch did not take the job. --dry-run prints the script.")
    return result.stdout.decode().strip().rpartition("\n")[2].partition(";")[0]


@click.command("slurm")
@launcher
@click.option("--time", default="4:00:00", show_default=True, help="The limit of one allocation.")
@click.option(
    "--gpus-per-node",
    type=click.IntRange(min=0),
    default=8,
    show_default=True,
    metavar="N",
    help="One task each. With 0, a node has one task, on virtual CPU devices.",
)
@click.option("--nodes", type=click.IntRange(min=1), metavar="N", help="Default: the mesh's need.")
@click.option(
    "--cpus-per-task", type=click.IntRange(min=1), default=8, show_default=True, metavar="N"
)
@click.option("--partition", metavar="NAME")
@click.option("--account", metavar="NAME")
@click.option(
    "--grace",
    type=click.IntRange(1, 65535),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="Checkpoint so long before the limit.",
)
@click.option(
    "--requeues",
    type=click.IntRange(min=0),
    default=20,
    show_default=True,
    metavar="N",
    help="At most so many.",
)
@click.option("--sbatch", multiple=True, metavar="OPTION", help="Such as --mem=0. Repeatable.")
@click.option(
    "--setup", multiple=True, metavar="COMMAND", help="Such as 'module load cuda'. Repeatable."
)
@includes
def command(
    launch: Launch,
    time: str,
    gpus_per_node: int,
    nodes: int | None,
    cpus_per_task: int,
    partition: str | None,
    account: str | None,
    grace: int,
    requeues: int,
    sbatch: tuple[str, ...],
    setup: tuple[str, ...],
    includes: tuple[str, ...],
) -> None:
    """Submit a job that checkpoints before its time limit, and requeues itself.

    It runs in this folder and with this Python, which the nodes must share.
    """
    named = {"partition": partition, "account": account}
    options = (*(f"--{name}={value}" for name, value in named.items() if value), *sbatch)
    asked = slurm.Allocation(
        time, grace, requeues, gpus_per_node, nodes, cpus_per_task, options, setup
    )
    launch.check_local_files()
    findings = list(slurm.findings(launch.job, asked))
    for found in checks.errors_in(findings):
        if found.attribute == "JOB_DIR" and launch.has_default_folder:
            findings.remove(found)
            launch = launch.lacking(found.message)
    report(findings)
    files, packages = launch.users_files(includes, shares_python=True), Packages.of(launch.job)
    script = slurm.script(launch.job, asked, files, packages)
    if gpus_per_node and importlib.util.find_spec("jax_plugins") is None:
        output.note("This Python's JAX has no GPU plugin. Install this package's `cuda` extra.")
    if launch.dry_run:
        print(script, end="")
        return
    require_pax()
    slurm.require_writable(launch.job)
    number = _submit(script, launch, packages)
    print(
        f"Submitted job {number}. To checkpoint and end it: scancel --batch --signal=TERM {number}"
    )
