"""Reading documents from JSON lines, gzipped or not."""

import functools
import gzip
import io
import json
import logging
import zlib
from collections.abc import Iterator
from typing import IO, Any

from etils import epath

from paxml_exps.errors import InputError

_log = logging.getLogger(__name__)

_CHUNK = 1 << 20


class _Raw(io.RawIOBase):
    """Lets io buffer a file on a bucket, whose own object has `read` and little else."""

    def __init__(self, file: IO[Any]) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._file.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)


def _decoded(file: IO[Any]) -> io.TextIOWrapper:
    """Goes by the first bytes, since browsers unpack a .gz and keep its name."""
    stream: Any = io.BufferedReader(_Raw(file), _CHUNK)
    if stream.peek(2)[:2] == b"\x1f\x8b":
        stream = gzip.GzipFile(fileobj=stream)
    is_utf16 = stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
    if is_utf16:
        return io.TextIOWrapper(stream, encoding="utf-16")
    # Bad bytes are kept, to be reported with their line.
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def _text(line: str) -> bytes:
    """The text of one record. Raises ValueError with what is wrong with it."""
    if line.startswith("version https://git-lfs"):
        raise ValueError("this is a Git LFS pointer, not the data. Run `git lfs pull`")
    try:
        line.encode()
        record = json.loads(line.lstrip("\ufeff"))
    except UnicodeError:
        raise ValueError("it is not UTF-8. Save the file as UTF-8") from None
    except json.JSONDecodeError as problem:
        raise ValueError(
            f"it is not JSON ({problem.msg}, column {problem.colno}). "
            'Each line must be one whole object, such as {"text": "..."}'
        ) from None
    if not isinstance(record, dict) or "text" not in record:
        has = f"has the fields {list(record)}" if isinstance(record, dict) else "is no object"
        raise ValueError(f'it {has}. Each line must be an object such as {{"text": "..."}}')
    text = record["text"]
    if not isinstance(text, str | None):
        raise ValueError(f'its "text" is {type(text).__name__}, and must be a string')
    return (text or "").encode(errors="replace")


@functools.cache  # once, not every epoch
def _note_empty(path: str) -> None:
    _log.warning("%s is empty. If a download failed, fetch it again.", path)


def read_texts(path: str) -> Iterator[bytes]:
    """The documents of a file as UTF-8. Blank lines and empty texts hold none."""
    number = 0
    try:
        with epath.Path(path).open("rb") as file:
            for number, line in enumerate(_decoded(file), 1):
                try:
                    text = _text(line) if line.strip() else b""
                except ValueError as problem:
                    raise InputError(f"{path}, line {number}: {problem}.") from None
                if text:
                    yield text
        if number == 0:
            _note_empty(path)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as problem:
        raise InputError(
            f"{path} is cut short or damaged after line {number} ({problem}). Download it again."
        ) from None
    except OSError as problem:
        raise InputError(f"Cannot read {path}: {problem.strerror or problem}.") from None
