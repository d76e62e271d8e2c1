"""Calling Python from a tf.data pipeline."""

import atexit
import functools
import gc
from collections.abc import Callable, Sequence

import tensorflow as tf


def _end_iterators() -> None:
    """An iterator reads ahead, and waits for those reads when it is freed.

    A read that calls Python never returns once the interpreter is shutting down, so a process that
    frees its iterators only then can hang for ever.
    """
    kinds = tf.data.Iterator.__subclasses__()
    for each in gc.get_referrers(*kinds):
        if type(each) in kinds:
            vars(each).clear()


@functools.cache
def _end_iterators_at_exit() -> None:
    atexit.register(_end_iterators)


def in_python(
    function: Callable[..., object],
    arguments: Sequence[tf.Tensor | int],
    types: tf.DType | Sequence[tf.DType],
) -> tf.Tensor | list[tf.Tensor]:
    """Calls `function` as a stateless operation, so that tf.data can checkpoint its pipeline."""
    _end_iterators_at_exit()
    return tf.numpy_function(function, arguments, types, stateful=False)
