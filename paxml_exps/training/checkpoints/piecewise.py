"""Writing and reading a checkpoint on one host that has no room for all of it."""

import collections
import dataclasses
import itertools
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
from paxml.train_states import TrainState

from paxml_exps import storage
from paxml_exps.formats import checkpoint_files
from paxml_exps.training.checkpoints import arrays, layouts
from paxml_exps.training.checkpoints.checksum import Sums
from paxml_exps.training.checkpoints.restoring import StoredCheckpoint
from paxml_exps.training.checkpoints.saving import PendingSave, SaveSettings
from paxml_exps.training.checkpoints.snapshot import HostArray, Shape, within

CHUNK_BYTES = 32 << 20
PART_BYTES = 256 << 20  # of the chunks that are written, or read, together
SLAB_BYTES = 1 << 30  # a larger slab of several rows lies in a temporary file


class SaveInParts(PendingSave):
    """Writes one part after another, each as a host of its own would.

    `contents` gives each leaf of `shapes` in blocks of one shape, which its leading axes stack.
    """

    def __init__(self, shapes: TrainState, contents: Sequence[Iterable[np.ndarray]]) -> None:
        self._how, self._unpadded, self._contents = SaveSettings(), shapes, contents
        leaves, self._tree = jax.tree.flatten(shapes)
        self._any_leaf = jax.numpy.zeros(())
        self._names = self._how.layout.names(shapes)
        self._arrays = [
            HostArray(name, np.dtype(leaf.dtype), leaf.shape, leaf.shape, (), {}, set())
            for name, leaf in zip(self._names, leaves, strict=True)
        ]

    @staticmethod
    def _chunks(
        array: HostArray, blocks: Iterable[np.ndarray]
    ) -> Iterator[tuple[Shape, np.ndarray]]:
        """Cuts the blocks into chunks, and sets the array's `piece_shape` to theirs."""
        for number, block in enumerate(blocks):
            if not block.ndim:
                yield (), block
                continue
            stack = array.shape[: len(array.shape) - block.ndim]
            rows = math.ceil(len(block) / math.ceil(block.nbytes / CHUNK_BYTES))
            array.piece_shape = (*[1] * len(stack), rows, *block.shape[1:])
            place = [int(index) for index in np.unravel_index(number, stack)] if stack else []
            for first in range(0, len(block), rows):
                chunk = block[(*[None] * len(stack), slice(first, first + rows))]
                yield (*place, first, *[0] * (block.ndim - 1)), chunk

    def _parts(self) -> Iterator[list[HostArray]]:
        """Fills the arrays with pieces, and waits for each part to be taken from them."""
        size = 0
        for array, blocks in zip(self._arrays, self._contents, strict=True):
            for start, chunk in self._chunks(array, blocks):
                array.pieces[start], size = chunk, size + chunk.nbytes
                if size >= PART_BYTES:
                    yield self._arrays
                    size = 0
        if size:
            yield self._arrays

    def write(
        self, checkpoint: storage.Location, note: checkpoint_files.CheckpointRecord
    ) -> checkpoint_files.CheckpointRecord | None:
        folder, how, sums = checkpoint_files.while_unfinished(checkpoint), self._how, list[Sums]()
        (folder / checkpoint_files.UNFINISHED / "host-0").write(b"")
        for part in self._parts():
            sums.append(Sums.of(dataclasses.replace(a, own=set(a.pieces)) for a in part))
            arrays.write(folder / layouts.STATE, how.layout, part, how.metadata_key, len(sums))
        # The first host describes every array, and only now are all their chunks' shapes known.
        arrays.write(folder / layouts.STATE, how.layout, self._arrays, how.metadata_key, 0)
        self._describe(folder)
        if (whole := self._completed(note, Sums.total(sums))) is None:
            checkpoint_files.delete_unfinished(folder)
            return None
        arrays.join(folder / layouts.STATE, range(len(sums) + 1))
        (folder / checkpoint_files.NOTE_FILE).write(whole.to_bytes())
        checkpoint_files.commit(checkpoint)
        return whole


