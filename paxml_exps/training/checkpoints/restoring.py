"""Reading a checkpoint of any run, so that all hosts come to the same verdict on it."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
import tensorstore as ts
from jax import numpy as jnp
from paxml import partitioning, trainer_lib
from paxml.train_states import TrainState

from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.formats import bases, checkpoint_files
from paxml_exps.modeling.optimizers import schedule_free
from paxml_exps.training import hosts
from paxml_exps.training.checkpoints import layouts
from paxml_exps.training.checkpoints.arrays import ArrayReader, UnreadableError
from paxml_exps.training.checkpoints.checksum import Sums
from paxml_exps.training.checkpoints.layouts import CheckpointLayout
from paxml_exps.training.checkpoints.saving import in_group
from paxml_exps.training.checkpoints.snapshot import HostArray, Shape, corner

_log = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_NOT_AS_SAVED = {
    "mdl_vars": "its weights are not those that were saved",
    "opt_states": "its optimizer state is not the one that was saved",
}


def agreed(read: Callable[[], _Result]) -> _Result:
    """Calls `read`. If it finds damage on any host, every host raises UnreadableError."""

    def attempt() -> _Result | UnreadableError:
        try:
            return read()
        except UnreadableError as problem:
            return problem

    result = hosts.together(attempt)
    failed = hosts.those_where(isinstance(result, UnreadableError))
    if isinstance(result, UnreadableError):
        raise result
    if failed:
        raise UnreadableError(f"host {failed[0]} cannot read it")
    return result


def _damaged_base(base: object, why: object) -> InputError:
    """It is no UnreadableError, for which a run would set its own sound checkpoints aside."""
    return InputError(f"The base {base} is damaged: {why}. Restore a copy, or import it again.")


class _WithBase:
    """Reads some arrays from a checkpoint's base, and the others from itself."""

    def __init__(
        self, own: ArrayReader, base: "StoredCheckpoint", names: Mapping[str, str]
    ) -> None:
        self._own, self._base, self._names = own, base.checkpoint, names
        self._opened: list[ts.TensorStore] = []  # in the base
        with self._blaming_base():
            self._theirs = base.reader()

    @contextlib.contextmanager
    def _blaming_base(self) -> Iterator[None]:
        try:
            yield
        except UnreadableError as problem:
            raise _damaged_base(self._base, problem) from None

    def open(self, name: str) -> ts.TensorStore:
        if name not in self._names:
            return self._own.open(name)
        with self._blaming_base():
            self._opened.append(array := self._theirs.open(self._names[name]))
        return array

    def read(
        self, array: ts.TensorStore, starts: Sequence[Shape], shape: Shape
    ) -> dict[Shape, np.ndarray]:
        if not any(array is each for each in self._opened):
            return self._own.read(array, starts, shape)
        with self._blaming_base():
            return self._theirs.read(array, starts, shape)


