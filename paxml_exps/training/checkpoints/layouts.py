"""The three ways in which Pax lays out a checkpoint, and its own code for their names and files."""

import enum
import json
import tempfile
from collections.abc import Collection

import jax
import orbax.checkpoint as ocp
from etils import epath
from paxml import checkpoint_metadata, checkpoint_version, checkpoints
from paxml.train_states import TrainState

from paxml_exps import pax_adapter
from paxml_exps.formats.checkpoint_files import COMMIT_FILE, METADATA_FILE

STATE = "state"
FLAX_FILE = "checkpoint"


class CheckpointLayout(enum.Enum):
    OCDBT = "a few files for each host"
    ZARR = "a file for each piece of each array"
    FLAX = "one file, for pmap"

    @classmethod
    def of(cls, names: Collection[str]) -> "CheckpointLayout":
        """Tells the layout from the names in a checkpoint's `state` folder."""
        if "manifest.ocdbt" in names or any(name.startswith("ocdbt.") for name in names):
            return cls.OCDBT
        return cls.FLAX if FLAX_FILE in names and "step" not in names else cls.ZARR

    def names(self, state: TrainState) -> list[str]:
        """Returns the names of the arrays, in the order of the state's leaves."""
        if self is CheckpointLayout.ZARR:
            return pax_adapter.zarr_names(state)
        paths = [path for path, _ in jax.tree_util.tree_flatten_with_path(state)[0]]
        return [".".join(str(ocp.utils.get_key_name(key)) for key in path) for path in paths]

    @property
    def version(self) -> float:
        return checkpoint_version.get_version(self is CheckpointLayout.OCDBT)

    def describing_files(self, state: TrainState, unpadded: TrainState) -> dict[str, bytes]:
        """Returns the files that stock Pax reads beside the arrays.

        Only the types of the leaves of `state` count.
        """
        metadata = checkpoint_metadata.make_metadata(self.version, unpadded, unpadded)
        files = {METADATA_FILE: json.dumps(metadata).encode()}
        files |= {f"{item}/{COMMIT_FILE}": b"" for item in ("metadata", STATE)}
        return files | (_tree_files(state) if self is CheckpointLayout.OCDBT else {})


def _files_in(folder: epath.Path) -> dict[str, bytes]:
    return {f"{STATE}/{path.name}": path.read_bytes() for path in folder.iterdir()}


def _tree_files(state: TrainState) -> dict[str, bytes]:
    def how(leaf: object) -> ocp.SaveArgs:
        is_known = isinstance(leaf, jax.Array) or ocp.utils.is_supported_empty_aggregation_type(
            leaf
        )
        return ocp.SaveArgs(aggregate=not is_known)

    handler = checkpoints.PaxCheckpointHandler(use_ocdbt=True)
    arguments = jax.tree.map(how, state, is_leaf=ocp.utils.is_empty_or_leaf)
    with tempfile.TemporaryDirectory() as scratch:
        folder = epath.Path(scratch)
        pax_adapter.write_tree_files(handler, folder, state, arguments)
        handler.close()
        return _files_in(folder)


def to_flax(state: TrainState) -> dict[str, bytes]:
    handler = checkpoints.FlaxCheckpointHandler()
    with tempfile.TemporaryDirectory() as scratch:
        handler.save(epath.Path(scratch), item=state, version=CheckpointLayout.FLAX.version)
        handler.close()
        return _files_in(epath.Path(scratch))


def from_flax(folder: str, shapes: TrainState) -> TrainState:
    """Reads a state from Flax's file in `folder`, which must be on this machine."""
    handler = checkpoints.FlaxCheckpointHandler()
    return handler.restore(epath.Path(folder), item=shapes, version=CheckpointLayout.FLAX.version)
