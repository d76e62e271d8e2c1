"""Which of a run's old checkpoints go."""

import dataclasses
import logging
from collections.abc import Mapping

from paxml_exps import storage
from paxml_exps.formats import checkpoint_files as files
from paxml_exps.formats import pins
from paxml_exps.formats.checkpoint_files import CheckpointFiles, CheckpointRecord

_log = logging.getLogger(__name__)

_IN_USE = "LOCKED"  # Pax's evaluator leaves it in the checkpoint that it reads
_NEWEST_IF_TIMED = 2  # one saved by time stays while it is among so many of the newest


@dataclasses.dataclass(frozen=True)
class RetentionPolicy:
    newest: int | None  # None: all
    seconds_between: float | None  # one is kept for good so often, and with it the first
    milestone_steps: int | None

    def is_milestone(self, step: int) -> bool:
        return bool(self.milestone_steps and step % self.milestone_steps == 0)

    def surplus(self, notes: Mapping[int, CheckpointRecord]) -> list[int]:
        """Checkpoints saved by time push out no others, and are kept only to resume from."""
        steps, kept_at, surplus = sorted(notes), -float("inf"), []
        most = len(steps) if self.newest is None else max(self.newest, 1)
        newest = {*[step for step in steps if not notes[step].is_timed][-most:]}
        newest.update(steps[-min(most, _NEWEST_IF_TIMED) :])
        for step in steps:
            # DPO needs its reference for any further pairs.
            is_reference = (reference := notes[step].reference) and reference.step == step
            is_milestone = notes[step].is_milestone or self.is_milestone(step)
            if self.seconds_between and notes[step].time >= kept_at + self.seconds_between:
                kept_at = notes[step].time
            elif not (step in newest or is_reference or is_milestone):
                surplus.append(step)
        return surplus


class Pruner:
    """It deletes only checkpoints whose own note says that this run wrote them."""

    def __init__(
        self, files: CheckpointFiles, run_id: str, keeping: RetentionPolicy, trash: str | None
    ) -> None:
        self._files, self._run_id, self._keeping, self._trash = files, run_id, keeping, trash
        self._notes: dict[str, CheckpointRecord | None] = {}
        self._doomed: list[storage.Location] = []  # one that is half gone is no checkpoint any more
        self._named_pins: set[str] = set()

    def _own(self, newest: int) -> dict[int, tuple[storage.Location, CheckpointRecord]]:
        paths = {step: str(path) for step, path in self._files.steps().items() if step <= newest}
        new = [path for path in paths.values() if path not in self._notes]
        self._notes.update(zip(new, storage.in_parallel(files.note_in, new), strict=True))
        own = {
            step: (storage.at(path), note)
            for step, path in paths.items()
            if (note := self._notes[path]) and note.run_id == self._run_id
        }
        if others := [str(step) for step, path in paths.items() if path in new and step not in own]:
            _log.info(
                "Checkpoints of another run or release are never pruned: step %s.",
                ", ".join(others),
            )
        return own

    def prune(self, newest: int, spared: int | None = None) -> None:
        """Deletes the surplus checkpoints up to the step `newest`, which has proved good."""
        own = self._own(newest)
        surplus = self._keeping.surplus({step: note for step, (_, note) in own.items()})
        surplus = [step for step in surplus if step != spared]
        self._doomed += [own[step][0] for step in surplus if own[step][0] not in self._doomed]
        while self._doomed:
            self._remove(self._doomed[0])
            self._doomed.pop(0)

    def _remove(self, checkpoint: storage.Location) -> None:
        if _IN_USE in (inside := checkpoint.children()):
            return
        if not inside:
            files.delete_unfinished(files.while_unfinished(checkpoint))
        elif pin := pins.doom(checkpoint):
            if str(pin) not in self._named_pins:
                self._named_pins.add(str(pin))
                _log.info("%s stays for as long as %s is there.", checkpoint.name, pin)
        elif self._trash:
            checkpoint.move_to(aside := checkpoint.parent / self._trash / checkpoint.name)
            (aside / files.UNFINISHED).delete_tree()
        else:
            files.delete(checkpoint)
