"""The texts of JSON lines, and of JSON that spans lines."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from paxml_exps.data.readers.text_files import (
    LONGEST_DOCUMENT,
    NOT_UTF8,
    TOO_LONG,
    BadRecordError,
    TextReader,
)

_CHUNK = 1 << 18
_SPACE = re.compile(r"[\s\ufeff]*")
_LONGEST_LITERAL = 16  # an error this near the end of what was read may be only where it was cut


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


class _Values:
    """Decodes one value at a time, holding little more than it."""

    def __init__(self, reader: TextReader) -> None:
        self._reader, self._decoder = reader, json.JSONDecoder()
        self._held, self._at = "", 0

    def _read_more(self) -> bool:
        if more := self._reader.read(max(_CHUNK, len(self._held) - self._at)):
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)

    def error(self, cause: str, at: int | None = None) -> BadRecordError:
        unread = self._held.count("\n", self._at if at is None else at)
        return BadRecordError(f"line {self._reader.line - unread + 1}", cause)

    def peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._held, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return self._decoder.raw_decode(self._held, self._at)
            except json.JSONDecodeError as problem:
                near_end = problem.pos + _LONGEST_LITERAL > len(self._held)
                may_go_on = near_end or problem.msg.startswith("Unterminated")
                if may_go_on and len(self._held) - self._at > LONGEST_DOCUMENT:
                    raise self.error(TOO_LONG) from None
                if not (may_go_on and self._read_more()):
                    ends_well = self._held.rstrip().endswith(("]", "}"))
                    state = "cut short" if may_go_on and not ends_well else "not JSON"
                    cause = f"it is {state} ({problem.msg.removesuffix(' at')}). Repair the file"
                    raise self.error(cause, problem.pos) from None

    def text(self, field: str) -> bytes:
        self.peek()
        try:
            record, end = self._decode()
            self._held[self._at : end].encode()
            text = _text({field: record} if isinstance(record, str | None) else record, field)
        except UnicodeEncodeError as problem:
            raise self.error(NOT_UTF8, self._at + problem.start) from None
        except (ValueError, RecursionError) as problem:
            raise self.error(str(problem)) from None
        self._at = end
        return text


def json_values(reader: TextReader, field: str) -> Iterator[bytes]:
    """An array of objects or of strings, or indented objects one after another."""
    values = _Values(reader)
    if not values.take("["):
        while values.peek():
            yield values.text(field)
        return
    if not values.take("]"):
        yield values.text(field)
        while values.take(","):
            yield values.text(field)
        if not values.take("]"):
            state = "lacks a comma here" if values.peek() else "is cut short"
            raise values.error(f"the array {state}. Repair the file")
    if values.peek():
        raise values.error("something follows the array. A file may hold only one")
