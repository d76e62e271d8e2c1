"""The texts of Parquet, Arrow and TFRecord files. Each library is imported only when needed."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, TYPE_CHECKING

from paxml_exps import storage
from paxml_exps.data.readers.json_texts import Fields, no_such_field
from paxml_exps.data.readers.text_files import LONGEST_DOCUMENT, TOO_LONG, BadRecordError

if TYPE_CHECKING:
    import pyarrow
    from tensorflow.core.example.feature_pb2 import Feature

_Table = tuple["pyarrow.Schema", Iterable["pyarrow.RecordBatch"]]

_ROWS = 64
_AGAIN = "Download it again"
_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"


def _checked(text: bytes | None, place: str) -> bytes:
    text = text or b""
    if len(text) > LONGEST_DOCUMENT:
        raise BadRecordError(place, TOO_LONG)
    try:
        text.isascii() or text.decode()
    except UnicodeError:
        raise BadRecordError(place, "its text is not UTF-8. Write the file again") from None
    return text


def _damaged(row: int, problem: Exception) -> BadRecordError:
    detail = " ".join(str(problem).split()).rstrip(".")
    return BadRecordError(f"row {row}", f"it is cut short or damaged ({detail}). {_AGAIN}")


def column_texts(opened: Callable[[], _Table], field: str) -> Iterator[bytes]:
    """`opened` gives a schema and its batches of rows."""
    import pyarrow

    row = 1
    try:
        schema, batches = opened()
        if field not in schema.names:
            raise BadRecordError("row 1", no_such_field(schema.names, field))
        kind = schema.field(field).type
        plain = str(kind.value_type if pyarrow.types.is_dictionary(kind) else kind)
        if plain.removeprefix("large_").removesuffix("_view") not in ("string", "binary", "null"):
            raise BadRecordError("row 1", f'its "{field}" is {kind}, and must be a string')
        for batch in batches:
            (column := batch.column(field)).validate(full=True)
            for first in range(0, len(column), _ROWS):
                for text in column.slice(first, _ROWS).cast(pyarrow.large_binary()).to_pylist():
                    yield _checked(text, f"row {row}")
                    row += 1
    except (pyarrow.ArrowException, OSError) as problem:
        raise _damaged(row, problem) from None


def _without_nulls(value: object) -> object:
    """Arrow gives every object of a column the keys of all of them, with null for the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [*map(_without_nulls, value)]
    return value


def table_rows(opened: Callable[[], _Table]) -> Iterator[tuple[str, Fields]]:
    """Yields each whole row with its place."""
    import pyarrow

    row = 1
    try:
        for batch in opened()[1]:
            batch.validate(full=True)
            for first in range(0, len(batch), _ROWS):
                for fields in batch.slice(first, _ROWS).to_pylist():
                    yield f"row {row}", {key: _without_nulls(v) for key, v in fields.items()}
                    row += 1
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as problem:
        raise _damaged(row, problem) from None


def open_parquet(file: IO[bytes], columns: list[str] | None = None) -> _Table:
    from pyarrow import parquet

    table = parquet.ParquetFile(
        file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    return table.schema_arrow, table.iter_batches(_ROWS, columns=columns, use_threads=False)


def is_arrow(start: bytes) -> bool:
    return start.startswith((_ARROW_FILE, _ARROW_STREAM))


def open_arrow(file: IO[bytes]) -> _Table:
    """Opens an Arrow stream, which is what `datasets` saves, or an Arrow file with a footer."""
    from pyarrow import ipc

    file.seek(0)
    has_footer = file.read(len(_ARROW_FILE)) == _ARROW_FILE
    file.seek(max(file.seek(0, 2) - 8, 0))
    if not has_footer and file.read(8) != _ARROW_STREAM + bytes(4):
        raise OSError("it lacks the mark of its end")  # which the library does not miss
    file.seek(0)
    table = ipc.open_file(file) if has_footer else ipc.open_stream(file)
    batches = map(table.get_batch, range(table.num_record_batches)) if has_footer else table
    return table.schema, batches


def is_tfrecord(start: bytes) -> bool:
    """Such files often have no ending. They begin with a length, and its masked CRC-32C."""
    crc = 0xFFFFFFFF
    for byte in start[:8]:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return start[8:12] == (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


def _examples(path: str, gzipped: bool) -> Iterator[tuple[Mapping[str, "Feature"], str]]:
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    from paxml_exps.data.tf_errors import plain_data_errors

    storage.at(path).require_direct_access(reads=True)
    # The one reader that needs no tf.data, and so may run inside it. It says it is deprecated.
    level = tf.get_logger().level
    tf.get_logger().setLevel(logging.ERROR)
    with plain_data_errors(path):
        records = tf.compat.v1.io.tf_record_iterator(path, "GZIP" if gzipped else "")
    tf.get_logger().setLevel(level)
    for number in itertools.count(1):
        place = f"record {number}"
        try:
            features = tf.train.Example.FromString(next(records)).features.feature
        except StopIteration:
            return
        except DecodeError:
            raise BadRecordError(place, "it is no tf.train.Example. Write it as one") from None
        except (tf.errors.OpError, MemoryError) as problem:
            if "gs://" in str(problem) and not isinstance(problem, tf.errors.DataLossError):
                with plain_data_errors(path):
                    raise
            raise BadRecordError(place, f"it is cut short or damaged. {_AGAIN}") from None
        yield features, place


def _features(path: str, field: str, gzipped: bool) -> Iterator[tuple["Feature", str]]:
    for features, place in _examples(path, gzipped):
        if field not in features:
            raise BadRecordError(place, no_such_field(sorted(features), field))
        yield features[field], place


def tfrecord_texts(path: str, field: str, gzipped: bool) -> Iterator[bytes]:
    for feature, place in _features(path, field, gzipped):
        texts = feature.bytes_list.value
        if feature.WhichOneof("kind") not in ("bytes_list", None) or len(texts) > 1:
            raise BadRecordError(place, f'its "{field}" is a list, and must be one string')
        yield _checked(texts[0] if texts else None, place)


def tfrecord_rows(path: str, gzipped: bool) -> Iterator[tuple[str, Fields]]:
    """Yields each record with its place. A feature that is not one text stands as a list."""
    for features, place in _examples(path, gzipped):
        fields: Fields = {}
        for name, feature in features.items():
            fields[name] = texts = [*feature.bytes_list.value]
            with contextlib.suppress(ValueError):
                (fields[name],) = map(bytes.decode, texts)
        yield place, fields


def tfrecord_ids(path: str, field: str, below: int) -> Iterator[list[int]]:
    """Yields each record's ids without the zeros, which are padding."""
    for feature, place in _features(path, field, gzipped=False):
        ids = [i for i in feature.int64_list.value if i]
        if not all(0 < i < below for i in ids):
            cause = "it has ids of another tokenizer. Pass text as --validation"
            raise BadRecordError(place, cause)
        yield ids
