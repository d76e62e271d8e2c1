"""Reading a token store: by ranges, on a disk or in a bucket."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np

from paxml_exps import cache, storage
from paxml_exps.data.store import block_sums, store_file
from paxml_exps.data.store.store_file import StoredSums, StoreFile
from paxml_exps.errors import InputError
from paxml_exps.formats import manifest
from paxml_exps.formats.manifest import (
    COPY_AGAIN,
    INDEX,
    INDEX_BYTES,
    SUMS,
    TOKENS,
    TRAIN,
    VALIDATION,
)

_MOST_OPEN = 256  # files of a split. A process often may have 1,024
_BYTES_OF_SUMS_KEPT = 1 << 30  # of a split, which is enough for 2 trillion tokens
_BYTES_PROVEN_AT_START = 16 << 20  # of a split
_SHARDS_CHECKED_AT_START = 16
_FILES_AT_ONCE = 8  # that are read whole

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class SplitTokens:
    """Reads one split, either as all its ids end to end or by document."""

    def __init__(
        self,
        folder: storage.Address,
        split: manifest.StoredSplit,
        token_bytes: int,
        present: Mapping[str, int | None],
    ) -> None:
        """`present` has the size of each file in the folder."""
        folder, open_file = storage.at(folder), functools.lru_cache(_MOST_OPEN)(store_file.OpenFile)
        self._ids, self._indices = list[StoreFile](), list[StoreFile]()
        self._without_sums: list[tuple[storage.Location, StoreFile, StoreFile]] = []
        bytes_of_sums = 0
        for shard in split.shards:
            sums, size = folder / f"{shard.name}{SUMS}", block_sums.size_of(shard)
            has_sums, bytes_of_sums = present.get(sums.name) == size, bytes_of_sums + size
            are_kept = bytes_of_sums <= _BYTES_OF_SUMS_KEPT
            after_ids = block_sums.size_for(shard.length, block_sums.IDS_A_BLOCK)
            ids = StoreFile(
                folder / f"{shard.name}{TOKENS}",
                items=shard.length,
                item_bytes=token_bytes,
                items_a_block=block_sums.IDS_A_BLOCK,
                sha256=shard.tokens_sha256,
                sums=StoredSums(sums, 0, are_kept) if has_sums else None,
                open_file=open_file,
            )
            index = StoreFile(
                folder / f"{shard.name}{INDEX}",
                items=shard.documents,
                item_bytes=INDEX_BYTES,
                items_a_block=block_sums.ENDS_A_BLOCK,
                sha256=shard.index_sha256,
                sums=StoredSums(sums, after_ids, are_kept) if has_sums else None,
                open_file=open_file,
            )
            self._ids.append(ids)
            self._indices.append(index)
            if not has_sums:
                self._without_sums.append((sums, ids, index))
        self._first_ids = [0, *itertools.accumulate(shard.length for shard in split.shards)]
        self._first_documents = [0, *itertools.accumulate(s.documents for s in split.shards)]
        self._joined, self.is_remote = split.documents_joined, folder.is_remote
        self.length, self.documents = self._first_ids[-1], split.documents

    @property
    def files(self) -> list[StoreFile]:
        return [*itertools.chain(*zip(self._ids, self._indices, strict=True))]

    def each(self, read: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        return storage.in_parallel(read, items) if self.is_remote else [*map(read, items)]

    def _in_turns(self, read: Callable[[_Item], _Result], files: list[_Item]) -> Iterator[_Result]:
        """Reads whole files a few at a time, so that memory holds only those few."""
        for first in range(0, len(files), _FILES_AT_ONCE):
            yield from storage.in_parallel(read, files[first : first + _FILES_AT_ONCE])

    def check(self) -> None:
        """Reads a bounded part now, so that gross damage shows before a run has compiled."""
        every = max(-(-len(self._ids) // _SHARDS_CHECKED_AT_START), 1)
        chosen = sorted([*self._ids[::every], *self._indices[::every]], key=lambda file: file.size)
        sizes = [*itertools.accumulate(file.size for file in chosen)]
        small = bisect.bisect_right(sizes, _BYTES_PROVEN_AT_START)
        self.each(StoreFile.prove, chosen[:small])
        self.each(lambda file: file.sums and file.read(file.items // 2, 1), chosen[small:])

    def verify(self) -> Iterator[int]:
        """Yields the size of each file whose checksums hold, and raises at one whose do not."""

        def verified(file: StoreFile) -> int:
            proven = file.prove()
            if file.sums and file.has_other_sums(proven):
                raise InputError(store_file.wrong_sums(file.sums.place))
            return file.size

        return self._in_turns(verified, self.files)

    @property
    def bytes_without_sums(self) -> int:
        return sum(ids.size + index.size for _, ids, index in self._without_sums)

    def add_sums(self) -> Iterator[int]:
        """Writes the block checksums that are missing, and yields the size of each such shard."""

        def add(shard: tuple[storage.Location, StoreFile, StoreFile]) -> int:
            sums, ids, index = shard
            sums.write(ids.prove() + index.prove())
            return ids.size + index.size

        return self._in_turns(add, self._without_sums)

    def copy_to(self, out: np.ndarray, start: int) -> None:
        """Fills `out` with the ids from `start` on. After the last comes the first."""
        while len(out):
            shard = bisect.bisect_right(self._first_ids, start) - 1
            part = self._ids[shard].read(start - self._first_ids[shard], len(out))
            out[: len(part)] = part
            out, start = out[len(part) :], (start + len(part)) % self.length

    def _span_of(self, document: int) -> tuple[int, int]:
        shard = bisect.bisect_right(self._first_documents, document) - 1
        index, within = self._indices[shard], document - self._first_documents[shard]
        start, stop = index.read(within - 1, 2).tolist() if within else [0, *index.read(0, 1)]
        if not start <= stop <= self._ids[shard].items:  # of a split that is taken on trust
            index.prove()
        return self._first_ids[shard] + start, self._first_ids[shard] + int(stop)

    def document(self, number: int) -> np.ndarray:
        """Returns a document's ids, with its separators if the store has them."""
        start, stop = self._span_of(number)
        self.copy_to(ids := np.empty(stop - start, np.int32), start)
        return ids

    def document_lengths(self) -> Iterator[np.ndarray]:
        """Yields the lengths of the documents, one shard at a time."""
        for ends in self._in_turns(lambda index: index.read(0, index.items), self._indices):
            yield np.diff(ends, prepend=0)

    def windows_in_order(self, length: int) -> np.ndarray:
        """Returns the start and size of each window, cut where streaming the raw files cuts it."""
        if self._joined == 1:  # a request for each would take minutes
            edges = [0, *np.cumsum(np.concatenate([*self.document_lengths()])).tolist()]
        else:
            firsts = self.each(self._span_of, range(0, self.documents, self._joined))
            edges = [*(start for start, _ in firsts), self.length]
        starts = np.concatenate([np.arange(*run, length) for run in itertools.pairwise(edges)])
        return np.stack([starts, np.diff(starts, append=self.length)], axis=1)


