"""Submitting, following and stopping a run's JobSet, through kubectl."""

import collections
import contextlib
import dataclasses
import json
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from paxml_exps import notes
from paxml_exps.errors import ExpsError, InputError, StoppedError
from paxml_exps.launch import shell
from paxml_exps.launch.gke.manifest import (
    CONTAINER,
    DIGEST,
    JOB_DIR,
    QUEUE,
    RUN_LABEL,
    Manifest,
    as_yaml,
    require_name,
)
from paxml_exps.launch.gke.volumes import Object, Volume

_JOBSETS = "jobsets.jobset.x-k8s.io"
_SLICE, _WORKER = "jobset.sigs.k8s.io/job-index", "batch.kubernetes.io/job-completion-index"
_PROVISIONER = "volume.kubernetes.io/storage-provisioner"  # on a claim that makes its own volume
_ENDS = ("Completed", "Failed")
_NO_RESTART = "ReachedMaxRestarts"  # the reason of such a failure
_MOST_MISSES = 20  # looks in a row that the cluster does not answer


def _condition(of: Object, kinds: Sequence[str], status: str = "True") -> Object | None:
    conditions = of.get("status", {}).get("conditions") or []
    return next((c for c in conditions if c["type"] in kinds and c["status"] == status), None)


def _standing(pod: Object) -> str:
    """Describes a pod's phase, with why it waits or how it ended."""
    status = pod.get("status", {})
    containers = status.get("containerStatuses") or ()  # a volume may add its own
    state: Object = next((each["state"] for each in containers if each["name"] == CONTAINER), {})
    if ended := state.get("terminated"):
        last = "".join(ended.get("message", "").strip().splitlines()[-1:])
        return f"exited {ended['exitCode']}" + (f": {last}" if last else "")
    why = state.get("waiting") or _condition(pod, ["PodScheduled"], "False") or {}
    phase = "Stopping" if "deletionTimestamp" in pod["metadata"] else status.get("phase", "Pending")
    return ": ".join(filter(None, (phase.lower(), why.get("message") or why.get("reason"))))


def _indices(pod: Object) -> tuple[int, int]:
    known = pod["metadata"].get("annotations", {}) | pod["metadata"].get("labels", {})
    return int(known.get(_SLICE, 0)), int(known.get(_WORKER, 0))


