"""Pax's checkpointer, made to save good states in the background and to restore whole ones."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Sequence

import jax
from paxml import checkpoint_paths, checkpoint_types, partitioning, trainer_lib
from paxml.learners import Learner
from paxml.train_states import TrainState, TrainStateProvenance
from praxis import py_utils

from paxml_exps import storage
from paxml_exps.errors import ExpsError
from paxml_exps.formats.checkpoint_files import (
    CheckpointFiles,
    CheckpointRecord,
    find_checkpoint,
    note_in,
)
from paxml_exps.modeling.optimizers import schedule_free
from paxml_exps.storage.lock import FolderLock
from paxml_exps.training import hosts, pax_patches
from paxml_exps.training.checkpoints import arrays, carrying, restoring, sharing
from paxml_exps.training.checkpoints.layouts import CheckpointLayout
from paxml_exps.training.checkpoints.pruning import Pruner, RetentionPolicy
from paxml_exps.training.checkpoints.saving import PendingSave, SaveSettings
from paxml_exps.training.steps.controls import RunControls
from paxml_exps.training.tracking.recorder import DivergedError
from paxml_exps.training.tracking.timeline import Activity, Timeline

_log = logging.getLogger(__name__)

_Written = concurrent.futures.Future[CheckpointRecord | None]


@dataclasses.dataclass(frozen=True)
class CheckpointHooks:
    """This is what the checkpointer needs of the rest of the run."""

    run_id: str = ""
    start_id: str = ""
    lock: FolderLock | None = None
    after_copy: Callable[[int, bool], None] = lambda *_: None  # with a step, and if it is the last
    after_commit: Callable[[int], None] = lambda _: None  # in the background
    # It gets the checkpoint that the run resumes or branches from, before any weights are read.
    before_going_on: Callable[[str], None] = lambda _: None
    before_pruning: Callable[[], None] = lambda: None  # in the background
    stood_still: Callable[[float], None] = lambda _: None  # with the seconds that a save took
    learners: Sequence[Learner] = ()  # which say what is frozen
    timeline: Timeline = dataclasses.field(default_factory=lambda: Timeline(0))


class Checkpointer:
    """Takes the place of the one that Pax would build.

    `before_save(step)` raises if the run has diverged, and returns the note without its checksums.
    """

    def __init__(
        self,
        pax: pax_patches.UnbuiltCheckpointer,
        files: CheckpointFiles,
        controls: RunControls,
        before_save: Callable[[int], CheckpointRecord],
        hooks: CheckpointHooks | None = None,
    ) -> None:
        self._pax, self._files, self._controls = pax, files, controls
        self._before_save, self._hooks = before_save, hooks or CheckpointHooks()
        self.checkpoint_type = pax.checkpoint_type
        is_flax = self.checkpoint_type is checkpoint_types.CheckpointType.FLAX
        use_ocdbt = pax_patches.given_flag("tensorstore_use_ocdbt", controls.use_ocdbt)
        self._how = SaveSettings(
            CheckpointLayout.FLAX
            if is_flax
            else CheckpointLayout.OCDBT
            if use_ocdbt
            else CheckpointLayout.ZARR,
            pax.is_pmap,
            pax.train_p.tensorstore_metadata_key or arrays.METADATA_KEY,
            self._hooks.start_id,
            pax.seconds_for_hosts or controls.host_timeout_seconds,
            self._hooks.lock,
        )
        self._keeping = RetentionPolicy(
            pax.train_p.save_max_to_keep, pax.keep_every, controls.milestone_steps
        )
        self._pruner = Pruner(files, self._hooks.run_id, self._keeping, pax.trash)
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "Checkpoint")
        self._pruning = concurrent.futures.ThreadPoolExecutor(1, "Pruning")
        self._writing: _Written | None = None
        self._look_for_checkpoints()

    def _look_for_checkpoints(self) -> None:
        found = hosts.from_first(lambda: [(s, str(p)) for s, p in self._files.steps().items()])
        self._found: dict[int, str] = dict(found)
        self.step_to_restore = self._newest = max(self._found, default=None)
        self.note: CheckpointRecord | None = None  # of the checkpoint that the state came from
        self.saved_step: int | None = None
        self._saved_at, self._is_asked_to_save = time.monotonic(), False
        # Finite weights can be about to give NaN. Until the next update shows that they are not,
        # nothing older is deleted.
        self._on_trial: dict[int, _Written | None] = {}

    def get_model_states(
        self,
        partitioner: partitioning.Partitioner,
        metadata: trainer_lib.TrainStateMetadata,
        key: jax.Array,
        _: object = None,
    ) -> tuple[TrainState, TrainStateProvenance | None, int, jax.Array]:
        """Returns the train state, its provenance, the number of weights and a random key."""
        self._hooks.timeline.turn_to(Activity.RESTORING)
        parent = self._controls.initial if self._controls.is_branch else None
        if source := self._found[max(self._found)] if self._found else parent:
            self._hooks.before_going_on(source)
        if self._found:
            state = self._newest_whole(metadata, partitioner.global_mesh)
        else:
            state = self._pax.external_state(metadata, partitioner)
        key, state, provenance = partitioner.initialize_prng_key_and_train_state(
            key, state, self.checkpoint_type
        )
        copies = jax.local_device_count() if self._how.is_pmap else 1
        count = py_utils.total_num_vars(state.mdl_vars) // copies
        if self._controls.initial and not self._found:
            state, provenance = self._initial(state, partitioner, metadata), None
        self._hooks.timeline.turn_to(Activity.STARTING)
        self._saved_at = time.monotonic()
        return state, provenance, count, key

    def _initial(
        self,
        random: TrainState,
        partitioner: partitioning.Partitioner,
        metadata: trainer_lib.TrainStateMetadata,
    ) -> TrainState:
        controls = self._controls
        step, checkpoint = hosts.together(lambda: find_checkpoint(str(controls.initial)))
        weights_only = controls.initial_weights_only
        averaged = weights_only and schedule_free.is_saved_in(checkpoint)
        given = checkpoint, metadata.var_weight_hparams, controls.new_weights
        transfer = hosts.together(lambda: carrying.Transfer.of(*given)) if weights_only else None
        if transfer and not transfer.is_plain:
            mesh = partitioner.global_mesh
            weights = transfer.loaded(random.mdl_vars, metadata, mesh, averaged=averaged)
            state = random.replace(mdl_vars=weights)
        else:
            if not self._how.is_pmap:  # the devices may not hold two states
                states = [] if weights_only else random.opt_states
                for leaf in jax.tree.leaves([random.mdl_vars, states]):
                    leaf.delete()
            state = restoring.load(
                step, checkpoint, partitioner, weights_only=weights_only, averaged=averaged
            )
        self.note = note_in(checkpoint)
        self._leave_to_base(checkpoint, metadata, transfer, averaged=averaged)
        if weights_only:
            opt_states = schedule_free.started_at(state.mdl_vars, random.opt_states)
            state, step = random.replace(mdl_vars=state.mdl_vars, opt_states=opt_states), 0
        if controls.is_branch:  # whose optimizer keeps its own count, without skipped updates
            _log.info("Branching from %s.", checkpoint)
            return state
        step = step if controls.initial_step is None else controls.initial_step
        taken = "weights" if weights_only else "weights and optimizer state"
        _log.info("Starting at step %d with the %s of %s.", step, taken, checkpoint)
        return restoring.at_step(state, step)

    def _leave_to_base(
        self,
        source: storage.Address,
        metadata: trainer_lib.TrainStateMetadata,
        transfer: carrying.Transfer | None = None,
        *,
        averaged: bool = False,
    ) -> None:
        """Decides which arrays the run's checkpoints leave out, once it has read `source`."""
        if not self._controls.has_base:
            return
        frozen = sharing.frozen_arrays(metadata.var_weight_hparams, self._hooks.learners)
        unchanged = frozen & set(transfer.as_stored) if transfer else frozen
        given = source, unchanged, self._files.job_dir
        left_out = hosts.together(lambda: sharing.left_to_base(*given, averaged=averaged))
        self._how = dataclasses.replace(self._how, left_out=left_out)
        if left_out:
            _log.info("The checkpoints will need their base, %s.", left_out.base.path)

    def _newest_whole(
        self, metadata: trainer_lib.TrainStateMetadata, mesh: jax.sharding.Mesh | None
    ) -> TrainState:
        damaged: dict[int, str] = {}
        for step in sorted(self._found, reverse=True):
            stored = hosts.together(
                functools.partial(restoring.StoredCheckpoint, self._found[step])
            )
            try:
                state = restoring.read_for(stored, metadata, mesh)
                break
            except restoring.UnreadableError as problem:
                damaged[step] = str(problem)
        else:
            raise ExpsError(
                f"No checkpoint in {self._files.job_dir} can be restored. That of step "
                f"{max(damaged)} fails with: {damaged[max(damaged)]}\nIf the optimizer has "
                "changed, start a new run with INITIAL_WEIGHTS. Else copy the folder again."
            )
        self.step_to_restore = self._newest = step
        self.note, self._on_trial[step] = stored.note, None
        if stored.note and stored.note.base:  # or else its own checkpoint would become the base
            self._leave_to_base(stored.checkpoint, metadata)
        for later, why in damaged.items():
            aside = hosts.from_first(functools.partial(self._files.set_aside, later))
            _log.warning(
                "The checkpoint of step %d is damaged: %s. It is now %s.", later, why, aside
            )
        if damaged:
            hosts.from_first(lambda: self._files.drop_unused_notes(above=step))
        return state

    def _write(
        self, save: PendingSave, step: int, note: CheckpointRecord
    ) -> CheckpointRecord | None:
        name = checkpoint_paths.checkpoint_name(step, self.checkpoint_type)
        if whole := save.write(self._files.folder / name, note):
            self._hooks.after_commit(step)
        return whole

    def _save(
        self,
        step: int,
        state: TrainState,
        shapes: TrainState,
        *,
        is_last: bool,
        is_timed: bool = False,
    ) -> None:
        if not self._pax.saves or (self._newest is not None and self._newest >= step):
            return
        began = time.monotonic()
        self.wait_until_finished()  # a host's memory holds one copy of the state
        waited = time.monotonic() - began
        note = dataclasses.replace(
            self._before_save(step),
            run_id=self._hooks.run_id,
            is_milestone=self._keeping.is_milestone(step),
            is_timed=is_timed,
        )
        began = time.monotonic()  # until here, the devices were finishing their steps
        self._writing = self._writer.submit(
            self._write, PendingSave(state, shapes, self._how), step, note
        )
        self.saved_step = self._newest = step
        self._on_trial[step] = self._writing
        if is_last:  # the weights come before all else
            self.wait_until_finished()
        self._hooks.after_copy(step, is_last)
        self._saved_at = time.monotonic()
        self._hooks.stood_still(waited + self._saved_at - began)

    @property
    def is_overdue(self) -> bool:
        """Tells whether this host's clock asks for a save, and one could begin without a wait."""
        seconds = self._controls.seconds_between_saves
        is_late = seconds is not None and time.monotonic() - self._saved_at >= seconds
        return is_late and not self.is_writing

    def save_after_next_step(self) -> None:
        """Every host calls this at the same step."""
        self._is_asked_to_save = True

    def wait_until_finished(self) -> None:
        """Every host calls this at the same point, and all raise what any has run into."""
        writing, self._writing = self._writing, None
        if writing is None:
            return
        hosts.together(lambda: hosts.is_first() or writing.result())  # host 0 waits for their parts
        if hosts.those_where(hosts.together(writing.result) is None):
            raise DivergedError(f"The weights after step {self.saved_step} are not finite.")

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def check(self) -> None:
        """Raises what a save has run into, without waiting for it or for another host."""
        if self._hooks.lock:
            self._hooks.lock.require_not_lost()
        if self._writing and self._writing.done():
            self._writing.result() if hosts.several() else self.wait_until_finished()

    def reached_preemption(self, step: int) -> bool:
        return pax_patches.reached_preemption(step)

    def drop_old(self, step: float = math.inf, spared: int | None = None) -> None:
        """Prunes in the background, once the checkpoints before `step` have proved good.

        `spared` is the step of one that stays in any case, for a rollback.
        """
        proved = {
            saved: self._on_trial.pop(saved) for saved in list(self._on_trial) if saved < step
        }
        if proved and hosts.is_first():
            self._pruning.submit(self._prune, newest := max(proved), proved[newest], spared)

    def _prune(self, proved: int, writing: _Written | None, spared: int | None) -> None:
        if writing and (writing.exception() or writing.result() is None):
            return
        try:
            self._how.require_folder()
            self._pruner.prune(proved, spared)
            if proved != self.step_to_restore:  # whose place in the data may be an older one's
                self._hooks.before_pruning()
                self._files.drop_unused_notes(below=proved)
        except storage.StorageError as problem:
            _log.warning("Old checkpoints stay until the next save. %s", problem)

    def close(self, *, wait: bool) -> None:
        """Ends the background threads. The next start finishes whatever this cuts short."""
        if not wait:
            self._how.given_up.set()
        for thread in (self._writer, self._pruning):
            thread.shutdown(wait, cancel_futures=not wait)

    def come_to_rest(self) -> None:
        """Waits until nothing is being saved or pruned. Every host calls this."""
        with contextlib.suppress(DivergedError):
            self.wait_until_finished()
        self._pruning.submit(lambda: None).result()

    def restore_newest(self, partitioner: partitioning.Partitioner) -> TrainState:
        """Reads the state as a new start would, now that later checkpoints are set aside."""
        self._look_for_checkpoints()
        metadata, unused_key = partitioner.get_train_state_metadata(), jax.random.PRNGKey(0)
        return self.get_model_states(partitioner, metadata, unused_key)[0]

    def after_divergence(self, step: int, reached_before: int) -> int | None:
        """Sets aside the checkpoint whose weights gave that loss. Returns the last good step.

        A checkpoint that an earlier start got past is good, and a changed setting is at fault.
        """
        self.come_to_rest()
        self.close(wait=True)

        def last_good() -> int | None:
            steps = list(self._files.steps())
            is_unproved = self.saved_step is not None or reached_before < step
            if len(steps) > 1 and steps[-1] == step - 1 and is_unproved:
                self._files.set_aside(steps.pop())
            return max(steps, default=None)

        return hosts.from_first(last_good)

    def save_if_needed(
        self, step: int, state: TrainState, shapes: TrainState, specs: TrainState, _: object = None
    ) -> None:
        is_due = step % (self._pax.train_p.save_interval_steps or 1) == 0
        is_due = is_due or self._newest is None or self._keeping.is_milestone(step)
        is_asked, self._is_asked_to_save = self._is_asked_to_save, False
        # The last step is saved anyway, and is kept like any other.
        if is_due or (is_asked and step < self._pax.train_p.num_train_steps):
            with self._hooks.timeline.doing(Activity.SAVING):
                self._save(step, state, shapes, is_last=False, is_timed=not is_due)

    def save_final(
        self,
        step: int,
        *,
        partitioned_train_state: TrainState,
        train_state_unpadded_shape_dtype_struct: TrainState,
        **_: object,
    ) -> None:
        shapes = train_state_unpadded_shape_dtype_struct
        self._save(step, partitioned_train_state, shapes, is_last=True)
