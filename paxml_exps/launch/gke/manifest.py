"""The Kubernetes objects of a run, as data: a JobSet, and the code and variables of its pods."""

import base64
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence

import yaml

from paxml_exps.errors import InputError
from paxml_exps.launch import shell, shipping, statuses
from paxml_exps.launch.gke.volumes import ANNOTATIONS, GCSFUSE, Object, Volume, annotations_for
from paxml_exps.launch.job import Job
from paxml_exps.launch.tpu import bundle
from paxml_exps.planning.hardware import Target
from paxml_exps.storage.mounts import on_gcsfuse

ACCELERATORS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
    "tpu7x": "tpu7x",
}
RUN_LABEL = "paxml-exps/run"  # on every object and pod, with the run's name
QUEUE = "kueue.x-k8s.io/queue-name"
DIGEST, JOB_DIR = "paxml-exps/digest", "paxml-exps/job-dir"  # annotations of the JobSet
CONTAINER = "run"
_GKE = "cloud.google.com"
_ARCHIVE = "/paxml-exps-archive"
_MOST_MIB = 4
# `kubectl apply` copies an object, in base64, into an annotation of at most 256 KiB.
_BYTES_A_PART = 180_000
_LONGEST_NAME = 40  # a pod's name adds up to 23 characters, and may have 63
_LINGER_SECONDS = 180
_RESTARTING_STATUSES = sorted(statuses.STOPPED + statuses.HOST_LOST + statuses.KILLED)
_LABEL_VALUE = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_OBJECT_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
_SET_IN_THE_POD = r"TPU_WORKER_(ID|HOSTNAMES)|MEGASCALE_(SLICE_ID|NUM_SLICES)|PAXML_EXPS_ARCHIVE"


def require_name(name: str) -> str:
    if not re.fullmatch(rf"[a-z]([a-z0-9-]{{0,{_LONGEST_NAME - 2}}}[a-z0-9])?", name):
        raise InputError(
            f"{name!r} cannot name a JobSet. Use up to {_LONGEST_NAME} lower-case letters, digits "
            "and hyphens, starting with a letter."
        )
    return name


def _require(flag: str, value: str | None, pattern: str, kind: str) -> None:
    if value is not None and not re.fullmatch(pattern, value, re.ASCII):
        raise InputError(f"{flag} takes {kind}, not {value!r}.")


@dataclasses.dataclass(frozen=True)
class Workload:
    """It says where and how the pods run."""

    name: str
    target: Target
    image: str
    namespace: str | None = None
    queue: str | None = None
    priority: str | None = None
    service_account: str | None = None
    spot: bool = False
    reservation: str | None = None
    placement_policy: str | None = None  # None is the one that XPK makes, and "" none at all
    selectors: tuple[str, ...] = ()  # more, as KEY=VALUE
    mounts: tuple[str, ...] = ()  # as DIR=CLAIM, or DIR=CLAIM:KIND
    grace: int = 600
    restarts: int = 20

    def __post_init__(self) -> None:
        require_name(self.name)
        _require("--image", self.image, r"[a-z0-9][\w./:@-]*", "the address of an image")
        for flag, name in {
            "--namespace": self.namespace,
            "--priority": self.priority,
            "--service-account": self.service_account,
        }.items():
            _require(flag, name, _OBJECT_NAME, "the name of a Kubernetes object")
        for flag, name in {
            "--queue": self.queue,
            "--reservation": self.reservation,
            "--placement-policy": self.placement_policy or None,
        }.items():
            _require(flag, name, _LABEL_VALUE, "a name of up to 63 letters, digits and hyphens")
        for selector in self.selectors:
            pattern = rf"({_OBJECT_NAME}/)?{_LABEL_VALUE}={_LABEL_VALUE}"
            _require("--node-selector", selector, pattern, "a node's label, as KEY=VALUE")
        for mount in self.mounts:
            kind = "a full path and a PersistentVolumeClaim, as /mnt/data=CLAIM"
            kind += f" with :{' or :'.join(ANNOTATIONS)} or nothing after it"
            pattern = rf"/[^:]*[^:/]/*={_OBJECT_NAME}(:({'|'.join(ANNOTATIONS)}))?"
            _require("--mount", mount, pattern, kind)
        if self.spot and self.reservation:
            raise InputError("Nodes are either --spot or of a --reservation.")

    @property
    def claims(self) -> dict[str, str]:
        """Maps each folder to the claim that is mounted on it."""
        named = (mount.partition(":")[0].rpartition("=") for mount in self.mounts)
        return {folder: claim for folder, _, claim in named}

    @property
    def stated_volumes(self) -> dict[str, Volume]:
        """Maps each claim whose kind the user stated to its volume."""
        named = (mount.rpartition("=")[2].partition(":") for mount in self.mounts)
        return {claim: Volume(kind) for claim, _, kind in named if kind}

    @property
    def hosts_per_slice(self) -> int:
        return self.target.hosts // self.target.slices

    def metadata(self, suffix: str = "") -> Object:
        place = {"namespace": self.namespace} if self.namespace else {}
        return {"name": self.name + suffix, **place, "labels": {RUN_LABEL: self.name}}