def room_for(shape: Shape, dtype: np.dtype, may_be_on_disk: bool) -> np.ndarray:
    """Returns an array to fill. If it is large and may be on disk, it lies in a temporary file."""
    if not may_be_on_disk or math.prod(shape) * dtype.itemsize <= SLAB_BYTES:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile(prefix="paxml-exps-") as file:
        # Unlike a sparse file, this fails at once on a full disk.
        os.posix_fallocate(file.fileno(), 0, math.prod(shape) * dtype.itemsize)
        return np.asarray(np.memmap(file, dtype, "r+", shape=shape))


class StoredInSlabs(StoredCheckpoint):
    """A slab is the rows of an array that share their chunks, without the padding of a mesh.

    Call `expect` first, and trust nothing that was read before `verify_all` has passed.
    """

    def expect(self, unpadded: TrainState) -> TrainState:
        """Takes the shapes of a train state, and returns one of the arrays' names."""
        leaves, tree = jax.tree.flatten(unpadded)
        names, self._reader = self.layout.names(unpadded), self.reader()
        self._opened = dict(zip(names, storage.in_parallel(self._reader.open, names), strict=True))
        self._shapes = {
            name: self._unpadded(name, tuple(leaf.shape), self._opened[name].shape)
            for name, leaf in zip(names, leaves, strict=True)
        }
        self._sums = collections.defaultdict[str, dict[Shape, Sums]](dict)  # of each chunk
        return tree.unflatten(names)

    def _chunk(self, name: str) -> Shape:
        return arrays.chunk_shape(self._opened[name])

    def _starts(self, name: str) -> list[Shape]:
        sizes = zip(self._shapes[name], self._chunk(name), strict=True)
        return list(itertools.product(*(range(0, size, step) for size, step in sizes)))

    def _read(self, name: str, starts: Sequence[Shape]) -> Iterator[tuple[Shape, np.ndarray]]:
        array, chunk, shape = self._opened[name], self._chunk(name), self._shapes[name]
        dtype = array.dtype.numpy_dtype
        together = max(PART_BYTES // (math.prod(chunk) * dtype.itemsize), 1)
        for first in range(0, len(starts), together):
            pieces = self._reader.read(array, starts[first : first + together], chunk)
            for start in list(pieces):
                one = HostArray(name, dtype, shape, shape, chunk, pieces, {start})
                self._sums[name][start] = Sums.of([one])
                yield start, within(pieces.pop(start), start, shape)

    def _filled(
        self, name: str, starts: Sequence[Shape], shape: Shape, on_disk: bool
    ) -> np.ndarray:
        if len(starts) == 1:
            return next(self._read(name, starts))[1]
        room = room_for(shape, self._opened[name].dtype.numpy_dtype, on_disk)
        for start, piece in self._read(name, starts):
            corner = np.subtract(start, starts[0])
            room[tuple(map(slice, corner, corner + piece.shape))] = piece
        return room

    def whole(self, name: str) -> np.ndarray:
        return self._filled(name, self._starts(name), self._shapes[name], on_disk=False)

    def slab(self, name: str, row: int) -> tuple[int, np.ndarray]:
        """Returns the first row of the slab that holds this row, and that slab."""
        (rows, *rest), height = self._shapes[name], self._chunk(name)[0]
        first = row - row % height
        starts = [start for start in self._starts(name) if start[0] == first]
        shape = min(height, rows - first), *rest
        return first, self._filled(name, starts, shape, on_disk=height > 1)

    def verify_all(self) -> None:
        """Reads what has not been read yet. Raises UnreadableError."""
        totals = []
        for name in self._shapes:
            unread = [start for start in self._starts(name) if start not in self._sums[name]]
            collections.deque(self._read(name, unread), maxlen=0)
            totals.append(Sums.total([Sums([0], [True]), *self._sums[name].values()]))
        sums = Sums([each.bits[0] for each in totals], [each.is_finite[0] for each in totals])
        self._verify(list(self._shapes), sums, knows_shapes=True)
