"""`paxml-exps launch tpu`, and the commands for a run that it has started."""

import functools
import os
from collections.abc import Callable
from typing import Any

import click

from paxml_exps.api.launching.vetting import Launch
from paxml_exps.cli import launch_job, output, targets
from paxml_exps.cli.launch_job import dry_run, includes, launcher, run_or_print, start
from paxml_exps.launch import tpu

_yes = click.option("--yes", is_flag=True, help="Create and delete without asking.")


def _place(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "--tunnel-through-iap",
            "--iap",
            "iap",
            is_flag=True,
            help="For a TPU with no public address.",
        ),
        click.option("--internal-ip", is_flag=True, help="Connect from within the TPU's network."),
        click.option("--project", metavar="ID", help="Default: that of gcloud's configuration."),
        click.option("--zone", required=True, envvar="CLOUDSDK_COMPUTE_ZONE", metavar="ZONE"),
    ):
        command = option(command)
    return command


def _named(name: str, flags: dict[str, Any]) -> tpu.Place:
    return tpu.Place(name, flags["zone"], flags["project"], flags["internal_ip"], flags["iap"])


@click.command("tpu")
@functools.partial(launcher, runs_here=False)
@targets.options(required=True)
@_place
@click.option(
    "--tpu",
    "tpu_name",
    metavar="TPU",
    help="A TPU VM or queued resource to use, or to create. Default: named after the job folder.",
)
@click.option("--spot", is_flag=True, help="Create it from spot capacity.")
@click.option("--reserved", is_flag=True, help="Create it from your reservation.")
@click.option(
    "--flex-start",
    metavar="DURATION",
    help="Create it from flex-start capacity, for so long: 6h, 7d.",
)
@click.option("--runtime-version", metavar="NAME", help="Default: Google's for the generation.")
@click.option(
    "--create-flag",
    "flags",
    multiple=True,
    metavar="FLAG",
    help="For gcloud's queued-resources create, such as --network=NAME. Repeatable.",
)
@click.option("--image", metavar="IMAGE", help="Run in this Docker image; install nothing.")
@click.option(
    "--pip", "packages", multiple=True, metavar="PACKAGE", help="Also install this. Repeatable."
)
@includes
@click.option(
    "--mount",
    "mounts",
    multiple=True,
    metavar="DIR[=HOST:/EXPORT]",
    help="A file system that all workers have mounted, or an NFS export to mount. Repeatable.",
)
@click.option("--watch", is_flag=True, help="Stay until the run ends; resubmit after a preemption.")
@click.option(
    "--resubmits",
    type=click.IntRange(min=0),
    metavar="N",
    help="At most so many; 10 by default. Implies --watch.",
)
@click.option("--delete-after", is_flag=True, help="Delete the TPU at the end. Implies --watch.")
@launch_job.poll
@launch_job.it_fits
@_yes
def command(launch: Launch, **flags: Any) -> None:
    """Start a run on a Cloud TPU, which is created if it is not there.

    The run goes on without this terminal. The same command resumes it.
    """
    job = launch.job
    software = tpu.Software(flags["image"], flags["packages"], flags["mounts"])
    target = launch.check_for_tpus(
        flags["target"], flags["slices"], software.folders, it_fits=flags["it_fits"]
    )
    name = flags["tpu_name"] or tpu.default_name(job.job_dir)
    resubmits = flags["resubmits"]
    watch = flags["watch"] or flags["delete_after"] or resubmits is not None
    script = tpu.launch_script(
        job,
        launch.users_files(flags["includes"], shares_python=False),
        place=_named(name, flags),
        order=tpu.Order(
            target,
            spot=flags["spot"],
            reserved=flags["reserved"],
            runtime_version=flags["runtime_version"],
            flags=flags["flags"],
            flex_start=flags["flex_start"],
        ),
        software=software,
        conduct=tpu.Conduct(
            yes=flags["yes"],
            watch=watch,
            resubmits=10 if resubmits is None else resubmits,
            delete_after=flags["delete_after"],
            poll_seconds=flags["poll"],
        ),
        in_use=launch.folder_in_use(),
    )
    if (flags["spot"] or flags["flex_start"]) and not watch:
        output.note("Without --watch, nothing submits the run again after a preemption.")
    start(launch, script)


def _control(verb: str, flags: dict[str, Any], **values: Any) -> None:
    place = _named(flags["tpu"], flags)
    run_or_print(tpu.control_script(verb, place, **values), flags["dry_run"], os.environ)


@click.command("status")
@click.argument("tpu")
@_place
@dry_run
def status(**flags: Any) -> None:
    """Show the state of a TPU, and of the run on its workers."""
    _control("status", flags)


@click.command("logs")
@click.argument("tpu")
@_place
@launch_job.choice_of_log
@dry_run
def logs(lines: int, follow: bool, index: int | None, worker: int | None, **flags: Any) -> None:
    """Print what the run on a TPU has said; by default, on the worker that reports its steps."""
    _control(
        "logs",
        flags,
        tail=f"{lines} -F" if follow else lines,
        find_first_host=index is None and worker is None,
        slice=index or 0,
        worker=worker or 0,
    )


@click.command("stop")
@click.argument("tpu")
@_place
@launch_job.now
@click.option("--delete", is_flag=True, help="Then delete the TPU, which ends its billing.")
@_yes
@dry_run
def stop(now: bool, delete: bool, yes: bool, **flags: Any) -> None:
    """Checkpoint and stop the run on a TPU.

    Exits 1 if the TPU is queued, preempted or under repair: a launch may still start the run.
    """
    _control("stop", flags, now=now, delete=delete, yes=yes)
