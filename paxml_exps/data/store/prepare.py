"""Tokenizing a corpus into a token store.

Workers turn files into parts, and this process, the driver, appends the parts to the shards in the
order of the files. So the store's bytes do not depend on who did which file, or when.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence

from paxml_exps import storage
from paxml_exps.catalog import inputs
from paxml_exps.data import tokenizer_training as training
from paxml_exps.data import tokenizers
from paxml_exps.data.chats import preparing, survey
from paxml_exps.data.chats.preparing import ChatOptions, ChatSettings
from paxml_exps.data.readers import discovery, documents, hub, selection, token_files
from paxml_exps.data.readers.corpus import is_of_c4, name_of
from paxml_exps.data.readers.selection import Source
from paxml_exps.data.store import encoders, file_digests, framing
from paxml_exps.data.store.reading import TokenStore
from paxml_exps.data.store.writing import pools, scheduling, store_folder, tokenizing
from paxml_exps.data.store.writing.appending import Appender
from paxml_exps.data.store.writing.store_folder import ResumeMark, StoreFolder, claimed
from paxml_exps.data.store.writing.store_writer import WriterPosition
from paxml_exps.data.store.writing.tokenizing import TokenizingJob
from paxml_exps.digests import digest_of
from paxml_exps.errors import InputError
from paxml_exps.formats import manifest
from paxml_exps.formats.manifest import TRAIN, VALIDATION

_log = logging.getLogger(__name__)

BATCH_BYTES = 1 << 20  # for each thread
SECONDS_BETWEEN_MARKS = 5
LITTLE_WORK = 1 << 24  # ids: seconds of work, which are done again without asking
_LARGEST_BATCH = 32 << 20
_WORTH_WORKERS = 4 << 20  # bytes of files. Less is done about as soon as processes have started
_STAMPS_AT_ONCE = 4096

Progress = Callable[[int, int, int], None]  # bytes read, bytes in all, ids written


@dataclasses.dataclass(frozen=True)
class Request:
    """A request holds everything that decides a store's contents."""

    paths: Sequence[str]
    tokenizer: str | None = None
    train_tokenizer: int | None = None  # pieces
    validation: Sequence[str] = ()
    validation_share: float = 0
    eos: bool | None = None  # None: as the tokenizer asks
    eos_token: str | None = None
    reading: documents.Reading = dataclasses.field(default_factory=documents.Reading)
    # Stores hold a digest of this class's repr, so later fields stay out of it.
    bos: bool | None = dataclasses.field(default=None, repr=False)
    bos_token: str | None = dataclasses.field(default=None, repr=False)
    chats: ChatOptions = dataclasses.field(default_factory=ChatOptions, repr=False)

    def __post_init__(self) -> None:
        if self.validation and self.validation_share:
            raise InputError("Give either --validation PATH or --validation-share, not both.")

    def holds_out(self, text: bytes) -> bool:
        return tokenizing.is_held_out(text, self.validation_share)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _stamps(sources: Sequence[Source]) -> Iterator[tuple[int, int | str]]:
    for first in range(0, len(sources), _STAMPS_AT_ONCE):
        some = sources[first : first + _STAMPS_AT_ONCE]
        is_remote = "://" in some[0].path
        yield from storage.in_parallel(Source.stamp, some) if is_remote else map(Source.stamp, some)


def _may_be_plain_text(source: Source) -> bool:
    return documents.format_by_name(source.path) in (documents.TEXT, None)


