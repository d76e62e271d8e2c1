"""SeqIO sources over a split. Any number of hosts get disjoint shares of any number of files."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import seqio
import tensorflow as tf
import tensorflow_datasets as tfds
from etils import epath

from paxml_exps.data.corpus import JsonSplit, Split, TfdsSplit
from paxml_exps.data.json_lines import read_texts
from paxml_exps.errors import InputError

_OPEN_FILES = 16
_DOCUMENTS_A_CALL = 64  # each call from TensorFlow into Python is slow


@dataclasses.dataclass(frozen=True)
class FileShare:
    """The documents of a file whose number, modulo `slots`, is in range(`start`, `stop`)."""

    path: str
    start: int
    stop: int
    slots: int

    def texts(self) -> Iterator[bytes]:
        numbered = enumerate(read_texts(self.path))
        return (text for number, text in numbered if self.start <= number % self.slots < self.stop)


def host_share(files: Sequence[str], host: int, hosts: int) -> list[FileShare]:
    """Cuts each file into `hosts` slots, and gives each host an equal run of all the slots.

    So shares are even, and a host opens at most two files that it does not wholly own.
    """
    first, end = host * len(files), (host + 1) * len(files)
    return [
        FileShare(path, max(first - i * hosts, 0), min(end - i * hosts, hosts), hosts)
        for i, path in enumerate(files)
        if i * hosts < end and (i + 1) * hosts > first
    ]


class _SplitSource(seqio.DataSource):
    """One split, which SeqIO knows as `name`. Unshuffled, it is read in file order."""

    def __init__(self, split: Split, name: str) -> None:
        super().__init__(splits=[name])
        self._split = split

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def list_shards(self, split: str) -> Sequence[str]:
        return [str(self._split)]

    def get_dataset(
        self,
        split: str = "train",
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        **_: Any,
    ) -> tf.data.Dataset:
        return self._read(shuffle, seed, shard_info or seqio.ShardInfo(0, 1))

    def _read(self, shuffle: bool, seed: int | None, shard: seqio.ShardInfo) -> tf.data.Dataset:
        raise NotImplementedError

    def _no_documents(self, shard: seqio.ShardInfo) -> InputError:
        if shard.num_shards == 1:
            return InputError(f"There are no documents in {self._split}. Download it again.")
        return InputError(
            f"Host {shard.index} of {shard.num_shards} gets no document from {self._split}. "
            "Use more data, or fewer hosts."
        )


class JsonLinesSource(_SplitSource):
    _split: JsonSplit

    def _read(self, shuffle: bool, seed: int | None, shard: seqio.ShardInfo) -> tf.data.Dataset:
        shares = host_share(self._split.files, shard.index, shard.num_shards)
        if not any(next(share.texts(), None) for share in shares):
            raise self._no_documents(shard)

        def chunks(index: int) -> Iterator[list[bytes]]:
            texts = shares[index].texts()
            while chunk := list(itertools.islice(texts, _DOCUMENTS_A_CALL)):
                yield chunk

        def documents(index: tf.Tensor) -> tf.data.Dataset:
            spec = tf.TensorSpec([None], tf.string)
            chunked = tf.data.Dataset.from_generator(chunks, output_signature=spec, args=(index,))
            return chunked.unbatch()

        indices = tf.data.Dataset.range(len(shares))
        if shuffle:
            indices = indices.shuffle(len(shares), seed=seed)
        texts = indices.interleave(documents, cycle_length=_OPEN_FILES if shuffle else 1)
        return texts.map(lambda text: {"text": text})


class TfdsSource(_SplitSource):
    """Reads the folder as it is, whatever its builder was called, and asks no bucket."""

    _split: TfdsSplit

    def _builder(self) -> tfds.core.DatasetBuilder:
        split = self._split
        try:
            builder = tfds.builder_from_directory(split.folder)
        except Exception as problem:  # TFDS raises many kinds for a folder that it cannot read
            raise InputError(
                f"TFDS cannot read {split.folder}: {problem}\nCopy the dataset again."
            ) from None
        if split.feature not in (features := list(builder.info.features)):
            raise InputError(
                f"{split} has no feature {split.feature!r}, only {features}. Pass C4 as --data."
            )
        present = {path.name for path in epath.Path(split.folder).iterdir()}
        missing = [
            name for name in builder.info.splits[split.name].filenames if name not in present
        ]
        if missing:
            raise InputError(
                f"{split} lacks {len(missing)} of its files, such as {missing[0]}. "
                "Copy the dataset again."
            )
        return builder

    def _read(self, shuffle: bool, seed: int | None, shard: seqio.ShardInfo) -> tf.data.Dataset:
        builder, name = self._builder(), self._split.name
        total = builder.info.splits[name].num_examples
        start, stop = (total * i // shard.num_shards for i in (shard.index, shard.index + 1))
        if start == stop:
            raise self._no_documents(shard)
        config = tfds.ReadConfig(
            shuffle_seed=seed,
            shuffle_reshuffle_each_iteration=True,
            interleave_cycle_length=_OPEN_FILES if shuffle else 1,
            try_autocache=False,
        )
        return builder.as_dataset(
            split=f"{name}[{start}:{stop}]", shuffle_files=shuffle, read_config=config
        )


def source_for(split: Split, name: str) -> seqio.DataSource:
    return (JsonLinesSource if isinstance(split, JsonSplit) else TfdsSource)(split, name)
