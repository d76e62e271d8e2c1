"""A checkpoint's arrays, through TensorStore."""

import collections
import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorstore as ts

from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.stack import support
from paxml_exps.storage import retrying
from paxml_exps.training import environment, hosts
from paxml_exps.training.checkpoints.layouts import CheckpointLayout
from paxml_exps.training.checkpoints.snapshot import HostArray, Shape, within

METADATA_KEY = ".zarray"
_CHUNK = re.compile(r"\d+(\.\d+)*")
_FILE_BYTES = 1 << 29  # so that a host uploads several at once
# Python 3.10's TensorStore writes an OCDBT manifest several times, and may have to wait for that.
_IN_ONE_WRITE = not support.uses_stock_pax()
# TensorStore raises ValueError for everything, and starts its text with the status code.
_OF_THE_BYTES = (
    "DATA_LOSS",
    "FAILED_PRECONDITION",
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "OUT_OF_RANGE",
)
_OF_THE_WAY = re.compile(r"\[(http_response_code='(?!404|416)|os_error_code='(?!2'|ENOENT))")


class UnreadableError(InputError):
    """The checkpoint is damaged: the storage answered, but not with what a checkpoint holds."""


def _require_plain(folder: storage.Location) -> None:
    """TensorStore's failure on a gzipped object looks like damage, or like an outage."""
    with contextlib.suppress(storage.UnavailableError, storage.ForbiddenError), storage.briefly():
        folder.require_direct_access(reads=True)


@contextlib.contextmanager
def _typed(folder: storage.Location, doing: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ValueError as problem:
        text = " ".join(str(problem).split())
        code, brief = text.partition(":")[0], text.partition(" [")[0].replace(f"{folder}/", "")
        if code in ("PERMISSION_DENIED", "UNAUTHENTICATED"):
            raise storage.ForbiddenError(f"Cannot {doing} {folder}: {brief[:240]}") from problem
        if code == "RESOURCE_EXHAUSTED" and doing == "write" and not folder.is_remote:
            raise storage.FullError.of(folder) from problem
        if doing == "read":
            _require_plain(folder)
        if doing == "read" and code in _OF_THE_BYTES and not _OF_THE_WAY.search(text):
            raise UnreadableError(brief[:240]) from problem
        if folder.is_remote:
            raise storage.UnavailableError.of(folder, brief[:240]) from problem
        raise storage.StorageError(f"Cannot {doing} {folder}: {brief[:240]}") from problem


def _context() -> ts.Context:
    """Makes a new context each time, so that nothing that an earlier try has read is trusted."""
    environment.let_tensorstore_notice_stalls()
    retries = {
        "max_retries": max(math.ceil(retrying.seconds() / retrying.LONGEST_PAUSE), 1),
        "initial_delay": "250ms",
        "max_delay": f"{retrying.LONGEST_PAUSE}s",
    }
    return ts.Context(
        {"gcs_request_retries": retries, "cache_pool#tree": {"total_bytes_limit": 10**8}}
    )


def _keys_in(
    folder: storage.Location, layout: CheckpointLayout, *, writes: bool = False
) -> Mapping[str, object]:
    """Returns TensorStore's spec of the key-value store in that folder."""
    if layout is not CheckpointLayout.OCDBT:
        return folder.kvstore()
    spec: dict[str, object] = {
        "driver": "ocdbt",
        "base": folder.kvstore(),
        "cache_pool": "cache_pool#tree",
        "path": "",
    }
    if writes:
        spec["config"] = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 10**8}
        spec["target_data_file_size"] = _FILE_BYTES
    if writes and _IN_ONE_WRITE:
        spec["assume_config"] = True
    return spec


def _zarr(
    keys: Mapping[str, object], name: str, metadata_key: str, **more: object
) -> dict[str, object]:
    kvstore = {**keys, "path": f"{keys['path']}{name}/"}
    return {"driver": "zarr", "kvstore": kvstore, "metadata_key": metadata_key, **more}


def _of_host(folder: storage.Location, host: int) -> storage.Location:
    return folder / f"ocdbt.process_{host}"


def _region(start: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))