class Preparation:
    """Finds the files and the tokenizer of a request, and writes their store."""

    def __init__(self, request: Request) -> None:
        self._request, self._given, self._tokenizer_file = request, None, None
        if request.tokenizer is not None:
            near = request.paths[0].partition("*")[0]
            near = "." if near.startswith(hub.SCHEME) else near
            chosen = inputs.Inputs(near, os.path.expanduser(request.tokenizer), None)
            self._tokenizer_file = tokenizers.locate(chosen)
            self._given = encoders.load_encoder(self._tokenizer_file)
        self.sources = self._select()
        self.chats = self._chat_settings()
        stamps = list(_stamps(self.sources))
        self._options_digest = options = self._options(stamps)
        # The first release dropped the newlines of plain text, so its digests of that are others.
        told = [
            (source, stamp, *["with newlines"] * _may_be_plain_text(source))
            for source, stamp in zip(self.sources, stamps, strict=True)
        ]
        self._requests = list(
            itertools.accumulate(told, lambda *pair: digest_of(pair), initial=options)
        )[1:]
        self._files = [
            scheduling.SourceFile(source, size, digest_of((options, facts)))
            for source, (size, _), facts in zip(self.sources, stamps, told, strict=True)
        ]

    @property
    def digest(self) -> str:
        """Covers the options, the tokenizer, and the files' names, sizes and times."""
        return self._requests[-1]

    def digest_of_contents(self) -> str:
        """Covers all that decides the store's ids, but not the files' places or times."""
        paths = [source.path for source in self.sources]
        indices = (token_files.index_of(s.path) for s in self.sources if s.is_token_file)
        present = [index for index in indices if storage.at(index).stat()]
        contents = dict(zip(files := paths + present, file_digests.digests_of(files), strict=True))
        facts = [
            (
                dataclasses.replace(source, path=""),
                documents.format_by_name(path),
                os.path.splitext(documents.PACKED.sub("", path))[1],
                is_of_c4(path),
                contents[path],
                source.is_token_file and contents.get(token_files.index_of(path)),
            )
            for source, path in zip(self.sources, paths, strict=True)
        ]
        return digest_of((self._options_digest, facts))

    def _options(self, stamps: list[tuple[int, int | str]]) -> str:
        """Returns a digest of the options.

        It equals the first release's for any request that release could take.
        """
        request, given = self._request, self._given
        eos = bool(request.eos)
        news: list[object] = [request.bos, request.bos_token] * bool(
            request.bos or request.bos_token
        )
        if given:
            found = self._framing(given)
            is_usual = not found.bos.is_added and (
                request.eos_token or found.eos.id == given.eos_id
            )
            is_usual = is_usual and not any(source.is_token_file for source in self.sources)
            eos, news = found.eos.is_added, [] if is_usual else [found]
        # A tokenizer that is trained here depends on every file.
        tokenizer = hashlib.sha256(given.content).hexdigest() if given else stamps
        options = dataclasses.replace(request, paths=(), validation=(), tokenizer=None, eos=eos)
        more = filter(None, [request.reading.token_type, self.chats])
        return digest_of((options, tokenizer, *news, *more))

    def _chat_settings(self) -> ChatSettings | None:
        request, given, file = self._request, self._given, self._tokenizer_file
        if not (row := preparing.first_chat(self.sources, request.reading.field, request.chats)):
            return None
        if not (given and file):
            raise InputError(f"{row.path} holds chats. Pass the model's folder as --tokenizer.")
        if request.bos or request.eos:
            raise InputError(
                f"{row.path} holds chats, whose template writes BOS and the end token itself. "
                "Leave out --bos and --eos."
            )
        return preparing.settings_for(row, request.chats, given, file, self._asked_framing(given))

    def _asked_framing(self, encoder: encoders.Encoder, *, adds: bool = True) -> framing.Framing:
        request = self._request
        return framing.chosen(
            encoder,
            self._tokenizer_file,
            bos=adds and request.bos,
            eos=adds and request.eos,
            bos_token=request.bos_token,
            eos_token=request.eos_token,
        )

    def _framing(self, encoder: encoders.Encoder) -> framing.Framing:
        """Token files keep the separators that they have, and chats get their template's."""
        request, are_ids = self._request, [source.is_token_file for source in self.sources]
        if (all(are_ids) or self.chats) and not (request.bos or request.eos):
            return self._asked_framing(encoder, adds=False)
        if (found := self._asked_framing(encoder)).count and any(are_ids):
            raise InputError(
                f"{self.sources[are_ids.index(True)].path} holds ids, which are stored as they "
                "are, with no BOS or EOS added. Pass --no-bos --no-eos."
            )
        return found

    def _select(self) -> list[Source]:
        request, given = self._request, self._given
        is_plain = given is not None and not self._asked_framing(given).count
        takes_ids = given is not None and is_plain and inputs.is_mlperfs(given.content)
        sources = selection.select(request.paths, request.validation, takes_ids=takes_ids)
        paths = {name: [s.path for s in sources if s.split == name] for name in (TRAIN, VALIDATION)}
        if request.validation_share and paths[VALIDATION]:
            left_out = discovery.listed(paths.pop(VALIDATION))
            _log.warning("Left out, since --validation-share is given: %s", left_out)
        for name, files in paths.items():
            if files:
                purpose = "training" if name == TRAIN else name
                _log.info("Files for %s: %s", purpose, discovery.listed(files))
        kinds = {documents.format_by_name(source.path) for source in sources}
        if documents.TEXT in kinds and request.reading.text_unit == "line":
            _log.info("Each line of plain text is a document. --text-unit changes that.")
        if documents.TOKENS in kinds and not given:
            raise InputError("Token files hold ids. Pass the --tokenizer that made them.")
        if documents.TOKENS in kinds:
            _log.warning(
                "Token files do not say which tokenizer made them. The store takes it to be %s.",
                request.tokenizer,
            )
        return [source for source in sources if source.split in paths]

    def _is_done(self, folder: StoreFolder) -> bool:
        """Raises if the folder holds some other store, unless this one has begun to replace it."""
        if not folder.is_finished:
            return False
        if TokenStore(folder.path).manifest.request != self.digest:
            if any(map(self._is_own, folder.replacement.marks())):
                return False
            raise InputError(
                f"{folder.path} holds a token store of other files or options, or the files have "
                f"changed. {self._old_store_hint()}Pass another --out, or --overwrite to "
                "replace it."
            )
        _log.info("%s is prepared already.", folder.path)
        return True

    def _old_store_hint(self) -> str:
        """Returns a hint for the case that the first release wrote the store, or an empty text."""
        if self.chats:
            return ""
        if any(map(_may_be_plain_text, self.sources)):
            return "Or the first release made it, and dropped the newlines of plain text. "
        found = self._given and self._framing(self._given)
        if found and found.count and self._request.bos is None:
            return "Or the first release made it, with --no-bos and --no-eos as its defaults. "
        return ""

    def _is_own(self, mark: ResumeMark) -> bool:
        """Says whether the options, and the files up to the mark's, are as they were.

        A later file may have been repaired or taken away.
        """
        return self._requests[mark.file : mark.file + 1] == [mark.request]

    def _resumed(
        self, folder: StoreFolder, overwrite: bool
    ) -> tuple[encoders.Encoder, ResumeMark] | None:
        marks = folder.marks()
        for mark in filter(self._is_own, reversed(marks)):
            trained = str(folder.path / manifest.SENTENCEPIECE_FILE)
            encoder = self._given or encoders.load_encoder(trained)
            if folder.reaches(mark, tokenizing.token_bytes(encoder.pieces, self.chats)):
                _log.info("Going on after %s tokens.", f"{mark.ids:,}")
                return encoder, mark
        if marks and marks[-1].ids > LITTLE_WORK and not overwrite:
            raise InputError(
                f"{folder.path} holds an unfinished store of other files or options, or a file "
                f"that it has begun has changed. {self._old_store_hint()}To go on, use the files "
                "and options as they were. To start again, add --overwrite."
            )
        return None

    def _trained(self, threads: int) -> encoders.Encoder:
        request = self._request

        def read(source: Source) -> Iterator[bytes]:
            texts = tokenizing.texts_of(source, request.reading, documents.Tally())
            return (t for t in texts if isinstance(t, bytes) and not request.holds_out(t))

        pieces = request.train_tokenizer or 0
        _log.info("Training a tokenizer of %s pieces.", f"{pieces:,}")
        if not (sentences := training.sample([s for s in self.sources if s.split == TRAIN], read)):
            raise self._no_tokens(TRAIN)
        return encoders.SentencePiece(training.train(sentences, pieces, threads))

    def _job(self, folder: StoreFolder, encoder: encoders.Encoder, threads: int) -> TokenizingJob:
        return TokenizingJob(
            out=str(storage.at(folder.path)),
            tokenizer_file=encoder.file_name,
            tokenizer_sha256=hashlib.sha256(encoder.content).hexdigest(),
            pieces=encoder.pieces,
            framing=self._framing(encoder),
            reading=self._request.reading,
            validation_share=self._request.validation_share,
            batch_bytes=min(BATCH_BYTES * threads, _LARGEST_BATCH),
            threads=threads,
            chats=self.chats,
        )

    def _started(self, folder: StoreFolder, threads: int) -> tuple[encoders.Encoder, ResumeMark]:
        encoder = self._given or self._trained(threads)
        # What can fail early does so before earlier work is deleted.
        next(self._job(folder, encoder, 1).read(self.sources[0], documents.Tally()), None)
        folder.clear(self._tokenizer_file)
        splits = (TRAIN, VALIDATION)
        written = dict.fromkeys(splits, WriterPosition())
        return encoder, ResumeMark(self._requests[0], 0, 0, dict.fromkeys(splits, 0), written)

    def _fill(
        self,
        folder: StoreFolder,
        job: TokenizingJob,
        start: ResumeMark,
        pool: pools.Pool,
        progress: Progress,
    ) -> ResumeMark:
        present, total = set(job.parts.children()), sum(file.size for file in self._files)
        first, taken = start.file + (start.documents is None), start.documents or 0
        planned = scheduling.steps(job, self._files, first, taken, pool.workers, present)
        with contextlib.closing(Appender(folder, job, start, SECONDS_BETWEEN_MARKS)) as shards:
            try:
                for step in scheduling.in_order(job, planned, pool, present):
                    shards.append(step, self.sources[step.file].split, self._requests[step.file])
                    progress(step.bytes_read, total, shards.mark.ids)
                for writer in shards.writers.values():
                    writer.end_shard()
            except BaseException:
                # If the disk is full or the bucket is down, the marks saved before still hold.
                with contextlib.suppress(OSError, storage.StorageError), storage.patience(0.1):
                    shards.save()
                raise
        written = {name: writer.written for name, writer in shards.writers.items()}
        return dataclasses.replace(shards.mark, written=written)

    def _no_tokens(self, name: str, left_out: int = 0) -> InputError:
        if self.chats and left_out:
            return InputError(
                f"No example is left for {name}: {left_out:,} row(s) have a blank answer, are "
                "longer than --max-length, or were skipped with --skip-refused."
            )
        if share := self._request.validation_share:
            return InputError(
                f"--validation-share {share:g} leaves no document for {name}. Use "
                f"{'a smaller' if name == TRAIN else 'a larger'} share, or more documents."
            )
        files = discovery.listed([source.path for source in self.sources if source.split == name])
        return InputError(f"There is no text for {name} in {files}. Pass files that have some.")

    def _split(self, name: str, job: TokenizingJob, end: ResumeMark) -> manifest.StoredSplit:
        written = end.written[name]
        tokens = written.all_ids - job.framing.count * written.all_documents
        sources = [source for source in self.sources if source.split == name]
        if not tokens and (sources or self._request.validation_share):
            raise self._no_tokens(name, end.empty_texts[name])
        # MLPerf's tokenized rows were joined when they were made.
        joined = 1 if any(source.holds_ids for source in sources) else manifest.DOCUMENTS_JOINED
        empty = end.empty_texts[name]
        return manifest.StoredSplit(written.all_documents, tokens, empty, joined, written.shards)

    def _finish(self, folder: StoreFolder, job: TokenizingJob, end: ResumeMark) -> None:
        try:
            splits = {name: self._split(name, job, end) for name in end.written}
        except InputError:
            folder.abandon(self._tokenizer_file)
            raise
        held_out = [source for source in self.sources if source.split == VALIDATION]
        tokenizer = manifest.StoredTokenizer(
            file=job.tokenizer_file,
            name=name_of(self._request.tokenizer or "a tokenizer trained on it"),
            sha256=job.tokenizer_sha256,
            pieces=job.pieces,
            eos_id=job.framing.eos.id,
            bos_id=job.framing.bos.id,
        )
        chats = None
        if self.chats and (given := self._given):
            place, of_texts = storage.at(folder.path), self._asked_framing(given)
            chats = survey.of_store(place, splits, self.chats, given, of_texts)
        finished = manifest.Manifest(
            tokenizer=tokenizer,
            token_bytes=job.token_bytes,
            bos_before_documents=job.framing.bos.is_added,
            eos_after_documents=job.framing.eos.is_added,
            request=self.digest,
            is_of_c4=all(is_of_c4(source.path) for source in held_out or self.sources),
            chats=chats,
            **splits,
        )
        folder.finish(finished)

    def _pool(self, workers: int | None, threads: int | None, ray: str | None) -> pools.Pool:
        if ray is not None:
            return pools.OnRay(ray, workers)
        is_small = sum(file.size for file in self._files) < _WORTH_WORKERS
        workers = workers or (1 if threads or is_small else usable_cores())
        return pools.Processes(workers) if workers > 1 else pools.InThread()

    def write(
        self,
        out: str,
        *,
        workers: int | None = None,
        threads: int | None = None,
        ray: str | None = None,
        overwrite: bool = False,
        progress: Progress = lambda *_: None,
    ) -> TokenStore:
        with claimed(out) as place:
            if not overwrite and self._is_done(place):
                return TokenStore(place.path)
            folder = place.replacement if place.is_finished else place
            with contextlib.closing(self._pool(workers, threads, ray)) as pool:
                resumed = self._resumed(folder, overwrite)
                encoder, start = resumed or self._started(folder, threads or usable_cores())
                if overwrite and not resumed:
                    folder.drop_parts()
                folder.write(encoder.file_name, encoder.content)
                each = 1 if ray or workers else usable_cores() // pool.workers
                job = self._job(folder, encoder, threads or each)
                end = self._fill(folder, job, start, pool, progress)
            self._finish(folder, job, end)
            place.take_replacement()
            store = TokenStore(place.path)
            store.add_sums()  # to the shards that an earlier release finished
        return store


def prepare(
    request: Request,
    out: str,
    *,
    workers: int | None = None,
    threads: int | None = None,
    ray: str | None = None,
    overwrite: bool = False,
    progress: Progress = lambda *_: None,
) -> TokenStore:
    """Writes the store, or finishes it. The same request gives the same bytes either way.

    Each of the `workers`, here or on the Ray cluster at the address `ray`, has so many `threads`.
    """
    replaced = None
    if store_folder.has_whole_replacement(out):  # first, since the tokenizer may be the store's own
        with claimed(out):
            replaced = manifest.read_manifest(out).request
    preparation = Preparation(request)
    overwrite = overwrite and replaced != preparation.digest
    return preparation.write(
        out, workers=workers, threads=threads, ray=ray, overwrite=overwrite, progress=progress
    )
