"""What is asked of lm-evaluation-harness, and its results in a plain form. It imports neither."""

import dataclasses
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

from paxml_exps.errors import InputError

_NO_FILTER, _STDERR = "none", "_stderr"


def is_file(task: str) -> bool:
    return task.endswith((".yaml", ".yml"))


@dataclasses.dataclass(frozen=True)
class TaskChoice:
    tasks: Sequence[str]
    items: int | None = None
    fewshot: int | None = None
    include_path: str | None = None
    chat: bool = False  # whether requests go through the run's chat template

    def __post_init__(self) -> None:
        if not self.tasks or not all(self.tasks):
            raise InputError("Name each task, as in --tasks piqa,arc_easy.")
        for name, least in (("items", 1), ("fewshot", 0)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= least):
                raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
        kinds = {task: "file" for task in self.tasks if is_file(task)}
        kinds |= {} if self.include_path is None else {self.include_path: "folder"}
        for path, kind in kinds.items():
            if "://" in path:
                raise InputError(f"The harness reads only local tasks. Copy {path} to this disk.")
            if not (os.path.isfile(path) if kind == "file" else os.path.isdir(path)):
                raise InputError(f"There is no {kind} {path}. Check the path.")


@dataclasses.dataclass(frozen=True)
class TaskScore:
    """A metric that went through a filter is named as the harness names it: `metric,filter`."""

    metrics: dict[str, float | None]  # None where it is not finite
    stderr: dict[str, float | None]  # of those metrics that have one
    items: int | None
    fewshot: int | None


def read(results: Mapping[str, Any]) -> dict[str, TaskScore]:
    """Takes the scores out of what the harness's `simple_evaluate` returns."""
    scores = {}
    for task, found in results["results"].items():
        metrics, stderr = dict[str, float | None](), dict[str, float | None]()
        for key, value in found.items():
            metric, _, filter_ = key.partition(",")
            if filter_ and isinstance(value, numbers.Real):
                name = metric.removesuffix(_STDERR) + f",{filter_}" * (filter_ != _NO_FILTER)
                figures = stderr if metric.endswith(_STDERR) else metrics
                figures[name] = float(value) if math.isfinite(value) else None
        items = results["n-samples"].get(task, {}).get("effective")
        scores[task] = TaskScore(metrics, stderr, items, results["n-shot"].get(task))
    return scores