@dataclasses.dataclass(frozen=True)
class Manifest:
    jobset: Object
    code: list[Object]  # ConfigMaps
    secret: Object | None  # which is never printed

    @property
    def public(self) -> list[Object]:
        return [self.jobset, *self.code]


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME) and $$ in a container's command, arguments and variables."""
    if "\0" in text or re.search("[\ud800-\udfff]", text):
        raise InputError(f"{text!r} is not text that Kubernetes can pass on. Use plain UTF-8.")
    return re.sub(r"\$(?=[$(])", "$$", text)


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _code(workload: Workload, archive: bytes) -> list[Object]:
    """Names the parts after their contents, so that no pod can get parts of two archives."""
    digest = hashlib.sha256(archive).hexdigest()[:8]
    return [
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": workload.metadata(f"-code-{digest}-{number}"),
            "immutable": True,
            "binaryData": {f"part-{number:03}": _base64(archive[at : at + _BYTES_A_PART])},
        }
        for number, at in enumerate(range(0, len(archive), _BYTES_A_PART))
    ]


def _secret(workload: Workload, variables: Mapping[str, str]) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": workload.metadata("-variables"),
        "immutable": True,
        "data": {name: _base64(os.fsencode(value)) for name, value in variables.items()},
    }


def _node_selector(workload: Workload) -> dict[str, str]:
    target, policy = workload.target, workload.placement_policy
    if policy is None and target.chip.name == "tpu7x" and workload.hosts_per_slice > 1:
        policy = f"tpu7x-{target.devices_per_slice}-{target.topology}-placement-policy"
    labels = {
        f"{_GKE}/gke-tpu-accelerator": ACCELERATORS[target.chip.name],
        f"{_GKE}/gke-tpu-topology": target.topology,
        f"{_GKE}/placement-policy-name": policy,
        f"{_GKE}/gke-spot": "true" if workload.spot else None,
        f"{_GKE}/reservation-name": workload.reservation,
    }
    chosen = {key: value for key, value in labels.items() if value}
    for key, _, value in (selector.partition("=") for selector in workload.selectors):
        if chosen.setdefault(key, value) != value:
            raise InputError(
                f"The pods need {key}={chosen[key]}, so no --node-selector can be {value}."
            )
    return chosen


def _variables(job: Job, secret: Object | None) -> list[Object]:
    for name in (*job.variables, *job.private_variables):
        if re.fullmatch(_SET_IN_THE_POD, name):
            raise InputError(f"--env {name}: each pod gets its own value of that. Leave it out.")
    stated = {"PAXML_EXPS_ARCHIVE": _ARCHIVE, **bundle.variables_on_a_tpu(job)}
    private = job.private_variables
    holder = secret and secret["metadata"]["name"]
    return [
        *({"name": n, "value": _literal(value)} for n, value in stated.items() if n not in private),
        *({"name": n, "valueFrom": {"secretKeyRef": {"name": holder, "key": n}}} for n in private),
    ]


def _script(job: Job, workload: Workload) -> str:
    target = workload.target
    of_slices = ["MEGASCALE_SLICE_ID", "MEGASCALE_COORDINATOR_ADDRESS"] * (target.slices > 1)
    return shell.render(
        "gke_container",
        refusals=job.refusals,
        job_dir=job.job_dir,
        hosts=target.hosts,
        hosts_per_slice=workload.hosts_per_slice,
        from_gke=["TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES", *of_slices],
        linger=_LINGER_SECONDS,
    )


