"""What a TPU's workers are sent: this package, the user's files and the list of what to install."""

import dataclasses
import hashlib
import importlib.metadata
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from paxml_exps import cache
from paxml_exps.catalog import inputs
from paxml_exps.errors import InputError
from paxml_exps.formats import kept_tokenizer, manifest
from paxml_exps.launch import shipping
from paxml_exps.launch.job import Job
from paxml_exps.planning.compiler_flags import libtpu_variables
from paxml_exps.stack import support

_MOST_MIB = 100
_OWN = ".launch"  # the bundle's folder for all that is not code
PACKAGE = Path(__file__).parents[2]
_USUAL_PYTHON = (3, 12)
_SHIPPED = ("DATA", "TOKENIZER", "HELLASWAG_FILE")
_ELSEWHERE = "Use a gs:// path, or name a folder that all workers mount with --mount."


@dataclasses.dataclass(frozen=True)
class Inputs:
    """It says where the workers find the files that the attributes name."""

    job: Job  # with the paths of the workers
    shipped: shipping.Files
    in_buckets: list[str]
    mounted: list[str]


@dataclasses.dataclass(frozen=True)
class Bundle:
    path: Path
    python: str
    environment: str  # changes with what is to be installed


def mount_of(path: str, mounts: Sequence[str]) -> str | None:
    below = PurePosixPath(os.path.normpath(path)).is_relative_to
    return max(filter(below, mounts), key=len, default=None)


def require_shared(job_dir: str, mounts: Sequence[str]) -> None:
    if not (re.match(r"gs://[^/]+/[^/]", job_dir) or mount_of(job_dir, mounts)):
        raise InputError(
            f"The job folder {job_dir} is not one that the workers share, and each writes a part "
            "of every checkpoint. Use gs://BUCKET/FOLDER, or name a file system that all of them "
            "mount with --mount."
        )


def variables_on_a_tpu(job: Job) -> dict[str, str]:
    # Flags that `compile` saw must also hold for the run.
    libtpu = libtpu_variables({**os.environ, **job.variables})
    return {"JAX_PLATFORMS": "tpu,cpu", "PYTHONUNBUFFERED": "1", **job.variables, **libtpu}


def package_files() -> shipping.Files:
    return dict(shipping.files_in(PACKAGE, "paxml_exps"))


def _beside(tokenizer: Path, there: str) -> shipping.Files:
    """Finds the files that say which tokens go round a document. Batches differ without them."""
    names = (*inputs.TOKENIZER_SETTINGS, manifest.MANIFEST, kept_tokenizer.NOTE)
    files = map(tokenizer.with_name, names)
    return {f"{there.rpartition('/')[0]}/{file.name}": file for file in files if file.is_file()}


def _shippable(job: Job, name: str, value: str) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(value)))
    if name not in _SHIPPED or not path.exists():
        raise InputError(f"{name} is {value}, which the workers do not have. {_ELSEWHERE}")
    if path.is_dir() != (name == "DATA"):
        kind = "its whole folder" if name == "DATA" else "a file"
        raise InputError(f"{name} is {value}. To ship it to the workers, name {kind}.")
    tokenizer = inputs.chosen_inputs(job.spec.values, job.spec.overrides).tokenizer
    if name == "DATA" and tokenizer == inputs.MLPERF:  # which is looked for above the data
        raise InputError(f"To ship {value} to the workers, also name its --tokenizer.")
    return path


def place_inputs(job: Job, mounts: Sequence[str]) -> Inputs:
    """Small data and tokenizers travel with the code. Other local paths are refused."""
    shipped: shipping.Files = {}
    paths, in_buckets, mounted = dict[str, object](), [], []
    corpora = inputs.corpora_in(job.spec.attributes["DATA"]) if job.spec.is_mixture else {}
    for name, value in job.named_paths():
        if inputs.is_on_the_hub(value):
            continue
        if value.startswith("gs://"):
            in_buckets.append(value)
        elif mount_of(value, mounts):
            mounted.append(value)
        else:
            path = _shippable(job, name, value)
            paths[name] = there = f"{_OWN}/{name.lower()}/{path.name}"
            if name == "DATA" and corpora:  # which keep their names
                there = f"{_OWN}/data/{list(corpora.values()).index(value)}/{path.name}"
                paths[name] = corpora = {k: there if v == value else v for k, v in corpora.items()}
            files = shipping.files_in(path, there)
            shipped |= shipping.require_small(files, _MOST_MIB, _ELSEWHERE)
            shipped |= _beside(path, there) if name == "TOKENIZER" else {}
    return Inputs(job.with_paths(paths), shipped, in_buckets, mounted)


def _requirements(job: Job, packages: Sequence[str]) -> str:
    try:
        declared = importlib.metadata.requires("paxml_exps") or []
    except importlib.metadata.PackageNotFoundError:
        raise InputError(
            "paxml_exps is not installed. Run `pip install .` in its folder."
        ) from None
    lines = [line for line in declared if "extra ==" not in line]
    extras = {"WANDB_PROJECT": "wandb", "MLPERF_SUBMITTER": "mlperf-logging"}
    lines += ["jax[tpu]", *(extras[name] for name in extras if job.spec.attributes.get(name))]
    return "".join(f"{line}\n" for line in (*lines, *packages))


def _constraints(python: str) -> bytes:
    """Returns the lock files, if this is a checkout."""
    folder = PACKAGE.parent / "requirements"
    locks = (folder / f"python{python}.txt", folder / f"libtpu-python{python}.txt")
    return b"".join(lock.read_bytes() for lock in locks if lock.is_file())


def build(placed: Inputs, users: shipping.Files, packages: Sequence[str]) -> Bundle:
    """Writes it to the cache, where a printed script finds it later."""
    here = support.python_version()
    python = "{}.{}".format(*(here if here in support.PORTED_PYTHONS else _USUAL_PYTHON))
    requirements, constraints = _requirements(placed.job, packages).encode(), _constraints(python)
    content = shipping.archive(
        {
            **shipping.require_small(users.items(), _MOST_MIB, _ELSEWHERE),
            **package_files(),
            **placed.shipped,
            f"{_OWN}/requirements.txt": requirements,
            f"{_OWN}/constraints.txt": constraints,
        }
    )
    cache.cache_dir("launch").chmod(0o700)  # it holds the user's code and data
    path = cache.write("launch", f"{hashlib.sha256(content).hexdigest()[:16]}.tar.gz", content)
    installed = hashlib.sha256(python.encode() + requirements + constraints).hexdigest()[:12]
    return Bundle(path, python, installed)
