"""Where the checkpoints lie in a job folder, which of them count, and the note in each.

A save first leaves a mark in its folder, and writes Orbax's commit file last. Only a folder with
that mark and without that file is ours to delete. Every other is a checkpoint, whoever wrote it.
"""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Collection
from typing import Any, TypedDict

import msgspec
from etils import epath

from paxml_exps import json_input, storage
from paxml_exps.errors import InputError
from paxml_exps.formats.spikes import WatchState
from paxml_exps.storage.location import MOVING

CHECKPOINTS = "checkpoints"
NOTES = "resume"
SET_ASIDE = "set-aside"
NOTE_FILE = "note.json"
METADATA_FILE = "metadata/metadata"
COMMIT_FILE = "commit_success.txt"
UNFINISHED = "unfinished"
_HIDDEN = ".orbax-checkpoint-tmp-"  # Pax overlooks such a folder
_NAME = re.compile(r"checkpoint_(\d+)")
_ANY_NAME = re.compile(rf"checkpoint_(\d+)({re.escape(_HIDDEN)}\d+)?")


class Unsent(TypedDict):
    """Rows of metrics.jsonl that a checkpoint carries, since they may not be in that file yet."""

    at: int  # the byte of the file at which they belong
    rows: str


@dataclasses.dataclass(frozen=True)
class Base:
    """Another checkpoint, which holds those of this one's weights that the run leaves frozen."""

    weights: str  # its checksum, by which it is known
    step: int
    path: str  # where it was when the run last started
    relative_path: str | None  # the same, from the job folder
    arrays: dict[str, str]  # those that lie there, each with the name that it has there


@dataclasses.dataclass(frozen=True)
class Reference:
    """The weights that DPO compares with: the first checkpoint of a run on pairs."""

    id: str  # no other weights have it, not even those of a later first start in the same folder
    step: int
    job_dir: str  # where that run was at the time