class TokenStore:
    """Opens a finished store and checks the size of every file. `verify` reads them all."""

    def __init__(self, path: storage.Address) -> None:
        given, folder = storage.at(path), manifest.store_at(str(path))
        if folder is None:
            state = "is not a token store" if given.exists() else "does not exist"
            raise InputError(f"{path} {state}. `paxml-exps data prepare` makes one.")
        if isinstance(folder, Path):
            cache.hold_if_cached("stores", folder)
        self.folder, self.manifest = folder, manifest.read_manifest(folder)
        self.tokenizer_file = folder / self.manifest.tokenizer.file
        self._present = present = storage.at(folder).children()
        for file, size, _ in [(self.tokenizer_file, None, ""), *self.files()]:
            if (found := present.get(file.name)) is None:
                raise InputError(f"Cannot read {file}: there is no such file. {COPY_AGAIN}")
            if size not in (None, found):
                raise InputError(f"{file} has {found:,} bytes, not {size:,}. {COPY_AGAIN}")
        if manifest.sha256_of(self.tokenizer_file) != self.manifest.tokenizer.sha256:
            raise store_file.changed(self.tokenizer_file)

    def files(self) -> Iterator[tuple[Path | storage.Location, int, str]]:
        """Yields the files of the shards, each with its size and checksum."""
        for name in (TRAIN, VALIDATION):
            for shard in self.manifest.split(name).shards:
                ids, index = (self.folder / f"{shard.name}{suffix}" for suffix in (TOKENS, INDEX))
                yield ids, shard.length * self.manifest.token_bytes, shard.tokens_sha256
                yield index, shard.documents * INDEX_BYTES, shard.index_sha256

    def check(self) -> None:
        """Reads a bounded part of each split, and raises InputError if that is damaged."""
        for name in (TRAIN, VALIDATION):
            self.split(name).check()

    def verify(self) -> Iterator[int]:
        for name in (TRAIN, VALIDATION):
            yield from self.split(name).verify()

    @property
    def bytes_without_sums(self) -> int:
        """Returns the size of the shards that lack block checksums, as earlier releases' do."""
        return sum(self.split(name).bytes_without_sums for name in (TRAIN, VALIDATION))

    def add_sums(self, progress: Callable[[int, int], None] = lambda *_: None) -> None:
        """Changes no file that a run relies on. `progress` takes the bytes done, and in all."""
        if total := self.bytes_without_sums:
            sizes = itertools.chain(*(self.split(name).add_sums() for name in (TRAIN, VALIDATION)))
            for done in itertools.accumulate(sizes):
                progress(done, total)
            self._present = storage.at(self.folder).children()

    def split(self, name: str, *, on_trust: bool = False) -> SplitTokens:
        """Unless it is taken `on_trust`, all that it gives is verified as it is read."""
        found = self.manifest
        tokens = SplitTokens(self.folder, found.split(name), found.token_bytes, self._present)
        for file in tokens.files:
            file.is_trusted = on_trust
        return tokens

    def require_possible(self, ids: np.ndarray) -> None:
        """Refuses int32 ids beyond the vocabulary, since such a label would cost no loss."""
        if ids.view(np.uint32).max(initial=0) >= self.manifest.tokenizer.pieces:
            raise InputError(f"{self.folder} is damaged: it holds an impossible id. {COPY_AGAIN}")


def no_validation(folder: object) -> InputError:
    return InputError(
        f"The token store {folder} has no validation data. Prepare it with --validation PATH or "
        "--validation-share 0.01. To train without validation, add --set EVAL_INTERVAL_STEPS=0."
    )
