"""Reading a tf.data stream ahead, so that its state can be saved while training goes on."""

import collections
import concurrent.futures
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import tensorflow as tf
from praxis import py_utils, pytypes

from paxml_exps.pax_adapter import tensor_iterator

_MOST_BATCHES = 32
_MOST_BYTES = 64 << 20

_Future = concurrent.futures.Future


class StreamBuffer:
    """Stands in for the stream's iterator. `first` are batches that come before the iterator's."""

    def __init__(
        self, iterator: Iterator[py_utils.NestedMap], first: Iterable[py_utils.NestedMap] = ()
    ) -> None:
        self.iterator = iterator
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "StreamBuffer")
        self._ahead = collections.deque(self._thread.submit(lambda b=b: b) for b in first)

    def begin(self, ids: tuple[int, ...]) -> pytypes.NestedShapeDtypeStruct:
        """Starts on the first batch, which takes longest. Returns its shapes, given that of ids."""
        if not self._ahead:
            self._ahead.append(self._thread.submit(next, self.iterator))

        def shape(spec: tf.TensorSpec) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(spec.dtype.as_numpy_dtype)
            return jax.ShapeDtypeStruct(ids[: spec.shape.rank], dtype)

        return jax.tree.map(shape, tensor_iterator(self.iterator).element_spec)

    def __iter__(self) -> "StreamBuffer":
        return self

    def __next__(self) -> py_utils.NestedMap:
        reading = self._ahead.popleft() if self._ahead else self._thread.submit(next, self.iterator)
        batch = reading.result()
        size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(batch))
        while len(self._ahead) < min(_MOST_BATCHES, 1 + _MOST_BYTES // max(size, 1)):
            self._ahead.append(self._thread.submit(next, self.iterator))
        return batch

    def _save(self) -> bytes:
        """Praxis would ask for all of the state each time that it peeks at a batch."""
        raise NotImplementedError

    def in_turn(self, save: Callable[[Sequence[py_utils.NestedMap]], None]) -> "_Future[None]":
        """Calls `save` while the iterator rests, with the batches that lie between here and it."""
        ahead = list(self._ahead)

        def batches() -> list[py_utils.NestedMap]:
            return [
                each.result() for each in ahead if not isinstance(each.exception(), StopIteration)
            ]

        return self._thread.submit(lambda: save(batches()))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
