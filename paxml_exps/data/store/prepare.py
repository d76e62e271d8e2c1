"""Tokenizing a corpus into a token store.

One thread reads the next batch of documents while the tokenizer's threads work on this one, so
memory holds a few batches however large the corpus is.
"""

import concurrent.futures
import contextlib
import dataclasses
import hashlib
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from paxml_exps import storage
from paxml_exps.catalog import inputs
from paxml_exps.data import tokenizer_training as training
from paxml_exps.data import tokenizers
from paxml_exps.data.readers import discovery, documents, record_files, selection
from paxml_exps.data.readers.corpus import is_of_c4
from paxml_exps.data.readers.selection import Source
from paxml_exps.data.store import encoders
from paxml_exps.data.store.reading import TokenStore
from paxml_exps.data.store.store_folder import Mark, StoreFolder, claimed
from paxml_exps.data.store.store_writer import SplitWriter, Written
from paxml_exps.errors import InputError
from paxml_exps.storage import manifest
from paxml_exps.storage.manifest import TRAIN, VALIDATION

_log = logging.getLogger(__name__)

BATCH_BYTES = 1 << 20  # for each thread
SECONDS_BETWEEN_MARKS = 5
LITTLE_WORK = 1 << 24  # ids: seconds of work, which are done again without asking
_LARGEST_BATCH = 32 << 20
_BYTES_A_DOCUMENT = 64  # beside its text, so that a batch of short lines is no larger in memory
_MLPERF_PIECES = inputs.PIECES[inputs.MLPERF]

Progress = Callable[[int, int, int], None]  # bytes read, bytes in all, ids written


@dataclasses.dataclass(frozen=True)
class Request:
    """All that decides what a store holds."""

    paths: Sequence[str]
    tokenizer: str | None = None
    train_tokenizer: int | None = None  # pieces
    validation: Sequence[str] = ()
    validation_share: float = 0
    eos: bool = False
    eos_token: str | None = None
    reading: documents.Reading = dataclasses.field(default_factory=documents.Reading)

    def holds_out(self, text: bytes) -> bool:
        """By the text alone, so that the copies of a document all go the same way."""
        digest = hashlib.blake2b(text, digest_size=8).digest() if self.validation_share else None
        return bool(digest and int.from_bytes(digest, "big") < self.validation_share * 2**64)


@dataclasses.dataclass(frozen=True)
class _Batch:
    texts: list[Any]  # or ids, if that is what its files hold
    source: Source  # the last that it has texts of; the others are like it
    file: int
    documents: int  # taken from that file so far
    empty_texts: dict[str, int]
    bytes_read: int


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _read(source: Source, how: documents.Reading, tally: documents.Tally) -> Iterator[Any]:
    if source.holds_ids:
        with documents.naming(source.path):
            for ids in record_files.tfrecord_ids(source.path, "ids", below=_MLPERF_PIECES):
                tally.records += 1
                yield ids
    else:
        yield from documents.read_texts(source.path, how, tally)
    if source.records not in (None, tally.records):
        raise InputError(
            f"{source.path} has {tally.records:,} records, and dataset_info.json says "
            f"{source.records:,}. Copy the dataset again."
        )


def _chosen_eos(request: Request, encoder: encoders.Encoder) -> int | None:
    eos_id = encoder.id_of(request.eos_token) if request.eos_token else encoder.eos_id
    if eos_id is None and request.eos_token:
        raise InputError(f"The tokenizer has no token {request.eos_token!r}. Check --eos-token.")
    if eos_id is None and request.eos:
        raise InputError("The tokenizer does not say what ends a text. Name it with --eos-token.")
    return eos_id


