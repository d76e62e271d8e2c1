"""Keeping a run from pruning a checkpoint that someone else is using.

A reader first writes its pin, and then looks for the pruner's mark. The pruner first writes its
mark, and then looks for pins. So at least one of the two sees the other.
"""

import contextlib
import json
import time
import uuid
import weakref

from etils import epath

from paxml_exps import json_input, storage
from paxml_exps.errors import InputError
from paxml_exps.formats import checkpoint_files as files

PINS = "pins"
_SECONDS = 24 * 3600  # for which a reader that was killed holds its checkpoint
_TRIES, _SECONDS_BETWEEN_TRIES = 5, 0.2


def _pins_of(checkpoint: storage.Location) -> storage.Location:
    return checkpoint.parent.parent / PINS


def _remove(pin: storage.Location | None) -> None:
    if pin is None:
        return
    with contextlib.suppress(storage.StorageError, OSError), storage.briefly():
        pin.delete()
        if isinstance(pin, storage.OnDisk):
            pin.path.parent.rmdir()  # unless it holds others


def _write(checkpoint: storage.Location, name: str, **facts: object) -> storage.Location | None:
    """Returns None where the folder is read-only or full, or where no run of ours would prune."""
    note = files.note_in(checkpoint)
    if not (note and note.run_id and checkpoint.parent.name == files.CHECKPOINTS):
        return None
    pin = _pins_of(checkpoint) / f"{checkpoint.name}.{name}"
    for _ in range(_TRIES):
        try:
            pin.write(json.dumps(facts).encode())
        except storage.MissingError:  # another reader has just removed the empty folder
            continue
        except (storage.ForbiddenError, storage.FullError):
            return None
        return pin
    return None


class Pinned:
    """The checkpoint that `find_checkpoint` finds. It stays until this is released or collected."""

    step: int
    checkpoint: epath.Path

    def __init__(self, given: str, step: int | None = None) -> None:
        for left in reversed(range(_TRIES)):
            self.step, self.checkpoint = files.find_checkpoint(given, step)
            place = storage.at(self.checkpoint)
            pin = _write(place, uuid.uuid4().hex, until=time.time() + _SECONDS)
            self.release = weakref.finalize(self, _remove, pin)
            inside = place.children()
            is_there = bool(inside or place.stat())
            # A mark that outlasts all tries was left by a kill.
            if is_there and (files.UNFINISHED not in inside or not left):
                return
            self.release()
            time.sleep(_SECONDS_BETWEEN_TRIES)
        raise InputError(f"The run has just pruned {self.checkpoint}. Name a newer checkpoint.")

    def keep_for(self, holder: str, name: str) -> None:
        """Pins it for good. `name` tells this holder's pin from those of others."""
        _write(storage.at(self.checkpoint), name, until=None, holder=holder)


def _is_live(pin: storage.Location) -> bool:
    try:
        until = json_input.loads(pin.read())["until"]
        has_run_out = until is not None and until < time.time()
    except storage.MissingError:
        return False
    except (ValueError, KeyError, TypeError):
        return True
    if has_run_out:
        _remove(pin)
    return not has_run_out


def _pin_on(checkpoint: storage.Location) -> storage.Location | None:
    folder = _pins_of(checkpoint)
    pins = (folder / name for name in folder.children() if name.startswith(f"{checkpoint.name}."))
    return next(filter(_is_live, pins), None)


def doom(checkpoint: storage.Location) -> storage.Location | None:
    """Marks a checkpoint as about to go, unless it has a pin, which it then returns."""
    if pin := _pin_on(checkpoint):
        return pin
    (checkpoint / files.UNFINISHED / "doomed").write(b"")  # it counts while it has its commit file
    if pin := _pin_on(checkpoint):
        (checkpoint / files.UNFINISHED).delete_tree()
    return pin
