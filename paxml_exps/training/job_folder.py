"""The files that we add to Pax's job folder: run.json and metrics.jsonl."""

import dataclasses
import json
import math
import time
from typing import Any

from etils import epath

import paxml_exps
from paxml_exps.catalog.spec import Spec
from paxml_exps.errors import InputError
from paxml_exps.stack.state import versions
from paxml_exps.training.trackers import RunState, Summary, Tracker, Validation

FORMAT_VERSION = 1
RUN_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
LOG_FILE = "train.log"
_SECONDS_BETWEEN_SAVES = 5  # a bucket takes about one write a second to an object


def _replace(path: epath.Path, text: str) -> None:
    partial = path.parent / f"{path.name}.partial"
    partial.write_text(text)
    partial.replace(path)


def _line(row: dict[str, Any]) -> str:
    """JSON has no NaN, so a figure that is not finite is null."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(finite) + "\n"


def read_metrics(folder: epath.PathLike) -> list[dict[str, Any]]:
    """The rows of metrics.jsonl, without a last line that a crash cut short."""
    path = epath.Path(folder) / METRICS_FILE
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as problem:
        raise InputError(f"{path} is damaged ({problem}). Mend it, or move it away.") from None


def move_aside(folder: epath.Path) -> epath.Path | None:
    """Renames an earlier run to the first free NAME.old-N, and returns that."""
    if not folder.exists() or not list(folder.iterdir()):
        return None
    if not any((folder / name).exists() for name in (RUN_FILE, LOG_FILE, "model_params.txt")):
        raise InputError(
            f"{folder} holds files but no run, so --fresh leaves it. Use a new folder."
        )
    number = 1
    while (aside := folder.parent / f"{folder.name}.old-{number}").exists():
        number += 1
    folder.rename(aside)
    return aside


class JobFolder(Tracker):
    """Keeps run.json and metrics.jsonl current. One host writes them."""

    def __init__(self, folder: epath.PathLike, spec: Spec) -> None:
        self._folder = epath.Path(folder)
        self._facts = {
            "experiment": spec.path,
            "attributes": spec.attributes,
            "versions": {"paxml_exps": paxml_exps.__version__, **versions()},
        }
        self._saved_at = 0.0

    def _save(self, state: RunState, step: int) -> None:
        record = {"format_version": FORMAT_VERSION, "state": state.value, "step": step}
        _replace(self._folder / RUN_FILE, json.dumps(record | self._facts, indent=2) + "\n")
        self._saved_at = time.monotonic()

    def _append(self, row: Summary | Validation) -> None:
        with (self._folder / METRICS_FILE).open("a") as file:
            file.write(_line(dataclasses.asdict(row)))
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._save(RunState.RUNNING, row.step)

    def start(self, step: int, total: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        # Steps after the restored checkpoint are about to be run, and written, again.
        kept = [row for row in read_metrics(self._folder) if step and row["step"] <= step]
        _replace(self._folder / METRICS_FILE, "".join(map(_line, kept)))
        self._save(RunState.RUNNING, step)

    def summary(self, summary: Summary) -> None:
        self._append(summary)

    def validation(self, validation: Validation) -> None:
        self._append(validation)

    def finish(self, state: RunState, step: int) -> None:
        self._save(state, step)
