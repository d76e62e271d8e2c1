"""`paxml-exps launch tpu`, and the commands for a run that it has started."""

import functools
from collections.abc import Callable

import click

from paxml_exps.api.launching.flags import IAP_FLAGS
from paxml_exps.api.launching.launcher import OWN_PROCESS
from paxml_exps.api.launching.tpu import ZONE_VARIABLE, Tpu, TpuRun
from paxml_exps.cli import launch_job, targets
from paxml_exps.cli.launch_job import dry_run, flag, includes, launcher

_yes = flag(Tpu, "--yes", text="Create and delete without asking.")


def _place(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(*IAP_FLAGS, "iap", is_flag=True, help="For a TPU with no public address."),
        click.option("--internal-ip", is_flag=True, help="Connect from within the TPU's network."),
        click.option("--project", metavar="ID", help="Default: that of gcloud's configuration."),
        click.option("--zone", required=True, envvar=ZONE_VARIABLE, metavar="ZONE"),
    ):
        command = option(command)
    return command


@click.command("tpu")
@launcher(Tpu)
@targets.options(required=True)
@_place
@flag(
    Tpu,
    "--tpu",
    "TPU",
    "A TPU VM or queued resource to use, or to create. Default: named after the job folder.",
)
@flag(Tpu, "--spot", text="Create it from spot capacity.")
@flag(Tpu, "--reserved", text="Create it from your reservation.")
@flag(Tpu, "--flex-start", "DURATION", "Create it from flex-start capacity, for so long: 6h, 7d.")
@flag(Tpu, "--runtime-version", "NAME", "Default: Google's for the generation.")
@flag(
    Tpu,
    "--create-flag",
    "FLAG",
    "For gcloud's queued-resources create, such as --network=NAME. Repeatable.",
)
@flag(Tpu, "--image", "IMAGE", "Run in this Docker image; install nothing.")
@flag(Tpu, "--pip", "PACKAGE", "Also install this. Repeatable.")
@includes
@flag(
    Tpu,
    "--mount",
    "DIR[=HOST:/EXPORT]",
    "A file system that all workers have mounted, or an NFS export to mount. Repeatable.",
)
@flag(Tpu, "--watch", text="Stay until the run ends; resubmit after a preemption.")
@flag(Tpu, "--resubmits", "N", "At most so many; 10 by default. Implies --watch.")
@flag(Tpu, "--delete-after", text="Delete the TPU at the end. Implies --watch.")
@launch_job.poll
@launch_job.it_fits
@_yes
def command() -> None:
    """Start a run on a Cloud TPU, which is created if it is not there.

    The run goes on without this terminal. The same command resumes it.
    """


def _on_a_tpu(control: Callable[..., str]) -> Callable[..., None]:
    """Calls `control` with a TpuRun and its own flags. A dry run prints the script it returns."""

    @functools.wraps(control)
    def found(
        *,
        tpu: str,
        zone: str,
        project: str | None,
        internal_ip: bool,
        iap: bool,
        dry_run: bool,
        **flags: object,
    ) -> None:
        run = TpuRun(
            tpu,
            zone=zone,
            project=project,
            internal_ip=internal_ip,
            iap=iap,
            dry_run=dry_run,
            terminal=OWN_PROCESS,
        )
        print(control(run, **flags), end="")

    return found


@click.command("status")
@click.argument("tpu")
@_place
@dry_run
@_on_a_tpu
def status(run: TpuRun) -> str:
    """Show the state of a TPU, and of the run on its workers."""
    return run.status()


@click.command("logs")
@click.argument("tpu")
@_place
@launch_job.choice_of_log
@dry_run
@_on_a_tpu
def logs(run: TpuRun, lines: int, follow: bool, slice: int | None, worker: int | None) -> str:
    """Print what the run on a TPU has said; by default, on the worker that reports its steps."""
    return run.logs(lines=lines, follow=follow, slice=slice, worker=worker)


@click.command("stop")
@click.argument("tpu")
@_place
@launch_job.now
@click.option("--delete", is_flag=True, help="Then delete the TPU, which ends its billing.")
@_yes
@dry_run
@_on_a_tpu
def stop(run: TpuRun, now: bool, delete: bool, yes: bool) -> str:
    """Checkpoint and stop the run on a TPU.

    Exits 1 if the TPU is queued, preempted or under repair: a launch may still start the run.
    """
    return run.stop(now=now, delete=delete, yes=yes)
