"""The scripts that drive Cloud TPUs through gcloud: one to launch, and one for each later step."""

import dataclasses
import hashlib
import math
import os
import re
from typing import Any

from paxml_exps.errors import InputError
from paxml_exps.launch import shell, shipping
from paxml_exps.launch.job import Job
from paxml_exps.launch.tpu import bundle as tpu_bundle
from paxml_exps.planning.compiler_flags import libtpu_variables
from paxml_exps.planning.hardware import Target
from paxml_exps.storage import manifest

RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_IN_GCLOUD = {"v5e": "v5litepod"}
_NAME = r"[a-z]([a-z0-9-]{0,55}[a-z0-9])?"
_BUCKET = r"gs://[^/]+"
# The flags that say what is created and where, which the prompt states, and ours for each.
_OURS = {
    **dict.fromkeys(("--accelerator-type", "--type", "--topology"), "--target"),
    **dict.fromkeys(("--node-id", "--node-prefix"), "--tpu"),
    "--node-count": "--slices",
    **{flag: flag for flag in ("--spot", "--reserved", "--runtime-version", "--zone", "--project")},
}


@dataclasses.dataclass(frozen=True)
class Place:
    """A TPU VM, or a queued resource with its slices."""

    name: str
    zone: str
    project: str | None = None
    internal_ip: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(_NAME, self.name):
            raise InputError(
                f"{self.name!r} cannot name a TPU. Use lower-case letters, digits and hyphens, "
                "starting with a letter."
            )
        if not re.fullmatch(r"[a-z]+-[a-z]+[0-9]+-[a-z0-9]+", self.zone):
            raise InputError(f"{self.zone!r} is no zone. Give one such as us-east5-a.")

    @property
    def project_flags(self) -> list[str]:
        return [f"--project={self.project}"] if self.project else []

    @property
    def flags(self) -> list[str]:
        return [f"--zone={self.zone}", *self.project_flags]

    @property
    def connection_flags(self) -> list[str]:
        return [*["--internal-ip"] * self.internal_ip, "--quiet"]

    def command(self, verb: str) -> str:
        """What the user types to act on it."""
        words = ["paxml-exps", "launch", verb, self.name, *self.flags]
        return " ".join(map(shell.quote, [*words, *["--internal-ip"] * self.internal_ip]))


@dataclasses.dataclass(frozen=True)
class Order:
    """What to create, if it is not there."""

    target: Target
    spot: bool
    reserved: bool
    runtime_version: str | None
    flags: tuple[str, ...]  # more of gcloud's


@dataclasses.dataclass(frozen=True)
class Software:
    image: str | None
    packages: tuple[str, ...]
    mounts: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Conduct:
    yes: bool
    watch: bool
    resubmits: int
    delete_after: bool
    poll_seconds: float


def default_name(job_dir: str) -> str:
    """The same for the same job folder, so that the same command finds its TPU again."""
    folder = job_dir.rstrip("/")
    words = re.findall(r"[a-z0-9]+", folder.rpartition("/")[2].lower()[:24])
    return "-".join(["pax", *words, hashlib.sha256(os.fsencode(folder)).hexdigest()[:6]])


def accelerator_type(target: Target) -> str:
    chip = target.chip
    return f"{_IN_GCLOUD.get(chip.name, chip.name)}-{math.prod(target.shape) * chip.cores}"


def _why_not_created(order: Order) -> str | None:
    target, chip = order.target, order.target.chip
    if not (order.runtime_version or chip.name in RUNTIMES):
        return (
            f"Google offers {chip.name} through GKE and Compute Engine, not the Cloud TPU API that "
            "this drives. If your project has it there, pass its --runtime-version."
        )
    if target.shape not in chip.shapes and chip.name != "v4":
        return (
            f"The released gcloud takes a topology for v4 alone. Create {target} yourself, with "
            "`gcloud alpha`, and name it as --tpu."
        )
    return None


def _require_extra(flag: str) -> None:
    """gcloud takes the last of two values, so a flag of ours would overrule the prompt."""
    name = flag.partition("=")[0]
    if not re.fullmatch(r"--[a-z][a-z0-9-]*", name):
        raise InputError(f"--create-flag takes --name=value, such as --network=x, not {flag!r}.")
    if ours := _OURS.get(re.sub(r"^--no-", "--", name)):
        raise InputError(
            f"The script sets gcloud's {name} itself. Use {ours}, without --create-flag."
        )
    if name == "--flags-file":
        raise InputError("--flags-file would hide what is created. Give each as a --create-flag.")


def _described(order: Order) -> str:
    kind = "spot" if order.spot else "reserved" if order.reserved else "on demand"
    more = f", with {' '.join(map(shell.quote, order.flags))}" if order.flags else ""
    return f"{order.target}, {order.target.chips:,} chip(s), {kind}{more}"


