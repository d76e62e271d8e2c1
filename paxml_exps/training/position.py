"""The place that a run has reached in its training data."""

import io
import logging
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import tensorflow as tf
from etils import epath
from paxml import seqio_input
from praxis import base_hyperparams, base_input, py_utils

from paxml_exps.data.protocols import Seekable
from paxml_exps.training.failures import is_full_disk

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30
_ORDER_DEPENDS_ON = {
    "hosts": "The number of hosts",
    "seed": "TRAINING_SEED",
    "data": "The training data",
}
# A saved tf.data iterator holds file names, and is only good for the same graph.
_STATE_DEPENDS_ON = {"location": "the data has moved", "tensorflow": "TensorFlow has changed"}


def _iterator(pipeline: Any) -> tf.train.Checkpoint:
    """Pax saves the NumPy wrapper around it, which TensorFlow 2.9 cannot."""
    return tf.train.Checkpoint(iterator=pipeline._iter._iterator)


def _is_plain_seqio(pipeline: Any) -> bool:
    return type(pipeline).save is seqio_input.SeqIOInput.save


def _accounts_for_peek(pipeline: Any) -> bool:
    """Praxis's own `get_state` does, and gives the state from before it."""
    cls, base = type(pipeline), base_input.BaseInput
    return cls.save is base.save and cls.get_state is base.get_state


def _save_state(pipeline: Any, path: epath.Path) -> None:
    # A batch that Pax has peeked at is behind the iterator, and not yet trained on.
    peeked, archive = None if _accounts_for_peek(pipeline) else pipeline._peek, io.BytesIO()
    if _is_plain_seqio(pipeline):
        _iterator(pipeline).write(str(path))
    else:
        pipeline.save(path)
    rows = peeked.FlattenItems() if peeked is not None else ()
    arrays: dict[str, Any] = {key: np.asarray(value)[: pipeline.batch_size] for key, value in rows}
    np.savez(archive, **arrays)
    path.with_suffix(".npz").write_bytes(archive.getvalue())


def _restore_state(pipeline: Any, path: epath.Path) -> None:
    peeked = np.load(io.BytesIO(path.with_suffix(".npz").read_bytes()))
    if _is_plain_seqio(pipeline):
        _iterator(pipeline).read(str(path)).assert_consumed()
    else:
        pipeline.restore(path)
    if peeked.files:
        pipeline._peek = py_utils.NestedMap()
        for key, rows in peeked.items():
            padding = [(0, pipeline.batch_padding_size)] + [(0, 0)] * (rows.ndim - 1)
            pipeline._peek.Set(key, np.pad(rows, padding))


class Position:
    """Moves the training input to where a checkpoint left it, by the best means that it has.

    A seekable input seeks. Any other restores its saved state, or else reads and drops the batches
    that the run has had. Where the order itself has changed, it begins anew, and says so.
    """

    def __init__(self, config: Any, pipeline: Any, data: str | None) -> None:
        self._config, self.pipeline = config, pipeline
        self._can_save = not isinstance(pipeline, Seekable)
        location = getattr(config, "data", None)
        is_relative = isinstance(location, str) and os.path.exists(location)
        self.stream: dict[str, Any] = {
            "hosts": None if isinstance(pipeline, Seekable) else jax.process_count(),
            "seed": config.input_random_seed,
            "data": data,
            "skip": getattr(config, "num_batches_to_skip", None) or 0,
            "location": os.path.realpath(str(location)) if is_relative else str(location),
            "tensorflow": tf.__version__,
            "since": 0,  # the batches that the run had taken when this order began
        }

    def _file(self, folder: epath.Path) -> epath.Path:
        return folder / f"host-{jax.process_index()}"

    def save(self, folder: epath.Path, batches: int) -> None:
        if not self._can_save or batches == self.stream["since"]:
            return
        try:
            _save_state(self.pipeline, self._file(folder))
        except (NotImplementedError, ValueError, TypeError, tf.errors.OpError) as problem:
            if is_full_disk(problem):
                raise
            # A bucket may work again at the next checkpoint.
            self._can_save = isinstance(problem, tf.errors.UnavailableError)
            _log.warning(
                "%s cannot save its place (%s), so a resume will read the data again up to it. "
                "Give it get_state and set_state, or build it from stateless tf.data steps.",
                type(self.pipeline).__name__,
                " ".join(str(problem).split())[:160] or type(problem).__name__,
            )

    def _begin(self, since: int) -> None:
        config = self._config.clone()
        if since and config.input_random_seed is not None:
            config.input_random_seed += since
        if hasattr(config, "num_batches_to_skip"):
            config.num_batches_to_skip = None if since else self.stream["skip"]
        self.pipeline = base_hyperparams.instantiate(config)
        self.stream["since"] = since

    def _read_on(self, count: int, why: str, check_stop: Callable[[], None]) -> None:
        _log.warning(
            "Reading and dropping %s batches to find the run's place, since %s. The batches are "
            "those of an uninterrupted run if the input has one fixed order, the same as before.",
            f"{count:,}",
            why,
        )
        said_at = time.monotonic()
        for done in range(count):
            self.pipeline.get_next()
            check_stop()
            if time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
                said_at = time.monotonic()
                _log.info("Dropped %s of %s batches.", f"{done:,}", f"{count:,}")

    def restore(
        self,
        folder: epath.Path,
        batches: int,
        saved: dict[str, Any] | None,
        check_stop: Callable[[], None],
    ) -> None:
        """`saved` is the `stream` of the checkpoint's note, if it has one."""
        if not batches:
            return
        differs = {key for key, value in (saved or {}).items() if self.stream.get(key) != value}
        reordered = [said for key, said in _ORDER_DEPENDS_ON.items() if key in differs]
        if reordered:
            _log.warning(
                "%s has changed, so this resume is not exact: the data comes in a new order, and "
                "the run may see text again, with a lower loss for it.%s",
                reordered[-1],
                " A token store resumes on any number of hosts." * (differs >= {"hosts"}),
            )
        if saved and "skip" in differs:  # it applied once, as it was then
            self.stream["skip"] = saved["skip"]
            self._begin(0)
        if isinstance(self.pipeline, Seekable):
            if saved is None:
                _log.warning("The checkpoint has no note of its data. Taking it to be this data.")
            self.pipeline.seek(batches)
            return
        since = batches if reordered else saved["since"] if saved else 0
        if since:
            self._begin(since)
        if since == batches:
            return
        why = next((said for key, said in _STATE_DEPENDS_ON.items() if key in differs), None)
        if why is None and saved and self._file(folder).with_suffix(".npz").exists():
            try:
                _restore_state(self.pipeline, self._file(folder))
                return
            except Exception as problem:  # a damaged file fails in many ways
                why = f"its saved place cannot be read ({type(problem).__name__})"
                self._begin(since)
        self._read_on(batches - since, why or "the checkpoint does not hold it", check_stop)
