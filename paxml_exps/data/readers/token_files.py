"""The documents of the token files that other programs write. No id is changed."""

import contextlib
import dataclasses
import math
import struct
import tokenize
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from paxml_exps import storage
from paxml_exps.data.readers import documents, token_ids, token_indices
from paxml_exps.data.readers.token_ids import AGAIN, bad
from paxml_exps.errors import InputError

_LLM_C = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_LLM_C_EVALUATION, _LLM_C_HEADER = 20240522, 1024
_LIT_GPT = struct.Struct("<7sQBQ")  # magic, version, type, ids
_LIT_GPT_MAGIC = b"LITPKDS"
_OTHER_KINDS = (b"PK\x03\x04", b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"PAR1", b"GGUF", b"MMIDIDX")
_PADDING = 3  # so many equal ids at the edge of a row are taken for it

_Marks = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class _FlatIds:
    """Says where the ids of a file without an index lie, and which ones separate documents."""

    kind: str
    start: int  # in bytes
    length: int  # of a row, in ids
    before: _Marks  # a document begins with each of these
    after: _Marks  # a document ends with each of these, and with its row
    rows: int = 1


def _require_size(size: int, start: int, count: int, kind: str) -> None:
    if count < 0 or size != start + count * np.dtype(kind).itemsize:
        raise bad(f"its header speaks of {count:,} ids, which do not fit its size. {AGAIN}")


def _llm_c(sample: bytes, size: int, bos: int | None, eos: int | None) -> _FlatIds | None:
    magic, version, count = struct.unpack("<3i", sample[:12].ljust(12, b"\0"))
    if kind := _LLM_C.get((magic, version)):
        _require_size(size, _LLM_C_HEADER, count, kind)
        return _FlatIds(kind, _LLM_C_HEADER, count, before=(bos, eos), after=())
    if magic in (_LLM_C_EVALUATION, *(known for known, _ in _LLM_C)):
        raise bad("it is a file of llm.c, but no corpus of a known version. Leave it out")
    return None


def _lit_gpt(file: IO[bytes], size: int, before: _Marks, after: _Marks) -> _FlatIds:
    """Reads the header of a Lit-GPT file.

    Its files all have one size, so it fills up the last with separators, of which one is kept.
    """
    _, version, code, count = _LIT_GPT.unpack(token_ids.numbers(file, "u1", _LIT_GPT.size).data)
    if version != 1 or not (kind := token_indices.TYPE_CODES.get(code)):
        raise bad("it is a file of Lit-GPT, but of no known version and type. Leave it out")
    _require_size(size, _LIT_GPT.size, count, kind)
    end = 0
    for first in range(0, count, token_ids.BLOCK):
        ids = token_ids.numbers(file, kind, min(token_ids.BLOCK, count - first))
        if len(others := np.flatnonzero(~_is_among(ids, before + after))):
            end = first + int(others[-1]) + 2
    return _FlatIds(kind, _LIT_GPT.size, min(end, count), before, after)


