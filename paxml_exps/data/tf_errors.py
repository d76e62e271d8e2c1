"""TensorFlow's errors about data, in a few lines."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from paxml_exps import storage
from paxml_exps.errors import InputError

_PASSING = (tf.errors.AbortedError, tf.errors.UnavailableError, tf.errors.DeadlineExceededError)


@contextlib.contextmanager
def plain_data_errors(data: str | None) -> Iterator[None]:
    """Unwraps what tf.data says of a bad file."""
    try:
        yield
    except tf.errors.DataLossError as problem:
        detail = re.sub(r"\{\{.*?\}\}|\[Op:.*", "", problem.message).strip()
        raise InputError(f"A file of {data} is damaged ({detail}). Copy it again.") from problem
    except tf.errors.OpError as problem:
        if ours := re.search(r"InputError: (.*)", problem.message):
            raise InputError(ours[1]) from problem
        if ours := re.search(r"(Unavailable|Missing|Forbidden)Error: (.*)", problem.message):
            raise getattr(storage, f"{ours[1]}Error")(ours[2]) from problem
        if "gs://" in problem.message and isinstance(problem, _PASSING):
            raise storage.UnavailableError.of(data, type(problem).__name__) from problem
        if "gs://" in problem.message:
            raise InputError(
                f"Cannot read from the bucket: {' '.join(problem.message.split())[:300]}\n"
                "Check the path, the network, and `gcloud auth application-default login`."
            ) from problem
        raise
