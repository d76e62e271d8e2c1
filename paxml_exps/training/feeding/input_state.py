"""The state of a streamed input, as files: one set for each host and checkpoint."""

import concurrent.futures
import functools
import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from etils import epath
from paxml import seqio_input
from praxis import base_input, py_utils

from paxml_exps import json_input, storage
from paxml_exps.pax_adapter import InputInsides, tensor_iterator
from paxml_exps.training import hosts
from paxml_exps.training.feeding.stream_buffer import StreamBuffer

_PEEKED, _AHEAD, _INDEX = ".npz", ".ahead.npz", ".json"


def _stem() -> str:
    return f"host-{hosts.index()}"


def _is_plain_seqio(pipeline: base_input.BaseInput) -> bool:
    return type(pipeline).save is seqio_input.SeqIOInput.save


def read_ahead(
    pipeline: base_input.BaseInput, first: Sequence[py_utils.NestedMap] = ()
) -> StreamBuffer | None:
    """Makes a SeqIO input read ahead, and returns its buffer. Other inputs have none."""
    if not _is_plain_seqio(pipeline):
        return None
    insides = InputInsides(pipeline)
    if not isinstance(stream := insides.stream, StreamBuffer):
        insides.stream = stream = StreamBuffer(stream, first)
    return stream


def _checkpoint(iterator: Iterator[py_utils.NestedMap]) -> tf.train.Checkpoint:
    """Wraps the tf.data iterator. Pax saves its NumPy wrapper, which TensorFlow 2.9 cannot."""
    return tf.train.Checkpoint(iterator=tensor_iterator(iterator))


def _accounts_for_peek(pipeline: base_input.BaseInput) -> bool:
    """Praxis's own `get_state` gives the state from before a batch that was peeked at."""
    cls, base = type(pipeline), base_input.BaseInput
    return cls.save is base.save and cls.get_state is base.get_state


def _numbers(batch: py_utils.NestedMap, prefix: str = "") -> dict[str, Any]:
    """Returns the numeric arrays of a batch, since Pax trains on nothing else."""
    arrays = {f"{prefix}{key}": np.asarray(value) for key, value in batch.FlattenItems()}
    return {key: array for key, array in arrays.items() if array.dtype.kind not in "OSU"}


def capture(pipeline: base_input.BaseInput, folder: Path) -> Callable[[], None]:
    """Starts to save the input's present state there, and returns what waits for the rest."""
    path = str(folder / _stem())
    # A batch that Pax has peeked at is behind the iterator, and not yet trained on.
    peeked = None if _accounts_for_peek(pipeline) else InputInsides(pipeline).peeked
    rows = {} if peeked is None else _numbers(peeked)
    np.savez(path + _PEEKED, **{key: value[: pipeline.batch_size] for key, value in rows.items()})
    if (reader := read_ahead(pipeline)) is None:
        pipeline.save(epath.Path(path))
        return lambda: None

    def save(batches: Sequence[py_utils.NestedMap]) -> None:
        _checkpoint(reader.iterator).write(path)
        each = [_numbers(batch, f"{number}/") for number, batch in enumerate(batches)]
        np.savez_compressed(path + _AHEAD, **{k: v for arrays in each for k, v in arrays.items()})

    saving: concurrent.futures.Future[None] = reader.in_turn(save)
    return saving.result


def _digest(file: storage.Location) -> str:
    digest = hashlib.sha256()
    for block in file.blocks():
        digest.update(block)
    return digest.hexdigest()


def publish(captured: Path, folder: storage.Location, facts: Mapping[str, object]) -> None:
    """Uploads the captured files, and last an index with `facts` and their checksums."""
    digests = {name: _digest(storage.at(captured / name)) for name in storage.at(captured).walk()}
    for name in digests:
        (folder / name).upload(captured / name)
    (folder / f"{_stem()}{_INDEX}").write(json.dumps({**facts, "files": digests}).encode())


def index_in(folder: storage.Location) -> dict[str, Any] | None:
    """Returns this host's index, or None unless all its state is there. Format 1 has no index."""
    try:
        index = json_input.loads((folder / f"{_stem()}{_INDEX}").read_if_present() or b"")
    except storage.StorageError:
        raise
    except ValueError:
        return None
    return (
        index if isinstance(index, dict) and {"batches", "stream", "files"} <= set(index) else None
    )


def of_format_1(folder: storage.Location) -> dict[str, str | None]:
    """Lists this host's files in a folder of format 1, which have no checksums."""
    names = folder.walk()
    if "note.json" not in names or f"{_stem()}{_PEEKED}" not in names:
        return {}
    return {name: None for name in names if name.replace("/", ".").partition(".")[0] == _stem()}


def _batches(arrays: Mapping[str, np.ndarray]) -> list[py_utils.NestedMap]:
    batches: dict[str, py_utils.NestedMap] = {}
    for name, array in arrays.items():
        number, _, key = name.partition("/")
        batches.setdefault(number, py_utils.NestedMap()).Set(key, array)
    return [batches[number] for number in sorted(batches, key=int)]


def _load(pipeline: base_input.BaseInput, path: str) -> None:
    peeked = np.load(path + _PEEKED)
    if _is_plain_seqio(pipeline):
        _checkpoint(InputInsides(pipeline).stream).read(path).assert_consumed()
        read_ahead(
            pipeline, _batches(np.load(ahead)) if (ahead := Path(path + _AHEAD)).exists() else ()
        )
    else:
        pipeline.restore(epath.Path(path))
    if peeked.files:
        InputInsides(pipeline).peeked = batch = py_utils.NestedMap()
        for key, rows in peeked.items():
            padding = [(0, pipeline.batch_padding_size)] + [(0, 0)] * (rows.ndim - 1)
            batch.Set(key, np.pad(rows, padding))


def _fetch(folder: storage.Location, scratch: Path, file: tuple[str, str | None]) -> None:
    name, digest = file
    (folder / name).download(scratch / name)
    if digest and digest != _digest(storage.at(scratch / name)):
        raise ValueError(f"{name} has changed")


def restore(
    pipeline: base_input.BaseInput, folder: storage.Location, files: dict[str, str | None]
) -> None:
    """Loads the state into an input that has not been read yet. A failure leaves it unusable."""
    with tempfile.TemporaryDirectory(prefix="paxml-exps-") as scratch:
        storage.in_parallel(functools.partial(_fetch, folder, Path(scratch)), files.items())
        _load(pipeline, f"{scratch}/{_stem()}")