@dataclasses.dataclass(frozen=True)
class OnCluster:
    """The run of this name. Without a context or a namespace, kubectl's own are used."""

    name: str
    context: str | None = None
    namespace: str | None = None
    environment: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        require_name(self.name)

    @property
    def _flags(self) -> list[str]:
        given = {"context": self.context, "namespace": self.namespace}
        return [f"--{name}={value}" for name, value in given.items() if value]

    @property
    def _own(self) -> str:
        return f"--selector={RUN_LABEL}={self.name}"

    def command(self, verb: str) -> str:
        """Returns what the user types to act on it."""
        words = ["paxml-exps", "launch", "gke", verb, self.name, *self._flags]
        return " ".join(map(shell.quote, words))

    def _kubectl(self, *words: str, given: str = "", shows: bool = False) -> str:
        advice = "Install it, and run: gcloud container clusters get-credentials CLUSTER"
        result = subprocess.run(
            [shell.require_program("kubectl", advice), *self._flags, *words],
            input=given,
            env=self.environment,
            stdout=None if shows else subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
        if 'resource type "jobsets"' in result.stderr:
            raise InputError(
                "This cluster has no JobSet controller. Install it, or create the cluster with "
                "`xpk cluster create`, which does."
            )
        if result.returncode:
            said = "\n".join(line[:500] for line in result.stderr.strip().splitlines()[-5:])
            raise ExpsError(f"`kubectl {words[0]}` failed:\n{said}")
        return result.stdout or ""

    def _get(self, kind: str, name: str) -> Object | None:
        text = self._kubectl("get", kind, name, "--ignore-not-found", "--output=json")
        return json.loads(text) if text.strip() else None

    def jobset(self) -> Object | None:
        found = self._get(_JOBSETS, self.name)
        if found and found["metadata"].get("labels", {}).get(RUN_LABEL) != self.name:
            raise InputError(
                f"The JobSet {self.name} was not made by paxml-exps. Use another name."
            )
        return found

    def require_jobset(self) -> Object:
        if found := self.jobset():
            return found
        raise InputError(
            f"There is no JobSet {self.name} here. `kubectl get jobsets` lists them, and "
            "`paxml-exps status DIR` shows a run that has been stopped."
        )

    def _pods(self) -> list[Object]:
        found = json.loads(self._kubectl("get", "pods", self._own, "--output=json"))
        return sorted(found["items"], key=_indices)

    def _delete(self, *, waits: bool = True) -> None:
        """The pods get SIGTERM. Their code and variables stay until they have ended."""
        cascade = "foreground" if waits else "background"
        self._kubectl("delete", _JOBSETS, self._own, f"--cascade={cascade}")
        if not waits:
            self._kubectl("delete", "pods", self._own, "--now")
        self._kubectl("delete", "configmaps,secrets", self._own)

    def _is_same(self, there: Object, manifest: Manifest) -> bool:
        digests = {each["metadata"]["annotations"].get(DIGEST) for each in (there, manifest.jobset)}
        if len(digests) > 1 or not manifest.secret:
            return len(digests) == 1
        held = self._get("secret", manifest.secret["metadata"]["name"]) or {}
        return held.get("data") == manifest.secret["data"]

    def _volume_of(self, claim: Object) -> Volume | None:
        if driver := claim["metadata"].get("annotations", {}).get(_PROVISIONER):
            return Volume.of_driver(driver)
        if name := claim["spec"].get("volumeName"):
            volume = self._get("persistentvolume", name)
            return Volume.described_by(volume["spec"]) if volume else None
        name = claim["spec"].get("storageClassName")  # its volume comes with the first pod
        maker = self._get("storageclass", name) if name else None
        return Volume.of_driver(maker["provisioner"]) if maker else None

    def volumes(self, claims: Iterable[str]) -> dict[str, Volume]:
        """Returns the volume of each claim, except those that are missing or closed to us."""
        found = {}
        for name in dict.fromkeys(claims):
            with contextlib.suppress(ExpsError):
                claim = self._get("persistentvolumeclaim", name)
                if claim and (volume := self._volume_of(claim)):
                    found[name] = volume
        return found

    def _require_named_objects(self, manifest: Manifest) -> None:
        """Without one of these, the JobSet is accepted and its pods never come."""
        pod = manifest.jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
        claims = (volume.get("persistentVolumeClaim", {}) for volume in pod["volumes"])
        for kind, name in (
            ("serviceaccount", pod.get("serviceAccountName")),
            ("localqueue", manifest.jobset["metadata"]["labels"].get(QUEUE)),
            ("priorityclass", pod.get("priorityClassName")),
            *(("persistentvolumeclaim", claim.get("claimName")) for claim in claims),
        ):
            try:
                is_missing = name and not self._get(kind, name)
            except ExpsError as problem:  # one may use what one may not read
                notes.note(f"The {kind} {name} was not checked. {problem}")
                continue
            if is_missing:
                raise InputError(f"There is no {kind} {name} here. Create it, or name another.")

    def submit(self, manifest: Manifest, in_use: str | None = None) -> bool:
        """Returns False if this very run is under way already. An ended JobSet is replaced.

        `in_use` is what to say if a run holds the job folder, and it is not this JobSet's.
        """
        there = self.jobset()
        if there and not (_condition(there, _ENDS) or "deletionTimestamp" in there["metadata"]):
            if self._is_same(there, manifest):
                return False
            raise InputError(
                f"{self.name} is busy with another run, or with this one as it was before a "
                f"change. End that first: {self.command('stop')}"
            )
        if in_use and not there:
            raise InputError(in_use)
        self._require_named_objects(manifest)
        self._delete()
        needs = [*manifest.code, *([manifest.secret] if manifest.secret else [])]
        create = ("create", "--validate=strict", "--filename=-")
        try:
            self._kubectl(*create, given=as_yaml(needs))
            self._kubectl(*create, given=as_yaml([manifest.jobset]))
        except ExpsError:
            with contextlib.suppress(ExpsError):
                if not self.jobset():  # the answer may have been lost
                    self._delete()
            raise
        return True

    def watch(self, poll_seconds: float) -> None:
        """Returns once the run has finished, and raises if it ends in any other way."""
        misses, shown = 0, list[str]()
        while True:
            try:
                jobset = self.jobset()
                lines, misses = list(self.describe(jobset)) if jobset else [], 0
            except ExpsError:
                if (misses := misses + 1) == _MOST_MISSES:
                    raise
            else:
                if lines != shown:
                    notes.progress("\n".join(shown := lines))
                if not jobset:
                    raise StoppedError("The run was stopped. The same command resumes it.")
                if _condition(jobset, ["Completed"]):
                    return
                if (failed := _condition(jobset, ["Failed"])) and failed["reason"] == _NO_RESTART:
                    raise StoppedError("No restart is left. The same command resumes the run.")
                if failed:
                    raise ExpsError(f"The run failed. For its output: {self.command('logs')}")
            time.sleep(poll_seconds)

    def stop(self, *, now: bool = False) -> None:
        """Kueue would take a suspended JobSet up again, so it is deleted."""
        self.require_jobset()
        self._delete(waits=not now)

    def describe(self, jobset: Object) -> Iterator[str]:
        if ended := _condition(jobset, _ENDS):
            state = f"{ended['type'].lower()} ({ended.get('message') or ended.get('reason')})"
        elif "deletionTimestamp" in jobset["metadata"]:
            state = "stopping"
        else:
            state = (
                "suspended, or waiting in its queue" if jobset["spec"].get("suspend") else "active"
            )
        most = jobset["spec"]["failurePolicy"]["maxRestarts"]
        restarts = jobset.get("status", {}).get("restarts", 0)
        yield f"{self.name}: {state}, after {restarts} of at most {most} restart(s)"
        for standing, count in collections.Counter(map(_standing, self._pods())).most_common():
            yield f"  {count} pod(s) {standing}"

    def show_logs(self, place: tuple[int, int] | str | None, lines: int, *, follow: bool) -> None:
        """Shows the log of the pod at a slice and a worker, or with a host name, or the first."""
        pods = self._pods()
        if isinstance(place, tuple):
            chosen = [pod for pod in pods if _indices(pod) == place]
        else:
            named = [
                p for p in pods if place and place in map(p["spec"].get, ("nodeName", "hostname"))
            ]
            chosen = named or pods
        if not chosen:
            raise InputError(
                f"{self.name} has no such pod now. `{self.command('status')}` lists them, and the "
                "job folder has train.log."
            )
        flags = [f"--container={CONTAINER}", f"--tail={lines}", *["--follow"] * follow]
        self._kubectl("logs", chosen[0]["metadata"]["name"], *flags, shows=True)


def job_dir_of(jobset: Object) -> str:
    return jobset["metadata"]["annotations"][JOB_DIR]