@dataclasses.dataclass(frozen=True)
class CheckpointRecord:
    """It holds what verifies a checkpoint, and what an exact resume from it needs."""

    batches: int  # taken from the training input so far
    weights: str  # checksums
    optimizer: str
    stream: dict[str, Any]  # see position.py
    stopped_early: bool = False
    target: float | None = None
    # Format 1 has none of the rest.
    arrays: dict[str, Any] = dataclasses.field(default_factory=dict)  # each one's shape and sum
    run_id: str | None = None
    time: float = 0.0
    is_milestone: bool = False
    is_timed: bool = False  # the clock asked for it, so another start may not save this step
    skipped_updates: int = 0
    skipped_in_a_row: int = 0
    unsent_metrics: Unsent | None = None
    rows: dict[str, int] | None = None  # that each token store has given, by its digest
    reference: Reference | None = None  # only in a run on pairs
    base: Base | None = None  # its arrays are listed and summed above, like all others
    spikes: WatchState | None = None  # only with SPIKE_RECOVERY
    rollbacks: int = 0  # that the run had made when it saved this

    def to_bytes(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()


def _is_unfinished(names: Collection[str]) -> bool:
    return UNFINISHED in names and COMMIT_FILE not in names


def _survey(folder: storage.Location, pattern: re.Pattern[str]) -> dict[str, Collection[str]]:
    """Lists what each such folder holds. The oldest checkpoints of pmap runs are single files."""
    sizes = {name: size for name, size in folder.children().items() if pattern.fullmatch(name)}
    inside = storage.in_parallel(lambda n: [n] if sizes[n] else (folder / n).children(), sizes)
    return dict(zip(sizes, inside, strict=True))


def step_of(name: str) -> int:
    return int(name.partition("_")[2].partition(".")[0])


def checkpoints_in(folder: storage.Address) -> dict[int, epath.Path]:
    """Returns the checkpoints that lie directly in `folder` by step, oldest first."""
    folder = storage.at(folder)
    found = {
        step_of(name): epath.Path(str(folder / name))
        for name, inside in _survey(folder, _NAME).items()
        if inside and MOVING not in inside and not _is_unfinished(inside)
    }
    return dict(sorted(found.items()))


def require_unmoved(job_dir: storage.Location) -> None:
    if job_dir.is_remote and (way := (job_dir / MOVING).read_if_present()):
        raise InputError(
            f"--fresh was cut short while it moved the run in {job_dir} to "
            f"{job_dir / way.decode()}. Start the new run again, which finishes that."
        )


def find_checkpoint(given: str, step: int | None = None) -> tuple[int, epath.Path]:
    """Takes a checkpoint, a folder of them or a job folder. By default it finds the newest."""
    place = storage.at(given)
    if not place.exists():
        raise InputError(f"{given} does not exist. Name a job folder, or one checkpoint in it.")
    if isinstance(place, storage.OnDisk):
        place = storage.OnDisk(place.path.resolve())
    if name := _NAME.fullmatch(place.name):
        if _is_unfinished(place.children()):
            raise InputError(f"{given} is unfinished. Name its job folder, or an older checkpoint.")
        found = {int(name[1]): epath.Path(str(place))}
    else:
        require_unmoved(place)
        found = checkpoints_in(place / CHECKPOINTS) or checkpoints_in(place)
    if not found:
        raise InputError(
            f"{given} holds no checkpoint. Name a job folder, or a checkpoint_N in it."
        )
    if step is not None and step not in found:
        steps = ", ".join(map(str, found))
        raise InputError(f"{given} has no checkpoint of step {step}. It has those of {steps}.")
    step = max(found) if step is None else step
    return step, found[step]


def saved_weights(checkpoint: storage.Address) -> dict[str, object] | None:
    """Returns Pax's tree of shapes and dtypes, if any. Raises ValueError if that is damaged."""
    text = (storage.at(checkpoint) / METADATA_FILE).read_if_present()
    if text is None:
        return None
    return (json_input.loads(text).get("train_state_metadata") or {}).get("mdl_vars")


def _parsed(text: bytes | None) -> CheckpointRecord | None:
    try:
        return msgspec.convert(json_input.loads(text or b""), CheckpointRecord)
    except (ValueError, msgspec.ValidationError):
        return None


def note_in(checkpoint: storage.Address) -> CheckpointRecord | None:
    """Returns None for a checkpoint of stock Pax, or for a note that is damaged."""
    checkpoint = storage.at(checkpoint)
    if (own := (checkpoint / NOTE_FILE).read_if_present()) is not None:
        return _parsed(own)
    of_format_1 = checkpoint.parent.parent / NOTES / str(step_of(checkpoint.name)) / NOTE_FILE
    return _parsed(of_format_1.read_if_present()) if checkpoint.parent.name == CHECKPOINTS else None


def while_unfinished(checkpoint: storage.Location) -> storage.Location:
    """Returns where it is written. On a disk, stock Pax goes by the name alone."""
    return (
        checkpoint if checkpoint.is_remote else checkpoint.parent / f"{checkpoint.name}{_HIDDEN}0"
    )


def commit(checkpoint: storage.Location) -> None:
    folder = while_unfinished(checkpoint)
    (folder / COMMIT_FILE).write(b"")
    if folder != checkpoint:
        folder.move_to(checkpoint)
    (checkpoint / UNFINISHED).delete_tree()


def delete_unfinished(folder: storage.Location) -> None:
    """The mark goes last, so that the next start knows what a kill has left."""
    for name, size in folder.children().items():
        if name != UNFINISHED:
            (folder / name).delete_tree() if size is None else (folder / name).delete()
    folder.delete_tree()


def delete(checkpoint: storage.Location) -> None:
    (checkpoint / UNFINISHED / "deleted").write(b"")
    if (folder := while_unfinished(checkpoint)) != checkpoint:
        checkpoint.move_to(folder)
    (folder / COMMIT_FILE).delete()
    delete_unfinished(folder)


class CheckpointFiles:
    def __init__(self, job_dir: storage.Address) -> None:
        self._job = storage.at(job_dir)
        self.job_dir, self.folder = epath.Path(str(self._job)), self._job / CHECKPOINTS

    def steps(self) -> dict[int, epath.Path]:
        return checkpoints_in(self.folder)

    def notes_of(self, step: int) -> epath.Path:
        """Returns the folder for the input's place at that step."""
        return self.job_dir / NOTES / str(step)

    def has_bad_metadata(self, step: int, checkpoint: epath.Path) -> bool:
        try:
            return saved_weights(checkpoint) is None and note_in(checkpoint) is not None
        except storage.StorageError:
            raise
        except (ValueError, AttributeError):
            return True

    def drop_unused_notes(self, below: float = math.inf, above: int = -1) -> None:
        """Deletes the notes between these steps that belong to no checkpoint."""
        folder, kept = self._job / NOTES, self.steps()
        for name in folder.children():
            if name.isdigit() and int(name) not in kept and above < int(name) < below:
                (folder / name).delete_tree()

    def drop_unfinished(self) -> None:
        """Finishes what a kill cut short. Call it only while nothing is being saved."""
        for name, inside in _survey(self.folder, _ANY_NAME).items():
            folder = self.folder / name
            if _HIDDEN in name:  # format 1 left no mark, but wrote its note first
                note = storage.at(self.notes_of(step_of(name))) / NOTE_FILE
                if UNFINISHED in inside or note.stat():
                    delete_unfinished(folder)
            elif MOVING in inside:
                folder.finish_move()
            elif _is_unfinished(inside):
                delete_unfinished(folder)
            elif UNFINISHED in inside:
                (folder / UNFINISHED).delete_tree()

    def set_aside(self, step: int) -> str:
        """Takes a checkpoint out of the run, without deleting it. Returns its new path."""
        checkpoint, taken = storage.at(self.steps()[step]), (self._job / SET_ASIDE).children()
        name = next(n for i in itertools.count(1) if (n := f"{checkpoint.name}-{i}") not in taken)
        aside = self._job / SET_ASIDE / name / checkpoint.name
        checkpoint.move_to(aside)
        return str(aside)
