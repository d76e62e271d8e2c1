"""The scripts that drive Cloud TPUs through gcloud: one to launch, and one for each later step."""

import dataclasses
import hashlib
import math
import os
import re

from paxml_exps import secrecy
from paxml_exps.errors import InputError
from paxml_exps.formats import manifest
from paxml_exps.launch import shell, shipping
from paxml_exps.launch.job import Job
from paxml_exps.launch.tpu import bundle as tpu_bundle
from paxml_exps.planning.hardware import Target

RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_IN_GCLOUD = {"v5e": "v5litepod"}
_NAME = r"[a-z]([a-z0-9-]{0,55}[a-z0-9])?"
_MOUNT = r"(?P<folder>/[^:]*[^:/]/*)(=(?P<export>[A-Za-z0-9][\w.-]*:/.*))?"
_DURATION = r"(?=.)([0-9]+d)?([0-9]+h)?([0-9]+m)?"
_MOST_FLEX_START_MINUTES = 7 * 24 * 60
_BUCKET = r"gs://[^/]+"
# The flags that say what is created and where, which the prompt states, and ours for each.
_OURS = {
    **dict.fromkeys(("--accelerator-type", "--type", "--topology"), "--target"),
    **dict.fromkeys(("--node-id", "--node-prefix"), "--tpu"),
    "--node-count": "--slices",
    "--provisioning-model": "--spot or --flex-start",
    "--best-effort": "--spot",
    "--max-run-duration": "--flex-start",
    **{flag: flag for flag in ("--spot", "--reserved", "--runtime-version", "--zone", "--project")},
}


@dataclasses.dataclass(frozen=True)
class Place:
    """A TPU VM, or a queued resource with its slices."""

    name: str
    zone: str
    project: str | None = None
    internal_ip: bool = False
    iap: bool = False

    def __post_init__(self) -> None:
        if self.internal_ip and self.iap:
            raise InputError("A connection is either by --internal-ip or --tunnel-through-iap.")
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
    def _route(self) -> list[str]:
        return [*["--internal-ip"] * self.internal_ip, *["--tunnel-through-iap"] * self.iap]

    @property
    def connection_flags(self) -> list[str]:
        return [*self._route, "--quiet"]

    def command(self, verb: str) -> str:
        """Returns what the user types to act on it."""
        words = ["paxml-exps", "launch", verb, self.name, *self.flags]
        return " ".join(map(shell.quote, [*words, *self._route]))


@dataclasses.dataclass(frozen=True)
class Order:
    """It says which TPU to create, if there is none."""

    target: Target
    spot: bool
    reserved: bool
    runtime_version: str | None
    flags: tuple[str, ...]  # more of gcloud's
    flex_start: str | None = None  # for how long


@dataclasses.dataclass(frozen=True)
class Software:
    image: str | None
    packages: tuple[str, ...]
    mounts: tuple[str, ...]  # as DIR, or DIR=HOST:/EXPORT

    def __post_init__(self) -> None:
        for mount in self.mounts:
            if not re.fullmatch(_MOUNT, mount):
                raise InputError(
                    "--mount takes a full path with no colon, and may add an NFS export to mount "
                    f"there, such as /mnt/nfs=10.0.0.2:/share: {mount}"
                )

    def _parsed(self) -> list[re.Match[str]]:
        return [found for mount in self.mounts if (found := re.fullmatch(_MOUNT, mount))]

    @property
    def folders(self) -> list[str]:
        return [mount["folder"] for mount in self._parsed()]

    @property
    def exports(self) -> dict[str, str]:
        return {mount["folder"]: mount["export"] for mount in self._parsed() if mount["export"]}


@dataclasses.dataclass(frozen=True)
class Supervision:
    """What the script does without asking, and for how long it looks after the run."""

    yes: bool
    watch: bool
    resubmits: int
    delete_after: bool
    poll_seconds: float


def default_name(job_dir: str) -> str:
    """Derives a name from the job folder, so that the same command finds its TPU again."""
    folder = job_dir.rstrip("/")
    words = re.findall(r"[a-z0-9]+", folder.rpartition("/")[2].lower()[:24])
    return "-".join(["pax", *words, hashlib.sha256(os.fsencode(folder)).hexdigest()[:6]])


def accelerator_type(target: Target) -> str:
    chip = target.chip
    return f"{_IN_GCLOUD.get(chip.name, chip.name)}-{math.prod(target.shape) * chip.cores}"


