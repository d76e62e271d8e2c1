"""Pax's checkpointer, made to save only good states and to restore only whole ones."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax

from paxml_exps.errors import ExpsError
from paxml_exps.modeling.optimizers import schedule_free
from paxml_exps.training import hosts, restoring
from paxml_exps.training.checkpoint_files import CheckpointFiles, Note, find_checkpoint
from paxml_exps.training.checksum import checksum
from paxml_exps.training.controls import Controls
from paxml_exps.training.recorder import DivergedError

_log = logging.getLogger(__name__)


class Checkpointer:
    """Stands in for the one that Pax built.

    `before_save(step)` raises if the run has diverged, saves the input's place, and returns the
    rest of the checkpoint's note.
    """

    def __init__(
        self, pax: Any, files: CheckpointFiles, controls: Controls, before_save: Callable[..., Note]
    ) -> None:
        self._pax, self._files, self._controls = pax, files, controls
        self._before_save = before_save
        self._orbax = pax.checkpoint_manager._manager
        self._orbax.reload()
        self.step_to_restore: int | None = self._orbax.latest_step()
        self.saved_step: int | None = None
        # Finite weights can be about to give NaN. Until the next loss shows that they are not,
        # one more checkpoint is kept.
        self._on_trial: int | None = None
        self._keep = self._orbax._options.max_to_keep
        self._orbax._options.max_to_keep = self._keep and self._keep + 1
        self._orbax._options.keep_period = controls.milestone_steps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pax, name)

    def get_model_states(self, partitioner: Any, metadata: Any, key: Any, _: Any = None) -> Any:
        """The train state, its provenance, the number of weights and a key."""
        self._metadata, self._is_pmap = metadata, partitioner.global_mesh is None
        if self.step_to_restore is not None:
            return self._newest_whole(
                lambda: self._pax.get_model_states(partitioner, metadata, key)
            )
        self._pax._step_to_restore = None
        state, provenance, *rest = self._pax.get_model_states(partitioner, metadata, key)
        if self._controls.initial:
            state, provenance = self._initial(state, partitioner), None
        return state, provenance, *rest

    def _initial(self, random: Any, partitioner: Any) -> Any:
        controls = self._controls
        step, checkpoint = find_checkpoint(str(controls.initial))
        weights_only = controls.initial_weights_only
        if not self._is_pmap:  # the devices may not hold two states
            for leaf in jax.tree.leaves(
                [random.mdl_vars, [] if weights_only else random.opt_states]
            ):
                leaf.delete()
        state = restoring.load(step, checkpoint, partitioner, weights_only=weights_only)
        if weights_only and schedule_free.is_saved_in(checkpoint):
            _log.warning(
                "INITIAL_WEIGHTS takes the weights at which %s trained, not the average that it "
                "validated. `hf export` and `hf import` carry the average over.",
                checkpoint,
            )
        if weights_only:
            opt_states = schedule_free.started_at(state.mdl_vars, random.opt_states)
            state, step = random.replace(mdl_vars=state.mdl_vars, opt_states=opt_states), 0
        step = step if controls.initial_step is None else controls.initial_step
        taken = "weights" if weights_only else "weights and optimizer state"
        _log.info("Starting at step %d with the %s of %s.", step, taken, checkpoint)
        return restoring.at_step(state, step)

    def _newest_whole(self, read: Callable[[], Any]) -> Any:
        damaged: dict[int, str] = {}
        for step in sorted(self._orbax.all_steps(), reverse=True):
            self._pax._step_to_restore = self.step_to_restore = step
            try:
                result = restoring.agreed(read)
                note = self._files.note(step)
                restoring.verify(result[0], self._metadata, note, is_pmap=self._is_pmap)
                break
            except restoring.UnreadableError as problem:
                damaged[step], result = str(problem), None
        else:
            raise ExpsError(
                f"No checkpoint in {self._files.job_dir} can be restored. That of step "
                f"{max(damaged)} fails with: {damaged[max(damaged)]}\nIf the optimizer has "
                "changed, start a new run with INITIAL_WEIGHTS. Else copy the folder again."
            )
        for step, why in damaged.items():
            aside = hosts.from_first(functools.partial(self._files.set_aside, step))
            _log.warning(
                "The checkpoint of step %d is damaged: %s. It is now %s.", step, why, aside
            )
        self._orbax.reload()
        self._on_trial = self.step_to_restore
        return result

    def _save(self, step: int, state: Any, shapes: Any, specs: Any) -> None:
        latest = self._orbax.latest_step()
        if not self._pax._enable_checkpoint_saving or (latest is not None and latest >= step):
            return
        self._pax.wait_until_finished()
        self._drop_unused_notes()
        self._files.notes_of(step).mkdir(parents=True, exist_ok=True)
        note = self._before_save(step)
        weights = checksum(state.mdl_vars, shapes.mdl_vars, is_pmap=self._is_pmap)
        if not weights.is_finite:
            raise DivergedError(f"The weights after step {step} are not finite.", step)
        optimizer = checksum(state.opt_states, shapes.opt_states, is_pmap=self._is_pmap)
        if hosts.is_first():
            note = dataclasses.replace(note, weights=weights.digest, optimizer=optimizer.digest)
            self._files.write_note(step, note)
        self._pax.save_final(
            step,
            partitioned_train_state=state,
            train_state_unpadded_shape_dtype_struct=shapes,
            train_state_pspecs=specs,
        )
        if latest is None:  # even an asynchronous run has a checkpoint before it has a loss
            self._pax.wait_until_finished()
        self.saved_step = self._on_trial = step

    def is_on_trial(self, step: int) -> bool:
        """Whether the loss of `step` is the first from the newest checkpoint's weights."""
        return self._on_trial is not None and self._on_trial < step

    def drop_old(self) -> None:
        """Call it once the newest checkpoint has proved good."""
        self._on_trial = None
        if self._orbax._finalize_thread is not None:  # still being written
            return
        options = self._orbax._options
        with_spare, options.max_to_keep = options.max_to_keep, self._keep
        old = hosts.from_first(self._orbax._get_old_steps_to_remove)
        options.max_to_keep = with_spare
        for step in old:
            self._orbax.delete(step)
        self._drop_unused_notes()

    def _drop_unused_notes(self) -> None:
        if hosts.is_first():
            self._files.drop_unused_notes(below=self._orbax.latest_step() or 0)

    def after_divergence(self, step: int, reached_before: int) -> int | None:
        """Sets aside the checkpoint whose weights gave that loss. Returns the last good step.

        A checkpoint that an earlier start got past is good, and a changed setting is at fault.
        """
        self._pax.wait_until_finished()
        steps = sorted(self._orbax.all_steps())
        is_unproved = self.saved_step is not None or reached_before < step
        if len(steps) > 1 and steps[-1] == step - 1 and is_unproved:
            if hosts.is_first():
                self._files.set_aside(steps[-1])
            steps.pop()
        return max(steps, default=None)

    def save_if_needed(self, step: int, state: Any, shapes: Any, specs: Any, _: Any = None) -> None:
        milestone = self._controls.milestone_steps
        if self._orbax.should_save(step) or (milestone and step % milestone == 0):
            self._save(step, state, shapes, specs)
            self._orbax.check_for_errors()

    def save_final(
        self,
        step: int,
        *,
        partitioned_train_state: Any,
        train_state_unpadded_shape_dtype_struct: Any,
        train_state_pspecs: Any,
        **_: Any,
    ) -> None:
        shapes = train_state_unpadded_shape_dtype_struct
        self._save(step, partitioned_train_state, shapes, train_state_pspecs)
        self._pax.wait_until_finished()
