"""Writing one checkpoint from all hosts, without the devices and so from any thread.

Orbax's asynchronous save makes its folders, writes its metadata and meets the other hosts while
training waits. Here the hosts meet in the checkpoint's folder, where each leaves its checksums.
"""

import dataclasses
import itertools
import json
import logging
import threading
import time
from typing import Any, NamedTuple

import jax
from paxml.train_states import TrainState

from paxml_exps import storage
from paxml_exps.formats import checkpoint_files
from paxml_exps.storage.lock import FolderLock
from paxml_exps.training import hosts
from paxml_exps.training.checkpoints import arrays, layouts
from paxml_exps.training.checkpoints.checksum import Sums
from paxml_exps.training.checkpoints.layouts import CheckpointLayout
from paxml_exps.training.checkpoints.snapshot import copy_to_host
from paxml_exps.training.steps.failures import LostHostError

_log = logging.getLogger(__name__)

_PATIENCE = 10  # times the usual: giving up would lose the steps since the last checkpoint


def in_group(group: str, names: list[str]) -> list[bool]:
    return [name.startswith(group) for name in names]


class LeftToBase(NamedTuple):
    """The arrays that a checkpoint does not hold, since its base does."""

    base: checkpoint_files.Base
    described: dict[str, Any]  # each one's shape and sum, as a note lists them


@dataclasses.dataclass(frozen=True)
class SaveSettings:
    """These settings are the same for every save of one start of a run."""

    layout: CheckpointLayout = CheckpointLayout.OCDBT
    is_pmap: bool = False
    metadata_key: str = arrays.METADATA_KEY
    start_id: str = ""  # equal on all hosts, so that none of an earlier start is counted
    seconds_for_hosts: float | None = None
    lock: FolderLock | None = None  # on the first host
    given_up: threading.Event = dataclasses.field(default_factory=threading.Event)
    left_out: LeftToBase | None = None

    def require_folder(self) -> None:
        """Raises if another run has taken the folder, and so may have a checkpoint of this name."""
        if self.lock:
            self.lock.require_held()


class PendingSave:
    """Making one copies the state from the devices. `write` does the rest."""

    def __init__(self, state: TrainState, unpadded: TrainState, how: SaveSettings) -> None:
        self._how, self._unpadded = how, unpadded
        leaves, self._tree = jax.tree.flatten(state)
        self._any_leaf = state.step
        in_base = how.left_out.base.arrays if how.left_out else {}
        every = zip(how.layout.names(state), leaves, jax.tree.leaves(unpadded), strict=True)
        own = [each for each in every if each[0] not in in_base]
        self._names, leaves, shapes = map(list, zip(*own, strict=True))
        self._arrays = copy_to_host(self._names, leaves, shapes, is_pmap=how.is_pmap)

    def write(
        self, checkpoint: storage.Location, note: checkpoint_files.CheckpointRecord
    ) -> checkpoint_files.CheckpointRecord | None:
        """On the first host, returns the whole note, or None if the weights are not finite."""
        folder, how = checkpoint_files.while_unfinished(checkpoint), self._how
        marks, host = folder / checkpoint_files.UNFINISHED, hosts.index()
        with storage.patience(_PATIENCE):
            how.require_folder()
            (marks / f"host-{host}").write(b"")
            part = {**vars(Sums.of(self._arrays)), "wrote": any(a.pieces for a in self._arrays)}
            if how.layout is not CheckpointLayout.FLAX:
                arrays.write(folder / layouts.STATE, how.layout, self._arrays, how.metadata_key)
            if host:
                (marks / f"{how.start_id}-{host}.json").write(json.dumps(part).encode())
                return note
            parts = [part, *self._parts_of_others(marks)]
            how.require_folder()
            self._describe(folder)
            sums = Sums.total([Sums(each["bits"], each["is_finite"]) for each in parts])
            if (whole := self._completed(note, sums)) is None:
                checkpoint_files.delete_unfinished(folder)
                return None
            if how.layout is CheckpointLayout.OCDBT:
                writers = [
                    number for number, each in enumerate(parts) if each["wrote"] or not number
                ]
                arrays.join(folder / layouts.STATE, writers)
            (folder / checkpoint_files.NOTE_FILE).write(whole.to_bytes())
            how.require_folder()
            checkpoint_files.commit(checkpoint)
            return whole

    def _describe(self, folder: storage.Location) -> None:
        like = self._tree.unflatten([self._any_leaf] * self._tree.num_leaves)
        found = self._how.layout.describing_files(like, self._unpadded)
        if self._how.layout is CheckpointLayout.FLAX:
            found |= layouts.to_flax(
                self._tree.unflatten(a.pieces.popitem()[1] for a in self._arrays)
            )
        storage.in_parallel(lambda name: (folder / name).write(found[name]), found)

    def _parts_of_others(self, marks: storage.Location) -> list[dict[str, Any]]:
        names = [f"{self._how.start_id}-{host}.json" for host in range(1, hosts.count())]
        began, pause, most = time.monotonic(), 0.02, self._how.seconds_for_hosts
        while late := names and sorted(set(names) - set(marks.children())):
            if self._how.given_up.wait(pause) or (most and time.monotonic() - began > most):
                raise LostHostError(
                    f"Host {names.index(late[0]) + 1} has not written its part of {marks.parent}. "
                    "Look at its log. Start every host again to go on from the last checkpoint."
                )
            pause = min(1.5 * pause, 1)
        return storage.in_parallel(lambda name: json.loads((marks / name).read()), names)

    def _completed(
        self, note: checkpoint_files.CheckpointRecord, sums: Sums
    ) -> checkpoint_files.CheckpointRecord | None:
        weights, optimizer = (
            sums.checksum(in_group(g, self._names)) for g in ("mdl_vars", "opt_states")
        )
        if not weights.is_finite:
            return None
        if not optimizer.is_finite:
            _log.warning(
                "The optimizer's state is not finite in %s, so those weights may have stopped "
                "learning. Lower LEARNING_RATE, or clip the gradients.",
                self._names[sums.is_finite.index(False)],
            )
        each = {
            array.name: {"shape": array.unpadded, "sum": bits}
            for array, bits in zip(self._arrays, sums.bits, strict=True)
        }
        if left_out := self._how.left_out:
            each |= left_out.described
            bits = [*itertools.compress(sums.bits, in_group("mdl_vars", self._names))]
            bits += [one["sum"] for one in left_out.described.values()]
            weights = Sums(bits, every := [True] * len(bits)).checksum(every)
            note = dataclasses.replace(note, base=left_out.base)
        return dataclasses.replace(
            note, weights=weights.digest, optimizer=optimizer.digest, arrays=each, time=time.time()
        )
