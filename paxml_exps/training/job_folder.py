"""The files that we add to Pax's job folder: run.json and metrics.jsonl."""

import dataclasses
import datetime
import json
import math
import os
import time
from collections.abc import Mapping
from typing import Any

from etils import epath

import paxml_exps
from paxml_exps.catalog.spec import Spec
from paxml_exps.errors import InputError
from paxml_exps.stack.state import versions
from paxml_exps.storage.lock import LEASE_FILE
from paxml_exps.training.trackers import HellaSwag, RunState, Summary, Tracker, Validation

FORMAT_VERSION = 1
RUN_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
LOG_FILE = "train.log"
_SECONDS_BETWEEN_SAVES = 5  # a bucket takes about one write a second to an object
_MOST_NOTICES = 1000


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


def _damaged(path: epath.Path, why: object) -> InputError:
    return InputError(f"{path} is damaged ({why}). Mend it, or move it away.")


def _read(path: epath.Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig") if path.exists() else ""
    except (OSError, UnicodeError) as problem:
        raise _damaged(path, problem) from None


def read_metrics(folder: epath.PathLike) -> list[dict[str, Any]]:
    """The rows of metrics.jsonl, without a last line that a crash cut short."""
    path, rows = epath.Path(folder) / METRICS_FILE, []
    lines = _read(path).split("\n")
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
        elif line.strip() and number < len(lines):
            raise _damaged(path, f"line {number} is not a row with a step")
    return rows


def read_record(folder: epath.PathLike) -> dict[str, Any]:
    """The contents of run.json; nothing for a new folder, or one of stock Pax."""
    path = epath.Path(folder) / RUN_FILE
    if not path.exists():
        return {}
    text = _read(path)
    try:
        record = json.loads(text)
        is_newer = record["format_version"] > FORMAT_VERSION
        is_whole = is_newer or {"state", "step", "experiment", "attributes"} <= set(record)
    except (ValueError, KeyError, TypeError):
        is_newer = is_whole = False
    if is_newer:
        raise InputError(
            f"{path} has format {record['format_version']}, and this paxml_exps reads up to "
            f"{FORMAT_VERSION}. Upgrade it."
        )
    if not is_whole:
        raise _damaged(path, "it is not the record of a run")
    return record


def changed_attributes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Both values of each. An attribute that only one release knows has not changed."""
    return {k: [before[k], now[k]] for k in now if k in before and before[k] != now[k]}


def has_run_files(folder: epath.Path) -> bool:
    return any((folder / name).exists() for name in (RUN_FILE, LOG_FILE, "model_params.txt"))


def holds_run(folder: epath.Path) -> bool:
    """False for an empty folder. Raises InputError for one that holds something else."""
    if not folder.exists() or {path.name for path in folder.iterdir()} <= {LEASE_FILE}:
        return False
    if not has_run_files(folder):
        raise InputError(
            f"{folder} holds files but no run, so --fresh leaves it. Use a new folder."
        )
    return True


def move_aside(folder: epath.Path) -> epath.Path | None:
    """Renames an earlier run to the first free NAME.old-N, and returns that."""
    if not holds_run(folder):
        return None
    number = 1
    while (aside := folder.parent / f"{folder.name}.old-{number}").exists():
        number += 1
    folder.rename(aside)
    return aside


class JobFolder(Tracker):
    """Keeps run.json and metrics.jsonl current. One host writes them."""

    def __init__(
        self, folder: epath.PathLike, spec: Spec, facts: Mapping[str, Any] | None = None
    ) -> None:
        self._folder = epath.Path(folder)
        self._facts: dict[str, Any] = {
            "experiment": spec.path,
            **(facts or {}),
            "starts": [],
            "notices": [],
            "working_directory": os.getcwd(),
            "attributes": spec.attributes,
            "versions": {"paxml_exps": paxml_exps.__version__, **versions()},
        }
        self._saved_at = 0.0

    def _save(self, state: RunState, step: int) -> None:
        record = {"format_version": FORMAT_VERSION, "state": state.value, "step": step}
        _replace(self._folder / RUN_FILE, json.dumps(record | self._facts, indent=2) + "\n")
        self._saved_at = time.monotonic()

    def _append(self, row: dict[str, Any]) -> None:
        with (self._folder / METRICS_FILE).open("a") as file:
            file.write(_line(row))
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._save(RunState.RUNNING, row["step"])

    def _add_start(self, step: int, total: int) -> None:
        facts, earlier = self._facts, read_record(self._folder)
        if earlier.get("run_id") != facts.get("run_id"):
            earlier = {}
        facts.update(starts=earlier.get("starts", []), notices=earlier.get("notices", []))
        changed = changed_attributes(earlier.get("attributes", {}), facts["attributes"])
        if step < total or changed or not earlier:
            now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
            after = earlier and {"state": earlier["state"], "step": earlier["step"]}
            start = {"time": now, "step": step, "after": after or None, "changed": changed}
            facts["starts"].append(start)

    def start(self, step: int, total: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._add_start(step, total)
        # Steps after the restored checkpoint are about to be run, and written, again. So is the
        # validation of the initial weights.
        first_steps = [0, *(start["step"] for start in self._facts["starts"][:1])]
        is_first = step < total and step in first_steps
        kept = [row for row in read_metrics(self._folder) if row["step"] <= step - is_first]
        _replace(self._folder / METRICS_FILE, "".join(map(_line, kept)))
        self._save(RunState.RUNNING, step)

    def notice(self, step: int, text: str) -> None:
        notices = [*self._facts["notices"], {"step": step, "text": text}]
        self._facts["notices"] = notices[-_MOST_NOTICES:]
        self._save(RunState.RUNNING, step)

    def summary(self, summary: Summary) -> None:
        self._append(dataclasses.asdict(summary))

    def validation(self, validation: Validation) -> None:
        self._append(dataclasses.asdict(validation))

    def hellaswag(self, score: HellaSwag) -> None:
        self._append(score.row())

    def finish(self, state: RunState, step: int) -> None:
        self._save(state, step)
