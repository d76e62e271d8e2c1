"""The place that a run has reached in its training data."""

import concurrent.futures
import dataclasses
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import tensorflow as tf
from praxis import base_hyperparams, base_input, pax_fiddle, pytypes

from paxml_exps import storage
from paxml_exps.data.c4_input import C4Input
from paxml_exps.data.protocols import Drawn, Seekable
from paxml_exps.formats.checkpoint_files import CheckpointRecord
from paxml_exps.formats.record import Input, Makeup
from paxml_exps.training.feeding import input_state
from paxml_exps.training.feeding.stream_buffer import StreamBuffer

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30
_ORDER_DEPENDS_ON = {
    "hosts": "The number of hosts",
    "seed": "TRAINING_SEED",
    "data": "The training data",
    "shape": "The shape of a batch",
}
# A saved tf.data iterator holds file names, and is only good for the same graph.
_STATE_DEPENDS_ON = {"location": "the data has moved", "tensorflow": "TensorFlow has changed"}
_UNSAVABLE = (
    NotImplementedError,
    ValueError,
    TypeError,
    tf.errors.FailedPreconditionError,
    tf.errors.UnimplementedError,
)
_LATER_KEYS = ("shape", "asked")


def completed_from_record(then: Makeup, note: CheckpointRecord) -> CheckpointRecord:
    """Completes a checkpoint's note of format 1 or 2 from the record of its run."""
    batch, stream, rows = then.input.global_batch, note.stream, note.rows
    skip = stream.get("skip", 0)
    if rows is None and stream.get("hosts", 0) is None and batch:  # format 1 counted no rows
        rows = {stream["data"]: (note.batches + skip) * batch}
    asked = then.attributes.get("TRAINING_NUM_BATCHES_TO_SKIP", skip) or 0
    stream = stream | {"shape": [batch, then.input.seq_len], "asked": asked}
    return dataclasses.replace(note, stream=stream, rows=rows)


def _order_of(stream: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in stream.items() if key not in _LATER_KEYS}