def _why_not_created(order: Order, software: Software) -> str | None:
    chip = order.target.chip
    if not (order.runtime_version or chip.name in RUNTIMES):
        return (
            f"Google offers {chip.name} through GKE, not the Cloud TPU API that this drives. Use "
            "`launch gke`, or if your project has it in that API, pass its --runtime-version."
        )
    has_startup_script = any("startup-script" in flag for flag in order.flags)
    bare = [folder for folder in software.folders if folder not in software.exports]
    if bare and not has_startup_script:
        return (
            f"A new TPU has nothing mounted on {bare[0]}. Say what to mount there, as --mount "
            f"{bare[0]}=HOST:/EXPORT, or give a startup-script that does it as a --create-flag."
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
    kind = f"flex-start for {order.flex_start}" if order.flex_start else kind
    more = f", with {' '.join(map(shell.quote, order.flags))}" if order.flags else ""
    return f"{order.target}, {order.target.chips:,} chip(s), {kind}{more}"


def _capacity_flags(order: Order) -> list[str]:
    if order.spot + order.reserved + (order.flex_start is not None) > 1:
        raise InputError("A TPU is either --spot, --reserved or --flex-start.")
    if order.flex_start is None:
        # With --spot alone, the alpha track also asks for the standard provisioning model.
        return ["--spot", "--provisioning-model=spot"] * order.spot + [
            "--reserved"
        ] * order.reserved
    found = re.fullmatch(_DURATION, order.flex_start)
    days, hours, minutes = (int(n[:-1] or 0) for n in found.groups("")) if found else (0, 0, 0)
    if not 0 < (days * 24 + hours) * 60 + minutes <= _MOST_FLEX_START_MINUTES:
        raise InputError(
            f"--flex-start takes up to 7 days, such as 90m, 6h or 2d12h, not {order.flex_start!r}."
        )
    return ["--provisioning-model=flex-start", f"--max-run-duration={order.flex_start}"]


def _create_command(place: Place, order: Order) -> list[str]:
    """Uses the alpha track, which alone can ask that maintenance first send the run a SIGTERM."""
    target, chip = order.target, order.target.chip
    runtime = order.runtime_version or RUNTIMES.get(chip.name)
    for flag in order.flags:
        _require_extra(flag)
    size = [f"--accelerator-type={accelerator_type(target)}"]
    if target.shape not in chip.shapes:
        size = [f"--type={chip.name}", f"--topology={target.topology}"]
    nodes = [f"--node-id={place.name}"]
    if target.slices > 1:
        nodes = [f"--node-count={target.slices}", f"--node-prefix={place.name}"]
    return [
        *("gcloud", "alpha", "compute", "tpus", "queued-resources", "create", place.name),
        *(*place.flags, *nodes, *size, f"--runtime-version={runtime}"),
        *(*_capacity_flags(order), "--autocheckpoint-enabled"),
        *(*order.flags, "--quiet"),
    ]


def _tokenizer_places(job: Job) -> list[str]:
    """In a bucket that we may not read, the data may be a store, which has its own."""
    places = [path for path in job.tokenizer_places() if path.startswith("gs://")]
    return places and [*places, f"{str(job.main_corpus).rstrip('/')}/{manifest.MANIFEST}"]


def _registry(image: str | None) -> str | None:
    """Google's registries take the VM's own credentials."""
    host = (image or "").partition("/")[0]
    return host if f".{host}".endswith((".pkg.dev", ".gcr.io")) else None


def _worker_script(
    placed: tpu_bundle.Inputs, bundle: tpu_bundle.Bundle, target: Target, software: Software
) -> shell.Code:
    job = placed.job
    return shell.render(
        "tpu_worker",
        arguments=job.arguments,
        variables=shell.assignments(tpu_bundle.variables_on_a_tpu(job)),
        slices=target.slices,
        bundle=bundle,
        image=software.image,
        registry=_registry(software.image),
        volumes=[f"--volume={mount}:{mount}" for mount in software.folders],
        exports=software.exports,
        needed=[*software.folders, *placed.mounted],
        job_dir=job.job_dir,
        shared_mount=tpu_bundle.mount_of(job.job_dir, software.folders),
    )


def launch_script(
    job: Job,
    users: shipping.Files,
    *,
    place: Place,
    order: Order,
    software: Software,
    supervision: Supervision,
    in_use: str | None = None,
) -> str:
    """`in_use` is what to say if a run holds the job folder, and the TPU does not exist."""
    tpu_bundle.require_shared(job.job_dir, software.folders)
    if software.image and software.packages:
        raise InputError("--pip adds nothing to an --image. Build the packages into it.")
    create, target = _create_command(place, order), order.target
    placed = tpu_bundle.place_inputs(job, software.folders)
    bundle = tpu_bundle.build(placed, users, software.packages)
    worker = _worker_script(placed, bundle, target, software)
    bucket = re.match(_BUCKET, job.job_dir)
    private = secrecy.withheld(job.private_variables)
    return shell.render(
        "tpu_launch",
        inherited=list(private),
        refusals=job.refusals,
        place=place,
        yes=supervision.yes,
        poll_seconds=f"{supervision.poll_seconds:g}",
        supervision=supervision,
        create=create,
        in_use=in_use,
        cannot_create=_why_not_created(order, software),
        described=_described(order),
        accelerator=accelerator_type(target),
        topology=target.topology,
        slices=target.slices,
        bundle=bundle.path,
        worker=shell.Code(worker.strip()),
        run_id=hashlib.sha256(f"{bundle.path.name}{worker}{private}".encode()).hexdigest()[:12],
        bucket=bucket and bucket[0],
        record=f"{job.job_dir.rstrip('/')}/run.json",
        in_buckets=placed.in_buckets,
        tokenizers=_tokenizer_places(job),
        no_tokenizer=job.missing_tokenizer,
        shared_folder=not job.in_bucket,
    )


def control_script(verb: str, place: Place, *, yes: bool = False, **values: object) -> str:
    """Returns the script for status, logs or stop."""
    return shell.render(f"tpu_{verb}", place=place, yes=yes, poll_seconds=15, **values)
