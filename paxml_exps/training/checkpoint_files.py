"""Where Pax's checkpoints lie in a job folder, and the note that we keep of each."""

import dataclasses
import json
import math
import re
from typing import Any

from etils import epath

from paxml_exps.errors import InputError

CHECKPOINTS = "checkpoints"
NOTES = "resume"
SET_ASIDE = "set-aside"
_NOTE_FILE = "note.json"
_NAME = re.compile(r"checkpoint_(\d+)")


@dataclasses.dataclass(frozen=True)
class Note:
    """Written before its checkpoint, so that a checkpoint of ours is never without one."""

    batches: int  # taken from the training input so far
    weights: str  # checksums
    optimizer: str
    stream: dict[str, Any]  # see position.py
    stopped_early: bool = False
    target: float | None = None


def _is_whole(path: epath.Path) -> bool:
    """A bucket cannot rename a folder, so there Orbax marks the finished ones."""
    return not str(path).startswith("gs://") or (path / "commit_success.txt").exists()


def checkpoints_in(folder: epath.Path) -> dict[int, epath.Path]:
    """By step, oldest first. `folder` holds them directly."""
    paths = folder.iterdir() if folder.is_dir() else ()
    found = {int(m[1]): p for p in paths if (m := _NAME.fullmatch(p.name)) and _is_whole(p)}
    return dict(sorted(found.items()))


def find_checkpoint(given: str, step: int | None = None) -> tuple[int, epath.Path]:
    """Takes a checkpoint, a folder of them or a job folder. Without `step`, the newest."""
    path = epath.Path(given).expanduser() if given.startswith("~") else epath.Path(given)
    if not path.exists():
        raise InputError(f"{given} does not exist. Name a job folder, or one checkpoint in it.")
    path = path if "://" in given else path.resolve()
    if name := _NAME.fullmatch(path.name):
        found = {int(name[1]): path}
    else:
        found = checkpoints_in(path / CHECKPOINTS) or checkpoints_in(path)
    if not found:
        raise InputError(
            f"{given} holds no checkpoint. Name a job folder, or a checkpoint_N in it."
        )
    if step is not None and step not in found:
        steps = ", ".join(map(str, found))
        raise InputError(f"{given} has no checkpoint of step {step}. It has those of {steps}.")
    step = max(found) if step is None else step
    return step, found[step]


def saved_weights(checkpoint: epath.Path) -> dict[str, Any] | None:
    """Pax's tree of shapes and dtypes, if it wrote one. Raises ValueError if that is damaged."""
    path = checkpoint / "metadata" / "metadata"
    if not path.exists():
        return None
    return (json.loads(path.read_text()).get("train_state_metadata") or {}).get("mdl_vars")


class CheckpointFiles:
    def __init__(self, job_dir: epath.Path) -> None:
        self.job_dir = job_dir

    def steps(self) -> dict[int, epath.Path]:
        return checkpoints_in(self.job_dir / CHECKPOINTS)

    def notes_of(self, step: int) -> epath.Path:
        return self.job_dir / NOTES / str(step)

    def write_note(self, step: int, note: Note) -> None:
        (self.notes_of(step) / _NOTE_FILE).write_text(json.dumps(dataclasses.asdict(note)))

    def note(self, step: int) -> Note | None:
        """None for a checkpoint of stock Pax, or a note that is damaged."""
        path = self.notes_of(step) / _NOTE_FILE
        try:
            return Note(**json.loads(path.read_text())) if path.exists() else None
        except (ValueError, TypeError):
            return None

    def has_bad_metadata(self, step: int, checkpoint: epath.Path) -> bool:
        try:
            return saved_weights(checkpoint) is None and self.notes_of(step).exists()
        except (ValueError, AttributeError):
            return True

    def drop_unused_notes(self, below: float = math.inf) -> None:
        """While a run is live, another host may already be writing those of its next checkpoint."""
        folder, kept = self.job_dir / NOTES, self.steps()
        for path in list(folder.iterdir()) if folder.exists() else ():
            if path.name.isdigit() and int(path.name) not in kept and int(path.name) < below:
                path.rmtree()

    def drop_unfinished(self) -> None:
        for path in (self.job_dir / CHECKPOINTS).glob("*.orbax-checkpoint-tmp*"):
            path.rmtree()
        self.drop_unused_notes()

    def set_aside(self, step: int) -> str:
        """Takes a checkpoint out of Pax's sight, without deleting it. Returns its new path."""
        checkpoint, number = self.steps()[step], 1
        while (aside := self.job_dir / SET_ASIDE / f"{checkpoint.name}-{number}").exists():
            number += 1
        aside.mkdir(parents=True)
        checkpoint.rename(aside / checkpoint.name)
        return str(aside / checkpoint.name)
