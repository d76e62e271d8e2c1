"""What a branch takes over from its parent, beside the train state."""

import dataclasses
import logging
from typing import Any

from paxml_exps import storage
from paxml_exps.catalog import weights_meaning
from paxml_exps.catalog.attributes import SOURCES_OF_WEIGHTS
from paxml_exps.catalog.spec import Spec
from paxml_exps.storage import job_folder
from paxml_exps.storage.checkpoint_files import CheckpointFiles, CheckpointRecord, find_checkpoint

_log = logging.getLogger(__name__)


def announce_changes(spec: Spec) -> None:
    step, checkpoint = find_checkpoint(str(spec.values.BRANCH_FROM))
    before = weights_meaning.attributes_at(job_folder.read_record(checkpoint.parent.parent), step)
    changed = job_folder.changed_attributes(before, spec.attributes)
    if said := [
        f"{n} from {a} to {b}" for n, (a, b) in changed.items() if n not in SOURCES_OF_WEIGHTS
    ]:
        _log.warning("This branch changes %s.", ", ".join(said))


def place_of(
    parent: str, step: int, note: CheckpointRecord | None, batches: dict[str, Any]
) -> tuple[storage.Address, CheckpointRecord | None]:
    """The folder with the parent's place in a stream, and its note as it holds for the branch."""
    job_dir = find_checkpoint(parent, step)[1].parent.parent
    theirs = job_folder.read_record(job_dir).get("input", {})
    if note and theirs:
        if note.rows is None and note.stream.get("hosts", 0) is None and theirs["global_batch"]:
            rows = (note.batches + note.stream["skip"]) * theirs["global_batch"]
            note = dataclasses.replace(note, rows={note.stream["data"]: rows})  # of format 1
        counts = ("seq_len",) if note.rows else ("seq_len", "global_batch")
        if any(theirs[key] != batches[key] for key in counts):
            note = dataclasses.replace(note, stream={**note.stream, "shape": "another"})
    return CheckpointFiles(job_dir).notes_of(step), note
