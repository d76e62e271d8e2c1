"""Starting a run on a Cloud TPU, and controlling it there."""

import dataclasses
import os
from collections.abc import Sequence

from paxml_exps import notes
from paxml_exps.api.arguments import require_range
from paxml_exps.api.launching.launcher import (
    POLL_BOUNDS,
    POLL_SECONDS,
    Launched,
    Launcher,
    Terminal,
    within,
)
from paxml_exps.api.launching.vetting import Launch
from paxml_exps.api.targets import MOST_SLICES, tuned_for
from paxml_exps.errors import InputError
from paxml_exps.launch import tpu as scripts
from paxml_exps.lookup.entries import Entry

ZONE_VARIABLE = "CLOUDSDK_COMPUTE_ZONE"
LOG_LINES = 50
_RESUBMITS = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Reach:
    """Where a TPU is, and how to connect to it."""

    zone: str = dataclasses.field(default_factory=lambda: os.environ.get(ZONE_VARIABLE, ""))
    project: str | None = None
    internal_ip: bool = False
    iap: bool = False

    def place_of(self, name: str) -> scripts.Place:
        if not self.zone:
            raise InputError(f"Name the TPU's zone with --zone, or set {ZONE_VARIABLE}.")
        return scripts.Place(name, self.zone, self.project, self.internal_ip, self.iap)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tpu(Launcher, _Reach):
    """The TPU is created if it is not there, and the run goes on without this process."""

    runs_here = False

    target: str
    slices: int | None = dataclasses.field(default=None, metadata=within(1, MOST_SLICES))
    tpu: str | None = None
    spot: bool = False
    reserved: bool = False
    flex_start: str | None = None
    runtime_version: str | None = None
    create_flag: Sequence[str] = ()
    image: str | None = None
    pip: Sequence[str] = ()
    include: Sequence[str] = ()
    mount: Sequence[str] = ()
    watch: bool = False
    resubmits: int | None = dataclasses.field(default=None, metadata=within(0))
    delete_after: bool = False
    poll: float = dataclasses.field(default=POLL_SECONDS, metadata=POLL_BOUNDS)
    it_fits: bool = False
    yes: bool = False

    def placed(self, entry: Entry) -> Entry:
        return tuned_for(entry, self.target, self.slices)

    def for_trials(self, at_once: int) -> "Tpu":
        if not (self.tpu or self.delete_after):
            raise InputError(
                "Each trial would create a TPU of its own, and leave it billing. Add --tpu NAME to "
                "--launch, so that they share one, or --delete-after."
            )
        if self.tpu and at_once > 1:
            raise InputError("One TPU trains one trial at a time. Leave out --tpu or --at-once.")
        return dataclasses.replace(self, watch=True)

    def start(self, launch: Launch, terminal: Terminal) -> Launched:
        job = launch.job
        software = scripts.Software(self.image, tuple(self.pip), tuple(self.mount))
        target = launch.check_for_tpus(
            self.target, self.slices, software.folders, it_fits=self.it_fits
        )
        name = self.tpu or scripts.default_name(job.job_dir)
        watch = self.watch or self.delete_after or self.resubmits is not None
        script = scripts.launch_script(
            job,
            launch.users_files(self.include, shares_python=False),
            place=self.place_of(name),
            order=scripts.Order(
                target,
                spot=self.spot,
                reserved=self.reserved,
                runtime_version=self.runtime_version,
                flags=tuple(self.create_flag),
                flex_start=self.flex_start,
            ),
            software=software,
            supervision=scripts.Supervision(
                yes=self.yes,
                watch=watch,
                resubmits=_RESUBMITS if self.resubmits is None else self.resubmits,
                delete_after=self.delete_after,
                poll_seconds=self.poll,
            ),
            in_use=launch.folder_in_use(),
        )
        if (self.spot or self.flex_start) and not watch:
            notes.note("Without --watch, nothing submits the run again after a preemption.")
        if not launch.dry_run:
            terminal.run(script, launch.environment)
        return Launched(script=script, job_dir=job.job_dir, name=name)


@dataclasses.dataclass(frozen=True)
class TpuRun(_Reach):
    """The run on the TPU of this name. Each method returns the script that it has run."""

    name: str
    _: dataclasses.KW_ONLY
    dry_run: bool = False
    terminal: Terminal = dataclasses.field(default=Terminal(), repr=False)

    def _control(self, verb: str, *, yes: bool = False, **values: object) -> str:
        script = scripts.control_script(verb, self.place_of(self.name), yes=yes, **values)
        if not self.dry_run:
            self.terminal.run(script, os.environ)
        return script

    def status(self) -> str:
        """Shows the state of the TPU, and of the run on its workers."""
        return self._control("status")

    def logs(
        self,
        *,
        lines: int = LOG_LINES,
        follow: bool = False,
        slice: int | None = None,
        worker: int | None = None,
    ) -> str:
        """Shows what the run has said, by default on the worker that reports its steps."""
        require_range("lines", lines, 1)
        require_range("slice", slice, 0)
        require_range("worker", worker, 0)
        return self._control(
            "logs",
            tail=f"{lines} -F" if follow else lines,
            find_first_host=slice is None and worker is None,
            slice=slice or 0,
            worker=worker or 0,
        )

    def stop(self, *, now: bool = False, delete: bool = False, yes: bool = False) -> str:
        """Has the run checkpoint and stop. `delete` then deletes the TPU, and ends its billing."""
        return self._control("stop", now=now, delete=delete, yes=yes)
