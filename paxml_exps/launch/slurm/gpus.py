"""Whether sbatch's options give every task the GPU that JAX picks, by its number on the node."""

import re
from collections.abc import Iterable, Iterator

from paxml_exps.catalog.terms.finding import Finding, error, warning

_ADVICE = "Leave it out, or choose the type of GPU with --sbatch=--gres=gpu:TYPE:{tasks}."


def _count(entry: str) -> int:
    """Reads N from `[gpu:][TYPE:]N`. Without N, it is 1."""
    last = entry.rpartition(":")[2]
    return int(last) if re.fullmatch(r"[0-9]+", last) else 1


def requests(options: Iterable[str]) -> dict[str, int]:
    """Returns the options that ask for a number of GPUs, each with its number."""
    found = {}
    for name, value in dict(option.partition("=")[::2] for option in options).items():
        entries = value.split(",")
        if name == "--gres":
            entries = [entry for entry in entries if re.match(r"(gres[:/])?gpu(:|$)", entry)]
        if entries and name in ("--gres", "--gpus", "--gpus-per-node"):
            found[f"{name}={value}"] = sum(map(_count, entries))
    return found


def _binds(option: str) -> bool:
    """Such a task sees only some of its node's GPUs, and numbers them from 0."""
    name, _, value = option.partition("=")
    if name in ("--gpu-bind", "--tres-bind") and value.endswith("none"):
        return False
    if name in ("--tres-per-task", "--tres-bind"):
        return "gpu" in value
    return name in ("--gpus-per-task", "--ntasks-per-gpu", "--gpu-bind")


def findings(options: tuple[str, ...], *, nodes: int, tasks: int) -> Iterator[Finding]:
    """`tasks` of each node need a GPU."""
    advice = _ADVICE.format(tasks=tasks)
    for option in options if tasks else ():
        if _binds(option):
            yield error(
                None,
                f"With {option}, a task does not see all the GPUs of its node, and JAX would pick "
                f"one that is hidden. {advice}",
            )
        elif option.startswith("--gpus-per-socket"):
            yield error(None, f"{option} does not say how many GPUs a node gets. {advice}")
    for option, count in requests(options).items():
        is_total = option.startswith("--gpus=")
        needed, where = (tasks * nodes, "in all") if is_total else (tasks, "a node")
        said = f"{option} asks for {count} GPU(s) {where}, and the job uses {needed}"
        if count < needed:
            yield error(
                None,
                f"{said}: one for each task. Ask for {needed}, or say with --gpus-per-node how "
                "many a node has.",
            )
        elif count > needed:
            yield warning(None, f"{said}. The others stay idle.")
        elif is_total and nodes > 1 and tasks > 1:
            yield warning(None, f"Slurm may spread {option} unevenly over the nodes. {advice}")
