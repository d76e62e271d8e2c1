"""Reading the documents of a file in any format. Every reader of users' text goes through here."""

import contextlib
import dataclasses
import functools
import io
import json
import logging
import re
from collections.abc import Callable, Generator, Iterator
from typing import IO, Generic, TypeVar, cast

from etils import epath

from paxml_exps import storage
from paxml_exps.data.readers import json_texts, record_files, tables, text_files
from paxml_exps.data.readers.text_files import BadRecordError, TextReader
from paxml_exps.errors import InputError

_log = logging.getLogger(__name__)

JSON, PARQUET, TFRECORD, TEXT = "JSON", "Parquet", "TFRecord", "plain text"
ARROW, CSV, TSV, TOKENS = "Arrow", "CSV", "TSV", "token ids"
PACKED = re.compile(r"(\.(gz|gzip|zst|zstd|xz|bz2))+$", re.IGNORECASE)
# In the order in which they win, where a corpus is there in several.
ENDINGS = {
    JSON: re.compile(r"\.(json|jsonl|ndjson|jsonlines)$", re.IGNORECASE),
    PARQUET: re.compile(r"\.(parquet(-\d+-of-\d+)?|pq)$", re.IGNORECASE),
    TFRECORD: re.compile(r"\.tfrec(ords?)?(?=([-_.]\d+(-of-\d+)?)?$)", re.IGNORECASE),
    TEXT: re.compile(r"\.(txt|text|md|raw)$", re.IGNORECASE),
    ARROW: re.compile(r"\.(arrow|feather)$", re.IGNORECASE),
    CSV: re.compile(r"\.csv$", re.IGNORECASE),
    TSV: re.compile(r"\.tsv$", re.IGNORECASE),
    TOKENS: re.compile(r"\.(bin|ds|npy)$", re.IGNORECASE),
}
NUMPY = b"\x93NUMPY"
_DELIMITERS = {CSV: ",", TSV: "\t"}
_OTHER_FORMATS = re.compile(r"\.(xml|html?|pdf|array_record.*)$", re.IGNORECASE)
_FORMATS = "JSON lines, Parquet, CSV or plain text"
_START = 1 << 16
_AN_OBJECT = re.compile(r'(\[\s*)?\{\s*"')
_SPANS_LINES = re.compile(r"\[|\{[ \t]*[\r\n]")
_Record = TypeVar("_Record")
_PlacedFields = tuple[str, json_texts.Fields]


@dataclasses.dataclass(frozen=True)
class Reading:
    field: str = "text"
    text_unit: str = "line"
    # Stores hold a digest of this class's repr, so later fields stay out of it.
    keeps_newlines: bool = dataclasses.field(default=True, repr=False)
    token_type: str | None = dataclasses.field(default=None, repr=False)  # of a file of bare ids


@dataclasses.dataclass
class Tally:
    """Counts what a reader has passed so far."""

    bytes: int = 0  # of the file as it lies
    empty_texts: int = 0
    records: int = 0  # with the empty ones


@dataclasses.dataclass(frozen=True)
class Row:
    path: str
    place: str  # such as "line 3"
    fields: json_texts.Fields


def format_by_name(name: str) -> str | None:
    bare = PACKED.sub("", name)
    return next((kind for kind, ending in ENDINGS.items() if ending.search(bare)), None)


class _Counted(io.RawIOBase):
    """Wraps a local file or one on a bucket, and tallies the bytes that are read from it."""

    def __init__(self, file: IO[bytes], size: int, tally: Tally) -> None:
        self._file, self._size, self._tally = file, size, tally

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def read(self, size: int = -1) -> bytes:
        chunk = self._file.read(size)
        self._tally.bytes = min(self._tally.bytes + len(chunk), self._size)
        return chunk


