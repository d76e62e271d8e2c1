"""Computing one model's gap for every pair of a store, as `modeling.losses.dpo` defines it."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable

import jax
import numpy as np
from paxml import partitioning, tasks_lib
from paxml.train_states import TrainState
from praxis import pax_fiddle, py_utils, pytypes

from paxml_exps import storage
from paxml_exps.data.chats.packed_rows import PackedRows, fields_of
from paxml_exps.data.store.reading import TokenStore
from paxml_exps.data.store_input import StoreInput
from paxml_exps.errors import ExpsError
from paxml_exps.formats.stored_chats import PAIR_SIDES
from paxml_exps.modeling.losses import dpo
from paxml_exps.training.evaluation.batches import BatchedStep

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


@dataclasses.dataclass(frozen=True)
class Pairs:
    """One split of a store of pairs, as an input reads it."""

    store: TokenStore
    split: str
    length: int  # of a row
    most_rows: int | None

    @classmethod
    def read_by(cls, input_p: pax_fiddle.Config) -> list["Pairs"]:
        if not issubclass(input_p.cls, StoreInput):
            return []
        most = input_p.max_windows and input_p.max_windows * input_p.num_infeed_hosts
        stores = map(TokenStore, input_p.mixture or [input_p.data])
        found = (store for store in stores if store.manifest.holds_pairs)
        return [cls(store, input_p.split_name, input_p.seq_len, most) for store in found]

    @property
    def digest(self) -> str:
        return self.store.manifest.split(self.split).digest


def _compute(
    task: tasks_lib.SingleTask,
    variables: pytypes.NestedJTensor,
    batch: py_utils.NestedMap,
    keys: dict[str, jax.Array],
) -> tuple[jax.Array]:
    predictions, _ = task.model.apply(
        variables,
        batch,
        method=task.model.compute_predictions,
        mutable=task.evaluate.apply_mutable_list,
        rngs=keys,
    )
    return (dpo.gaps_of(predictions, batch[PAIR_SIDES]),)


class Scorer:
    """Runs the model as validation does, so without dropout. All hosts must call it alike."""

    def __init__(
        self, partitioner: partitioning.Partitioner, batch: int, between_batches: Callable[[], None]
    ) -> None:
        self.partitioner, self._size, self._between_batches = partitioner, batch, between_batches
        self._step: BatchedStep | None = None

    def _batch(self, pairs: Pairs, rows: PackedRows, numbers: range) -> dict[str, np.ndarray]:
        tokens = np.zeros((len(numbers), pairs.length), np.int32)
        reads = [
            read for n, out in zip(numbers, tokens, strict=True) for read in rows.reads(n, out)
        ]
        storage.in_parallel(lambda read: read(), reads)
        each = [fields_of(row, rows.lengths(n)) for n, row in zip(numbers, tokens, strict=True)]
        batch = {name: np.stack([fields[name] for fields in each]) for name in each[0]}
        pairs.store.require_possible(batch["ids"])
        return batch

    def gaps(self, state: TrainState, pairs: Pairs) -> np.ndarray:
        """Returns a gap for each pair, in the store's order. Those beyond `most_rows` are NaN."""
        rows = PackedRows(pairs.store, pairs.split, pairs.length, seed=None)
        found = np.full(pairs.store.split(pairs.split).documents, np.nan, np.float32)
        _log.info("Scoring the %s pairs of %s with the reference.", pairs.split, pairs.store.folder)
        every, said_at = range(rows.rows)[: pairs.most_rows], time.monotonic()
        for first in every[:: self._size]:
            numbers = every[first : first + self._size]
            with self.partitioner.global_mesh or contextlib.nullcontext():
                self._step = self._step or BatchedStep(self.partitioner, _compute, self._size)
                ((places, gaps),) = self._step.over(state, self._batch(pairs, rows, numbers))
            if not np.isfinite(gaps).all():
                raise ExpsError(
                    f"The reference gives some pairs of {pairs.store.folder} no finite score. "
                    "Start from other weights, or use FPROP_DTYPE=float32."
                )
            for place, of_row in zip(places, gaps, strict=True):
                examples = rows.examples(numbers[place])
                found[examples] = of_row[1 : 1 + len(examples)]
            self._between_batches()
            if time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
                said_at = time.monotonic()
                _log.info("Scored %s of %s rows.", f"{first:,}", f"{len(every):,}")
        return found
