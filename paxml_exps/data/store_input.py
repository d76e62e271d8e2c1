"""A Praxis input over a token store, with the batches of Pax's SeqIO input."""

import functools
import logging
from collections.abc import Mapping, Sequence

import numpy as np
from praxis import base_input, pax_fiddle, py_utils, pytypes

from paxml_exps import pax_adapter
from paxml_exps.catalog import inputs
from paxml_exps.catalog.corpora import packing
from paxml_exps.catalog.corpora.drawing import Weights, drawing_for
from paxml_exps.data import tokenizers
from paxml_exps.data.chats import packed_rows
from paxml_exps.data.chats.packed_rows import PackedRows
from paxml_exps.data.protocols import Origin
from paxml_exps.data.readers.corpus import C4_VALIDATION, name_of
from paxml_exps.data.store import boundaries, encoders, order, read_ahead, spelling
from paxml_exps.data.store.reading import TokenStore, no_validation
from paxml_exps.data.store.rows import TrainingRows
from paxml_exps.data.store.spelling import Spelling
from paxml_exps.errors import InputError
from paxml_exps.formats.manifest import TRAIN
from paxml_exps.formats.stored_chats import PAIR_SIDES, REFERENCE_GAPS

_log = logging.getLogger(__name__)

_ROWS_PLANNED = 4096  # NumPy finds their places in about the time of one


@functools.cache  # once, however often the store is opened
def _say(message: str) -> None:
    _log.info("%s", message)


def _open(config: "pax_fiddle.Config | StoreInput", data: str | None = None) -> TokenStore:
    store = TokenStore(data or config.data)
    given = config.tokenizer or str(store.tokenizer_file)
    chosen = inputs.Inputs(str(store.folder), given, config.vocab_size)
    tokenizers.check_against_store(store, chosen)
    split = store.manifest.split(config.split_name)
    if not split.tokens:
        raise no_validation(store.folder)
    _say(f"Tokenizer: {store.tokenizer_file}, {store.manifest.tokenizer.pieces:,} pieces")
    purpose = "training" if config.split_name == TRAIN else config.split_name
    _say(f"Data for {purpose}: {store.folder} (token store), {split.tokens:,} tokens")
    return store


def _open_all(config: "pax_fiddle.Config | StoreInput") -> list[TokenStore]:
    stores = [TokenStore(path) for path in config.mixture or ()]
    for store in stores[1:]:
        pair = str(stores[0].folder), stores[0].manifest, str(store.folder), store.manifest
        if said := inputs.mixed_tokenizers(*pair):
            raise InputError(said)
    return [_open(config, path) for path in config.mixture or [config.data]]