def _refuse_other_things(name: str, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        cause = "this is a Git LFS pointer, not the data. Run `git lfs pull`"
    elif start.startswith((b"PK\x03\x04", b"7z\xbc\xaf", b"Rar!")) or start[257:262] == b"ustar":
        cause = "it is an archive. Unpack it, and pass the folder"
    elif format_by_name(name) == TOKENS:
        cause = "a file of this name holds token ids, which only `paxml-exps data prepare` reads"
    elif start.startswith(NUMPY):
        cause = "it is an array of NumPy. If it holds token ids, end its name in .npy"
    elif _OTHER_FORMATS.search(PACKED.sub("", name)):
        cause = f"this format is not read. Convert it to {_FORMATS}"
    else:
        return
    raise BadRecordError("line 1", cause)


def _is_json(start: str, kind: str | None, field: str) -> bool:
    """Recognises JSON by its start too, since Notepad, for one, adds .txt to any name."""
    has_field = f"{json.dumps(field, ensure_ascii=False)}:" in start
    return kind == JSON or (bool(_AN_OBJECT.match(start)) and (kind is None or has_field))


@dataclasses.dataclass(frozen=True)
class _Readers(Generic[_Record]):
    """Says what to take from a file of each format: the text of each record, or all its fields."""

    parquet: Callable[[IO[bytes]], Iterator[_Record]]
    arrow: Callable[[IO[bytes]], Iterator[_Record]]
    tfrecord: Callable[[str, bool], Iterator[_Record]]
    text: Callable[[TextReader, str, str | None], Iterator[_Record]]


def _of_texts(how: Reading) -> _Readers[bytes]:
    field = how.field

    def from_text(reader: TextReader, start: str, kind: str | None) -> Iterator[bytes]:
        if _is_json(start, kind, field):
            return json_texts.json_texts(reader, field, bool(_SPANS_LINES.match(start)))
        if kind in _DELIMITERS:
            return tables.table_texts(reader, field, _DELIMITERS[kind])
        return text_files.plain_texts(reader, how.text_unit, how.keeps_newlines)

    return _Readers(
        lambda f: record_files.column_texts(lambda: record_files.open_parquet(f, [field]), field),
        lambda f: record_files.column_texts(lambda: record_files.open_arrow(f), field),
        lambda path, gzipped: record_files.tfrecord_texts(path, field, gzipped),
        from_text,
    )


def _rows_from_text(reader: TextReader, start: str, kind: str | None) -> Iterator[_PlacedFields]:
    if kind == JSON or _AN_OBJECT.match(start):
        return json_texts.json_rows(reader, bool(_SPANS_LINES.match(start)))
    if kind in _DELIMITERS:
        return tables.table_rows(reader, _DELIMITERS[kind])
    raise BadRecordError("line 1", "it is plain text, which has no fields. Chats need JSON lines")


_OF_ROWS = _Readers[_PlacedFields](
    lambda file: record_files.table_rows(lambda: record_files.open_parquet(file)),
    lambda file: record_files.table_rows(lambda: record_files.open_arrow(file)),
    record_files.tfrecord_rows,
    _rows_from_text,
)


def _opening(start: bytes) -> str:
    """Returns the first characters of a text file that are not white space."""
    text = start.decode(text_files.encoding_of(start), "replace")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadRecordError(f"line {line}", text_files.HAS_NUL)
    return text.lstrip("\ufeff \t\r\n")


def _records(path: epath.Path, file: IO[bytes], readers: _Readers[_Record]) -> Iterator[_Record]:
    kind, magic = format_by_name(path.name), file.read(4)
    file.seek(0)
    reader = None
    try:
        stream = text_files.unpacked(file)
        start = stream.peek(_START)[:_START]
        _refuse_other_things(path.name, start)
        is_tfrecord, gzipped = record_files.is_tfrecord(start), magic.startswith(text_files.GZIP)
        is_packed = not start.startswith(magic)
        is_arrow = record_files.is_arrow(start)
        if not magic and (PACKED.search(path.name) or kind in (PARQUET, ARROW)):
            raise InputError(f"{path} is empty, which no file of its format is. Download it again.")
        if not start:
            note_empty(str(path))
        elif is_packed and (start.startswith(b"PAR1") or is_arrow or (is_tfrecord and not gzipped)):
            raise BadRecordError("record 1", "this format is not read packed so. Unpack the file")
        elif magic == b"PAR1" or kind == PARQUET:
            yield from readers.parquet(file)
        elif is_arrow or kind == ARROW:
            yield from readers.arrow(file)
        elif is_tfrecord or kind == TFRECORD:
            yield from readers.tfrecord(str(path), gzipped and is_packed)
        else:
            yield from readers.text(reader := TextReader(stream), _opening(start), kind)
    except text_files.DAMAGE as problem:
        raise InputError(
            f"{path} is cut short or damaged after line {reader.line if reader else 0} "
            f"({problem}). Download it again."
        ) from None


@functools.cache  # once, not every epoch
def note_empty(path: str) -> None:
    _log.warning("%s is empty. If a download failed, fetch it again.", path)


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Turns what a reader raises into an InputError about this file."""
    try:
        yield
    except BadRecordError as problem:
        raise InputError(f"{path}, {problem}.") from None
    except OSError as problem:
        raise InputError(f"Cannot read {path}: {problem.strerror or problem}.") from None


def size_of(path: str) -> int:
    if (found := storage.at(str(path)).stat()) is None:
        raise storage.MissingError(f"Cannot read {path}: there is no such file.")
    return found.size


def read_texts(
    path: str, how: Reading | None = None, tally: Tally | None = None
) -> Iterator[bytes]:
    """Yields a file's documents as UTF-8. Blank lines and null or blank texts are skipped."""
    place, tally = epath.Path(path), tally or Tally()
    with naming(path), storage.at(str(path)).open() as file:
        counted = cast(IO[bytes], _Counted(file, size_of(path), tally))
        for text in _records(place, counted, _of_texts(how or Reading())):
            tally.records += 1
            if text and not text.isspace():
                yield text
            else:
                tally.empty_texts += 1


def read_rows(path: str, tally: Tally | None = None) -> Generator[Row, None, None]:
    """Yields a file's records with all their fields."""
    tally = tally or Tally()
    with naming(path), storage.at(str(path)).open() as file:
        counted = cast(IO[bytes], _Counted(file, size_of(path), tally))
        for place, fields in _records(epath.Path(path), counted, _OF_ROWS):
            tally.records += 1
            yield Row(path, place, fields)
