"""`paxml-exps launch gke`, and the commands for a run that it has started."""

from collections.abc import Callable

import click

from paxml_exps.api.launching.gke import Gke, GkeRun
from paxml_exps.cli import launch_job, targets
from paxml_exps.cli.launch_job import flag
from paxml_exps.cli.status import print_status


def _cluster(command: Callable[..., None]) -> Callable[..., None]:
    for option in ("--namespace", "--context"):
        command = click.option(option, metavar="NAME", help="Default: kubectl's.")(command)
    return command


@click.command("gke")
@launch_job.launcher(Gke)
@targets.options(required=True)
@flag(Gke, "--image", "IMAGE", "Of the Dockerfile's tpu target.")
@flag(Gke, "--jobset", "NAME", "Default: named after the job folder.")
@_cluster
@flag(Gke, "--queue", "NAME", "Kueue's LocalQueue. XPK's is multislice-queue.")
@flag(Gke, "--priority", "CLASS", "The pods' PriorityClass.")
@flag(Gke, "--service-account", "NAME", "Kubernetes' own, for Workload Identity.")
@flag(Gke, "--spot", text="Run on spot nodes only.")
@flag(Gke, "--reservation", "NAME", "Run on this reservation's nodes only.")
@flag(Gke, "--placement-policy", "NAME", "Of a tpu7x node pool; '' for none. Default: XPK's.")
@flag(Gke, "--node-selector", "KEY=VALUE", "Repeatable.")
@launch_job.includes
@flag(
    Gke,
    "--mount",
    "DIR=CLAIM[:KIND]",
    "A PersistentVolumeClaim that all pods share. KIND: gcsfuse, parallelstore. Repeatable.",
)
@flag(Gke, "--grace", "SECONDS", "That a pod gets for a checkpoint.")
@flag(Gke, "--restarts", "N", "At most so many, after preemptions.")
@flag(Gke, "--watch", text="Stay until the run ends. Restarts do not need it.")
@launch_job.poll
@launch_job.it_fits
def command() -> None:
    """Start a run as a JobSet on a GKE cluster, which restarts it after a preemption.

    --dry-run prints the manifest. The same command resumes a run that has ended.
    """


@click.command("gke status")
@click.argument("jobset")
@_cluster
def status(jobset: str, **cluster: str | None) -> None:
    """Show the state of a JobSet and its pods, and what its job folder says."""
    found = GkeRun(jobset, **cluster).status()
    print("\n".join(found.cluster))
    if found.run:
        print_status(found.run)


@click.command("gke logs")
@click.argument("jobset")
@_cluster
@launch_job.choice_of_log
def logs(
    jobset: str,
    lines: int,
    follow: bool,
    slice: int | None,
    worker: int | None,
    **cluster: str | None,
) -> None:
    """Print what a JobSet's run has said; by default, in the pod that reports its steps."""
    GkeRun(jobset, **cluster).logs(lines=lines, follow=follow, slice=slice, worker=worker)


@click.command("gke stop")
@click.argument("jobset")
@_cluster
@launch_job.now
def stop(jobset: str, now: bool, **cluster: str | None) -> None:
    """Checkpoint and stop a JobSet's run, and delete the JobSet."""
    GkeRun(jobset, **cluster).stop(now=now)
    print(f"Stopped {jobset}. Its node pools are billed until they are deleted or scaled down.")
