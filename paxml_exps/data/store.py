"""Reading a token store, through memory maps."""

import bisect
import functools
import itertools
import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from paxml_exps.catalog import manifest
from paxml_exps.catalog.manifest import COPY_AGAIN, INDEX, INDEX_BYTES, TOKENS, TRAIN, VALIDATION
from paxml_exps.errors import InputError

_MOST_MAPS = 256  # each holds a file descriptor, and a process often has 1,024


def _mapped(path: Path, item_bytes: int) -> np.ndarray:
    try:
        with path.open("rb") as file:
            is_empty = not path.stat().st_size
            memory = b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as problem:
        raise InputError(f"Cannot read {path}: {problem.strerror}. {COPY_AGAIN}") from None
    return np.frombuffer(memory, f"<u{item_bytes}")


class Tokens:
    """One split: all its ids end to end, and the documents among them."""

    def __init__(self, folder: Path, split: manifest.StoredSplit, token_bytes: int) -> None:
        self._ids = [folder / f"{shard.name}{TOKENS}" for shard in split.shards]
        self._indices = [folder / f"{shard.name}{INDEX}" for shard in split.shards]
        self._first_ids = [0, *itertools.accumulate(shard.length for shard in split.shards)]
        self._first_documents = [0, *itertools.accumulate(s.documents for s in split.shards)]
        self._map = functools.lru_cache(_MOST_MAPS)(_mapped)
        self._token_bytes, self._joined = token_bytes, split.documents_joined
        self.length, self.documents = self._first_ids[-1], split.documents

    def copy_to(self, out: np.ndarray, start: int) -> None:
        """Fills `out` with the ids from `start` on. After the last comes the first."""
        while len(out):
            shard = bisect.bisect_right(self._first_ids, start) - 1
            at = start - self._first_ids[shard]
            part = self._map(self._ids[shard], self._token_bytes)[at : at + len(out)]
            out[: len(part)] = part
            out, start = out[len(part) :], (start + len(part)) % self.length

    def _start_of(self, document: int) -> int:
        if document >= self.documents:
            return self.length
        shard = bisect.bisect_right(self._first_documents, document) - 1
        within = document - self._first_documents[shard]
        ends = self._map(self._indices[shard], INDEX_BYTES)
        return self._first_ids[shard] + (int(ends[within - 1]) if within else 0)

    def document(self, number: int) -> np.ndarray:
        """Its ids, with its separator if the store has them."""
        start = self._start_of(number)
        ids = np.empty(self._start_of(number + 1) - start, np.int32)
        self.copy_to(ids, start)
        return ids

    def document_lengths(self) -> Iterator[np.ndarray]:
        """A shard at a time."""
        for path in self._indices:
            yield np.diff(_mapped(path, INDEX_BYTES), prepend=0)

    def windows_in_order(self, length: int) -> np.ndarray:
        """The start and size of each window, cut where the stream of raw files cuts them."""
        edges = [*map(self._start_of, range(0, self.documents, self._joined)), self.length]
        starts = np.concatenate([np.arange(*run, length) for run in itertools.pairwise(edges)])
        return np.stack([starts, np.diff(starts, append=self.length)], axis=1)


class TokenStore:
    """A whole store. Opening it checks the size of every file; `verify` reads them."""

    def __init__(self, path: str | Path) -> None:
        folder = manifest.store_at(str(path))
        if folder is None:
            state = "is not a token store" if Path(path).exists() else "does not exist"
            raise InputError(f"{path} {state}. `paxml-exps data prepare` makes one on a disk.")
        self.folder, self.manifest = folder, manifest.read_manifest(folder)
        self.tokenizer_file = folder / self.manifest.tokenizer.file
        self._check(self.tokenizer_file, sha256=self.manifest.tokenizer.sha256)
        for file, size, _ in self.files():
            self._check(file, size=size)

    def files(self) -> Iterator[tuple[Path, int, str]]:
        """The files of the shards, each with its size and checksum."""
        for name in (TRAIN, VALIDATION):
            for shard in self.manifest.split(name).shards:
                stem, size = self.folder / shard.name, shard.length * self.manifest.token_bytes
                yield stem.with_suffix(TOKENS), size, shard.tokens_sha256
                yield stem.with_suffix(INDEX), shard.documents * INDEX_BYTES, shard.index_sha256

    def _check(self, file: Path, *, size: int | None = None, sha256: str | None = None) -> None:
        try:
            if size is not None and (found := file.stat().st_size) != size:
                raise InputError(f"{file} has {found:,} bytes, not {size:,}. {COPY_AGAIN}")
            if sha256 and manifest.sha256_of(file) != sha256:
                raise InputError(f"{file} is damaged: its checksum has changed. {COPY_AGAIN}")
        except OSError as problem:
            raise InputError(f"Cannot read {file}: {problem.strerror}. {COPY_AGAIN}") from None

    def verify(self) -> Iterator[int]:
        """Yields the size of each file whose checksum holds, and raises at one that does not."""
        for file, size, sha256 in self.files():
            self._check(file, sha256=sha256)
            yield size

    def split(self, name: str) -> Tokens:
        return Tokens(self.folder, self.manifest.split(name), self.manifest.token_bytes)


def no_validation(folder: object) -> InputError:
    return InputError(
        f"The token store {folder} has no validation data. Prepare it with --validation PATH or "
        "--validation-share 0.01. To train without validation, add --set EVAL_INTERVAL_STEPS=0."
    )
