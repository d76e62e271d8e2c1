"""Synthetic sequences with something to learn."""

import numpy as np
from praxis import base_input, py_utils

SYMBOLS = 64
SUCCESSORS = 4
_VALIDATION_SEQUENCES = 16


class SyntheticInput(base_input.BaseInput):
    """Walks at random round a ring of symbols: each is followed by one of the next four.

    The loss can fall to ln 64 from frequencies alone, and to ln 4 from the previous token.
    Sequence N depends only on the seed and N, so batches are the same for any number of hosts.
    """

    seq_len: int = 0
    vocab_size: int = SYMBOLS

    def __post_init__(self) -> None:
        super().__post_init__()
        self._batches = 0

    def _walk(self, number: int) -> np.ndarray:
        random = np.random.default_rng([self.input_random_seed or 0, int(self.is_training), number])
        moves = random.integers(1, SUCCESSORS + 1, self.seq_len + 1)
        return (random.integers(SYMBOLS) + np.cumsum(moves)) % min(SYMBOLS, self.vocab_size)

    def get_next(self) -> py_utils.NestedMap:
        done = self._batches * self.batch_size * self.num_infeed_hosts
        if not self.is_training and done >= _VALIDATION_SEQUENCES:
            raise StopIteration
        self._batches += 1
        numbers = done + self.infeed_host_index * self.batch_size + np.arange(self.batch_size)
        tokens = np.stack([self._walk(number) for number in numbers]).astype(np.int32)
        counted = (numbers < _VALIDATION_SEQUENCES) | self.is_training
        shape = (self.batch_size, self.seq_len)
        return py_utils.NestedMap(
            ids=tokens[:, :-1],
            labels=tokens[:, 1:],
            weights=np.ones(shape, np.float32) * counted[:, None],
            paddings=np.zeros(shape, np.float32),
            segment_ids=np.ones(shape, np.int32),
            segment_pos=np.tile(np.arange(self.seq_len, dtype=np.int32), (self.batch_size, 1)),
        )

    def seek(self, step: int) -> None:
        self.reset()
        self._batches = step

    def reset(self) -> None:
        super().reset()
        self._batches = 0
