"""A token store as a SeqIO source, for tasks and mixtures of one's own."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import seqio
import tensorflow as tf

from paxml_exps.data.readers.python_ops import in_python
from paxml_exps.data.store import encoders, order, spelling
from paxml_exps.data.store.reading import TokenStore, no_validation
from paxml_exps.data.store.spelling import Spelling
from paxml_exps.errors import InputError
from paxml_exps.formats.manifest import TRAIN, VALIDATION

_DOCUMENTS_A_CALL = 64  # each call from TensorFlow into Python is slow


class _Vocabulary(seqio.Vocabulary):
    """Presents the store's tokenizer to SeqIO, with its id 0 moved to `zero`."""

    def __init__(self, encoder: encoders.Encoder, eos_id: int | None, zero: int) -> None:
        super().__init__()
        self._encoder, self._eos_id, self._zero = encoder, eos_id, zero

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Vocabulary) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return self._encoder.content, self._eos_id, self._zero

    @property
    def bos_id(self) -> None:
        return None

    @property
    def eos_id(self) -> int | None:
        return self._zero if self._eos_id == 0 else self._eos_id

    @property
    def unk_id(self) -> None:
        return None

    @property
    def _base_vocab_size(self) -> int:
        return max(self._encoder.pieces, self._zero + 1)

    def spelling(self) -> Spelling | None:
        separators = frozenset(() if self._eos_id is None else [self._eos_id])
        found = spelling.of_tokenizer(self._encoder.content, separators)
        return found and found.with_zero_last()

    def moved(self, ids: np.ndarray | list[int]) -> np.ndarray:
        return np.where(np.equal(ids, 0), self._zero, ids).astype(np.int32)

    def _encode(self, s: str | bytes) -> list[int]:
        text = s.encode() if isinstance(s, str) else s
        return self.moved(self._encoder.encode([text], threads=1)[0]).tolist()

    def _decode(self, ids: Sequence[int]) -> str:
        return self._encoder.decode(0 if i == self._zero else i for i in ids if i)

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        def encode(texts: np.ndarray) -> np.ndarray:
            return np.array(self._encode(texts[0]), np.int32)

        return tf.ensure_shape(in_python(encode, [tf.reshape(s, [1])], tf.int32), [None])

    def _decode_tf(self, ids: tf.Tensor) -> tf.Tensor:
        def decode(rows: np.ndarray) -> np.ndarray:
            texts = [self._decode(row).encode() for row in rows.reshape(-1, rows.shape[-1])]
            return np.array(texts, object).reshape(rows.shape[:-1])

        return in_python(decode, [ids], tf.string)


class _SentencePieces(seqio.SentencePieceVocabulary):
    """SeqIO's own tells two copies of a model apart by their paths, and refuses to mix them."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, seqio.SentencePieceVocabulary):
            return False
        return (self.sp_model, self.extra_ids) == (other.sp_model, other.extra_ids)

    def __hash__(self) -> int:
        return hash(self.sp_model)


class StoreSource(seqio.DataSource):
    """Yields `{"targets": ids}` for each document of the splits "train" and "validation".

    SeqIO takes id 0 for padding. Where it is a real token, `move_id_zero` gives it a new id after
    the tokenizer's last, in the documents and in `vocabulary`.
    """

    def __init__(self, folder: str | Path, *, move_id_zero: bool = False) -> None:
        self._store = store = TokenStore(folder)
        if store.manifest.chats:
            raise InputError(f"{folder} holds chats, whose mask SeqIO would lose. Use --data.")
        counts = {name: store.manifest.split(name).documents for name in (TRAIN, VALIDATION)}
        super().__init__(
            splits=[name for name in counts if counts[name]], num_input_examples=counts
        )
        for name in counts:
            store.split(name).check()
        self._encoder = encoders.load_encoder(str(store.tokenizer_file))
        stored = store.manifest.tokenizer
        added = stored.eos_id, stored.bos_id if store.manifest.bos_before_documents else None
        self._is_moved = self._encoder.uses_id_zero or 0 in added
        if self._is_moved and not move_id_zero:
            raise InputError(
                f"Id 0 is a real token in {folder}, and SeqIO drops id 0 as padding. Pass the "
                "store as --data, which scores it, or move_id_zero=True to give it a new id."
            )

    @functools.cached_property
    def vocabulary(self) -> seqio.Vocabulary:
        if isinstance(self._encoder, encoders.SentencePiece) and not self._is_moved:
            return _SentencePieces(str(self._store.tokenizer_file))
        return _Vocabulary(
            self._encoder, self._store.manifest.tokenizer.eos_id, self._encoder.pieces
        )

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def digest(self, split: str) -> str:
        """Returns a digest of the split's ids, which is the same wherever the store lies."""
        return self._store.manifest.split(split).digest

    def list_shards(self, split: str) -> Sequence[str]:
        return [shard.name for shard in self._store.manifest.split(split).shards]

    def get_dataset(
        self,
        split: str = TRAIN,
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        **_: object,
    ) -> tf.data.Dataset:
        """A host has every Nth document. Shuffled, they come in a new order at each pass."""
        if split not in self.splits:
            raise no_validation(self._store.folder) if split == VALIDATION else KeyError(split)
        tokens, shard = self._store.split(split), shard_info or seqio.ShardInfo(0, 1)
        share = range(shard.index, tokens.documents, shard.num_shards)
        if not share:
            raise InputError(f"Host {shard.index} gets no document. Use more data, or fewer hosts.")

        def read(first: int, key: int) -> tuple[np.ndarray, np.ndarray]:
            places = np.arange(first, min(first + _DOCUMENTS_A_CALL, len(share)))
            places = order.shuffled(places, len(share), seed or 0, int(key)) if shuffle else places
            found = tokens.each(tokens.document, (share[place] for place in places))
            self._store.require_possible(ids := np.concatenate(found))
            ids = self.vocabulary.moved(ids) if self._is_moved else ids
            return ids, np.array([len(document) for document in found], np.int64)

        def documents(first: tf.Tensor, key: tf.Tensor) -> tf.RaggedTensor:
            ids, lengths = in_python(read, [first, key], [tf.int32, tf.int64])
            flat = (tf.ensure_shape(part, [None]) for part in (ids, lengths))
            return tf.RaggedTensor.from_row_lengths(*flat, validate=False)

        def one_pass(key: tf.Tensor) -> tf.data.Dataset:
            firsts = tf.data.Dataset.range(0, len(share), _DOCUMENTS_A_CALL)
            return firsts.map(lambda first: documents(first, key)).unbatch()

        # A shuffle is what tf.data draws anew at each pass, and its first value keys our own.
        keys = tf.data.Dataset.range(4096).shuffle(4096, seed=seed).take(1)
        return keys.flat_map(one_pass).map(lambda ids: {"targets": ids})
