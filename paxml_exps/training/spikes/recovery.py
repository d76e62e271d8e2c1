"""Going back to a good checkpoint, in a way that a kill at any moment does not disturb.

A rollback first sets aside the later checkpoints, and then adds itself to one small file. A start
after a kill between the two runs into the same trouble again, and decides the same. Any later start
finds that its checkpoint knows of fewer rollbacks than the file, and passes over their batches.
"""

import dataclasses
import functools
import json
import logging

import msgspec
from paxml import tasks_lib

from paxml_exps.catalog.corpora.drawing import phases_of
from paxml_exps.digests import digest_of
from paxml_exps.formats import spikes
from paxml_exps.formats.checkpoint_files import CheckpointFiles, CheckpointRecord
from paxml_exps.formats.record import Makeup
from paxml_exps.formats.spikes import Spike, SpikeKind, WatchState
from paxml_exps.provenance.makeup import decides_result
from paxml_exps.training import hosts
from paxml_exps.training.spikes.watch import SpikeWatch
from paxml_exps.training.starting.claiming import FolderClaim
from paxml_exps.training.steps.controls import RunControls
from paxml_exps.training.tracking.updates import Updates

_log = logging.getLogger(__name__)

_BATCHES_AFTER_TROUBLE = 100  # that a rollback passes over, since bad data comes in stretches
# A rollback gives up at most so many further steps to avoid a checkpoint that the clock decided.
_STEPS_FOR_REPEATABILITY = 1000


def _digest(makeup: Makeup) -> str:
    """Losses from before a change of any of these say nothing about those after it."""
    settings = {name: value for name, value in makeup.attributes.items() if decides_result(name)}
    batches = makeup.input.data, makeup.input.global_batch, makeup.input.seq_len
    plain = json.loads(json.dumps([settings, batches, makeup.code]))  # as other hosts get them
    return digest_of(json.dumps(plain, sort_keys=True))[:16]


class Recovery:
    """Holds a run's rollbacks, and decides on the next. All hosts must call its methods alike."""

    def __init__(
        self, files: CheckpointFiles, claim: FolderClaim, controls: RunControls, *, saves: bool
    ) -> None:
        run_id, makeup = claim.run_id, claim.makeup
        self._files, self._run_id, self._most = files, run_id, controls.most_rollbacks
        self._deviations = controls.spike_deviations if saves else None
        if controls.spike_deviations and not saves:
            _log.warning("Without checkpoints to go back to, SPIKE_RECOVERY is off.")
        self._made_of = _digest(makeup)
        weights = makeup.attributes.get("DATA_WEIGHTS")
        self._changes = {step for step, _ in phases_of(weights or ())}
        found = hosts.from_first(
            lambda: msgspec.to_builtins(spikes.read_rollbacks(files.job_dir, run_id))
        )
        self.rollbacks = msgspec.convert(found, list[Spike])

    def batches_to_pass(self, note: CheckpointRecord | None) -> int:
        """Counts those of the rollbacks that came after this checkpoint of the run was saved."""
        return sum(each.batches for each in self.rollbacks[note.rollbacks if note else 0 :])

    def events_by(self, note: CheckpointRecord | None) -> list[Spike]:
        """Returns the events of a run that resumes from this checkpoint."""
        return spikes.newest(
            [*(note.spikes.events if note and note.spikes else ()), *self.rollbacks]
        )

    def watch(
        self,
        step: int,
        train_p: tasks_lib.SingleTask.Train,
        note: CheckpointRecord | None,
        updates: Updates,
        *,
        is_resumed: bool,
    ) -> SpikeWatch | None:
        """`note` is that of the checkpoint which the run resumes or branches from."""
        if self._deviations is None:
            return None
        saved, state = note and note.spikes, WatchState(self._made_of, step, step + 1)
        went_back_to = self.rollbacks[-1].to_step if self.rollbacks else None
        if saved and saved.made_of == self._made_of:
            window = dataclasses.replace(state, losses=saved.losses, usual=saved.usual)
            state = saved if is_resumed else window
        elif saved and is_resumed:
            state = dataclasses.replace(state, events=saved.events)
        if went_back_to is not None:  # that checkpoint has proved good once, and stays so
            state = dataclasses.replace(
                state, proved=max(state.proved, min(went_back_to, step) + 1)
            )
        return SpikeWatch(
            state,
            updates,
            self._deviations,
            last_step=int(train_p.num_train_steps),
            interval=int(train_p.save_interval_steps or 1),
            changes=self._changes,
            went_back_to=went_back_to,
        )

    def spent(self, watch: SpikeWatch) -> int:
        """Counts the rollbacks since the last change, except those that harder data explains."""
        harder = {each.began for each in watch.events if each.kind is SpikeKind.HARDER_DATA}
        own = [each.at + 1 for each in self.rollbacks if each.made_of == self._made_of]
        return len(own) - len(harder.intersection(own))

    def decide(self, watch: SpikeWatch, trouble: str) -> Spike:
        """Sets aside the checkpoints that may hold the trouble, and returns a rollback or a stop.

        Nothing may be saving or pruning.
        """
        _log.info("%s", trouble)
        decided = hosts.from_first(functools.partial(self._carry_out, watch))
        event = msgspec.convert(decided, Spike)
        if event.kind is SpikeKind.ROLLBACK:
            self.rollbacks = [*self.rollbacks, event]
        return event

    def _carry_out(self, watch: SpikeWatch) -> object:
        saved = list(self._files.steps())
        good = [step for step in saved if watch.earliest <= step < watch.proved]
        event = dataclasses.replace(watch.latest, kind=SpikeKind.STOP, began=watch.began)
        kept = max(good, default=watch.proved - 1)
        if good and self.spent(watch) < self._most:
            regular = watch.regular_step(watch.proved)
            if regular in good and kept - regular <= _STEPS_FOR_REPEATABILITY:
                kept = regular
            event = dataclasses.replace(
                event,
                kind=SpikeKind.ROLLBACK,
                to_step=kept,
                batches=watch.began - 1 - kept + _BATCHES_AFTER_TROUBLE,
                made_of=self._made_of,
            )
        for step in reversed(saved[1:]):  # the run is never left without a checkpoint
            if step > kept:
                _log.info("The checkpoint of step %d is now %s.", step, self._files.set_aside(step))
        self._files.drop_unused_notes(above=kept)
        if event.kind is SpikeKind.ROLLBACK:
            spikes.write_rollbacks(self._files.job_dir, self._run_id, [*self.rollbacks, event])
        return msgspec.to_builtins(event)
