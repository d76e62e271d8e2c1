"""A Praxis input over a token store, with the batches of Pax's SeqIO input."""

import functools
import logging
import shlex
from typing import Any

import numpy as np
from praxis import base_input, py_utils

from paxml_exps import storage
from paxml_exps.catalog import inputs
from paxml_exps.data import tokenizers
from paxml_exps.data.protocols import Origin
from paxml_exps.data.readers.corpus import C4_VALIDATION, name_of
from paxml_exps.data.store import encoders, order, read_ahead, store_file
from paxml_exps.data.store.reading import TokenStore, no_validation
from paxml_exps.errors import InputError
from paxml_exps.storage import manifest
from paxml_exps.storage.manifest import TRAIN

_log = logging.getLogger(__name__)

_ROWS_PLANNED = 4096  # NumPy finds their places in about the time of one


def _check_tokenizer(store: TokenStore, chosen: inputs.Inputs) -> None:
    stored = store.manifest.tokenizer
    if said := inputs.other_than_the_stores(chosen):
        raise InputError(said)
    # The store has all that it needs, so nothing is fetched for the name that it was made with.
    named = (inputs.MLPERF, stored.name) if chosen.tokenizer in inputs.PIECES else ()
    if chosen.tokenizer not in (*named, str(store.tokenizer_file)):
        if chosen.tokenizer not in inputs.PIECES and not storage.at(chosen.tokenizer).stat():
            raise InputError(
                f"The tokenizer {chosen.tokenizer} does not exist, or is a folder. The token store "
                f"has its own: give none, or pass --tokenizer {store.tokenizer_file}"
            )
        if manifest.sha256_of(tokenizers.locate(chosen)) != stored.sha256:
            raise InputError(inputs.wrong_for_store(chosen, stored))
    if chosen.vocab_size and stored.pieces > chosen.vocab_size:
        file = str(store.tokenizer_file)
        raise InputError(inputs.too_small(chosen.vocab_size, stored.pieces, file))


@functools.cache  # once, however often the store is opened
def _say(message: str, level: int = logging.INFO) -> None:
    _log.log(level, "%s", message)


def _say_unverified(store: TokenStore, split: str, size: int) -> None:
    said = f"{size / 1e6:,.1f} MB of the {split} split of {store.folder} are not verified in full"
    how = f"`paxml-exps data inspect {shlex.quote(str(store.folder))}` verifies all of it."
    if all(shard.tokens_sample for shard in store.manifest.split(split).shards):
        _say(f"{said}: each file is checked in {store_file.PIECES} places, and for zeros. {how}")
    else:
        _say(
            f"{said}. An earlier release made the store, so zeros and impossible ids are found, "
            f"but other ids in place of its own may not be. {how}",
            logging.WARNING,
        )


def _open(config: Any) -> TokenStore:
    store = TokenStore(config.data)
    given = config.tokenizer or str(store.tokenizer_file)
    _check_tokenizer(store, inputs.Inputs(config.data, given, config.vocab_size))
    split = store.manifest.split(config.split_name)
    if not split.tokens:
        raise no_validation(store.folder)
    _say(f"Tokenizer: {store.tokenizer_file}, {store.manifest.tokenizer.pieces:,} pieces")
    purpose = "training" if config.split_name == TRAIN else config.split_name
    _say(f"Data for {purpose}: {store.folder} (token store), {split.tokens:,} tokens")
    return store