def _refuse_padding(file: IO[bytes], kind: str, rows: int, length: int) -> None:
    """The last row is not looked at, since packing may have filled it up."""
    count = min(rows - 1, max(token_ids.BLOCK // length, 1))
    first = token_ids.numbers(file, kind, count * length).reshape(count, length)
    for edge in (first[:, :_PADDING], first[:, -_PADDING:]):
        if len(runs := edge[(edge == edge[:, :1]).all(axis=1), 0]) > count // 50:
            raise bad(
                f"its rows seem to be padded with the id {int(runs[0]):,}, which would be trained "
                "on. Save the ids in one row, without padding"
            )


def _numpy(file: IO[bytes], size: int, before: _Marks, after: _Marks) -> _FlatIds:
    npy = np.lib.format
    try:
        is_first = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, is_by_columns, dtype = read_header(file)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError):
        raise bad(f"its NumPy header is cut short or damaged. {AGAIN}") from None
    sides, start = [side for side in shape if side != 1], file.tell()
    if dtype.kind not in "iu" or len(sides) > 2 or (is_by_columns and len(sides) == 2):
        order = ", stored by columns" * is_by_columns
        raise bad(
            f"it is an array of {dtype.name} with the shape {shape}{order}. Save the ids as "
            "whole numbers, in one row or row by row"
        )
    _require_size(size, start, count := math.prod(sides), dtype.str)
    rows, length = sides if len(sides) == 2 and min(sides) > 0 else (1, count)
    if rows > 1 and length > _PADDING:
        _refuse_padding(file, dtype.str, rows, length)
    return _FlatIds(dtype.str, start, length, before, after, rows)


def _is_of_litdata(file: IO[bytes], size: int, sample: bytes) -> bool:
    """Recognises a chunk of LitData, which has no magic number.

    It begins with a count of items, and the items' edges.
    """
    count, first = struct.unpack("<2I", sample[:8].ljust(8, b"\0"))
    if first != 4 * (count + 2):
        return False
    file.seek(first - 4)
    return int.from_bytes(file.read(4), "little") == size


def _is_among(ids: np.ndarray, marks: _Marks) -> np.ndarray:
    return np.isin(ids, [mark for mark in marks if mark is not None])


def _cut(blocks: Iterator[np.ndarray], before: _Marks, after: _Marks) -> Iterator[np.ndarray]:
    rest = None
    for block in blocks:
        ids = block if rest is None else np.concatenate([rest, block])
        starts, ends = (np.flatnonzero(_is_among(ids, marks)) for marks in (before, after))
        *whole, rest = np.split(ids, np.union1d(starts, ends + 1))
        if len(rest) > token_ids.BLOCK:
            whole, rest = [*whole, rest], None
        yield from filter(len, whole)
    if rest is not None and len(rest):
        yield rest


@dataclasses.dataclass(frozen=True)
class _Reader:
    path: str
    file: IO[bytes]
    size: int
    pieces: int
    bos: int | None
    eos: int | None
    token_type: str | None

    def _layout(self, sample: bytes) -> _FlatIds:
        file, size, before = self.file, self.size, (self.bos,) * (self.bos != self.eos)
        if sample.startswith(documents.NUMPY):
            return _numpy(file, size, before, (self.eos,))
        if sample.startswith(_LIT_GPT_MAGIC):
            return _lit_gpt(file, size, before, (self.eos,))
        if layout := _llm_c(sample, size, self.bos, self.eos):
            return layout
        if sample.startswith(_OTHER_KINDS) or _is_of_litdata(file, size, sample):
            raise bad("it holds something else than ids alone. Save the ids with `numpy.save`")
        return self._bare(token_ids.type_of_bare_ids(sample, self.pieces, self.token_type))

    def _bare(self, kind: str) -> _FlatIds:
        count, rest = divmod(self.size, np.dtype(kind).itemsize)
        if rest:
            raise bad(f"it ends within an id. {AGAIN}")
        return _FlatIds(kind, 0, count, before=(), after=(self.eos,))

    def _by_layout(self, layout: _FlatIds) -> Iterator[np.ndarray]:
        self.file.seek(layout.start)
        for _ in range(layout.rows):
            blocks = token_ids.blocks(self.file, layout.kind, [layout.length], self.pieces)
            yield from _cut(blocks, layout.before, layout.after)

    def read(self, index: IO[bytes] | None) -> Iterator[np.ndarray]:
        path, file, size, pieces = self.path, self.file, self.size, self.pieces
        sample = file.read(token_ids.SAMPLE_BYTES)
        file.seek(0)
        if _is_datatroves(path) and (
            kind := token_indices.datatrove_type(path, size, sample, pieces)
        ):
            if index:
                return token_indices.datatrove(file, size, index, kind, pieces, self.eos)
            return self._by_layout(self._bare(kind))
        if index and path.lower().endswith(".bin"):
            return token_indices.megatron(file, size, index, pieces)
        return self._by_layout(self._layout(sample)) if size else iter(())


def _is_datatroves(path: str) -> bool:
    return path.lower().endswith(".ds")


def index_of(path: str) -> str:
    """Returns where Megatron's or datatrove's index of this file would be."""
    stem, _, ending = path.rpartition(".")
    if ending.lower() != "bin":
        return path + token_indices.INDEX
    return f"{stem}.IDX" if ending.isupper() else f"{stem}.idx"


def companions(path: str) -> list[str]:
    """Returns the files that are read with this one, if they are there."""
    endings = (token_indices.METADATA, token_indices.LOSS) * _is_datatroves(path)
    return [index_of(path), *(path + ending for ending in endings)]


def require_made_with(paths: Iterable[str], default: str) -> None:
    """Refuses token files for a tokenizer that the user has not named, unless they name it.

    The ids of any tokenizer that is no larger would pass for this one's.
    """

    def require(path: str) -> None:
        if not (_is_datatroves(path) and token_indices.datatrove_tokenizer(path) == default):
            raise InputError(
                f"{path} holds token ids, which do not show which tokenizer made them. Name that "
                "one with --tokenizer or TOKENIZER, even if it is this experiment's default."
            )

    of_ids = (path for path in paths if documents.format_by_name(path) == documents.TOKENS)
    storage.in_parallel(require, of_ids)


def read_ids(
    path: str,
    pieces: int,
    bos: int | None,
    eos: int | None,
    tally: documents.Tally,
    token_type: str | None = None,
) -> Iterator[np.ndarray]:
    """Yields the ids of each document. `pieces` is the size of the tokenizer.

    `token_type` is NumPy's name for the ids' type, and counts only for a file that states none.
    """
    size, index = documents.size_of(path), storage.at(index_of(path))
    with documents.naming(path), storage.at(path).open() as file, contextlib.ExitStack() as stack:
        if documents.PACKED.search(path):
            raise bad("it is packed. Unpack it")
        if not size:
            documents.note_empty(path)
        reader = _Reader(path, file, size, pieces, bos, eos, token_type)
        for ids in reader.read(stack.enter_context(index.open()) if index.stat() else None):
            tally.records, tally.bytes = tally.records + 1, tally.bytes + ids.nbytes
            yield ids