def write(
    folder: storage.Location,
    layout: CheckpointLayout,
    arrays: Sequence[HostArray],
    metadata_key: str,
    as_host: int | None = None,
) -> None:
    """Writes this host's pieces and frees them. An OCDBT checkpoint then needs `join`."""
    host = hosts.index() if as_host is None else as_host
    is_ocdbt, context = layout is CheckpointLayout.OCDBT, _context()
    with _typed(folder, "write"):
        own = _of_host(folder, host) if is_ocdbt else folder
        keys = _keys_in(own, layout, writes=True)
        together = ts.Transaction(atomic=is_ocdbt and _IN_ONE_WRITE)

        def stage(array: HostArray) -> None:
            chunks = [max(size, 1) for size in array.piece_shape]
            metadata = {"chunks": chunks, "compressor": {"id": "zstd"}}
            opened = ts.open(
                _zarr(keys, array.name, metadata_key, metadata=metadata),
                dtype=array.dtype,
                shape=array.shape,
                open=True,
                create=True,
                assume_metadata=host > 0,
                context=context,
                transaction=together,
            ).result()
            while array.pieces:
                start, piece = array.pieces.popitem()
                opened[_region(start, piece.shape)].write(piece).result()

        storage.in_parallel(stage, [a for a in arrays if a.pieces or not host])
        together.commit_sync()


def join(folder: storage.Location, writers: Sequence[int]) -> None:
    """Writes one index of what these hosts have written, without copying it."""
    context = _context()

    def opened(place: storage.Location, *, writes: bool = False) -> ts.KvStore:
        return ts.KvStore.open(
            _keys_in(place, CheckpointLayout.OCDBT, writes=writes), context=context
        ).result()

    with _typed(folder, "write"):
        together = ts.Transaction(atomic=True)
        whole = opened(folder, writes=True).with_transaction(together if _IN_ONE_WRITE else None)
        parts = [opened(_of_host(folder, host)) for host in writers]
        for copy in [part.experimental_copy_range_to(whole) for part in parts]:
            copy.result()
        together.commit_sync()


def chunk_shape(array: ts.TensorStore) -> Shape:
    return tuple(size or 1 for size in array.chunk_layout.read_chunk.shape or ())


class ArrayReader:
    """TensorStore reads a missing chunk as zeros without a word, so this counts them first."""

    def __init__(self, folder: storage.Location, layout: CheckpointLayout) -> None:
        self._folder, self._spec, self._context = folder, _keys_in(folder, layout), _context()
        self._keys = collections.defaultdict[str, list[str]](list)
        with _typed(folder, "read"):
            self._store = ts.KvStore.open(self._spec, context=self._context).result()
            for key in self._store.list().result():
                name, _, last = key.decode().rpartition("/")
                self._keys[name].append(last)

    def open(self, name: str) -> ts.TensorStore:
        keys = self._keys.get(name, [])
        others = [key for key in keys if not _CHUNK.fullmatch(key)]
        if not others:
            raise UnreadableError(f"it has no array {name}")
        metadata_key = METADATA_KEY if METADATA_KEY in others else others[0]
        spec = _zarr(self._spec, name, metadata_key, recheck_cached_data=False)
        with _typed(self._folder, "read"):
            array = ts.open(spec, read=True, context=self._context).result()
        sizes = zip(array.shape, chunk_shape(array), strict=True)
        needed, found = (
            math.prod(-(-size // chunk) for size, chunk in sizes),
            len(keys) - len(others),
        )
        if found < needed:
            raise UnreadableError(f"{needed - found} of the {needed} chunks of {name} are missing")
        return array

    def read(
        self, array: ts.TensorStore, starts: Sequence[Shape], shape: Shape
    ) -> dict[Shape, np.ndarray]:
        """Reads pieces of that shape. What lies beyond the stored array is padding, and zero."""
        pieces = {start: np.zeros(shape, array.dtype.numpy_dtype) for start in starts}
        with _typed(self._folder, "read"):
            parts = {start: within(piece, start, array.shape) for start, piece in pieces.items()}
            copies = [(p, array[_region(at, p.shape)].read()) for at, p in parts.items() if p.size]
            while copies:
                target, copy = copies.pop()
                target[...] = copy.result()
        return pieces
