"""`paxml-exps launch gke`, and the commands for a run that it has started."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import click

from paxml_exps import storage
from paxml_exps.api.launching.vetting import Launch
from paxml_exps.cli import launch_job, output, targets
from paxml_exps.errors import ExpsError
from paxml_exps.launch import tpu
from paxml_exps.launch.gke import manifest
from paxml_exps.launch.gke.cluster import OnCluster, job_dir_of


def _cluster(command: Callable[..., None]) -> Callable[..., None]:
    for option in ("--namespace", "--context"):
        command = click.option(option, metavar="NAME", help="Default: kubectl's.")(command)
    return command


def _note_secret(secret: manifest.Object) -> None:
    about = secret["metadata"]
    name = about["name"] + (f" -n {about['namespace']}" if "namespace" in about else "")
    are_set = " ".join(f'"${{{key}?}}"' for key in secret["data"])
    values = " ".join(f'--from-file={key}=<(printf %s "${key}")' for key in secret["data"])
    labels = " ".join(f"{key}={value}" for key, value in about["labels"].items())
    output.note(
        "The pods need a Secret, which is not printed. Before you apply this, run: "
        f": {are_set} && kubectl create secret generic {name} {values} && "
        f"kubectl label secret {name} {labels}"
    )


@click.command("gke")
@functools.partial(launch_job.launcher, runs_here=False)
@targets.options(required=True)
@click.option("--image", required=True, metavar="IMAGE", help="Of the Dockerfile's tpu target.")
@click.option("--jobset", metavar="NAME", help="Default: named after the job folder.")
@_cluster
@click.option("--queue", metavar="NAME", help="Kueue's LocalQueue. XPK's is multislice-queue.")
@click.option("--priority", metavar="CLASS", help="The pods' PriorityClass.")
@click.option("--service-account", metavar="NAME", help="Kubernetes' own, for Workload Identity.")
@click.option("--spot", is_flag=True, help="Run on spot nodes only.")
@click.option("--reservation", metavar="NAME", help="Run on this reservation's nodes only.")
@click.option(
    "--placement-policy", metavar="NAME", help="Of a tpu7x node pool; '' for none. Default: XPK's."
)
@click.option(
    "--node-selector", "selectors", multiple=True, metavar="KEY=VALUE", help="Repeatable."
)
@launch_job.includes
@click.option(
    "--mount",
    "mounts",
    multiple=True,
    metavar="DIR=CLAIM[:KIND]",
    help="A PersistentVolumeClaim that all pods share. KIND: gcsfuse, parallelstore. Repeatable.",
)
@click.option(
    "--grace",
    type=click.IntRange(1, 86_400),
    default=manifest.Workload.grace,
    show_default=True,
    metavar="SECONDS",
    help="That a pod gets for a checkpoint.",
)
@click.option(
    "--restarts",
    type=click.IntRange(0, 10**6),
    default=manifest.Workload.restarts,
    show_default=True,
    metavar="N",
    help="At most so many, after preemptions.",
)
@click.option("--watch", is_flag=True, help="Stay until the run ends. Restarts do not need it.")
@launch_job.poll
@launch_job.it_fits
def command(launch: Launch, **flags: Any) -> None:
    """Start a run as a JobSet on a GKE cluster, which restarts it after a preemption.

    --dry-run prints the manifest. The same command resumes a run that has ended.
    """
    job = launch.job
    folders = [mount.rpartition("=")[0] or mount for mount in flags["mounts"]]
    target = launch.check_for_tpus(
        flags["target"], flags["slices"], folders, it_fits=flags["it_fits"]
    )
    flags |= {"name": flags["jobset"] or tpu.default_name(job.job_dir), "target": target}
    fields = dataclasses.fields(manifest.Workload)
    workload = manifest.Workload(**{field.name: flags[field.name] for field in fields})
    run = OnCluster(workload.name, flags["context"], flags["namespace"], launch.environment)
    files = launch.users_files(flags["includes"], shares_python=False)
    found = {} if launch.dry_run else run.volumes(workload.claims.values())
    made = manifest.build(job, files, workload, found)
    for claim in sorted({*workload.claims.values()} - {*found, *workload.stated_volumes}):
        output.note(
            f"The cluster has not said what kind of volume {claim} is. If it is Cloud Storage FUSE "
            f"or Parallelstore, the pods start only with {claim}:gcsfuse or {claim}:parallelstore."
        )
    if target.slices > 1 and workload.hosts_per_slice == 1:
        output.note(f"Google supports several slices only of several hosts. {target.name} has one.")
    if launch.dry_run:
        if made.secret:
            _note_secret(made.secret)
        print(manifest.as_yaml(made.public), end="")
        return
    launch.check_buckets()
    is_new = run.submit(made, launch.folder_in_use())
    print(f"Submitted {run.name}." if is_new else f"{run.name} is already under way.")
    print(f"To follow it: {run.command('status')}, or logs --follow", flush=True)
    if flags["watch"]:
        run.watch(flags["poll"])
        print("The run has finished.")


@click.command("gke status")
@click.argument("jobset")
@_cluster
def status(jobset: str, context: str | None, namespace: str | None) -> None:
    """Show the state of a JobSet and its pods, and what its job folder says."""
    from paxml_exps.api.status import status as status_of
    from paxml_exps.cli.status import print_status

    run = OnCluster(jobset, context, namespace)
    print("\n".join(run.describe(found := run.require_jobset())))
    try:
        with storage.briefly():
            print_status(status_of(job_dir_of(found)))
    except ExpsError as problem:
        output.note(str(problem))


@click.command("gke logs")
@click.argument("jobset")
@_cluster
@launch_job.choice_of_log
def logs(
    jobset: str, lines: int, follow: bool, index: int | None, worker: int | None, **flags: Any
) -> None:
    """Print what a JobSet's run has said; by default, in the pod that reports its steps."""
    from paxml_exps.formats.job_folder import read_record

    run = OnCluster(jobset, **flags)
    job_dir = job_dir_of(run.require_jobset())
    place: tuple[int, int] | str | None = None
    if index is None and worker is None:
        with contextlib.suppress(ExpsError, LookupError), storage.briefly():
            place = read_record(job_dir)["starts"][-1]["host"]
    else:
        place = index or 0, worker or 0
    run.show_logs(place, lines, follow=follow)


@click.command("gke stop")
@click.argument("jobset")
@_cluster
@launch_job.now
def stop(jobset: str, now: bool, context: str | None, namespace: str | None) -> None:
    """Checkpoint and stop a JobSet's run, and delete the JobSet."""
    if not now:
        output.progress("Waiting for the run to checkpoint and stop.")
    OnCluster(jobset, context, namespace).stop(now=now)
    print(f"Stopped {jobset}. Its node pools are billed until they are deleted or scaled down.")
