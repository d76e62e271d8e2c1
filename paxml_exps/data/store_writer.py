"""Appending documents to the shards of one split."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from paxml_exps.catalog import manifest
from paxml_exps.catalog.manifest import INDEX, INDEX_BYTES, TOKENS, Shard

SHARD_LENGTH = 1 << 28  # a shard ends with the document that takes it past so many ids


@dataclasses.dataclass(frozen=True)
class Written:
    """A point that a writer can go back to."""

    shards: tuple[Shard, ...] = ()  # the full ones
    documents: int = 0  # in the open one
    length: int = 0

    @property
    def all_documents(self) -> int:
        return self.documents + sum(shard.documents for shard in self.shards)

    @property
    def all_ids(self) -> int:
        return self.length + sum(shard.length for shard in self.shards)

    def file_sizes(self, split: str, token_bytes: int) -> dict[str, int]:
        shards = [(shard.length, shard.documents) for shard in self.shards]
        shards += [(self.length, self.documents)] * (self.documents > 0)
        return {
            f"{split}-{number:05}{suffix}": size
            for number, (ids, documents) in enumerate(shards)
            for suffix, size in ((TOKENS, ids * token_bytes), (INDEX, documents * INDEX_BYTES))
        }


def shard_files(folder: Path, split: str) -> list[Path]:
    pattern = f"{split}-{'[0-9]' * 5}"
    return [file for suffix in (TOKENS, INDEX) for file in folder.glob(pattern + suffix)]


class SplitWriter:
    """What it writes depends on the documents alone, not on how they come in batches."""

    def __init__(
        self, folder: Path, split: str, token_bytes: int, separator: int | None, start: Written
    ) -> None:
        self._folder, self._split, self._separator = folder, split, separator
        self._type = f"<u{token_bytes}"
        self._open: dict[str, IO[bytes]] = {}
        self.written = start
        sizes = start.file_sizes(split, token_bytes)
        for file in shard_files(folder, split):
            if file.name not in sizes:
                file.unlink()
            elif file.stat().st_size > sizes[file.name]:
                os.truncate(file, sizes[file.name])

    def _path(self, suffix: str) -> Path:
        return self._folder / f"{self._split}-{len(self.written.shards):05}{suffix}"

    def _append(self, suffix: str, values: np.ndarray) -> None:
        if suffix not in self._open:
            self._open[suffix] = self._path(suffix).open("ab")
        self._open[suffix].write(values.tobytes())

    def write(self, documents: Sequence[Any]) -> None:
        if not documents:
            return
        ends = np.cumsum([len(ids) for ids in documents])
        ids = np.concatenate(documents).astype(self._type)
        if self._separator is not None:
            ids = np.insert(ids, ends, self._separator)
            ends += np.arange(1, len(ends) + 1)
        while len(ends):
            before = self.written
            count = min(int(np.searchsorted(ends, SHARD_LENGTH - before.length)) + 1, len(ends))
            length = int(ends[count - 1])
            self._append(TOKENS, ids[:length])
            self._append(INDEX, (ends[:count] + before.length).astype(f"<u{INDEX_BYTES}"))
            self.written = Written(before.shards, before.documents + count, before.length + length)
            ids, ends = ids[length:], ends[count:] - length
            if self.written.length >= SHARD_LENGTH:
                self.end_shard()

    def sync(self) -> None:
        for file in self._open.values():
            file.flush()
            os.fsync(file.fileno())

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def end_shard(self) -> None:
        self.sync()
        self.close()
        if (last := self.written).documents:
            checksums = (manifest.sha256_of(self._path(suffix)) for suffix in (TOKENS, INDEX))
            shard = Shard(self._path("").name, last.documents, last.length, *checksums)
            self.written = Written((*last.shards, shard))
