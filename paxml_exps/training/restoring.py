"""Reading a checkpoint so that all hosts come to the same verdict on it."""

import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
from etils import epath
from jax import numpy as jnp
from orbax.checkpoint.multihost import utils as orbax_hosts
from paxml import checkpoint_types, checkpoints, trainer_lib

from paxml_exps.errors import InputError
from paxml_exps.training import hosts
from paxml_exps.training.checkpoint_files import CheckpointFiles, Note
from paxml_exps.training.checksum import checksum

# The fault of the devices, the network or the user's rights, and no reason to lose steps.
_NO_DAMAGE = re.compile(
    "RESOURCE_EXHAUSTED|UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENT"
)


class UnreadableError(InputError):
    pass


def agreed(read: Callable[[], Any]) -> Any:
    """The result of `read`. If it fails on any host, every host raises UnreadableError."""
    result, said = None, None
    # Only some hosts read a damaged chunk. The others would wait at Orbax's barriers for ever.
    with mock.patch.object(orbax_hosts, "should_skip_process_sync", lambda: True):
        try:
            result = read()
        except Exception as problem:  # TensorStore, msgpack and Pax each have their own kinds
            if isinstance(problem, MemoryError | PermissionError) or _NO_DAMAGE.search(
                str(problem)
            ):
                raise
            brief = re.sub(r'[^"]*/checkpoint_\d+/(?=state)', "", " ".join(str(problem).split()))
            said = brief.partition(" [")[0][:240] or type(problem).__name__
    if failed := hosts.those_where(said is not None):
        raise UnreadableError(said or f"host {failed[0]} cannot read it")
    return result


def verify(state: Any, metadata: Any, note: Note | None, *, is_pmap: bool) -> None:
    """Raises UnreadableError. `state` may lack the optimizer's part."""
    shapes = metadata.unpadded_global_shapes
    weights = checksum(state.mdl_vars, shapes.mdl_vars, is_pmap=is_pmap)
    said = None if weights.is_finite else "its weights are not finite"
    if note and weights.digest != note.weights:
        said = "its weights are not those that were saved"
    if note and state.opt_states:
        optimizer = checksum(state.opt_states, shapes.opt_states, is_pmap=is_pmap)
        if optimizer.digest != note.optimizer:
            said = said or "its optimizer state is not the one that was saved"
    if hosts.those_where(said is not None):
        raise UnreadableError(said or "another host read other values")


def load(step: int, checkpoint: epath.Path, partitioner: Any, *, weights_only: bool) -> Any:
    """The train state in a checkpoint of any run, laid out for `partitioner`. Writes nothing."""
    is_pmap = partitioner.global_mesh is None
    is_one_file = (checkpoint / "state" / "checkpoint").exists() and is_pmap
    metadata = partitioner.get_train_state_metadata(weights_only and not is_one_file)
    kinds = checkpoint_types.CheckpointType

    def read() -> Any:
        return checkpoints.restore_checkpoint(
            metadata.unpadded_global_shapes if is_pmap else metadata.padded_global_shapes,
            checkpoint.parent,
            global_mesh=partitioner.global_mesh,
            checkpoint_type=kinds.FLAX if is_pmap else kinds.GDA,
            state_specs=metadata.partition_specs,
            step=step,
            state_unpadded_shape_dtype_struct=metadata.unpadded_global_shapes,
            tensorstore_use_ocdbt=(checkpoint / "state" / "manifest.ocdbt").exists(),
        )

    try:
        state = agreed(read)
        state = trainer_lib.replicate_model_state(state) if is_pmap else state
        note = CheckpointFiles(checkpoint.parent.parent).note(step)
        verify(state, metadata, note, is_pmap=is_pmap)
    except UnreadableError as problem:
        other = "" if weights_only else " If it is of another optimizer, use INITIAL_WEIGHTS."
        raise InputError(f"Cannot read {checkpoint}: {problem}. Use another one.{other}") from None
    return state.to_eval_state() if weights_only else state


def at_step(state: Any, step: int) -> Any:
    """Also sets the optimizer's own counters, which are what the schedule follows."""

    def counter(leaf: Any) -> Any:
        return jax.jit(lambda x: jnp.full_like(x, step), out_shardings=leaf.sharding)(leaf)

    def in_optimizer(path: Any, leaf: Any) -> Any:
        name = getattr(path[-1], "key", getattr(path[-1], "name", None))
        return counter(leaf) if name == "count" else leaf

    opt_states = jax.tree_util.tree_map_with_path(in_optimizer, state.opt_states)
    return state.replace(step=counter(state.step), opt_states=opt_states)
