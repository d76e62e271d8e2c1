"""Starting a run as a JobSet on a GKE cluster, and controlling it there."""

import contextlib
import dataclasses
from collections.abc import Sequence

from paxml_exps import notes, storage
from paxml_exps.api.arguments import require_range
from paxml_exps.api.launching.launcher import (
    POLL_BOUNDS,
    POLL_SECONDS,
    Launched,
    Launcher,
    Terminal,
    within,
)
from paxml_exps.api.launching.tpu import LOG_LINES
from paxml_exps.api.launching.vetting import Launch
from paxml_exps.api.results import Result, with_notes
from paxml_exps.api.status import Status, status
from paxml_exps.api.targets import MOST_SLICES, tuned_for
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.formats import job_folder
from paxml_exps.launch import tpu
from paxml_exps.launch.gke import manifest
from paxml_exps.launch.gke.cluster import OnCluster, job_dir_of
from paxml_exps.launch.gke.manifest import Workload
from paxml_exps.launch.gke.volumes import Object
from paxml_exps.lookup.entries import Entry


def _note_secret(secret: Object) -> None:
    about = secret["metadata"]
    name = about["name"] + (f" -n {about['namespace']}" if "namespace" in about else "")
    are_set = " ".join(f'"${{{key}?}}"' for key in secret["data"])
    values = " ".join(f'--from-file={key}=<(printf %s "${key}")' for key in secret["data"])
    labels = " ".join(f"{key}={value}" for key, value in about["labels"].items())
    notes.note(
        "The pods need a Secret, which is not printed. Before you apply this, run: "
        f": {are_set} && kubectl create secret generic {name} {values} && "
        f"kubectl label secret {name} {labels}"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gke(Launcher):
    """The cluster restarts the run after a preemption."""

    runs_here = False

    target: str
    slices: int | None = dataclasses.field(default=None, metadata=within(1, MOST_SLICES))
    image: str
    jobset: str | None = None
    context: str | None = None
    namespace: str | None = None
    queue: str | None = None
    priority: str | None = None
    service_account: str | None = None
    spot: bool = False
    reservation: str | None = None
    placement_policy: str | None = None
    node_selector: Sequence[str] = ()
    include: Sequence[str] = ()
    mount: Sequence[str] = ()
    grace: int = dataclasses.field(default=Workload.grace, metadata=within(1, 86_400))
    restarts: int = dataclasses.field(default=Workload.restarts, metadata=within(0, 10**6))
    watch: bool = False
    poll: float = dataclasses.field(default=POLL_SECONDS, metadata=POLL_BOUNDS)
    it_fits: bool = False

    def placed(self, entry: Entry) -> Entry:
        return tuned_for(entry, self.target, self.slices)

    def for_trials(self, at_once: int) -> "Gke":
        if self.jobset:
            raise InputError("--jobset is for the sweep to give. Take it out of --launch.")
        return dataclasses.replace(self, watch=True)

    def _workload(self, launch: Launch) -> Workload:
        folders = [mount.rpartition("=")[0] or mount for mount in self.mount]
        return Workload(
            target=launch.check_for_tpus(self.target, self.slices, folders, it_fits=self.it_fits),
            name=self.jobset or tpu.default_name(launch.job.job_dir),
            image=self.image,
            namespace=self.namespace,
            queue=self.queue,
            priority=self.priority,
            service_account=self.service_account,
            spot=self.spot,
            reservation=self.reservation,
            placement_policy=self.placement_policy,
            selectors=tuple(self.node_selector),
            mounts=tuple(self.mount),
            grace=self.grace,
            restarts=self.restarts,
        )

    def start(self, launch: Launch, terminal: Terminal) -> Launched:
        workload = self._workload(launch)
        run = OnCluster(workload.name, self.context, self.namespace, launch.environment)
        files = launch.users_files(self.include, shares_python=False)
        found = {} if launch.dry_run else run.volumes(workload.claims.values())
        made = manifest.build(launch.job, files, workload, found)
        for claim in sorted({*workload.claims.values()} - {*found, *workload.stated_volumes}):
            notes.note(
                f"The cluster has not said what kind of volume {claim} is. If it is Cloud Storage "
                f"FUSE or Parallelstore, the pods start only with {claim}:gcsfuse or "
                f"{claim}:parallelstore."
            )
        if workload.target.slices > 1 and workload.hosts_per_slice == 1:
            notes.note(
                "Google supports several slices only of several hosts. "
                f"{workload.target.name} has one."
            )
        if not launch.dry_run:
            launch.check_buckets()
            is_new = run.submit(made, launch.folder_in_use())
            terminal.say(
                f"Submitted {run.name}." if is_new else f"{run.name} is already under way."
            )
            terminal.say(f"To follow it: {run.command('status')}, or logs --follow")
            if self.watch:
                run.watch(self.poll)
                terminal.say("The run has finished.")
        elif made.secret:
            _note_secret(made.secret)
        script = manifest.as_yaml(made.public)
        return Launched(script=script, job_dir=launch.job.job_dir, name=run.name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GkeStatus(Result):
    cluster: list[str]  # a line on the JobSet, and one for each state that its pods are in
    run: Status | None  # None if the job folder tells nothing. A note then says why


class GkeRun:
    """The run of a JobSet. Without a context or a namespace, kubectl's own are used."""

    def __init__(
        self, jobset: str, *, context: str | None = None, namespace: str | None = None
    ) -> None:
        self._on_cluster = OnCluster(jobset, context, namespace)

    @with_notes
    def status(self) -> GkeStatus:
        lines = list(self._on_cluster.describe(found := self._on_cluster.require_jobset()))
        try:
            with storage.briefly():
                return GkeStatus(cluster=lines, run=status(job_dir_of(found)))
        except ExpsError as problem:
            notes.note(str(problem))
            return GkeStatus(cluster=lines, run=None)

    def logs(
        self,
        *,
        lines: int = LOG_LINES,
        follow: bool = False,
        slice: int | None = None,
        worker: int | None = None,
    ) -> None:
        """Shows what the run has said, by default in the pod that reports its steps."""
        require_range("lines", lines, 1)
        job_dir = job_dir_of(self._on_cluster.require_jobset())
        place: tuple[int, int] | str | None = None
        if slice is None and worker is None:
            with contextlib.suppress(ExpsError), storage.briefly():
                record = job_folder.read_typed(job_dir)
                place = record.starts[-1].host if record and record.starts else None
        else:
            place = slice or 0, worker or 0
        self._on_cluster.show_logs(place, lines, follow=follow)

    def stop(self, *, now: bool = False) -> None:
        """Has the run checkpoint and stop, and deletes the JobSet."""
        if not now:
            notes.progress("Waiting for the run to checkpoint and stop.")
        self._on_cluster.stop(now=now)
