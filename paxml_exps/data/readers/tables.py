"""The texts of CSV and TSV files."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import TypedDict

from paxml_exps.data.readers.json_texts import Fields, no_such_field
from paxml_exps.data.readers.text_files import (
    LONGEST_DOCUMENT,
    TOO_LONG,
    BadRecordError,
    TextReader,
)


class _Dialect(TypedDict):
    delimiter: str
    skipinitialspace: bool


_DELIMITERS = ",\t;|"
_NO_HEADER = re.compile(r"(sep=)?[,;|\s]*")  # an empty row, or Excel's note of the delimiter
_QUOTING = 'Put a text that holds a delimiter, a line end or a " in quotes, and double its own'


def _columns(header: list[str], field: str) -> list[int]:
    exact = [i for i, name in enumerate(header) if name == field]
    return exact or [i for i, name in enumerate(header) if name.strip().lower() == field.lower()]


def _dialects(first: str, usual: str) -> Iterator[tuple[_Dialect, list[str]]]:
    """Yields each way to read the first line, with the names of the columns that it gives."""
    for delimiter in usual + _DELIMITERS:
        is_spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ")
        dialect: _Dialect = {"delimiter": delimiter, "skipinitialspace": is_spaced}
        yield dialect, next(csv.reader([first], **dialect))


def _dialect(first: str, field: str | None, usual: str) -> _Dialect:
    """The delimiter is the one with which the header names the field, or has most columns."""
    if field is None:
        return max(_dialects(first, usual), key=lambda found: len(found[1]))[0]
    for dialect, header in _dialects(first, usual):
        if _columns(header, field):
            return dialect
    names = next(csv.reader([first], delimiter=usual))
    cause = f"{no_such_field(names, field)}. The first line must be the columns' names"
    raise BadRecordError("line 1", cause)


def _cells(
    reader: TextReader, field: str | None, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Yields the header and then each row, with the line that it begins on."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_DOCUMENT))
    lines = reader.lines()
    if not (first := next(itertools.filterfalse(_NO_HEADER.fullmatch, lines), None)):
        return
    begun = reader.line
    try:
        dialect = _dialect(first, field, delimiter)
        rows = csv.reader(itertools.chain([first], lines), strict=True, **dialect)
        yield begun, (header := next(rows))
        begun = reader.line + 1
        for row in rows:
            is_header_again = len(row) > 1 and row == header  # `cat` leaves each file's
            if any(map(str.strip, row)) and not is_header_again:
                if len(row) != len(header):
                    raise csv.Error(f"it has {len(row)} cells, and the header {len(header)}")
                yield begun, row
            begun = reader.line + 1
    except csv.Error as problem:
        cause = TOO_LONG if "field limit" in str(problem) else f"{problem}. {_QUOTING}"
        raise BadRecordError(f"line {begun}", cause) from None


def _only_column(reader: TextReader, header: list[str], field: str) -> int:
    column, *others = _columns(header, field)
    if others:
        raise reader.error(f'it has several columns "{field}". Rename the others')
    return column


def table_texts(reader: TextReader, field: str, delimiter: str) -> Iterator[bytes]:
    rows = _cells(reader, field, delimiter)
    for _, header in itertools.islice(rows, 1):
        column = _only_column(reader, header, field)
        for _, row in rows:
            if len(text := row[column].encode()) > LONGEST_DOCUMENT:
                raise reader.error(TOO_LONG)
            yield text


def table_rows(reader: TextReader, delimiter: str) -> Iterator[tuple[str, Fields]]:
    """Yields each row with its place. The names of its fields are in lower case."""
    rows = _cells(reader, None, delimiter)
    for _, header in itertools.islice(rows, 1):
        names = [name.strip().lower() for name in header]
        columns = {name: _only_column(reader, names, name) for name in names if name}
        for line, row in rows:
            yield f"line {line}", {name: row[column] for name, column in columns.items()}
