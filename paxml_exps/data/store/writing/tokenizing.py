"""What a worker of `data prepare` does: it turns one task into ids, in bounded memory.

The ids of a task are a part. A small part goes back to the driver as bytes. Any other is left in
the store's folder, where it outlives both of them.
"""

import dataclasses
import functools
import hashlib
import io
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np

from paxml_exps import storage
from paxml_exps.catalog import inputs
from paxml_exps.data.chats.preparing import ChatSettings, row_encoder
from paxml_exps.data.readers import documents, record_files, token_files
from paxml_exps.data.readers.selection import Source
from paxml_exps.data.store import encoders, framing
from paxml_exps.errors import InputError
from paxml_exps.formats import stored_chats
from paxml_exps.storage import disk
from paxml_exps.version import VERSION

TOKENIZED = ".tokenized"  # the folder of the parts
SMALL_PART = 2 << 20  # bytes
_BYTES_A_DOCUMENT = 64  # beside its text, so that a batch of short lines is no larger in memory

Document = bytes | encoders.Ids  # a text, or ids if that is what its file holds
Record = Document | documents.Row  # a row holds a chat


def token_bytes(pieces: int, chats: ChatSettings | None = None) -> int:
    return stored_chats.TOKEN_BYTES if chats else 2 if pieces <= 1 << 16 else 4


def _bytes_of(document: Document) -> bytes:
    return document if isinstance(document, bytes) else np.asarray(document).tobytes()


def is_held_out(document: Document, share: float) -> bool:
    """Decides by the content alone, so that the copies of a document all go the same way."""
    digest = hashlib.blake2b(_bytes_of(document), digest_size=8).digest() if share else None
    return bool(digest and int.from_bytes(digest, "big") < share * 2**64)


def _require_all_records(source: Source, tally: documents.Tally) -> None:
    if source.records not in (None, tally.records):
        raise InputError(
            f"{source.path} has {tally.records:,} records, and dataset_info.json says "
            f"{source.records:,}. Copy the dataset again."
        )


def _rows_of(source: Source, tally: documents.Tally) -> Iterator[documents.Row]:
    yield from documents.read_rows(source.path, tally)
    _require_all_records(source, tally)


def texts_of(source: Source, how: documents.Reading, tally: documents.Tally) -> Iterator[Document]:
    """Yields the file's texts, or its ids if it is one of MLPerf's tokenized files."""
    if source.holds_ids:
        below = inputs.PIECES[inputs.MLPERF]
        with documents.naming(source.path):
            for ids in record_files.tfrecord_ids(source.path, "ids", below=below):
                tally.records += 1
                yield ids
    else:
        yield from documents.read_texts(source.path, how, tally)
    _require_all_records(source, tally)


def batches(found: Iterable[Record], most: int) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in found:
        batch.append(record)
        length = len(repr(record) if isinstance(record, documents.Row) else record)
        if (size := size + length + _BYTES_A_DOCUMENT) >= most:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@dataclasses.dataclass(frozen=True)
class TokenizingJob:
    """Holds the settings that all the tasks of one store have in common."""

    out: str
    tokenizer_file: str  # in `out`
    tokenizer_sha256: str
    pieces: int
    framing: framing.Framing
    reading: documents.Reading
    validation_share: float
    batch_bytes: int
    threads: int
    chats: ChatSettings | None = None
    version: str = VERSION

    @property
    def token_bytes(self) -> int:
        return token_bytes(self.pieces, self.chats)

    @property
    def parts(self) -> storage.Location:
        return storage.at(self.out) / TOKENIZED

    def read(self, source: Source, tally: documents.Tally) -> Iterator[Record]:
        if self.chats:
            return _rows_of(source, tally)
        if not source.is_token_file:
            return texts_of(source, self.reading, tally)
        marks = self.framing.bos.id, self.framing.eos.id
        return token_files.read_ids(
            source.path, self.pieces, *marks, tally, self.reading.token_type
        )


