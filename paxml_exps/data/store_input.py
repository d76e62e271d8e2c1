"""A Praxis input over a token store, with the batches of Pax's SeqIO input."""

import functools
import hashlib
import logging
from typing import Any

import numpy as np
from etils import epath
from praxis import base_input, py_utils

from paxml_exps.catalog import inputs
from paxml_exps.catalog.manifest import COPY_AGAIN, TRAIN
from paxml_exps.data import encoders, order, tokenizers
from paxml_exps.data.corpus import C4_VALIDATION, name_of
from paxml_exps.data.protocols import Origin
from paxml_exps.data.store import TokenStore, no_validation
from paxml_exps.errors import InputError

_log = logging.getLogger(__name__)

_ROWS_PLANNED = 4096  # NumPy finds their places in about the time of one


def _is_file(path: epath.Path) -> bool:
    return path.exists() and not path.is_dir()


def _check_tokenizer(store: TokenStore, chosen: inputs.Inputs) -> None:
    stored = store.manifest.tokenizer
    if said := inputs.other_than_the_stores(chosen):
        raise InputError(said)
    # The store has all that it needs, so nothing is fetched for the name that it was made with.
    named = (inputs.MLPERF, stored.name) if chosen.tokenizer in inputs.PIECES else ()
    if chosen.tokenizer not in (*named, str(store.tokenizer_file)):
        if chosen.tokenizer not in inputs.PIECES and not _is_file(epath.Path(chosen.tokenizer)):
            raise InputError(
                f"The tokenizer {chosen.tokenizer} does not exist, or is a folder. The token store "
                f"has its own: give none, or pass --tokenizer {store.tokenizer_file}"
            )
        content = epath.Path(tokenizers.locate(chosen)).read_bytes()
        if hashlib.sha256(content).hexdigest() != stored.sha256:
            raise InputError(inputs.wrong_for_store(chosen, stored))
    if chosen.vocab_size and stored.pieces > chosen.vocab_size:
        file = str(store.tokenizer_file)
        raise InputError(inputs.too_small(chosen.vocab_size, stored.pieces, file))


@functools.cache  # once, however often the store is opened
def _say(message: str) -> None:
    _log.info("%s", message)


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
        found = _open(config).manifest
        return Origin(found.split(config.split_name).digest, found.tokenizer.sha256)

    @classmethod
    def validation_name(cls, config: Any) -> str:
        store = _open(config)
        return C4_VALIDATION if store.manifest.is_of_c4 else name_of(str(store.folder))

    @classmethod
    def sequences_per_epoch(cls, config: Any) -> int:
        tokens = _open(config).split(config.split_name).length
        return order.windows_an_epoch(tokens, config.seq_len)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store = _open(self)
        self._tokens = self._store.split(self.split_name)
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

    def _training_starts(self) -> list[int]:
        if self._next not in self._planned:
            batches = self._next + np.arange(max(_ROWS_PLANNED // self.batch_size, 1))
            rows = batches[:, None] * self._global_batch + self._own_rows
            starts = order.window_starts(
                rows.ravel(),
                tokens=self._tokens.length,
                length=self.seq_len,
                seed=self.input_random_seed or 0,
            )
            planned = zip(batches.tolist(), starts.reshape(rows.shape).tolist(), strict=True)
            self._planned = dict(planned)
        return self._planned[self._next]

    def _fill_for_training(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        for row, start in zip(ids, self._training_starts(), strict=True):
            self._tokens.copy_to(row, start)
        return {name: mask.copy() for name, mask in self._full_rows.items()}

    def _fill_for_validation(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """Every host ends at the same batch. Rows past the last window weigh nothing."""
        first = self._next * self._global_batch
        if first >= len(self._windows):
            raise StopIteration
        sizes = np.zeros(self.batch_size, np.int64)
        windows = self._windows[first + self._own_rows[0] :][: self.batch_size]
        for row, (start, size) in enumerate(windows.tolist()):
            self._tokens.copy_to(ids[row, :size], start)
            sizes[row] = size
        return self._masks(sizes)

    def get_next(self) -> py_utils.NestedMap:
        ids = np.zeros((self.batch_size, self.seq_len), np.int32)
        masks = (self._fill_for_training if self.is_training else self._fill_for_validation)(ids)
        tokenizer = self._store.manifest.tokenizer
        if ids.view(np.uint32).max() >= tokenizer.pieces:  # such a label would cost no loss
            raise InputError(f"{self.data} is damaged: it holds an impossible id. {COPY_AGAIN}")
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