class StoreInput(base_input.BaseInput):
    """Global batch N depends only on the stores, their weights, the seed, the batch's shape and N.

    Weights and paddings follow from where a window ends and never from its ids, so id 0 is scored.
    A store of chats gives rows of whole examples in place of windows, and weighs only the answers.
    """

    data: str = ""
    tokenizer: str | None = None  # if given, it must be the store's
    vocab_size: int | None = None
    split_name: str = TRAIN
    seq_len: int = 0
    num_batches_to_skip: int | None = None
    # For a quick look, each host validates on so many rows, or trains on so many rows of pairs.
    max_windows: int | None = None
    mixture: Sequence[str] | None = None  # for training: all the stores, `data` among them
    weights: Weights | None = None  # as DATA_WEIGHTS
    corpus_name: str | None = None  # for validation: its name in a mixture
    resets_at_documents: bool = False

    @classmethod
    def origin(cls, config: pax_fiddle.Config) -> Origin:
        stores = _open_all(config)
        for store in stores:
            store.split(config.split_name).check()
        digests = " ".join(store.manifest.split(config.split_name).digest for store in stores)
        return Origin(digests, stores[0].manifest.tokenizer.sha256)

    @classmethod
    def validation_name(cls, config: pax_fiddle.Config) -> str:
        if config.corpus_name:
            return config.corpus_name
        store = _open(config)
        return C4_VALIDATION if store.manifest.is_of_c4 else name_of(str(store.folder))

    @classmethod
    def sequences_per_epoch(cls, config: pax_fiddle.Config) -> int:
        stores, name = [store.manifest for store in _open_all(config)], config.split_name
        tokens = sum(packing.places_an_epoch(store, config.seq_len, name) for store in stores)
        return order.windows_an_epoch(tokens, config.seq_len)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._stores = _open_all(self)
        self._store, self._splits = (
            self._stores[0],
            [s.split(self.split_name) for s in self._stores],
        )
        self._boundaries = [boundaries.Boundaries(tokens) for tokens in self._splits]
        self._has_pairs = any(store.manifest.holds_pairs for store in self._stores)
        self._reference_gaps: Mapping[str, np.ndarray] | None = None
        most = self.max_windows and self.max_windows * self.num_infeed_hosts
        self._most_rows = most if self._has_pairs else None
        seed = (self.input_random_seed or 0) if self.is_training and not self._most_rows else None
        self._packed = {
            corpus: PackedRows(store, self.split_name, self.seq_len, seed)
            for corpus, store in enumerate(self._stores)
            if store.manifest.chats
        }
        self._reader = read_ahead.ReadAhead(self._plan, self.batch_size)
        self._global_batch = self.batch_size * self.num_infeed_hosts
        self._first_row = self.infeed_host_index * self.batch_size
        self._no_ends = np.zeros((self.batch_size, self.seq_len), np.int32)
        if self.is_training:
            self._full_rows = boundaries.masks(
                np.full(self.batch_size, self.seq_len), self._no_ends
            )
            self.begin_at(0)
        else:
            self._windows = self._validation_windows()[:most]
        self.seek(0)

    def _validation_windows(self) -> np.ndarray:
        if not self._packed:
            return self._splits[0].windows_in_order(self.seq_len)
        numbers = np.arange(self._packed[0].rows)
        return np.stack([numbers, np.full_like(numbers, self.seq_len)], axis=1)

    def begin_at(self, step: int) -> None:
        sizes = [tokens.length for tokens in self._splits]
        digests = (store.manifest.split(self.split_name).digest for store in self._stores)
        weights, skipped = (self.mixture and self.weights) or sizes, self.num_batches_to_skip or 0
        drawing = drawing_for(weights, self._global_batch, first_step=step, skipped=skipped)
        corpora = list(zip(digests, sizes, strict=True))
        seed = self.input_random_seed or 0
        self._rows = TrainingRows(corpora, drawing, self.seq_len, seed, packed=[*self._packed])
        self._forget_plans()

    def _forget_plans(self) -> None:
        self._planned: dict[int, list[list[int]]] = {}
        self._reader.stop()

    def _rows_after(self, batches: int) -> int:
        return (batches + (self.num_batches_to_skip or 0)) * self._global_batch

    def rows_given(self, batches: int) -> dict[str, int]:
        return self._rows.given(self._rows_after(batches))

    def take_over(self, batches: int, given: Mapping[str, int]) -> None:
        self._rows.take_over(self._rows_after(batches), given)
        self._forget_plans()

    def seek(self, step: int) -> None:
        super().reset()  # which forgets a batch that was peeked at
        self._next = step + ((self.is_training and self.num_batches_to_skip) or 0)

    def reset(self) -> None:
        self.seek(0)

    def close(self) -> None:
        """Ends the reading ahead, which the next batch would begin again."""
        self._reader.stop()

    def _get_state_internal(self) -> bytes:
        return str(self._next).encode()

    def _set_state_internal(self, state: bytes) -> None:
        self._next = int(state)

    def _training_windows(self, number: int) -> list[list[int]]:
        if number not in self._planned:
            batches = range(number, number + max(_ROWS_PLANNED // self.batch_size, 1))
            firsts = [batch * self._global_batch + self._first_row for batch in batches]
            windows = self._rows.windows(firsts, self.batch_size).tolist()
            # Reading ahead asks for later batches while the earlier ones are still to be masked.
            recent = {n: self._planned[n] for n in self._planned if self._next <= n < number}
            self._planned = recent | dict(zip(batches, windows, strict=True))
        return self._planned[number]

    def _windows_of(self, number: int) -> list[tuple[int, int, int]]:
        """Returns each row's corpus, start and size.

        A row of chats has its number as its start. Validation's last batch may have fewer rows.
        """
        if self.is_training:
            windows, most = self._training_windows(number), self._most_rows
            return [(corpus, at % most if most else at, self.seq_len) for corpus, at in windows]
        first = number * self._global_batch + self._first_row
        return [(0, at, size) for at, size in self._windows[first:][: self.batch_size].tolist()]

    def _plan(self, number: int) -> read_ahead.Plan:
        """Returns an empty array for a batch, and the reads that fill it.

        The array holds the ids and, if attention resets at documents, the marks of their ends.
        """
        found = np.zeros((1 + self.resets_at_documents, self.batch_size, self.seq_len), np.int32)
        reads: list[read_ahead.Read] = []
        for row, (corpus, at, size) in enumerate(self._windows_of(number)):
            if corpus in self._packed:
                reads += self._packed[corpus].reads(at, found[0, row])
                continue
            fills = (self._splits[corpus].copy_to, self._boundaries[corpus].mark)
            reads += (
                functools.partial(f, out[row, :size], at)
                for f, out in zip(fills, found, strict=False)
            )
        return found, reads

    def _read(self) -> np.ndarray:
        if any(tokens.is_remote for tokens in self._splits):
            return self._reader.batch(self._next)
        found, reads = self._plan(self._next)
        for read in reads:
            read()
        return found

    def _masks(self, ends: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """In validation, rows past the last window weigh nothing."""
        if self.is_training and not ends:
            return {name: mask.copy() for name, mask in self._full_rows.items()}
        sizes = [size for *_, size in self._windows_of(self._next)]
        padded = np.array(sizes + [0] * (self.batch_size - len(sizes)))
        return boundaries.masks(padded, ends[0] if ends else self._no_ends)

    def use_reference_gaps(self, gaps: Mapping[str, np.ndarray]) -> None:
        """Takes the reference's gap for each pair, by the digest of the pairs' split."""
        self._reference_gaps = gaps
        if pax_adapter.InputInsides(self).peeked is not None:  # that batch lacks them
            super().reset()
            self._next -= 1

    def _gaps_in(self, corpus: int, number: int) -> np.ndarray:
        """Until it has the gaps, a batch is good only for its shapes, and its loss is NaN."""
        examples = self._packed[corpus].examples(number)
        if self._reference_gaps is None:
            return np.full(len(examples), np.nan, np.float32)
        digest = self._stores[corpus].manifest.split(self.split_name).digest
        return self._reference_gaps[digest][examples]

    def _unpack_examples(self, batch: py_utils.NestedMap) -> None:
        """Gives the rows of chats their own fields. Until then, their ids carry their flags."""
        if self._has_pairs:
            batch[PAIR_SIDES], batch[REFERENCE_GAPS] = np.zeros((2, *batch.ids.shape), np.int32)
        for row, (corpus, number, _) in enumerate(self._windows_of(self._next)):
            if corpus in self._packed:
                fields = packed_rows.fields_of(batch.ids[row], self._packed[corpus].lengths(number))
                for name in fields.keys() & batch.keys():
                    batch[name][row] = fields[name]
            if self._stores[corpus].manifest.holds_pairs:
                gaps = self._gaps_in(corpus, number)
                batch[REFERENCE_GAPS][row, 1 : 1 + len(gaps)] = gaps.view(np.int32)

    def get_next(self) -> py_utils.NestedMap:
        if not self.is_training and self._next * self._global_batch >= len(self._windows):
            raise StopIteration  # on every host at the same batch
        ids, *ends = self._read()
        labels = np.empty_like(ids)
        labels[:, :-1], labels[:, -1] = ids[:, 1:], self._store.manifest.tokenizer.eos_id or 0
        batch = py_utils.NestedMap(ids=ids, labels=labels, **self._masks(ends))
        if self._packed:
            self._unpack_examples(batch)
        if len(self._stores) == 1:
            self._store.require_possible(ids)
        else:
            for row, (corpus, *_) in zip(ids, self._windows_of(self._next), strict=True):
                self._stores[corpus].require_possible(row)
        self._next += 1
        return batch

    def spelling(self) -> Spelling | None:
        return spelling.of_store(self._store)

    @functools.cached_property
    def _document_ends(self) -> np.ndarray:
        return np.cumsum(np.concatenate([*self._splits[0].document_lengths()]))

    def openings(self) -> np.ndarray | None:
        if self.is_training or self._packed or self._store.manifest.separators:
            return None
        found = np.zeros((self.batch_size, self.seq_len), bool)
        for row, (_, at, size) in enumerate(self._windows_of(self._next - 1)):
            first, last = np.searchsorted(self._document_ends, [at + 1, at + size])
            found[row, self._document_ends[first:last] - at - 1] = True
        return found

    @functools.cached_property
    def _encoder(self) -> encoders.Encoder:
        return encoders.load_encoder(str(self._store.tokenizer_file))

    def ids_to_strings(
        self, ids: pytypes.NpTensor, lengths: pytypes.NpTensor | None, key: str | None = None
    ) -> list[str]:
        ends = [None] * len(ids) if lengths is None else map(int, lengths)
        return [self._encoder.decode(row[:n]) for row, n in zip(ids, ends, strict=True)]