def _pod(job: Job, workload: Workload, code: Sequence[Object], secret: Object | None) -> Object:
    target, claims = workload.target, workload.claims
    # A pod can name a claim only once, so the folders of one claim share a volume.
    volumes = {claim: f"mount-{n}" for n, claim in enumerate(dict.fromkeys(claims.values()))}
    parts = [{"configMap": {"name": part["metadata"]["name"]}} for part in code]
    container = {
        "name": CONTAINER,
        "image": workload.image,
        "command": ["bash", "-c", _literal(_script(job, workload)), "paxml-exps"],
        "args": [_literal(argument) for argument in job.arguments],
        "env": _variables(job, secret),
        "resources": {"limits": {"google.com/tpu": target.chips // target.hosts}},
        "securityContext": {"privileged": True, "runAsUser": 0, "runAsGroup": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": "archive", "mountPath": _ARCHIVE, "readOnly": True},
            {"name": "memory", "mountPath": "/dev/shm"},
            *({"name": volumes[claim], "mountPath": folder} for folder, claim in claims.items()),
        ],
    }
    # Workload Identity does not reach a pod on its node's network.
    identity = (
        {"serviceAccountName": workload.service_account}
        if workload.service_account
        else {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    )
    taints = ["google.com/tpu", *[f"{_GKE}/gke-spot"] * workload.spot]
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": workload.grace,
        "nodeSelector": _node_selector(workload),
        "tolerations": [{"key": key, "operator": "Exists"} for key in taints],
        **identity,
        **({"priorityClassName": workload.priority} if workload.priority else {}),
        "containers": [container],
        "volumes": [
            {"name": "archive", "projected": {"sources": parts}},
            {"name": "memory", "emptyDir": {"medium": "Memory"}},
            *({"name": n, "persistentVolumeClaim": {"claimName": c}} for c, n in volumes.items()),
        ],
    }


def _jobset(job: Job, workload: Workload, pod: Object, volumes: Iterable[Volume]) -> Object:
    """Makes a Job for each slice. The reason why its first pod fails decides what follows."""
    fatal = {"containerName": CONTAINER, "operator": "NotIn", "values": _RESTARTING_STATUSES}
    about: Object = {"labels": {RUN_LABEL: workload.name}}
    if annotations := annotations_for(volumes):
        about["annotations"] = annotations
    one_slice = {
        "completionMode": "Indexed",
        "parallelism": workload.hosts_per_slice,
        "completions": workload.hosts_per_slice,
        "backoffLimit": 0,
        "podFailurePolicy": {
            "rules": [
                {
                    "action": "Count",
                    "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
                },
                {"action": "FailJob", "onExitCodes": fatal},
            ]
        },
        "template": {"metadata": about, "spec": pod},
    }
    for_good = {
        "name": "forGood",
        "action": "FailJobSet",
        "onJobFailureReasons": ["PodFailurePolicy"],
    }
    spec = {
        "failurePolicy": {
            "maxRestarts": workload.restarts,
            "restartStrategy": "BlockingRecreate",  # the old pods may still be saving
            "rules": [for_good],
        },
        "replicatedJobs": [
            {"name": "slice", "replicas": workload.target.slices, "template": {"spec": one_slice}}
        ],
    }
    metadata = workload.metadata()
    metadata["labels"] |= {QUEUE: workload.queue} if workload.queue else {}
    metadata["annotations"] = {
        "alpha.jobset.sigs.k8s.io/exclusive-topology": f"{_GKE}/gke-nodepool",
        JOB_DIR: job.job_dir,
        DIGEST: hashlib.sha256(json.dumps([spec, workload.queue]).encode()).hexdigest()[:12],
    }
    kind = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet"}
    return {**kind, "metadata": metadata, "spec": spec}


def _refuse_gcsfuse(job: Job, workload: Workload, volumes: Mapping[str, Volume]) -> None:
    folder = bundle.mount_of(job.job_dir, list(workload.claims))
    if folder and (volume := volumes.get(workload.claims[folder])) and volume.kind == GCSFUSE:
        below = os.path.relpath(job.job_dir, folder)
        raise InputError(on_gcsfuse(job.job_dir, f"{volume.address}/{below}".removesuffix("/.")))


def build(
    job: Job, users: shipping.Files, workload: Workload, found: Mapping[str, Volume]
) -> Manifest:
    """`found` is what the cluster says of the workload's claims."""
    mounts, volumes = list(workload.claims), {**workload.stated_volumes, **found}
    bundle.require_shared(job.job_dir, mounts)
    _refuse_gcsfuse(job, workload, volumes)
    placed = bundle.place_inputs(job, mounts)
    advice = "The cluster's own database holds it. Use a gs:// path, a --mount, or the image."
    files = shipping.require_small({**users, **placed.shipped}.items(), _MOST_MIB, advice)
    code = _code(workload, shipping.archive({**files, **bundle.package_files()}))
    secret = _secret(workload, job.private_variables) if job.private_variables else None
    pod = _pod(placed.job, workload, code, secret)
    return Manifest(_jobset(job, workload, pod, volumes.values()), code, secret)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def text(self, text: str) -> yaml.Node:
        """kubectl takes more bare words for numbers and booleans than PyYAML does: y, 1e3, 0o7."""
        is_word = re.fullmatch(r"[A-Za-z][\w./-]+", text, re.ASCII)
        is_lines = "\n" in text and text.isascii()
        style = "|" if is_lines else None if is_word else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.text)


def as_yaml(objects: Sequence[Object]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=2**31 - 1)
