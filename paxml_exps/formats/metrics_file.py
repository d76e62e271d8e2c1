"""metrics.jsonl, read and written in bounded memory."""

import codecs
import contextlib
import json
import logging
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import TypedDict

import msgspec

from paxml_exps import json_input, storage
from paxml_exps.errors import InputError
from paxml_exps.formats.checkpoint_files import Unsent
from paxml_exps.storage.mirror import Mirror

_log = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"
_LONGEST_LINE = 1 << 20


class _Stepped(TypedDict):
    step: int


class Row(_Stepped, total=False):
    """The keys of a row that we read. It keeps any others, such as a user's evaluation adds."""

    loss: float | None
    learning_rate: float | None
    tokens_per_second: float | None
    grad_norm: float | None
    skipped_updates: int | None
    eval_log_pplx: float | None
    eval_tokens: int | None
    eval_bits_per_byte: float | None
    eval_bytes: int | None
    eval_text: str | None
    dpo_margin: float | None
    dpo_accuracy: float | None
    eval_dpo_loss: float | None
    eval_dpo_margin: float | None
    eval_dpo_accuracy: float | None
    eval_pairs: int | None
    dataset: str
    complete: bool
    hellaswag_acc: float | None
    hellaswag_acc_norm: float | None
    hellaswag_items: int | None


def damaged(path: object, why: object) -> InputError:
    return InputError(f"{path} is damaged ({why}). Mend it, or move it away.")


def _blocks(file: storage.Location) -> Iterator[bytes]:
    with contextlib.suppress(storage.MissingError):
        yield from file.blocks()


def _with_unsent(file: storage.Location, unsent: Unsent | None) -> Iterator[bytes]:
    """Yields the file as it would be, had the rows that a checkpoint carries reached it."""
    left = unsent["at"] if unsent else 0
    if not unsent or (left and file.exists() and file.read(left - 1, 1) != b"\n"):
        yield from _blocks(file)
        return
    for block in _blocks(file):
        yield block[: max(left, 0)]
        left -= len(block)
    yield unsent["rows"].encode()


def _parsed(path: object, blocks: Iterable[bytes]) -> Iterator[tuple[bytes, Row]]:
    """Yields each line with its row, except a last one that a crash cut short."""
    number, rest = 0, b""

    def row_of(line: bytes) -> Row:
        row = json_input.loads(line.removeprefix(codecs.BOM_UTF8).decode())
        msgspec.convert(row, Row)
        return row

    for block in blocks:
        *lines, rest = (rest + block).split(b"\n")
        for line in lines + [rest] * (len(rest) > _LONGEST_LINE):
            number += 1
            if not line.strip():
                continue
            try:
                row = row_of(line)
            except msgspec.ValidationError as problem:
                raise damaged(path, f"line {number} is not a row: {problem}") from None
            except ValueError:
                raise damaged(path, f"line {number} is not a row with a step") from None
            yield line, row
    with contextlib.suppress(ValueError, msgspec.ValidationError):
        yield rest, row_of(rest)


def rows_in(folder: storage.Address) -> Iterator[Row]:
    file = storage.at(folder) / METRICS_FILE
    return (row for _, row in _parsed(file, _blocks(file)))


def _line(row: Mapping[str, object]) -> bytes:
    """JSON has no NaN, so a figure that is not finite is null."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(finite).encode() + b"\n"


class MetricsFile:
    """Rows that cannot be written yet wait for the next try, and travel with the checkpoints."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror, self._path = mirror, mirror.path / METRICS_FILE
        self._size = self._safe = 0  # bytes written here; those that the job folder began with
        self._waiting = b""

    def go_back_to(self, step: int, unsent: Unsent | None = None) -> None:
        """Drops the rows of later steps. `unsent` is what `unsent()` gave at that step."""
        stored, self._waiting = self._mirror.folder / METRICS_FILE, b""
        with self._mirror.rewriting(METRICS_FILE), tempfile.TemporaryFile() as kept:
            found = stored.stat()
            for line, row in _parsed(stored, _with_unsent(stored, unsent)):
                if row["step"] <= step:
                    kept.write(line + b"\n")
            self._size = kept.tell()
            self._safe = min(unsent["at"], self._size) if unsent else self._size
            if found and found.size == self._safe == self._size:
                self._mirror.assume_sent(METRICS_FILE, self._size)
            kept.seek(0)
            storage.at(self._path).write(kept)

    def add(self, row: Mapping[str, object] | None) -> None:
        had_failed = bool(self._waiting)
        self._waiting += _line(row) if row else b""
        try:
            with self._path.open("ab") as file:
                if had_failed:
                    file.truncate(self._size)
                file.write(self._waiting)
        except OSError as problem:
            if not had_failed:
                _log.warning("Cannot write %s for now: %s.", self._path, problem.strerror)
        else:
            self._size, self._waiting = self._size + len(self._waiting), b""

    def unsent(self) -> Unsent | None:
        """Returns the rows that may not have reached the job folder yet."""
        at = min(max(self._mirror.sent(METRICS_FILE), self._safe), self._size)
        rows = b""
        if at < self._size:
            before = storage.at(self._path).read(
                start := max(at - _LONGEST_LINE, 0), self._size - start
            )
            at = start + before.rfind(b"\n", 0, at - start) + 1  # a round may end inside a line
            rows = before[at - start :]
        rows += self._waiting
        return {"at": at, "rows": rows.decode()} if rows else None
