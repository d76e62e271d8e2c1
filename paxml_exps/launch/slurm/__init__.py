"""An sbatch script that checkpoints before the time limit, and requeues itself."""

import base64
import dataclasses
import hashlib
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from paxml_exps.catalog.terms.finding import Finding, divisors_near, either, error, warning
from paxml_exps.errors import InputError
from paxml_exps.launch import processes, shell, shipping
from paxml_exps.launch.job import Job
from paxml_exps.launch.slurm import copies
from paxml_exps.launch.slurm import gpus as slurm_gpus
from paxml_exps.storage import mounts

_MIB_IN_A_SCRIPT = 2  # Slurm takes scripts of up to 4 MiB, and base64 adds a third
_EARLY_SECONDS = 60  # Slurm may send the signal this much before it is due
_OF_ONE_NODE = ("/tmp", "/var/tmp", "/dev/shm")
# The options that the script depends on, and the flag to use for each.
_OURS = {
    "--time": "--time",
    "--nodes": "--nodes",
    "--ntasks": "--nodes",
    "--ntasks-per-node": "--gpus-per-node",
    "--signal": "--grace",
    "--no-requeue": "--requeues 0",
}


@dataclasses.dataclass(frozen=True)
class Allocation:
    time: str
    grace: int
    requeues: int
    gpus_per_node: int  # 0: one task a node, on virtual CPU devices
    nodes: int | None
    cpus_per_task: int
    options: tuple[str, ...]  # more of sbatch's, as --name=value
    setup: tuple[str, ...]  # shell commands


def seconds_in(time: str) -> int:
    """Reads a time limit as sbatch does."""
    match = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", time)
    if not match:
        raise InputError(
            f"--time takes minutes, HH:MM:SS or DAYS-HH:MM:SS, such as 4:00:00, not {time!r}."
        )
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(n * unit for n, unit in zip(parts, units, strict=False))


def _directive(option: str) -> shell.Code:
    """sbatch reads these lines itself, with its own quoting and no expansion."""
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"--[a-z][a-z-]*", name) or not option.isprintable():
        raise InputError(
            f"An sbatch option is --name or --name=value, on one line, not {option!r}. "
            "For example: --sbatch=--mem=0"
        )
    if not re.fullmatch(r"[\w%+=:,./@-]*", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return shell.Code(name + equals + value)


def count_nodes(job: Job, asked: Allocation) -> int:
    mesh, gpus = job.figures.mesh, asked.gpus_per_node
    if asked.nodes or not (mesh and gpus):
        return asked.nodes or 1
    if mesh.devices > gpus and mesh.devices % gpus:
        raise InputError(
            f"The {mesh.devices} devices of the mesh do not fill nodes of {gpus} GPUs. "
            f"Use --gpus-per-node {either(divisors_near(gpus, mesh.devices))}."
        )
    return math.ceil(mesh.devices / gpus)


def _tasks_per_node(job: Job, asked: Allocation) -> int:
    """A mesh smaller than a node takes only the GPUs that it needs."""
    mesh, nodes = job.figures.mesh, count_nodes(job, asked)
    needed = math.ceil(mesh.devices / nodes) if mesh else asked.gpus_per_node
    return max(1, min(asked.gpus_per_node, needed))


def findings(job: Job, asked: Allocation) -> Iterator[Finding]:
    mesh, nodes = job.figures.mesh, count_nodes(job, asked)
    if any(Path(job.job_dir).is_relative_to(folder) for folder in _OF_ONE_NODE):
        yield (error if nodes > 1 else warning)(
            "JOB_DIR",
            f"Each node has its own {job.job_dir}, so no other would find the checkpoints. "
            "Use a job folder on a file system that all nodes share.",
        )
    if asked.gpus_per_node and mesh and (slices := math.prod(mesh.dcn)) not in (1, nodes):
        yield (error if nodes % slices else warning)(
            "DCN_MESH_SHAPE",
            f"DCN_MESH_SHAPE has {slices} slices, and JAX takes each node, or each NVLink domain "
            f"of several nodes, for one. There are {nodes} node(s). Move factors between "
            "ICI_MESH_SHAPE and DCN_MESH_SHAPE.",
        )
    if seconds_in(asked.time) <= asked.grace + _EARLY_SECONDS:
        yield error(
            None,
            f"--time {asked.time} leaves no time to train: the run is stopped up to "
            f"{asked.grace + _EARLY_SECONDS} s before it. Raise --time, or lower --grace.",
        )
    for name in (option.partition("=")[0] for option in asked.options):
        if name in _OURS:
            yield error(None, f"The script sets sbatch's {name} itself. Use {_OURS[name]}.")
    tasks = _tasks_per_node(job, asked) if asked.gpus_per_node else 0
    yield from slurm_gpus.findings(asked.options, nodes=nodes, tasks=tasks)


def require_writable(job: Job) -> None:
    """Slurm ends a job in silence if it cannot open its output."""
    for folder in (Path.cwd(), *([] if job.in_bucket else [Path(job.job_dir)])):
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(
                f"Cannot write in {nearest}. The job needs to, both in its job folder and in the "
                "current one, which gets its output."
            )


def script(job: Job, asked: Allocation, files: shipping.Files, packages: copies.Packages) -> str:
    mounts.refuse_gcsfuse(job.job_dir)
    nodes, tasks, gpus = count_nodes(job, asked), _tasks_per_node(job, asked), asked.gpus_per_node
    each = processes.devices_each(job, nodes * tasks, most=1 if gpus else None)
    advice = "The batch script holds them. Read larger files by their full paths."
    files = shipping.require_small(files.items(), _MIB_IN_A_SCRIPT, advice)
    code = copies.archive(job, files)
    has_gres = bool(slurm_gpus.requests(asked.options))
    options = [
        f"--job-name={job.spec.name}",
        f"--nodes={nodes}",
        f"--ntasks-per-node={tasks}",
        *([f"--gpus-per-node={tasks}"] if gpus and not has_gres else []),
        f"--cpus-per-task={asked.cpus_per_task}",
        f"--time={asked.time}",
        f"--signal=B:USR1@{asked.grace}",
        *("--requeue", "--open-mode=append", "--output=%x-%j.out", "--export=ALL"),
        *asked.options,
    ]
    snapshots = os.path.abspath(shipping.SLURM_COPIES) if job.in_bucket else f"{job.job_dir}/code"
    return shell.render(
        "slurm",
        refusals=job.refusals,
        directives=[_directive(option) for option in options],
        folder=os.getcwd(),
        setup=[shell.Code(command) for command in asked.setup],
        python=sys.executable,
        arguments=job.arguments,
        variables=shell.assignments(
            {"JAX_PLATFORMS": "cuda,cpu" if gpus else "cpu", **job.variables}
        ),
        inherited=job.private_variables,
        virtual_devices=0 if gpus else each,
        nodes=nodes,
        hosts=nodes * tasks,
        requeues=asked.requeues,
        copy_packages=shell.Code(packages.copying.strip()),
        snapshot=f"{snapshots}/{hashlib.sha256(code).hexdigest()[:12]}",
        code=shell.Code(base64.encodebytes(code).decode().strip() if files else ""),
    )
