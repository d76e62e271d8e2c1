"""The checkpoints that a sweep's trials start from, which stay the same while a parent moves on."""

import contextlib
import dataclasses
import datetime
import hashlib
from collections.abc import Sequence

from paxml_exps import storage
from paxml_exps.catalog.attributes import SOURCES_OF_WEIGHTS
from paxml_exps.errors import InputError
from paxml_exps.formats import imported, job_folder
from paxml_exps.formats.checkpoint_files import CheckpointFiles, find_checkpoint, note_in
from paxml_exps.formats.pins import Pinned
from paxml_exps.formats.record import FirstWeights, RunRecord
from paxml_exps.lookup.entries import Entry
from paxml_exps.provenance import makeup
from paxml_exps.sweeps.record import SweepRecord


def _step_in_format_1(trial: RunRecord, name: str, parent: storage.Address) -> int | None:
    """A branch began at that step. Others took the checkpoint that was newest when they began."""
    began = trial.starts[0]
    if name == "BRANCH_FROM":
        return began.step
    then = datetime.datetime.fromisoformat(began.time).timestamp() + 1  # it is cut to seconds
    notes = {step: note_in(path) for step, path in CheckpointFiles(parent).steps().items()}
    return max((step for step, note in notes.items() if not note or note.time < then), default=None)


class Sources:
    def __init__(self, folder: storage.Location | None, earlier: SweepRecord | None) -> None:
        self._folder, self._earlier = folder, earlier
        self.recorded: list[FirstWeights] = list(earlier.sources) if earlier else []
        self._pinned: dict[str, Pinned] = {}

    def _begun(self) -> Sequence[RunRecord]:
        if not (self._folder and self._earlier and self._earlier.stated is None):
            return []
        found = (job_folder.read_typed(self._folder / t.folder) for t in self._earlier.trials)
        return [record for record in found if record and record.starts]

    def _step_of(self, name: str, given: str) -> int | None:
        """Returns the step that the earlier trials started from, if `given` names a whole run."""
        step, checkpoint = find_checkpoint(given)
        if checkpoint.name == storage.at(given).name:
            return step
        run_id = makeup.first_weights(given, step, checkpoint).run_id
        for known in self.recorded:
            is_whole_run = not storage.at(known.given).name.startswith("checkpoint_")
            if known.given == given or (run_id and is_whole_run and known.run_id == run_id):
                return known.step
        alike = (trial for trial in self._begun() if trial.attributes.get(name) == given)
        first = next(alike, None)
        return _step_in_format_1(first, name, checkpoint.parent.parent) if first else None

    def _pin(self, name: str, given: str) -> Pinned:
        step = self._step_of(name, given)
        try:
            pinned = Pinned(given, step)
        except InputError as problem:
            raise InputError(
                f"The sweep's trials start from step {step} of {given}. {problem} Start a new "
                "sweep, in another folder."
            ) from None
        found = makeup.first_weights(given, pinned.step, pinned.checkpoint)
        self.recorded += [found] * (found not in self.recorded)
        return pinned

    def fixed(self, entry: Entry) -> Entry:
        """Replaces the name of a run by the very checkpoint. An import never moves, so it stays."""
        attributes = entry.spec.attributes
        if not (name := next(filter(attributes.get, SOURCES_OF_WEIGHTS), None)):
            return entry
        if (given := attributes[name]) not in self._pinned:
            with contextlib.suppress(storage.StorageError):  # only the trials may be let in
                if storage.at(given).exists() and not imported.read(given):
                    self._pinned[given] = self._pin(name, given)
        if given not in self._pinned:
            return entry
        checkpoint = str(self._pinned[given].checkpoint)
        return dataclasses.replace(entry, overrides={**entry.overrides, name: checkpoint})

    def keep(self) -> None:
        """Pins them for good, since a sweep may be widened at any time."""
        holder = str(self._folder)
        for pinned in self._pinned.values():
            pinned.keep_for(holder, f"sweep-{hashlib.sha256(holder.encode()).hexdigest()[:12]}")
