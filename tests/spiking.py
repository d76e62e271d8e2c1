"""A small Llama whose token store gives some poisoned batches."""

import os
import signal

import fiddle as fdl
import numpy as np

from paxml_exps.data.store_input import StoreInput
from paxml_exps.formats import spikes
from paxml_exps.params import smol

if _MOMENT := os.environ.get("DIE"):  # "before" or "after" a rollback is written down
    _write = spikes.write_rollbacks

    def _die(*arguments):
        if _MOMENT == "after":
            _write(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    spikes.write_rollbacks = _die


def _among(number, stretches):
    return any(0 <= number - first < count for first, count in stretches)


class PoisonedInput(StoreInput):
    """Each stretch is the number of its first batch, from 0, and a count.

    A garbled batch has random labels, and so a high loss. A repetitive one has a single common
    token for all its labels. It teaches the model to predict nothing else.
    """

    garbled: tuple[tuple[int, int], ...] = ()
    repetitive: tuple[tuple[int, int], ...] = ()

    def get_next(self):
        number, batch = self._next, super().get_next()
        if _among(number, self.garbled):
            random = np.random.default_rng([number, self.infeed_host_index])
            batch.labels = random.integers(self.vocab_size, size=batch.ids.shape, dtype=np.int32)
        elif _among(number, self.repetitive):
            batch.labels[:] = np.bincount(self._first_tokens()).argmax()
        return batch

    def _first_tokens(self):
        self._splits[0].copy_to(tokens := np.zeros(2048, np.int32), 0)
        return tokens


class Poisoned(smol.SmolTiny):
    GARBLED = ()
    REPETITIVE = ()

    NUM_LAYERS = 1
    USE_REPEATED_LAYER = False
    OPTIMIZER = "adamw"
    NORMALIZE_GRADIENTS = False
    CLIP_GRADIENT_NORM_TO_VALUE = 1.0
    LOSS_CHUNK_TOKENS = None

    def datasets(self):
        training, *others = super().datasets()
        if self.GARBLED or self.REPETITIVE:
            fdl.update_callable(training, PoisonedInput)
            training.set(garbled=self.GARBLED, repetitive=self.REPETITIVE)
        return [training, *others]
