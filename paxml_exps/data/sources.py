"""SeqIO sources over a split. The hosts get disjoint shares, however many files there are."""

import dataclasses
import itertools
import os
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
import seqio
import tensorflow as tf
import tensorflow_datasets as tfds

from paxml_exps import storage
from paxml_exps.data.readers import corpus, sampling
from paxml_exps.data.readers.corpus import FileSplit, Split, TfdsSplit
from paxml_exps.data.readers.documents import TEXT, Reading, format_by_name, read_texts, size_of
from paxml_exps.data.readers.python_ops import in_python
from paxml_exps.errors import InputError

_OPEN_FILES = 16
_FILES_MEASURED = 32  # on a bucket, each is a request
_DOCUMENTS_A_CALL = 64  # each call from TensorFlow into Python is slow


@dataclasses.dataclass(frozen=True)
class FileShare:
    """Selects a file's documents whose number, modulo `slots`, is in range(`start`, `stop`)."""

    path: str
    start: int
    stop: int
    slots: int
    keeps_newlines: bool = True

    def texts(self) -> Iterator[bytes]:
        numbered = enumerate(read_texts(self.path, Reading(keeps_newlines=self.keeps_newlines)))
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


class _Chunks:
    """Reads chunk N of a share as a function of N alone, which tf.data can checkpoint.

    It cannot checkpoint a generator. Files stay open from one chunk to the next, so only a
    restored iterator reads its open files again up to its place.
    """

    def __init__(self, shares: Sequence[FileShare]) -> None:
        self._shares = shares
        self._open: dict[tuple[int, int], Iterator[bytes]] = {}
        weakref.finalize(self, self._open.clear)  # while the readers' modules are still there

    def __call__(self, share: int, number: int) -> np.ndarray:
        texts = self._open.pop((share, number), None) or itertools.islice(
            self._shares[share].texts(), int(number) * _DOCUMENTS_A_CALL, None
        )
        if chunk := list(itertools.islice(texts, _DOCUMENTS_A_CALL)):
            self._open[share, number + 1] = texts
        for abandoned in list(self._open)[: -4 * _OPEN_FILES]:
            self._open.pop(abandoned, None)
        return np.array(chunk, dtype=object)


class _SplitSource(seqio.DataSource):
    """Serves one split, which SeqIO knows as `name`. Unshuffled, it is read in file order."""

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
        **_: object,
    ) -> tf.data.Dataset:
        return self._read(shuffle, seed, shard_info or seqio.ShardInfo(0, 1))

    def _read(self, shuffle: bool, seed: int | None, shard: seqio.ShardInfo) -> tf.data.Dataset:
        raise NotImplementedError

    def signature(self) -> object:
        """Returns what tells this data from other data, wherever it lies, without reading it."""
        raise NotImplementedError

    def files(self) -> Sequence[str]:
        raise NotImplementedError

    def sampled_digest(self) -> str:
        """Returns the digest that job folders know a validation set by.

        It covers every byte only of a small one.
        """
        return sampling.digest_of_files(self.files())

    @property
    def is_of_c4(self) -> bool:
        return all(map(corpus.is_of_c4, self.files()))

    def _no_documents(self, shard: seqio.ShardInfo) -> InputError:
        if shard.num_shards == 1:
            return InputError(f"There are no documents in {self._split}. Download it again.")
        return InputError(
            f"Host {shard.index} of {shard.num_shards} gets no document from {self._split}. "
            "Use more data, or fewer hosts."
        )


class FileSource(_SplitSource):
    _split: FileSplit

    def __init__(self, split: Split, name: str, keeps_newlines: bool = True) -> None:
        super().__init__(split, name)
        self._keeps_newlines = keeps_newlines

    def _differs_from_the_first_release(self) -> bool:
        """Says whether the first release, which dropped newlines, read other text from these files.

        A resume must not take one for the other.
        """
        files = self._split.files if self._keeps_newlines else ()
        plain = next((f for f in files if format_by_name(f) == TEXT), None)
        ways = (Reading(keeps_newlines=keeps) for keeps in (True, False))
        return plain is not None and len({next(read_texts(plain, way), None) for way in ways}) > 1

    def sampled_digest(self) -> str:
        return super().sampled_digest() + " with newlines" * self._differs_from_the_first_release()

    def files(self) -> Sequence[str]:
        return self._split.files

    def signature(self) -> object:
        files = self._split.files
        measured = files[:: -(-len(files) // _FILES_MEASURED)]
        sizes, is_new = [size_of(path) for path in measured], self._differs_from_the_first_release()
        return [*map(os.path.basename, files), *sizes, *["with newlines"] * is_new]

    def _read(self, shuffle: bool, seed: int | None, shard: seqio.ShardInfo) -> tf.data.Dataset:
        shares = [
            dataclasses.replace(share, keeps_newlines=self._keeps_newlines)
            for share in host_share(self._split.files, shard.index, shard.num_shards)
        ]
        if not any(next(share.texts(), None) for share in shares):
            raise self._no_documents(shard)

        read = _Chunks(shares)

        def documents(index: tf.Tensor) -> tf.data.Dataset:
            def chunk(number: tf.Tensor) -> tf.Tensor:
                texts = in_python(read, (index, number), tf.string)
                return tf.ensure_shape(texts, [None])

            chunks = tf.data.Dataset.range(tf.int64.max).map(chunk)
            return chunks.take_while(lambda texts: tf.size(texts) > 0).unbatch()

        indices = tf.data.Dataset.range(len(shares))
        if shuffle:
            indices = indices.shuffle(len(shares), seed=seed)
        texts = indices.interleave(documents, cycle_length=_OPEN_FILES if shuffle else 1)
        return texts.map(lambda text: {"text": text})


class TfdsSource(_SplitSource):
    """Reads the folder as it is, whatever its builder was called, and asks no bucket."""

    _split: TfdsSplit

    def files(self) -> Sequence[str]:
        names = self._builder().info.splits[self._split.name].filenames
        return [f"{self._split.folder}/{name}" for name in names]

    def signature(self) -> object:
        split = self._builder().info.splits[self._split.name]
        return [split.name, int(split.num_bytes), *split.shard_lengths]

    def _builder(self) -> tfds.core.DatasetBuilder:
        split = self._split
        storage.at(split.folder).require_direct_access(reads=True)
        try:
            builder = tfds.builder_from_directory(split.folder)
        except tf.errors.OpError:  # which shows no damage
            raise
        except Exception as problem:  # TFDS raises many kinds for a folder that it cannot read
            raise InputError(
                f"TFDS cannot read {split.folder}: {problem}\nCopy the dataset again."
            ) from None
        if split.feature not in (features := list(builder.info.features)):
            raise InputError(
                f"{split} has no feature {split.feature!r}, only {features}. Pass C4 as --data."
            )
        present = storage.at(split.folder).children()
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
        rows = builder.as_dataset(
            split=f"{name}[{start}:{stop}]", shuffle_files=shuffle, read_config=config
        )
        if self._split.feature != "text":
            return rows
        # As in every other format, a blank text is no document.
        return rows.filter(lambda row: tf.strings.length(tf.strings.strip(row["text"])) > 0)


def source_for(split: Split, name: str, keeps_newlines: bool = True) -> seqio.DataSource:
    if isinstance(split, FileSplit):
        return FileSource(split, name, keeps_newlines)
    return TfdsSource(split, name)