@dataclasses.dataclass(frozen=True)
class Task:
    """A task is either files for the worker to read, or texts that the driver has read."""

    name: str  # of its part: a digest of all that decides what that holds
    sources: Sequence[Source] = ()
    texts: Sequence[Record] = ()
    is_kept: bool = False  # even if its part is small


@dataclasses.dataclass(frozen=True)
class Encoded:
    """Holds the ids of some documents of a part."""

    ids: np.ndarray
    lengths: np.ndarray
    is_held_out: np.ndarray
    empty_texts: np.ndarray  # one count

    def save(self, file: IO[bytes]) -> None:
        np.savez(packed := io.BytesIO(), **vars(self))  # a zip, so it has checksums
        file.writelines([packed.tell().to_bytes(8, "little"), packed.getvalue()])


def read_part(file: IO[bytes]) -> Iterator[Encoded]:
    """Raises EOFError or zipfile.BadZipFile if it is damaged."""
    while size := file.read(8):
        if not (length := int.from_bytes(size, "little")) and len(size) == 8:
            return
        if length >> 32 or not (content := file.read(length)).startswith(b"PK"):
            break
        with np.load(io.BytesIO(content)) as arrays:
            yield Encoded(**arrays)
    raise EOFError


@functools.lru_cache(1)
def _encoder(out: str, name: str, sha256: str) -> encoders.Encoder:
    file = storage.at(out) / name
    encoder = encoders.load_encoder(str(file)) if file.stat() else None
    if not encoder or hashlib.sha256(encoder.content).hexdigest() != sha256:
        raise InputError(
            f"A worker does not see {out}. On a cluster, the files and --out must be in a bucket, "
            "or on a disk that every node has at the same path."
        )
    return encoder


def _encoded(job: TokenizingJob, records: list[Record], empty_texts: int = 0) -> Encoded:
    encoder = _encoder(job.out, job.tokenizer_file, job.tokenizer_sha256)
    batch = [record for record in records if not isinstance(record, documents.Row)]
    if job.chats:  # an example is held out by its tokens, whatever else its row has
        rows = [record for record in records if isinstance(record, documents.Row)]
        batch = [*row_encoder(job.chats, encoder).examples(rows, job.threads)]
        empty_texts += len(rows) - len(batch)
    if texts := [document for document in batch if isinstance(document, bytes)]:
        ids = [*encoder.encode(texts, job.threads)]
    else:  # a batch never mixes texts and ids
        ids = [document for document in batch if not isinstance(document, bytes)]
    return Encoded(
        np.concatenate(ids or [[]]).astype(f"<u{job.token_bytes}"),
        np.array([*map(len, ids)], np.int64),
        np.array([is_held_out(document, job.validation_share) for document in batch], bool),
        np.array(empty_texts),
    )


def work(job: TokenizingJob, task: Task) -> bytes | None:
    """Tokenizes a task. Returns its part, or None if the part was written into `job.parts`."""
    if job.version != VERSION:
        raise InputError(f"A worker has paxml_exps {VERSION}. Install {job.version} on each node.")
    _encoder(job.out, job.tokenizer_file, job.tokenizer_sha256)
    tallies = [documents.Tally() for _ in task.sources]
    found = itertools.chain.from_iterable(map(job.read, task.sources, tallies))
    try:
        with tempfile.SpooledTemporaryFile(SMALL_PART) as file:
            for batch in [[*task.texts]] if task.texts else batches(found, job.batch_bytes):
                _encoded(job, batch).save(file)
            if empty_texts := sum(tally.empty_texts for tally in tallies):
                _encoded(job, [], empty_texts).save(file)
            file.write(bytes(8))
            is_small = file.tell() <= SMALL_PART and not task.is_kept
            file.seek(0)
            if is_small:
                return file.read()
            (job.parts / task.name).write(file)
    except OSError as problem:
        raise disk.typed(problem, "write", f"a file in {tempfile.gettempdir()}") from None
    return None
