"""The texts of JSON lines, and of JSON that spans lines."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from paxml_exps import json_input
from paxml_exps.data.readers.text_files import (
    LONGEST_DOCUMENT,
    TOO_LONG,
    BadRecordError,
    TextReader,
)

_CHUNK = 1 << 16
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_LONGEST_WORD = len(r"\ud83d\ude00")  # the parser places an error at the start of one that is cut
_Taken = TypeVar("_Taken")

Fields = dict[str, object]  # those of a whole row


def no_such_field(fields: Sequence[str], field: str) -> str:
    return (
        f'it has the fields {list(fields)[:12]}, and no "{field}". To read another one, use '
        "`paxml-exps data prepare` with --text-field NAME. It also knows chats by their fields"
    )


def _text(record: object, field: str) -> bytes:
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


def _cause(problem: ValueError | RecursionError) -> str:
    """Python's parser has a limit of its own on nesting, which lies beyond ours."""
    if isinstance(problem, RecursionError):
        return f"{json_input.TOO_DEEP}. Repair or remove it"
    return str(problem)


def _from_lines(
    reader: TextReader, take: Callable[[object], _Taken], field: str
) -> Iterator[_Taken]:
    for line in reader.lines():
        if not line or line.isspace():
            continue
        try:
            taken = take(json.loads(line))
        except json.JSONDecodeError as problem:
            raise reader.error(
                f"it is not JSON ({problem.msg.removesuffix(' at')}, column {problem.pos + 1}). "
                f'Each line must be one whole object, such as {{"{field}": "..."}}'
            ) from None
        except (ValueError, RecursionError) as problem:
            raise reader.error(_cause(problem)) from None
        yield taken


class _Window:
    """Gives Python's parser a file's values one by one, and holds little more than one of them."""

    def __init__(self, reader: TextReader) -> None:
        self._reader, self._text, self._at = reader, "", 0
        self._decoder = json.JSONDecoder()

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is parsed only a few times."""
        held = self._text[self._at :]
        if len(held) > LONGEST_DOCUMENT + _CHUNK:
            raise ValueError(TOO_LONG)
        more = self._reader.read(_CHUNK + min(len(held), LONGEST_DOCUMENT + _CHUNK - len(held)))
        self._text, self._at = held + more, 0
        return bool(more)

    def peek(self) -> str:
        """Gives the next character that is not white space, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def skips(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self._at += is_next
        return is_next

    def value(self) -> object:
        self.peek()
        while True:
            try:
                value, self._at = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as problem:
                is_at_end = len(self._text) - problem.pos <= _LONGEST_WORD
                may_go_on = is_at_end or problem.msg.startswith("Unterminated string")
                if not (may_go_on and self._read_more()):
                    raise
            else:
                return value


def _values(window: _Window) -> Iterator[object]:
    if not window.skips("["):
        while window.peek():
            yield window.value()
        return
    if not window.skips("]"):
        yield window.value()
        while window.skips(","):
            yield window.value()
        if not window.skips("]"):
            raise json.JSONDecodeError("Expecting ',' or ']'", "", 0)
    if window.peek():
        raise json.JSONDecodeError("Extra data after the array", "", 0)


def _from_values(reader: TextReader, take: Callable[[object], _Taken]) -> Iterator[_Taken]:
    """Reads an array, or else indented objects one after another."""
    number = 1
    try:
        for record in _values(_Window(reader)):
            yield take(record)
            number += 1
    except UnicodeError:  # which the caller reports as damage
        raise
    except json.JSONDecodeError as problem:
        detail = problem.msg.removesuffix(" at").removesuffix(" starting")
        cause = f"it is cut short, or is not JSON ({detail}). Repair the file"
        raise BadRecordError(f"record {number}", cause) from None
    except (ValueError, RecursionError) as problem:
        raise BadRecordError(f"record {number}", _cause(problem)) from None


def json_texts(reader: TextReader, field: str, spans_lines: bool) -> Iterator[bytes]:
    """An array may also hold bare strings."""

    def text_of(record: object) -> bytes:
        is_bare = spans_lines and isinstance(record, str | None)
        return _text({field: record} if is_bare else record, field)

    return _from_values(reader, text_of) if spans_lines else _from_lines(reader, text_of, field)


def _fields(record: object) -> Fields:
    if not isinstance(record, dict):
        raise ValueError('it is no object. Each record must be one, such as {"messages": [...]}')
    return record


def json_rows(reader: TextReader, spans_lines: bool) -> Iterator[tuple[str, Fields]]:
    """Yields each object with its place in the file."""
    if spans_lines:
        return ((f"record {n}", row) for n, row in enumerate(_from_values(reader, _fields), 1))
    return ((f"line {reader.line}", row) for row in _from_lines(reader, _fields, "messages"))