class DataPosition:
    """Moves the training input to where a checkpoint left it, by the best means that it has.

    A seekable input seeks. Any other restores its nearest saved state, and reads and drops the
    batches from there on. Where the order itself has changed, it begins anew, and says so.
    """

    def __init__(
        self, config: pax_fiddle.Config, pipeline: base_input.BaseInput, batches: Input
    ) -> None:
        self._config, self.pipeline, self._batches = config, pipeline, batches
        self._can_save = not isinstance(pipeline, Seekable)
        skip = getattr(config, "num_batches_to_skip", None) or 0
        location = getattr(config, "data", None)
        is_relative = isinstance(location, str) and os.path.exists(location)
        self.stream: dict[str, Any] = {
            "hosts": None if isinstance(pipeline, Seekable) else jax.process_count(),
            "seed": config.input_random_seed,
            "data": batches.data,
            "shape": [batches.global_batch, batches.seq_len],
            "skip": skip,  # before the run's first batch
            "asked": skip,  # by the latest start
            "ahead": 0,  # the batches that later starts and rollbacks have skipped as well
            "location": os.path.realpath(str(location)) if is_relative else str(location),
            "tensorflow": tf.__version__,
            "since": 0,  # the batches that the run had taken when this order began
        }
        self._first_step, self._rows_before = 0, dict[str, int]()
        self._skipped: dict[str, int] = {}
        self._reader: StreamBuffer | None = None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "DataPosition")
        self._saving: concurrent.futures.Future[None] | None = None

    def anew(self) -> "DataPosition":
        """Closes this one, and returns one that can be restored to an earlier place."""
        self.close()
        pipeline = self.pipeline
        if not isinstance(pipeline, Seekable):
            pipeline = base_hyperparams.instantiate(self._config)
        position = DataPosition(self._config, pipeline, self._batches)
        position.begin_at(self._first_step)
        return position

    def begin_at(self, step: int) -> None:
        """Tells the input the step at which the run took its first batch."""
        self._first_step = step
        if isinstance(self.pipeline, Drawn):
            self.pipeline.begin_at(step - self.stream["ahead"])
            self._skipped = self.pipeline.rows_given(self.stream["ahead"])

    def rows_given(self, batches: int) -> dict[str, int] | None:
        if not isinstance(self.pipeline, Drawn):
            return None
        return {**self._rows_before, **self.pipeline.rows_given(batches + self.stream["ahead"])}

    def rows_trained_on(self, batches: int) -> list[int] | None:
        """Counts each corpus's rows after so many batches, with those of any parent.

        The last entry counts all the corpora that the run no longer reads.
        """
        if not isinstance(self.pipeline, Drawn):
            return None
        given = self.pipeline.rows_given(batches + self.stream["ahead"])
        former = sum(rows for key, rows in self._rows_before.items() if key not in given)
        return [*(rows - self._skipped.get(key, 0) for key, rows in given.items()), former]

    def _take_over(self, batches: int, rows: dict[str, int], has_other_data: bool) -> None:
        if has_other_data:
            _log.warning(
                "The training data has changed. Each corpus that the run has read before goes on "
                "from its place, and a new one starts at its beginning."
            )
        self._rows_before = rows  # a corpus may come back
        self.pipeline.take_over(batches, rows)

    def start_reading(self) -> None:
        """Call it once the input is at its place."""
        self._reader = input_state.read_ahead(self.pipeline)

    def begin_first_batch(self) -> pytypes.NestedShapeDtypeStruct | None:
        """Starts to read a stream of raw files, and returns the shapes of its global batch."""
        if not (self._reader and isinstance(self.pipeline, C4Input)):
            return None
        rows = self.pipeline.batch_size + self.pipeline.batch_padding_size
        length = self.pipeline.task_feature_lengths["targets"]
        return self._reader.begin((rows * jax.process_count(), length))

    def _failed(self, problem: Exception) -> None:
        said = " ".join(str(problem).split())[:160] or type(problem).__name__
        if isinstance(problem, _UNSAVABLE) and not isinstance(problem, storage.StorageError):
            self._can_save = False
            _log.warning(
                "%s cannot save its place (%s), so a resume will read the data again up to it. "
                "Give it get_state and set_state, or build it from stateless tf.data steps.",
                type(self.pipeline).__name__,
                said,
            )
        else:
            _log.warning("The place in the data is not saved until the next checkpoint (%s).", said)

    def save(self, folder: storage.Address, batches: int) -> None:
        """Most of the work is in the background. A failure costs a resume only time."""
        if not self._can_save or batches == self.stream["since"]:
            return
        facts, scratch = {"batches": batches, "stream": dict(self.stream)}, None

        def finish(scratch: Path, wait: Callable[[], None]) -> None:
            try:
                wait()
                input_state.publish(scratch, storage.at(folder), facts)
            except concurrent.futures.CancelledError:
                pass
            except Exception as problem:
                self._failed(problem)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)

        try:
            scratch = Path(tempfile.mkdtemp(prefix="paxml-exps-"))
            wait = input_state.capture(self.pipeline, scratch)
        except (*_UNSAVABLE, OSError, tf.errors.OpError) as problem:
            self._failed(problem)
            if scratch:
                shutil.rmtree(scratch, ignore_errors=True)
        else:
            self._saving = self._thread.submit(finish, scratch, wait)

    def wait(self, seconds: float | None = None) -> None:
        if self._saving:
            concurrent.futures.wait([self._saving], seconds)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self._reader:
            self._reader.close()

    def warn_of_repeats(self, source: str, batches: int, theirs: dict[str, Any]) -> None:
        """Warns if the run that gave the first weights has already trained on this data."""
        if not batches or not self.stream["data"] or theirs.get("data") != self.stream["data"]:
            return
        had = theirs.get("skip", 0) + theirs.get("ahead", 0) + batches
        has_same_order = not theirs.get("since") and all(
            theirs.get(key, self.stream[key]) == self.stream[key] for key in _ORDER_DEPENDS_ON
        )
        if not has_same_order:
            _log.warning(
                "%s has trained on this data in another order. This run may see that text again, "
                "with a lower loss for it.",
                source,
            )
        elif self.stream["skip"] < had:
            _log.warning(
                "%s has already trained on this data up to batch %d, so this run sees that text "
                "again, and its training loss reads too low. With the same global batch, "
                "TRAINING_NUM_BATCHES_TO_SKIP=%d goes on with new text.",
                source,
                had,
                had,
            )

    def _begin(self, since: int) -> None:
        config = self._config.clone()
        if since and config.input_random_seed is not None:
            config.input_random_seed += since
        if hasattr(config, "num_batches_to_skip"):
            config.num_batches_to_skip = None if since else self.stream["skip"]
        self.pipeline = base_hyperparams.instantiate(config)
        self.stream["since"] = since
        self.begin_at(self._first_step)

    def _read_on(self, count: int, check_stop: Callable[[], None]) -> None:
        said_at = time.monotonic()
        for done in range(count):
            self.pipeline.get_next_padded()  # which starts with a batch that was peeked at
            check_stop()
            if time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
                said_at = time.monotonic()
                _log.info("Dropped %s of %s batches.", f"{done:,}", f"{count:,}")

    def _saved_places(
        self, folder: storage.Location, batches: int, saved: Mapping[str, object]
    ) -> Iterator[tuple[storage.Location, int, dict[str, str | None]]]:
        """Yields the saved states of this order, nearest first, with their batches and files."""
        if files := input_state.of_format_1(folder):
            yield folder, batches, files
        steps = [int(name) for name in folder.parent.children() if name.isdigit()]
        for step in sorted((step for step in steps if step <= int(folder.name)), reverse=True):
            index = input_state.index_in(place := folder.parent / str(step))
            is_same = index and _order_of(index["stream"]) == _order_of(saved)
            if index and is_same and index["batches"] <= batches:
                yield place, index["batches"], index["files"]

    def _what_differs(self, saved: dict[str, Any], *, counts_rows: bool) -> set[str]:
        """An input that counts its rows goes on from them at any size of a batch."""
        differs = {key for key, value in saved.items() if self.stream.get(key) != value}
        if counts_rows and saved.get("shape", [])[1:] == self.stream["shape"][1:]:
            differs.discard("shape")
        return differs

    def restore(
        self,
        folder: storage.Address,
        batches: int,
        note: CheckpointRecord | None,
        check_stop: Callable[[], None],
        passing_over: int = 0,
    ) -> None:
        """Moves to the batch after those of a checkpoint, whose input's states are in `folder`.

        From there, it passes over so many further batches.
        """
        if not (batches or passing_over):
            return
        saved = note.stream if note else {}
        rows = note.rows if note and isinstance(self.pipeline, Drawn) else None
        differs = self._what_differs(saved, counts_rows=bool(rows))
        takes_over = rows and not differs & {"seed", "shape"}
        has_other_data, differs = "data" in differs, differs - ({"data"} if takes_over else set())
        reordered = [said for key, said in _ORDER_DEPENDS_ON.items() if key in differs]
        if reordered:
            _log.warning(
                "%s has changed, so this resume is not exact: the data comes in a new order, and "
                "the run may see text again, with a lower loss for it.%s",
                reordered[-1],
                " A token store resumes on any number of hosts." * (differs >= {"hosts"}),
            )
        was_ahead = saved.get("ahead", 0)
        more = passing_over + self.stream["asked"] - saved.get("asked", self.stream["asked"])
        if "skip" in differs:  # it applied once, as it was then
            self.stream["skip"] = saved["skip"]
            self._begin(0)
        if isinstance(self.pipeline, Seekable):
            if note is None:
                _log.warning("The checkpoint has no note of its data. Taking it to be this data.")
            self.stream["ahead"] = was_ahead + more
            self.begin_at(self._first_step)
            if rows and takes_over:
                self._take_over(batches + was_ahead, rows, has_other_data)
            self.pipeline.seek(batches + self.stream["ahead"])
            return
        since = batches if reordered else saved.get("since", 0)
        if since:
            self._begin(since)
        self.stream["ahead"] = ahead = max(more + was_ahead * (not reordered), since - batches)
        if since == batches:
            self._read_on(ahead, check_stop)
            return
        why = next((said for key, said in _STATE_DEPENDS_ON.items() if key in differs), None)
        why = why or ("the run now skips fewer" if ahead < was_ahead else None)
        places = self._saved_places(storage.at(folder), batches, saved) if saved and not why else ()
        for place, reached, files in places:
            try:
                input_state.restore(self.pipeline, place, files)
            except Exception as problem:  # a damaged file fails in many ways
                is_missing = isinstance(problem, storage.MissingError)
                if isinstance(problem, storage.StorageError) and not is_missing:
                    raise
                why = f"its saved place cannot be read ({type(problem).__name__})"
                self._begin(since)
                continue
            if reached < batches:
                _log.info("Reading on from the place in the data at step %s.", place.name)
            self._read_on(batches + ahead - reached - was_ahead, check_stop)
            return
        _log.warning(
            "Reading and dropping %s batches to find the run's place, since %s. The batches are "
            "those of an uninterrupted run if the input has one fixed order, the same as before.",
            f"{batches + ahead - since:,}",
            why or "the checkpoint does not hold it",
        )
        self._read_on(batches + ahead - since, check_stop)
