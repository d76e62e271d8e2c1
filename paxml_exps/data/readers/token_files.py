"""The documents of the token files that nanoGPT, llm.c and Megatron write. No id is changed."""

import contextlib
import struct
from collections.abc import Collection, Iterator
from typing import IO

import numpy as np

from paxml_exps import storage
from paxml_exps.data.readers import documents
from paxml_exps.data.readers.text_files import BadRecordError

BLOCK = 1 << 20  # ids. A document that outlasts so many is cut there
_LLM_C = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_LLM_C_EVALUATION, _LLM_C_HEADER = 20240522, 1024
_MEGATRON = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, document edges
_MEGATRON_START = (b"MMIDIDX\0\0", 1)
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_OTHER_KINDS = (b"PK\x03\x04", b"\x93NUMPY", b"\x1f\x8b\x08", b"PAR1", b"GGUF")
_FEWEST_TO_JUDGE = 16
_AGAIN = "Copy it again"


def _bad(cause: str) -> BadRecordError:
    return BadRecordError("as a token file", cause)


def _numbers(file: IO[bytes], kind: str, count: int) -> np.ndarray:
    wanted = count * np.dtype(kind).itemsize
    if count < 0 or len(content := file.read(wanted)) != wanted:
        raise _bad(f"it or its index is cut short or damaged. {_AGAIN}")
    return np.frombuffer(content, kind)


def _ids(file: IO[bytes], kind: str, count: int, pieces: int) -> np.ndarray:
    ids = _numbers(file, kind, count)
    if len(beyond := ids[(ids < 0) | (ids >= pieces)]):
        raise _bad(
            f"it has the id {beyond[0]:,} (read as {np.dtype(kind).name}), and the tokenizer has "
            f"{pieces:,} pieces. Pass the tokenizer that made it"
        )
    return ids


def _megatron(file: IO[bytes], size: int, index: IO[bytes], pieces: int) -> Iterator[np.ndarray]:
    *start, code, sequences, edges = _MEGATRON.unpack(_numbers(index, "u1", _MEGATRON.size).data)
    if tuple(start) != _MEGATRON_START or code not in _MEGATRON_TYPES:
        raise _bad("the .idx beside it is not Megatron's index of whole numbers. Write it again")
    kind, pointers = _MEGATRON_TYPES[code], _MEGATRON.size + 4 * sequences
    width, sequence, at = np.dtype(kind).itemsize, 0, 0
    if index.seek(0, 2) < pointers + 8 * (sequences + edges):
        raise _bad(f"its index is cut short. {_AGAIN}")
    for first in range(1, edges, BLOCK):
        index.seek(pointers + 8 * (sequences + first))
        ends = _numbers(index, "<i8", min(BLOCK, edges - first))
        if np.diff(ends, prepend=sequence, append=sequences).min() < 0:
            raise _bad(f"its index is damaged. {_AGAIN}")
        index.seek(_MEGATRON.size + 4 * sequence)
        lengths = _numbers(index, "<i4", int(ends[-1]) - sequence)
        starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        index.seek(pointers + 8 * sequence)
        if (_numbers(index, "<i8", len(lengths)) != at + width * starts[:-1]).any():
            raise _bad(f"its index is damaged. {_AGAIN}")
        for length in np.diff(starts[ends - sequence], prepend=0).tolist():
            for done in range(0, length, BLOCK):
                yield _ids(file, kind, min(BLOCK, length - done), pieces)
        sequence, at = int(ends[-1]), at + width * int(starts[-1])
    if at != size:
        raise _bad(f"it has {size:,} bytes, and its index speaks of {at:,}. {_AGAIN}")


def _kind_without_header(start: bytes, size: int, pieces: int) -> str:
    is_text = len(start) >= _FEWEST_TO_JUDGE and all(b >= 32 or b in b"\t\n\r" for b in start)
    if is_text or start.startswith(_OTHER_KINDS):
        raise _bad("it holds something else than ids. If that is text, end its name in .txt")
    kind = "<u2" if pieces <= 1 << 16 else "<u4"
    narrow = np.frombuffer(start, "<u2", len(start) // 2)
    if kind == "<u2" and len(start) >= _FEWEST_TO_JUDGE and not narrow[1::2].any():
        raise _bad("its ids have over 2 bytes, and this tokenizer's have 2. Write it as uint16")
    if size % np.dtype(kind).itemsize:
        raise _bad(f"it ends within an id. {_AGAIN}")
    return kind


def _cut(blocks: Iterator[np.ndarray], marks: Collection[int], shift: int) -> Iterator[np.ndarray]:
    """Before each of the marks, or after it with a shift of 1."""
    rest = None
    for block in blocks:
        ids = block if rest is None else np.concatenate([rest, block])
        *whole, rest = np.split(ids, np.flatnonzero(np.isin(ids, list(marks))) + shift)
        if len(rest) > BLOCK:
            whole, rest = [*whole, rest], None
        yield from filter(len, whole)
    if rest is not None and len(rest):
        yield rest


def _flat(
    file: IO[bytes], size: int, pieces: int, bos: int | None, eos: int | None
) -> Iterator[np.ndarray]:
    start = file.read(_LLM_C_HEADER)
    magic, version, count = struct.unpack("<3i", start[:12].ljust(12, b"\0"))
    if kind := _LLM_C.get((magic, version)):
        if size != _LLM_C_HEADER + count * np.dtype(kind).itemsize:
            raise _bad(f"its header speaks of {count:,} ids, which do not fit its size. {_AGAIN}")
        marks, shift = {bos, eos}, 0  # llm.c begins a document with its separator
    elif magic in (_LLM_C_EVALUATION, *(known for known, _ in _LLM_C)):
        raise _bad("it is a file of llm.c, but no corpus of a known version. Leave it out")
    else:
        kind = _kind_without_header(start, size, pieces)
        marks, shift, count = {eos}, 1, size // np.dtype(kind).itemsize
        file.seek(0)
    blocks = (_ids(file, kind, min(BLOCK, count - at), pieces) for at in range(0, count, BLOCK))
    return _cut(blocks, [mark for mark in marks if mark is not None], shift)


def index_of(path: str) -> str:
    """Where Megatron's index of this file would be."""
    return f"{path.rpartition('.')[0]}.idx"


def read_ids(
    path: str, pieces: int, bos: int | None, eos: int | None, tally: documents.Tally
) -> Iterator[np.ndarray]:
    """The ids of each document, for a tokenizer of so many pieces."""
    size, index = documents.size_of(path), storage.at(index_of(path))
    with documents.naming(path), storage.at(path).open() as file, contextlib.ExitStack() as stack:
        if documents.PACKED.search(path):
            raise _bad("it is packed. Unpack it")
        if not size:
            documents.note_empty(path)
        edges = stack.enter_context(index.open()) if index.stat() else None
        found = (
            _megatron(file, size, edges, pieces) if edges else _flat(file, size, pieces, bos, eos)
        )
        for ids in found:
            tally.records, tally.bytes = tally.records + 1, tally.bytes + ids.nbytes
            yield ids