def _create_command(place: Place, order: Order) -> list[str]:
    target, chip = order.target, order.target.chip
    runtime = order.runtime_version or RUNTIMES.get(chip.name)
    if order.spot and order.reserved:
        raise InputError("A TPU is either --spot or --reserved.")
    for flag in order.flags:
        _require_extra(flag)
    size = [f"--accelerator-type={accelerator_type(target)}"]
    if target.shape not in chip.shapes:
        size = [f"--type={chip.name}", f"--topology={target.topology}"]
    nodes = [f"--node-id={place.name}"]
    if target.slices > 1:
        nodes = [f"--node-count={target.slices}", f"--node-prefix={place.name}"]
    return [
        *("gcloud", "compute", "tpus", "queued-resources", "create", place.name),
        *(*place.flags, *nodes, *size, f"--runtime-version={runtime}"),
        *["--spot"] * order.spot,
        *["--reserved"] * order.reserved,
        *(*order.flags, "--quiet"),
    ]


def _require_shared(job_dir: str, software: Software) -> None:
    for mount in software.mounts:
        if not re.fullmatch(r"/[^:]*[^:/]/*", mount):
            raise InputError(f"--mount takes a full path with no colon, such as /mnt/nfs: {mount}")
    in_bucket = re.match(rf"{_BUCKET}/[^/]", job_dir)
    if not (in_bucket or tpu_bundle.mount_of(job_dir, software.mounts)):
        raise InputError(
            f"The job folder {job_dir} is not one that the workers share, and each writes a part "
            "of every checkpoint. Use gs://BUCKET/FOLDER, or name a file system that all of them "
            "mount with --mount."
        )


def _tokenizer_places(job: Job) -> list[str]:
    """In a bucket that we may not read, the data may be a store, which has its own."""
    places = [path for path in job.tokenizer_places() if path.startswith("gs://")]
    return places and [*places, f"{job.spec.attributes['DATA'].rstrip('/')}/{manifest.MANIFEST}"]


def _registry(image: str | None) -> str | None:
    """Google's registries take the VM's own credentials."""
    host = (image or "").partition("/")[0]
    return host if f".{host}".endswith((".pkg.dev", ".gcr.io")) else None


def _worker_script(
    placed: tpu_bundle.Inputs, bundle: tpu_bundle.Bundle, target: Target, software: Software
) -> shell.Code:
    job = placed.job
    # Flags that `compile` saw must also hold for the run.
    libtpu = libtpu_variables({**os.environ, **job.variables})
    variables = {"JAX_PLATFORMS": "tpu,cpu", "PYTHONUNBUFFERED": "1", **job.variables, **libtpu}
    return shell.render(
        "tpu_worker",
        arguments=job.arguments,
        variables=shell.assignments(variables),
        slices=target.slices,
        bundle=bundle,
        image=software.image,
        registry=_registry(software.image),
        volumes=[f"--volume={mount}:{mount}" for mount in software.mounts],
        needed=[*software.mounts, *placed.mounted],
        job_dir=job.job_dir,
        shared_mount=tpu_bundle.mount_of(job.job_dir, software.mounts),
    )


def launch_script(
    job: Job,
    users: shipping.Files,
    *,
    place: Place,
    order: Order,
    software: Software,
    conduct: Conduct,
) -> str:
    _require_shared(job.job_dir, software)
    if software.image and software.packages:
        raise InputError("--pip adds nothing to an --image. Build the packages into it.")
    create, target = _create_command(place, order), order.target
    placed = tpu_bundle.place_inputs(job, software.mounts)
    bundle = tpu_bundle.build(placed, users, software.packages)
    worker = _worker_script(placed, bundle, target, software)
    bucket = re.match(_BUCKET, job.job_dir)
    return shell.render(
        "tpu_launch",
        refusals=job.refusals,
        place=place,
        yes=conduct.yes,
        poll_seconds=f"{conduct.poll_seconds:g}",
        conduct=conduct,
        create=create,
        cannot_create=_why_not_created(order),
        described=_described(order),
        accelerator=accelerator_type(target),
        topology=target.topology,
        slices=target.slices,
        bundle=bundle.path,
        worker=shell.Code(worker.strip()),
        run_id=hashlib.sha256(f"{bundle.path.name}{worker}".encode()).hexdigest()[:12],
        bucket=bucket and bucket[0],
        record=f"{job.job_dir.rstrip('/')}/run.json",
        in_buckets=placed.in_buckets,
        tokenizers=_tokenizer_places(job),
        no_tokenizer=job.missing_tokenizer,
        shared_folder=not job.in_bucket,
    )


def control_script(verb: str, place: Place, *, yes: bool = False, **values: Any) -> str:
    """For status, logs or stop."""
    return shell.render(f"tpu_{verb}", place=place, yes=yes, poll_seconds=15, **values)