class StoredCheckpoint:
    """Reads and verifies the arrays of one checkpoint, in whichever layout it has.

    Those that it leaves to a base are read from there, under the same names.
    """

    def __init__(self, checkpoint: storage.Address) -> None:
        self.checkpoint = storage.at(checkpoint)
        self.note = checkpoint_files.note_in(self.checkpoint)
        inside = self.checkpoint.children()
        # Pax's oldest checkpoints, such as MLPerf's, have no folder for the state.
        self._state = (
            self.checkpoint / layouts.STATE if layouts.STATE in inside else self.checkpoint
        )
        self._flax_file = self._state / layouts.FLAX_FILE if inside else self.checkpoint
        self.layout = (
            CheckpointLayout.of(self._state.children()) if inside else CheckpointLayout.FLAX
        )
        self._in_place_of: dict[str, str] = {}  # the arrays that are read for others, by name
        self._in_base = self.note.base.arrays if self.note and self.note.base else {}
        self._base = bases.find(self.checkpoint) if self._in_base else None

    def reader(self) -> "ArrayReader | _WithBase":
        own = ArrayReader(self._state, self.layout)
        return _WithBase(own, StoredCheckpoint(self._base), self._in_base) if self._base else own

    def take_average(self) -> None:
        """Reads the average of a schedule-free run as its weights, since that is what it scored."""
        is_listed = self.layout is not CheckpointLayout.FLAX and self.note and self.note.arrays
        names = self.note.arrays if self.note and is_listed else ()
        self._in_place_of = schedule_free.averages_among(names)
        if not self._in_place_of:
            raise InputError(
                f"The average that {self.checkpoint} validated cannot be read by itself. Use "
                "INITIAL_CHECKPOINT, or carry it over with `hf export` and `hf import`."
            )

    def _unpadded(self, name: str, given: Shape | None, stored: Shape) -> Shape:
        noted = self.note and self.note.arrays.get(name)
        saved = tuple(noted["shape"]) if noted else stored
        needed = saved if given is None else given
        fits = len(needed) == len(stored) and all(np.less_equal(needed, stored))
        if not fits or (noted and needed != saved):
            raise UnreadableError(f"{name} has the shape {list(saved)}, not {list(needed)}")
        return needed

    def _from_flax(self, wanted: TrainState, unpadded: Sequence[Shape | None]) -> list[HostArray]:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                self._flax_file.download(Path(scratch, layouts.FLAX_FILE))
            except storage.MissingError:
                raise UnreadableError("it has no state") from None
            try:
                leaves = [
                    np.asarray(x) for x in jax.tree.leaves(layouts.from_flax(scratch, wanted))
                ]
            except (MemoryError, OSError):
                raise
            except Exception as problem:  # all its bytes are here, so the fault is theirs
                raise UnreadableError(
                    " ".join(str(problem).split())[:240] or repr(problem)
                ) from None
        found = []
        for name, leaf, given in zip(self.layout.names(wanted), leaves, unpadded, strict=True):
            start, plain = (0,) * leaf.ndim, self._unpadded(name, given, leaf.shape)
            own = {start} if hosts.is_first() else set()
            found.append(
                HostArray(name, leaf.dtype, leaf.shape, plain, leaf.shape, {start: leaf}, own)
            )
        return found

    def pieces(
        self,
        wanted: TrainState,
        unpadded: Sequence[Shape | None],
        shardings: Sequence[jax.sharding.Sharding | None],
    ) -> list[HostArray]:
        """Reads the pieces that this host's devices need, in the dtypes that they were saved in."""
        if self.layout is CheckpointLayout.FLAX:
            return self._from_flax(wanted, unpadded)
        reader = self.reader()

        def read(
            task: tuple[str, jax.ShapeDtypeStruct, Shape | None, jax.sharding.Sharding | None],
        ) -> HostArray:
            name, like, given, sharding = task
            name = self._in_place_of.get(name, name)
            array, shape = reader.open(name), tuple(like.shape)
            plain = self._unpadded(name, given, array.shape)
            if len(shape) != len(plain):
                raise UnreadableError(f"{name} has the shape {list(plain)}, not {list(shape)}")
            holders: dict[Shape, set[int]] = {(0,) * len(shape): set(range(hosts.count()))}
            if sharding is not None:
                holders = {}
                for device, index in sharding.devices_indices_map(shape).items():
                    holders.setdefault(corner(index), set()).add(device.process_index)
            piece_shape = shape if sharding is None else sharding.shard_shape(shape)
            starts = [start for start, some in holders.items() if hosts.index() in some]
            own = {start for start in starts if min(holders[start]) == hosts.index()}
            pieces = reader.read(array, starts, piece_shape)
            return HostArray(name, array.dtype.numpy_dtype, shape, plain, piece_shape, pieces, own)

        names, leaves = self.layout.names(wanted), jax.tree.leaves(wanted)
        return storage.in_parallel(read, zip(names, leaves, unpadded, shardings, strict=True))

    def verify(self, arrays: Sequence[HostArray], *, knows_shapes: bool) -> None:
        """Raises UnreadableError if the checksums differ. Every host must call this."""
        self._verify([array.name for array in arrays], Sums.of(arrays).over_hosts(), knows_shapes)

    def _verify(self, names: list[str], sums: Sums, knows_shapes: bool) -> None:
        note = self.note
        for group, said in _NOT_AS_SAVED.items():
            chosen = in_group(group, names)
            if note and note.arrays:
                for name, bits, is_chosen in zip(names, sums.bits, chosen, strict=True):
                    if is_chosen and note.arrays.get(name, {}).get("sum") != bits:
                        if name in self._in_base:
                            raise _damaged_base(self._base, f"{said} ({name})")
                        raise UnreadableError(f"{said} ({name})")
            elif note and knows_shapes and any(chosen):
                saved = note.weights if group == "mdl_vars" else note.optimizer
                if sums.checksum(chosen).digest != saved:
                    raise UnreadableError(said)
        if not sums.checksum(in_group("mdl_vars", names)).is_finite:
            raise UnreadableError("its weights are not finite")
        if not (note and (note.arrays or knows_shapes)):
            _log.warning(
                "%s has no checksums to go by. No part of it is missing, but its values are not "
                "verified.",
                self.checkpoint,
            )


