"""Appending documents to the shards of one split."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from paxml_exps import storage
from paxml_exps.data.store import block_sums
from paxml_exps.data.store.writing import store_output
from paxml_exps.formats.manifest import INDEX, INDEX_BYTES, SUMS, TOKENS, Shard

SHARD_LENGTH = 1 << 28  # a shard ends with the document that takes it past so many ids


@dataclasses.dataclass(frozen=True)
class WriterPosition:
    """Records how much a writer has written, so that it can go back to this point."""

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


def shard_files(folder: Path | storage.Location, split: str) -> list[Path | storage.Location]:
    return [folder / name for name in store_output.of_split(storage.at(folder).children(), split)]


class SplitWriter:
    """What it writes depends on the documents alone, not on how they come in batches."""

    def __init__(
        self,
        folder: storage.Address,
        split: str,
        token_bytes: int,
        separator: int | None,
        start: WriterPosition,
        opener: int | None = None,
    ) -> None:
        """`opener` goes before each document, and `separator` after it."""
        self._opener = opener
        self._split, self._separator, self._token_bytes = split, separator, token_bytes
        self._type = f"<u{token_bytes}"
        self._folder, self._output = storage.at(folder), store_output.output_to(folder)
        self.written = start
        growing = [self._name(TOKENS), self._name(INDEX)]
        sums = {shard.name + SUMS: block_sums.size_of(shard) for shard in start.shards}
        self._output.go_back(split, start.file_sizes(split, token_bytes) | sums, growing)

    def _name(self, suffix: str) -> str:
        return f"{self._split}-{len(self.written.shards):05}{suffix}"

    def _append(self, suffix: str, values: np.ndarray) -> None:
        self._output.file(self._name(suffix)).write(values.tobytes())

    def write(self, documents: Sequence[np.ndarray | list[int]]) -> None:
        if documents:
            self.write_joined(np.concatenate(documents), np.array([*map(len, documents)]))

    def write_joined(self, ids: np.ndarray, lengths: np.ndarray) -> None:
        ids, ends = ids.astype(self._type, copy=False), np.cumsum(lengths)
        if self._opener is not None:
            ids = np.insert(ids, ends - lengths, self._opener)
            ends += np.arange(1, len(ends) + 1)
        if self._separator is not None:
            ids = np.insert(ids, ends, self._separator)
            ends += np.arange(1, len(ends) + 1)
        while len(ends):
            before = self.written
            count = min(int(np.searchsorted(ends, SHARD_LENGTH - before.length)) + 1, len(ends))
            length = int(ends[count - 1])
            self._append(TOKENS, ids[:length])
            self._append(INDEX, (ends[:count] + before.length).astype(f"<u{INDEX_BYTES}"))
            self.written = WriterPosition(
                before.shards, before.documents + count, before.length + length
            )
            ids, ends = ids[length:], ends[count:] - length
            if self.written.length >= SHARD_LENGTH:
                self.end_shard()

    def sync(self) -> None:
        self._output.sync()

    def close(self) -> None:
        self._output.close()

    def _finish(self, suffix: str, block_bytes: int) -> tuple[str, bytes]:
        """Returns the file's SHA-256, and the sums of its blocks."""
        (file := self._output.file(self._name(suffix))).seek(0)
        chunks = iter(lambda: file.read(block_sums.CHUNK_BYTES), b"")
        checksums = block_sums.of_file(chunks, block_bytes)
        self._output.finish(self._name(suffix))
        return checksums

    def end_shard(self) -> None:
        if (last := self.written).documents:
            ids, ids_sums = self._finish(TOKENS, block_sums.IDS_A_BLOCK * self._token_bytes)
            index, index_sums = self._finish(INDEX, block_sums.ENDS_A_BLOCK * INDEX_BYTES)
            (self._folder / self._name(SUMS)).write(ids_sums + index_sums)
            shard = Shard(self._name(""), last.documents, last.length, ids, index)
            self.written = WriterPosition((*last.shards, shard))
