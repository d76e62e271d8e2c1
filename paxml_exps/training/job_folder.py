"""The files that we add to Pax's job folder: run.json and metrics.jsonl."""

import contextlib
import dataclasses
import datetime
import itertools
import json
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath

import paxml_exps
from paxml_exps import storage
from paxml_exps.catalog.spec import Spec
from paxml_exps.errors import InputError
from paxml_exps.stack.state import versions
from paxml_exps.storage.lock import LEASE_FILE
from paxml_exps.storage.mirror import Mirror
from paxml_exps.training.metrics_file import METRICS_FILE, MetricsFile, damaged, rows_in
from paxml_exps.training.trackers import HellaSwag, RunState, Summary, Tracker, Validation

FORMAT_VERSION = 2
RUN_FILE = "run.json"
LOG_FILE = "train.log"
SAVED_STEP = "saved_step"  # in run.json
_FIRST_FILES = (RUN_FILE, LOG_FILE, "experiment_cls_vars.txt", "model_params.txt")
_SECONDS_BETWEEN_SAVES = 5
_MOST_NOTICES = 1000


def read_metrics(folder: storage.Address) -> list[dict[str, Any]]:
    """The rows of metrics.jsonl, without a last line that a crash cut short."""
    return list(rows_in(folder))


def read_record(folder: storage.Address) -> dict[str, Any]:
    """The contents of run.json; nothing for a new folder, or one of stock Pax."""
    path = storage.at(folder) / RUN_FILE
    if (text := path.read_if_present()) is None:
        return {}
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
        raise damaged(path, "it is not the record of a run")
    return record


def changed_attributes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Both values of each. An attribute that only one release knows has not changed."""
    return {k: [before[k], now[k]] for k in now if k in before and before[k] != now[k]}


def has_run_files(folder: storage.Address) -> bool:
    names = storage.at(folder).children()
    return any(name in _FIRST_FILES or name.startswith("train.host") for name in names)


def holds_run(folder: storage.Address) -> bool:
    """False for an empty folder. Raises InputError for one that holds something else."""
    if all(name == LEASE_FILE or name[0] == "." for name in storage.at(folder).children()):
        return False
    if not has_run_files(folder):
        raise InputError(
            f"{folder} holds files but no run, so --fresh leaves it. Use a new folder."
        )
    return True


def move_aside(folder: storage.Address) -> epath.Path | None:
    """Moves an earlier run to the first free NAME.old-N, and returns that."""
    folder = storage.at(folder)
    if not holds_run(folder):
        return None
    if folder == folder.parent:
        raise InputError(f"--fresh has no place beside {folder}. Use a folder inside it.")
    places = (folder.parent / f"{folder.name}.old-{number}" for number in itertools.count(1))
    folder.move_to(aside := next(p for p in places if not p.exists()), leaving=[LEASE_FILE])
    return epath.Path(str(aside))


def mirror_of(folder: storage.Address, require_held: Callable[[], None] = lambda: None) -> Mirror:
    """Where Pax and we write a job folder's small files."""
    return Mirror(
        folder, continued=["*tfevents*"], growing=[METRICS_FILE], before_sending=require_held
    )


class JobFolder(Tracker):
    """Keeps run.json and metrics.jsonl current. One host writes them.

    Once training has started, a write that fails is tried again later and stops nothing.
    """

    def __init__(
        self,
        folder: storage.Address,
        spec: Spec,
        facts: Mapping[str, Any] | None = None,
        mirror: Mirror | None = None,
    ) -> None:
        self._folder, self._shared_mirror = storage.at(folder), mirror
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
        self.unsent_before: Mapping[str, Any] | None = None  # from the checkpoint that it resumes

    def _save(self, state: RunState, step: int) -> None:
        record = {"format_version": FORMAT_VERSION, "state": state.value, "step": step}
        text = json.dumps(record | self._facts, indent=2) + "\n"
        self._saved_at = time.monotonic()
        storage.at(self._mirror.path / RUN_FILE).write(text.encode())

    def _save_running(self, step: int) -> None:
        with contextlib.suppress(storage.StorageError):
            self._save(RunState.RUNNING, step)

    def _append(self, row: dict[str, Any]) -> None:
        self._metrics.add(row)
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._save_running(row["step"])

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
        self._add_start(step, total)
        self._mirror = self._shared_mirror or mirror_of(self._folder)
        self._metrics = MetricsFile(self._mirror)
        # Steps after the restored checkpoint are about to be run, and written, again. So is the
        # validation of the initial weights.
        first_steps = [0, *(start["step"] for start in self._facts["starts"][:1])]
        is_first = step < total and step in first_steps
        self._metrics.go_back_to(step - is_first, self.unsent_before)
        self._save(RunState.RUNNING, step)
        self._mirror.hurry()

    def unsent_metrics(self) -> dict[str, Any] | None:
        return self._metrics.unsent()

    def has_checkpoint(self, step: int | None) -> None:
        """None says that the first one is on its way, so a kill leaves nothing to go on from."""
        self._facts[SAVED_STEP] = step

    def notice(self, step: int, text: str) -> None:
        notices = [*self._facts["notices"], {"step": step, "text": text}]
        self._facts["notices"] = notices[-_MOST_NOTICES:]
        self._save_running(step)

    def summary(self, summary: Summary) -> None:
        self._append(dataclasses.asdict(summary))

    def validation(self, validation: Validation) -> None:
        self._append(dataclasses.asdict(validation))

    def hellaswag(self, score: HellaSwag) -> None:
        self._append(score.row())

    def finish(self, state: RunState, step: int) -> None:
        self._metrics.add(None)
        try:
            self._save(state, step)
        finally:
            if self._mirror is not self._shared_mirror:
                self._mirror.close()