class StoreInput(base_input.BaseInput):
    """Global batch N depends only on the store, the seed, the batch's shape and N.

    Weights and paddings follow from where a window ends and never from its ids, so id 0 is scored.
    """

    data: str = ""
    tokenizer: str | None = None  # if given, it must be the store's
    vocab_size: int | None = None
    split_name: str = TRAIN
    seq_len: int = 0
    num_batches_to_skip: int | None = None
    max_windows: int | None = None  # of this host; for a quick look at a large validation set

    @classmethod
    def origin(cls, config: Any) -> Origin:
        store = _open(config)
        store.split(config.split_name).check()
        found = store.manifest
        return Origin(found.split(config.split_name).digest, found.tokenizer.sha256)

    @classmethod
    def validation_name(cls, config: Any) -> str:
        store = _open(config)
        return C4_VALIDATION if store.manifest.is_of_c4 else name_of(str(store.folder))

    @classmethod
    def sequences_per_epoch(cls, config: Any) -> int:
        tokens = sum(s.length for s in _open(config).manifest.split(config.split_name).shards)
        return order.windows_an_epoch(tokens, config.seq_len)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store = _open(self)
        self._tokens = self._store.split(self.split_name)
        if unverified := self._tokens.check():
            _say_unverified(self._store, self.split_name, unverified)
        self._reader = read_ahead.ReadAhead(self._plan, self.batch_size)
        self._global_batch = self.batch_size * self.num_infeed_hosts
        self._own_rows = self.infeed_host_index * self.batch_size + np.arange(self.batch_size)
        if self.is_training:
            self._planned: dict[int, list[int]] = {}
            self._full_rows = self._masks(np.full(self.batch_size, self.seq_len))
        else:
            most = self.max_windows and self.max_windows * self.num_infeed_hosts
            self._windows = self._tokens.windows_in_order(self.seq_len)[:most]
        self.seek(0)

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

    def _masks(self, sizes: np.ndarray) -> dict[str, np.ndarray]:
        """All of a batch but its ids. The last token of a window has nothing to predict."""
        positions = np.arange(self.seq_len, dtype=np.int32)
        is_real = (positions < sizes[:, None]).astype(np.int32)
        weights = (positions < sizes[:, None] - 1).astype(np.float32)
        return {
            "weights": weights,
            "paddings": 1 - weights,
            "segment_ids": is_real,
            "segment_pos": is_real * positions,
            "eval_sample_weights": (sizes > 0).astype(np.float32),
        }

    def _training_starts(self, number: int) -> list[int]:
        if number not in self._planned:
            batches = number + np.arange(max(_ROWS_PLANNED // self.batch_size, 1))
            rows = batches[:, None] * self._global_batch + self._own_rows
            starts = order.window_starts(
                rows.ravel(),
                tokens=self._tokens.length,
                length=self.seq_len,
                seed=self.input_random_seed or 0,
            )
            planned = zip(batches.tolist(), starts.reshape(rows.shape).tolist(), strict=True)
            self._planned = dict(planned)
        return self._planned[number]

    def _windows_of(self, number: int) -> list[tuple[int, int]]:
        """The start and size of each row of a batch. Validation's last may have fewer rows."""
        if self.is_training:
            return [(start, self.seq_len) for start in self._training_starts(number)]
        first = number * self._global_batch + self._own_rows[0]
        return self._windows[first:][: self.batch_size].tolist()

    def _plan(self, number: int) -> read_ahead.Plan:
        ids = np.zeros((self.batch_size, self.seq_len), np.int32)
        rows = enumerate(self._windows_of(number))
        copy = self._tokens.copy_to
        return ids, [functools.partial(copy, ids[row, :size], at) for row, (at, size) in rows]

    def _ids(self) -> np.ndarray:
        if self._tokens.is_remote:
            return self._reader.batch(self._next)
        ids = np.zeros((self.batch_size, self.seq_len), np.int32)
        for row, (start, size) in enumerate(self._windows_of(self._next)):
            self._tokens.copy_to(ids[row, :size], start)
        return ids

    def _validation_masks(self) -> dict[str, np.ndarray]:
        """Every host ends at the same batch. Rows past the last window weigh nothing."""
        if self._next * self._global_batch >= len(self._windows):
            raise StopIteration
        sizes = [size for _, size in self._windows_of(self._next)]
        return self._masks(np.array(sizes + [0] * (self.batch_size - len(sizes))))

    def get_next(self) -> py_utils.NestedMap:
        if self.is_training:
            masks = {name: mask.copy() for name, mask in self._full_rows.items()}
        else:
            masks = self._validation_masks()
        self._store.require_possible(ids := self._ids())
        tokenizer = self._store.manifest.tokenizer
        labels = np.empty_like(ids)
        labels[:, :-1], labels[:, -1] = ids[:, 1:], tokenizer.eos_id or 0
        self._next += 1
        return py_utils.NestedMap(ids=ids, labels=labels, **masks)

    @functools.cached_property
    def _encoder(self) -> encoders.Encoder:
        return encoders.load_encoder(str(self._store.tokenizer_file))

    def ids_to_strings(self, ids: Any, lengths: Any, key: str | None = None) -> list[str]:
        lengths = [None] * len(ids) if lengths is None else map(int, lengths)
        return [self._encoder.decode(row[:n]) for row, n in zip(ids, lengths, strict=True)]