class _Preparation:
    def __init__(self, request: Request, threads: int) -> None:
        self._request, self._threads = request, threads
        self._given = None
        if request.tokenizer is not None:
            near = request.paths[0].partition("*")[0]
            chosen = inputs.Inputs(near, os.path.expanduser(request.tokenizer), None)
            self._given = encoders.load_encoder(tokenizers.locate(chosen))
            _chosen_eos(request, self._given)
        self._sources = self._select()
        stamps = storage.in_parallel(Source.stamp, self._sources)
        self._bytes_before = [0, *itertools.accumulate(size for size, _ in stamps)]
        # A tokenizer that is trained here depends on every file.
        tokenizer = hashlib.sha256(self._given.content).hexdigest() if self._given else stamps
        options = dataclasses.replace(request, paths=(), validation=(), tokenizer=None)
        chain = [_digest(options, tokenizer), *zip(self._sources, stamps, strict=True)]
        self._requests: list[Any] = list(itertools.accumulate(chain, _digest))[1:]

    def _select(self) -> list[Source]:
        request, given = self._request, self._given
        is_mlperfs = given is not None and inputs.is_mlperfs(given.content)
        takes_ids = is_mlperfs and not request.eos
        sources = selection.select(request.paths, request.validation, takes_ids=takes_ids)
        paths = {name: [s.path for s in sources if s.split == name] for name in (TRAIN, VALIDATION)}
        if request.validation_share and paths[VALIDATION]:
            left_out = discovery.listed(paths.pop(VALIDATION))
            _log.warning("Left out, since --validation-share is given: %s", left_out)
        for name, files in paths.items():
            if files:
                _log.info(
                    "Files for %s: %s",
                    "training" if name == TRAIN else name,
                    discovery.listed(files),
                )
        kinds = {documents.format_by_name(source.path) for source in sources}
        if documents.TEXT in kinds and request.reading.text_unit == "line":
            _log.info("Each line of plain text is a document. --text-unit changes that.")
        return [source for source in sources if source.split in paths]

    def is_done(self, folder: StoreFolder) -> bool:
        """Raises if the folder holds some other store."""
        if not folder.is_finished:
            return False
        if TokenStore(folder.path).manifest.request != self._requests[-1]:
            raise InputError(
                f"{folder.path} holds a token store of other files or options, or the files have "
                "changed. Pass another --out, or --overwrite to replace it."
            )
        _log.info("%s is prepared already.", folder.path)
        return True

    def _resumed(self, folder: StoreFolder) -> tuple[encoders.Encoder, Mark] | None:
        """A file may have been repaired or taken away, if all before it are as they were."""
        marks = folder.marks()
        for mark in reversed(marks):
            if self._requests[mark.file : mark.file + 1] != [mark.request]:
                continue
            trained = str(folder.path / manifest.SENTENCEPIECE_FILE)
            encoder = self._given or encoders.load_encoder(trained)
            if folder.reaches(mark, _token_bytes(encoder)):
                _log.info("Going on after %s tokens.", f"{mark.ids:,}")
                return encoder, mark
        if marks and marks[-1].ids > LITTLE_WORK:
            raise InputError(
                f"{folder.path} holds an unfinished store of other files or options, or a file "
                "that it has begun has changed. To go on, use the files and options as they were. "
                "To start again, add --overwrite."
            )
        return None

    def _trained(self) -> encoders.Encoder:
        request = self._request

        def read(source: Source) -> Iterator[bytes]:
            texts = _read(source, request.reading, documents.Tally())
            return itertools.filterfalse(request.holds_out, texts)

        pieces = request.train_tokenizer or 0
        _log.info("Training a tokenizer of %s pieces.", f"{pieces:,}")
        if not (sentences := training.sample([s for s in self._sources if s.split == TRAIN], read)):
            raise self._no_tokens(TRAIN)
        return encoders.SentencePiece(training.train(sentences, pieces, self._threads))

    def _started(self, folder: StoreFolder) -> tuple[encoders.Encoder, Mark]:
        # What can fail early does so before an earlier store is deleted.
        next(_read(self._sources[0], self._request.reading, documents.Tally()), None)
        encoder = self._given or self._trained()
        _chosen_eos(self._request, encoder)
        folder.clear(self._request.tokenizer)
        splits = (TRAIN, VALIDATION)
        written = dict.fromkeys(splits, Written())
        return encoder, Mark(self._requests[0], 0, 0, dict.fromkeys(splits, 0), written)

    def _batches(self, start: Mark) -> Iterator[_Batch]:
        """A batch may span files, but not splits."""
        most = min(BATCH_BYTES * self._threads, _LARGEST_BATCH)
        texts, size, empty = list[Any](), 0, start.empty_texts
        for file, source in itertools.islice(enumerate(self._sources), start.file, None):
            tally, taken = documents.Tally(), start.documents if file == start.file else 0
            for text in itertools.islice(_read(source, self._request.reading, tally), taken, None):
                texts.append(text)
                taken += 1
                if (size := size + len(text) + _BYTES_A_DOCUMENT) >= most:
                    read = self._bytes_before[file] + tally.bytes
                    yield _Batch(texts, source, file, taken, empty, read)
                    texts, size = [], 0
            following = [(s.split, s.holds_ids) for s in self._sources[file + 1 : file + 2]]
            if following != [(source.split, source.holds_ids)]:
                yield _Batch(texts, source, file, taken, empty, self._bytes_before[file + 1])
                texts, size = [], 0
            empty = empty | {source.split: empty[source.split] + tally.empty_texts}
        self._empty_texts = empty

    def _encoded(self, encoder: encoders.Encoder, start: Mark) -> Iterator[tuple[_Batch, Any]]:
        def encode(batch: _Batch) -> tuple[_Batch, Any]:
            is_done = batch.source.holds_ids or not batch.texts
            return batch, batch.texts if is_done else encoder.encode(batch.texts, self._threads)

        pool, waiting = concurrent.futures.ThreadPoolExecutor(1), []
        try:
            for batch in self._batches(start):
                waiting.append(pool.submit(encode, batch))
                if len(waiting) > 1:
                    yield waiting.pop(0).result()
            yield from (future.result() for future in waiting)
        finally:
            pool.shutdown(cancel_futures=True)

    def _write(self, batch: _Batch, ids: Sequence[Any], writers: dict[str, SplitWriter]) -> None:
        if self._request.validation_share:
            held_out = [self._request.holds_out(text) for text in batch.texts]
            writers[VALIDATION].write(list(itertools.compress(ids, held_out)))
            ids = [document for document, out in zip(ids, held_out, strict=True) if not out]
        writers[batch.source.split].write(ids)

    def _fill(
        self, folder: StoreFolder, encoder: encoders.Encoder, start: Mark, progress: Progress
    ) -> dict[str, Written]:
        separator = _chosen_eos(self._request, encoder) if self._request.eos else None
        # Beside the latest mark stays the last in an earlier file, for when this one is repaired.
        marks = [*(mark for mark in folder.marks() if mark.file < start.file), start][-2:]
        folder.save_marks(marks)
        writers = {
            name: SplitWriter(folder.path, name, _token_bytes(encoder), separator, written)
            for name, written in start.written.items()
        }

        def save() -> float:
            for writer in writers.values():
                writer.sync()
            folder.save_marks(marks)
            return time.monotonic()

        saved_at = time.monotonic()
        try:
            for batch, ids in self._encoded(encoder, start):
                self._write(batch, ids, writers)
                written = {name: writer.written for name, writer in writers.items()}
                request = self._requests[batch.file]
                mark = Mark(request, batch.file, batch.documents, batch.empty_texts, written)
                marks = [*(old for old in marks if old.file < mark.file), mark][-2:]
                if time.monotonic() - saved_at >= SECONDS_BETWEEN_MARKS:
                    saved_at = save()
                progress(batch.bytes_read, self._bytes_before[-1], mark.ids)
            for writer in writers.values():
                writer.end_shard()
        except BaseException:
            # If the disk is full or the bucket is down, the marks saved before still hold.
            with contextlib.suppress(OSError, storage.StorageError), storage.patience(0.1):
                save()
            raise
        finally:
            for writer in writers.values():
                with contextlib.suppress(OSError):
                    writer.close()
        return {name: writer.written for name, writer in writers.items()}

    def _no_tokens(self, name: str) -> InputError:
        if share := self._request.validation_share:
            return InputError(
                f"--validation-share {share:g} leaves no document for {name}. Use "
                f"{'a smaller' if name == TRAIN else 'a larger'} share, or more documents."
            )
        files = discovery.listed([source.path for source in self._sources if source.split == name])
        return InputError(f"There is no text for {name} in {files}. Pass files that have some.")

    def _split(self, name: str, written: Written) -> manifest.StoredSplit:
        tokens = written.all_ids - self._request.eos * written.all_documents
        sources = [source for source in self._sources if source.split == name]
        if not tokens and (sources or self._request.validation_share):
            raise self._no_tokens(name)
        # MLPerf's tokenized rows were joined when they were made.
        joined = 1 if any(source.holds_ids for source in sources) else manifest.DOCUMENTS_JOINED
        empty = self._empty_texts[name]
        return manifest.StoredSplit(written.all_documents, tokens, empty, joined, written.shards)

    def _tokenizer(self, encoder: encoders.Encoder) -> manifest.StoredTokenizer:
        return manifest.StoredTokenizer(
            file=encoder.file_name,
            name=os.path.basename(self._request.tokenizer or "a tokenizer trained on it"),
            sha256=hashlib.sha256(encoder.content).hexdigest(),
            pieces=encoder.pieces,
            eos_id=_chosen_eos(self._request, encoder),
        )

    def run(self, folder: StoreFolder, overwrite: bool, progress: Progress) -> None:
        encoder, start = (not overwrite and self._resumed(folder)) or self._started(folder)
        folder.write(encoder.file_name, encoder.content)
        written = self._fill(folder, encoder, start, progress)
        try:
            splits = {name: self._split(name, split) for name, split in written.items()}
        except InputError:
            folder.abandon(self._request.tokenizer)
            raise
        held_out = [source for source in self._sources if source.split == VALIDATION]
        finished = manifest.Manifest(
            tokenizer=self._tokenizer(encoder),
            token_bytes=_token_bytes(encoder),
            eos_after_documents=self._request.eos,
            request=self._requests[-1],
            is_of_c4=all(is_of_c4(source.path) for source in held_out or self._sources),
            **splits,
        )
        folder.finish(finished)


def _token_bytes(encoder: encoders.Encoder) -> int:
    return 2 if encoder.pieces <= 1 << 16 else 4


def prepare(
    request: Request,
    out: str,
    *,
    threads: int | None = None,
    overwrite: bool = False,
    progress: Progress = lambda *_: None,
) -> TokenStore:
    """Writes the store, or finishes it. The same request gives the same bytes either way."""
    preparation = _Preparation(request, threads or usable_cores())
    with claimed(out) as folder:
        if overwrite or not preparation.is_done(folder):
            preparation.run(folder, overwrite, progress)
    return TokenStore(folder.path)
