"""Finding the base of a checkpoint that holds only the weights which its run has trained."""

import contextlib
import hashlib
import itertools
import posixpath
from collections.abc import Iterator

from etils import epath

from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.formats import checkpoint_files as files
from paxml_exps.formats import job_folder
from paxml_exps.formats.checkpoint_files import Base
from paxml_exps.formats.pins import Pinned

PLACE_FILE = "base.txt"  # in a job folder, it says where a base that has moved is now


def _home(checkpoint: storage.Address) -> storage.Location:
    """Returns the job folder, or else the folder that the checkpoint was copied to."""
    folder = storage.at(checkpoint).parent
    return folder.parent if folder.name == files.CHECKPOINTS else folder


def way_to(base: storage.Address, job_dir: storage.Address) -> str | None:
    """Returns the relative path that still holds when both are moved together."""
    there, here = storage.at(base), storage.at(job_dir)
    return posixpath.relpath(str(there), str(here)) if there.is_remote == here.is_remote else None


def _places(base: Base, home: storage.Location, also: str | None) -> Iterator[str]:
    if told := ((home / PLACE_FILE).read_if_present() or b"").decode(errors="replace").strip():
        yield told if "://" in told or told[0] in "/~" else _followed(home, told)
    beside = _followed(home, base.relative_path) if base.relative_path else base.path
    known = dict.fromkeys([base.path, beside])
    yield from known
    if also:
        yield also
    for place in known:
        yield from _moved_aside(place)


def _moved_aside(checkpoint: str) -> Iterator[str]:
    """Yields the folders to which --fresh has moved earlier runs from this checkpoint's folder."""
    with contextlib.suppress(InputError, ValueError):  # `find` has already met the same fault
        folders = job_folder.places_aside(_home(checkpoint))
        yield from map(str, itertools.takewhile(lambda folder: folder.exists(), folders))


def _followed(start: storage.Location, way: str) -> str:
    for part in way.split("/"):
        start = start.parent if part == ".." else start if part in ("", ".") else start / part
    return str(start)


def find(checkpoint: storage.Address, also: str | None = None) -> epath.Path | None:
    """Returns None if the checkpoint holds all its weights. `also` is a further place to look."""
    if not ((note := files.note_in(checkpoint)) and (base := note.base)):
        return None
    home, other, unanswered = _home(checkpoint), None, None
    for place in _places(base, home, also):
        try:
            _, found = files.find_checkpoint(place, base.step)
        except (storage.MissingError, storage.NoBucketError):
            pass
        except storage.StorageError as problem:
            unanswered = problem
        except (InputError, ValueError):  # it holds no such checkpoint, or is no path at all
            pass
        else:
            if (theirs := files.note_in(found)) and theirs.weights == base.weights:
                return found
            other = other or found
    if unanswered:
        raise unanswered
    state = f"{other} holds other weights" if other else "it is no longer there"
    raise InputError(
        f"{checkpoint} holds only adapters, and needs the weights that they were trained on. That "
        f"base was {base.path} (checksum {base.weights}), but {state}. If it has moved, write its "
        f"new path into {home / PLACE_FILE}. If it is gone, import the same model again or "
        "restore a copy, and do the same."
    )


def keep(base: storage.Address, job_dir: storage.Address) -> None:
    """Keeps the base's own run from pruning it, for good."""
    pinned, name = Pinned(str(base)), hashlib.sha256(str(job_dir).encode()).hexdigest()[:12]
    pinned.keep_for(str(job_dir), f"base-{name}")
    pinned.release()


def remember(checkpoint: storage.Address, base: storage.Address) -> None:
    """Notes where the base is, unless it would be found without that."""
    try:
        find(checkpoint)
    except InputError:
        (_home(checkpoint) / PLACE_FILE).write(f"{base}\n".encode())
