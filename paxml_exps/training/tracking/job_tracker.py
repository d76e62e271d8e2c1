"""Writing run.json and metrics.jsonl while a run goes on."""

import contextlib
import dataclasses
import datetime
import json
import math
import socket
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from paxml_exps import secrecy, storage, version
from paxml_exps.catalog.spec import Spec
from paxml_exps.formats.checkpoint_files import Unsent
from paxml_exps.formats.job_folder import (
    FORMAT_VERSION,
    RUN_FILE,
    SAVED_STEP,
    mirror_of,
    read_record,
)
from paxml_exps.formats.metrics_file import MetricsFile
from paxml_exps.formats.record import Makeup, RunRecord, Start
from paxml_exps.formats.spikes import Spike, SpikeKind, newest
from paxml_exps.provenance import makeup
from paxml_exps.provenance.comparison import changed_attributes, differences
from paxml_exps.stack.state import versions
from paxml_exps.storage.mirror import Mirror
from paxml_exps.training.tracking import clock
from paxml_exps.training.tracking.trackers import RunState, Scores, Summary, Tracker, Validation

_SECONDS_BETWEEN_SAVES = 5
_SECONDS_BETWEEN_SIGNS_OF_LIFE = 30  # where rows are further apart
_MOST_NOTICES = 1000


class JobFolder(Tracker):
    """Keeps run.json and metrics.jsonl current. One host writes them.

    A resumed run keeps its earlier record until it has a result, so that a start which trains
    nothing changes nothing. Once training has started, a write that fails is tried again later and
    stops nothing.
    """

    def __init__(
        self,
        folder: storage.Address,
        spec: Spec,
        facts: Mapping[str, object] | None = None,
        mirror: Mirror | None = None,
    ) -> None:
        self._folder, self._spec, self._shared_mirror = storage.at(folder), spec, mirror
        self._facts: dict[str, object] = {
            "format_version": FORMAT_VERSION,
            **makeup.of_spec(spec).to_json(),
            "history": [],
            **(facts or {}),
            "versions": {"paxml_exps": version.VERSION, **versions()},
        }
        self._written = self._facts  # the earlier record, until this start has a result
        self._diary: dict[str, Any] = {"starts": [], "notices": []}
        self._changed: dict[str, list[object]] = {}
        self._is_idle = False  # the run had ended, and this start has nothing to add
        self._saved_at, self._recorded_step = 0.0, 0
        self._clock = clock.StartClock()
        self._this_start: dict[str, object] = {}  # its entry in `starts`
        self.unsent_before: Unsent | None = None  # from the checkpoint that it resumes
        self.spikes: list[Spike] = []  # at first, those that came before this start

    def _save(self, state: RunState, step: int) -> None:
        if self._is_idle:
            return
        self._this_start["seconds"] = self._clock.seconds()
        record = {"state": state.value, "step": step}
        diary = self._diary | {"spikes": msgspec.to_builtins(self.spikes)}
        text = json.dumps(record | self._written | diary | record, indent=2) + "\n"
        self._saved_at, self._recorded_step = time.monotonic(), step
        storage.at(self._mirror.path / RUN_FILE).write(text.encode())

    def _save_running(self, step: int) -> None:
        with contextlib.suppress(storage.StorageError):
            self._save(RunState.RUNNING, step)

    def _has_result(self) -> None:
        if self._written is not self._facts:
            self._written, self._this_start["changed"] = self._facts, self._changed
            self._save_running(self._recorded_step)

    def _append(self, step: int, row: dict[str, object]) -> None:
        self._has_result()
        self._metrics.add(row)
        self._recorded_step = step
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._save_running(step)

    def _go_on_with(self, earlier: dict[str, object], step: int, total: int) -> None:
        before, now = RunRecord.of(earlier), msgspec.convert(self._facts, Makeup)
        found = differences(before, now, self._spec)
        self._changed = changed_attributes(before.attributes, now.attributes)
        self._changed |= {each.subject: [each.there, each.here] for each in found}
        # Steps after the checkpoint are taken again, so no earlier period has them any more.
        history = before.up_to(step)
        if history and not differences(history[-1].made_of, now, self._spec):
            history.pop()
        self._facts["history"] = msgspec.to_builtins(history)
        self._diary |= {key: earlier.get(key, []) for key in ("starts", "notices")}
        has_ended = before.state in (RunState.FINISHED, RunState.TARGET_REACHED)
        self._written, self._is_idle = earlier, has_ended and total <= step == before.step

    def _add_start(self, step: int, total: int) -> None:
        earlier = read_record(self._folder)
        if earlier and earlier.get("run_id") == self._facts.get("run_id"):
            self._go_on_with(earlier, step, total)
        else:
            earlier = {}
        if step < total or not earlier:
            now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
            after = earlier and {"state": earlier["state"], "step": earlier["step"]}
            start = {"time": now, "step": step, "after": after or None, "changed": {}}
            start |= {"host": socket.gethostname(), "steps": total, "reached": step, "loss": None}
            self._diary["starts"].append(start)
            self._this_start = start

    def start(self, step: int, total: int) -> None:
        self._add_start(step, total)
        self._mirror = self._shared_mirror or mirror_of(self._folder)
        self._metrics = MetricsFile(self._mirror)
        self._go_on_from(step, trains=step < total)

    def _go_on_from(self, step: int, *, trains: bool) -> None:
        # Steps after the restored checkpoint are about to be run, and written, again. So is the
        # validation of the initial weights.
        first_steps = [0, *(start["step"] for start in self._diary["starts"][:1])]
        self._metrics.go_back_to(step - (trains and step in first_steps), self.unsent_before)
        self._save(RunState.RUNNING, step)
        self._mirror.hurry()

    def spike(self, spike: Spike) -> None:
        self.spikes = newest([*self.spikes, spike])

    def went_back(self, step: int) -> None:
        self.spikes = [s for s in self.spikes if s.kind is SpikeKind.ROLLBACK or s.step <= step]
        start = msgspec.convert(self._this_start, Start)
        abandoned = start.abandoned + start.reached - step
        self._this_start.update(reached=step, loss=None, abandoned=abandoned)
        self._go_on_from(step, trains=True)

    def step(self, step: int, loss: float, tokens_per_second: float) -> None:
        self._clock.stepped()
        self._has_result()
        self._this_start.update(reached=step, loss=loss if math.isfinite(loss) else None)
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SIGNS_OF_LIFE:
            self._save_running(self._recorded_step)

    def stood_still_to_save(self, seconds: float) -> None:
        self._clock.saved(seconds)

    def unsent_metrics(self) -> Unsent | None:
        return self._metrics.unsent()

    def has_checkpoint(self, step: int | None) -> None:
        """Records the newest checkpoint's step, or None while the first one is on its way."""
        self._diary[SAVED_STEP] = step

    def notice(self, step: int, text: str) -> None:
        notices = [*self._diary["notices"], {"step": step, "text": secrecy.scrubbed(text)}]
        self._diary["notices"] = notices[-_MOST_NOTICES:]
        self._save_running(step)

    def summary(self, summary: Summary) -> None:
        self._append(summary.step, summary.row())

    def validation(self, validation: Validation) -> None:
        self._append(validation.step, dataclasses.asdict(validation))

    def evaluated(self, scores: Scores) -> None:
        self._append(scores.step, scores.row())

    def finish(self, state: RunState, step: int) -> None:
        self._metrics.add(None)
        try:
            self._save(state, step)
        finally:
            clock.begin()  # for the next run in this process
            if self._mirror is not self._shared_mirror:
                self._mirror.close()