def _placed(
    array: HostArray, like: jax.ShapeDtypeStruct, sharding: jax.sharding.Sharding | None
) -> jax.Array | np.ndarray:
    pieces = {start: piece.astype(like.dtype, copy=False) for start, piece in array.pieces.items()}
    array.pieces.clear()
    if sharding is None:
        return pieces.popitem()[1]
    if array.piece_shape == array.shape:  # which a file of Flax holds for any mesh
        whole = pieces.popitem()[1]
        return jax.make_array_from_callback(
            array.shape, sharding, lambda index: whole[(*index, ...)]
        )
    return jax.make_array_from_callback(array.shape, sharding, lambda index: pieces[corner(index)])


def read_state(
    stored: StoredCheckpoint,
    wanted: TrainState,
    mesh: jax.sharding.Mesh | None,
    specs: TrainState | None,
    unpadded: TrainState | None = None,
) -> TrainState:
    """Reads the arrays that `wanted` has shapes for, onto the mesh or else into NumPy arrays."""
    leaves, tree = jax.tree.flatten(wanted)
    shardings: list[jax.sharding.Sharding | None] = [None] * len(leaves)
    if mesh is not None:
        each = tree.flatten_up_to(specs)
        shardings = [
            jax.sharding.NamedSharding(mesh, s or jax.sharding.PartitionSpec()) for s in each
        ]
    shapes: list[Shape | None] = [None] * len(leaves)
    if unpadded is not None:
        shapes = [tuple(leaf.shape) for leaf in jax.tree.leaves(unpadded)]
    arrays = agreed(lambda: stored.pieces(wanted, shapes, shardings))
    stored.verify(arrays, knows_shapes=unpadded is not None)
    return tree.unflatten(map(_placed, arrays, leaves, shardings))


def read_for(
    stored: StoredCheckpoint,
    metadata: trainer_lib.TrainStateMetadata,
    mesh: jax.sharding.Mesh | None,
) -> TrainState:
    """Reads the state that a partitioner's `metadata` describes. It is not replicated for pmap."""
    unpadded = metadata.unpadded_global_shapes
    wanted = unpadded if mesh is None else metadata.padded_global_shapes
    return read_state(stored, wanted, mesh, metadata.partition_specs, unpadded)


def load(
    step: int,
    checkpoint: storage.Address,
    partitioner: partitioning.Partitioner,
    *,
    weights_only: bool,
    averaged: bool = False,
) -> TrainState:
    """Reads the train state of any run's checkpoint, laid out for `partitioner`."""
    mesh, stored = partitioner.global_mesh, hosts.together(lambda: StoredCheckpoint(checkpoint))
    if averaged:
        stored.take_average()
    metadata = partitioner.get_train_state_metadata(
        weights_only and stored.layout is not CheckpointLayout.FLAX
    )
    try:
        state = read_for(stored, metadata, mesh)
    except UnreadableError as problem:
        other = "" if weights_only else " If it is of another optimizer, use INITIAL_WEIGHTS."
        raise InputError(f"Cannot read {checkpoint}: {problem}. Use another one.{other}") from None
    state = trainer_lib.replicate_model_state(state) if mesh is None else state
    return state.to_eval_state() if weights_only else state


def at_step(state: TrainState, step: int) -> TrainState:
    """Sets the state's step, and the optimizer's own counters, which the schedule follows."""

    def counter(leaf: jax.Array) -> jax.Array:
        return jax.jit(lambda x: jnp.full_like(x, step), out_shardings=leaf.sharding)(leaf)

    def in_optimizer(path: Sequence[object], leaf: jax.Array) -> jax.Array:
        name = getattr(path[-1], "key", getattr(path[-1], "name", None))
        return counter(leaf) if name == "count" else leaf

    opt_states = jax.tree_util.tree_map_with_path(in_optimizer, state.opt_states)
    return state.replace(step=counter(state.step), opt_states=opt_states)
