"""The texts of JSON lines, and of JSON that spans lines."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from paxml_exps.data.readers.text_files import (
    LONGEST_DOCUMENT,
    NOT_UTF8,
    TOO_LONG,
    BadRecordError,
    TextReader,
)

_CHUNK = 1 << 16


def no_such_field(fields: Sequence[str], field: str) -> str:
    return (
        f'it has the fields {list(fields)[:12]}, and no "{field}". To read another one, use '
        "`paxml-exps data prepare` with --text-field NAME"
    )


def _text(record: Any, field: str) -> bytes:
    """Raises ValueError with what is wrong with the record."""
    if not isinstance(record, dict):
        raise ValueError(f'it is no object. Each record must be one, such as {{"{field}": "..."}}')
    if field not in record:
        raise ValueError(no_such_field(list(record), field))
    text = record[field]
    if not isinstance(text, str | None):
        raise ValueError(f'its "{field}" is {type(text).__name__}, and must be a string')
    encoded = (text or "").encode(errors="replace")  # half of a surrogate pair has no UTF-8
    if len(encoded) > LONGEST_DOCUMENT:
        raise ValueError(TOO_LONG)
    return encoded


def json_lines(reader: TextReader, field: str) -> Iterator[bytes]:
    for line in reader.lines():
        if not line or line.isspace():
            continue
        try:
            text = _text(json.loads(line), field)
        except json.JSONDecodeError as problem:
            raise reader.error(
                f"it is not JSON ({problem.msg.removesuffix(' at')}, column {problem.pos + 1}). "
                f'Each line must be one whole object, such as {{"{field}": "..."}}'
            ) from None
        except (ValueError, RecursionError) as problem:
            raise reader.error(str(problem)) from None
        yield text


class _AsUtf8:
    """The file, as ijson reads it. It ends the reading of a value that is too long."""

    def __init__(self, reader: TextReader) -> None:
        self._reader, self.in_value = reader, 0
        chunks = iter(lambda: reader.read(_CHUNK), "")
        self._first = next(filter(None, (chunk.lstrip("\ufeff \t\n") for chunk in chunks)), "")
        self.is_array = self._first.startswith("[")

    def read(self, size: int) -> bytes:
        if self.in_value > LONGEST_DOCUMENT + _CHUNK:
            raise ValueError(TOO_LONG)
        text = self._first[:size] or self._reader.read(size)
        self._first = self._first[size:]
        try:
            content = text.encode()
        except UnicodeEncodeError as problem:
            line = self._reader.line - text.count("\n", problem.start) + 1
            raise BadRecordError(f"line {line}", NOT_UTF8) from None
        self.in_value += len(text)
        return content


def json_values(reader: TextReader, field: str) -> Iterator[bytes]:
    """An array of objects or of strings, or else indented objects one after another."""
    import ijson

    file, number = _AsUtf8(reader), 1
    values = ijson.items(
        file, "item" * file.is_array, multiple_values=not file.is_array, buf_size=_CHUNK
    )
    try:
        for record in values:
            yield _text({field: record} if isinstance(record, str | None) else record, field)
            file.in_value, number = 0, number + 1
    except (ijson.JSONError, UnicodeDecodeError) as problem:
        detail = str(problem).partition("\n")[0].rstrip(".")
        cause = f"it is cut short, or is not JSON ({detail}). Repair the file"
        raise BadRecordError(f"record {number}", cause) from None
    except ValueError as problem:
        raise BadRecordError(f"record {number}", str(problem)) from None
