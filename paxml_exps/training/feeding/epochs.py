"""Passes over the training data: the steps that they take, and what they repeat or leave out."""

import logging
import math
from collections.abc import Sequence

from paxml import seqio_input
from praxis import base_hyperparams, pax_fiddle

from paxml_exps.catalog import inputs
from paxml_exps.catalog.checks.optimizer import schedule_against_epochs
from paxml_exps.catalog.corpora import packing, supply
from paxml_exps.catalog.corpora.epochs import steps_of
from paxml_exps.catalog.spec import Spec
from paxml_exps.data import seqio_tasks
from paxml_exps.data.protocols import Counted
from paxml_exps.data.store_input import StoreInput
from paxml_exps.errors import InputError
from paxml_exps.training import hosts
from paxml_exps.training.configs.config_facts import real_schedule

_log = logging.getLogger(__name__)

_MOST_TOKENS_TO_COUNT = 200_000_000  # some minutes of tokenizing, at every start


def _count_stream(input_p: pax_fiddle.Config) -> int:
    _log.info("Counting the training data, for NUM_TRAIN_EPOCHS.")
    once = input_p.clone().set(
        repeat=False,
        shuffle=False,
        drop_remainder=False,
        num_batches_to_skip=None,
        num_infeed_hosts=1,
        infeed_host_index=0,
        batch_size=256,
    )
    sequences, length = 0, sum(input_p.task_feature_lengths.values())
    pipeline = base_hyperparams.instantiate(once)
    while pipeline.peek_padded() is not None:
        sequences += len(pipeline.get_next_padded().eval_sample_weights)
        if sequences * length > _MOST_TOKENS_TO_COUNT:
            raise InputError(
                "The training data is too large to count for NUM_TRAIN_EPOCHS. Make a token store "
                "of it (paxml-exps data prepare), or use NUM_TRAIN_STEPS."
            )
    return sequences


def _global_batch(input_p: pax_fiddle.Config) -> int:
    return input_p.batch_size * (input_p.num_infeed_hosts or hosts.count())


def _announce_shares(input_p: pax_fiddle.Config, rows: Sequence[int]) -> None:
    *own, former = rows
    corpora = inputs.corpora_in(list(input_p.mixture or [input_p.data]))
    for (name, path), count in zip(corpora.items(), own, strict=True):
        tokens, store = count * input_p.seq_len, inputs.whole_store(path)
        epochs = tokens / packing.places_an_epoch(store, input_p.seq_len) if store else math.nan
        _log.info("%s", supply.Supply(name, path, count / sum(rows), tokens, epochs))
    if former:
        _log.info("Corpora that it reads no more supplied %.1f%%.", 100 * former / sum(rows))


def announce_coverage(input_p: pax_fiddle.Config, steps: int, rows: Sequence[int] | None) -> None:
    """Says what Pax does not: what each corpus supplies, and what is repeated or cut.

    `rows` are those that the run will really have drawn, as `rows_trained_on` gives them.
    """
    if rows and issubclass(input_p.cls, StoreInput) and (len(rows) > 2 or rows[-1]):
        _announce_shares(input_p, rows)
    elif isinstance(input_p.cls, Counted):
        sequences = sum(rows) if rows else steps * _global_batch(input_p)
        if round(passes := sequences / input_p.cls.sequences_per_epoch(input_p), 1) > 1:
            _log.info("The run reads its training data %s times over.", f"{passes:,.1f}")
    elif seqio_tasks.has_own_task(input_p) and hosts.is_first():
        seqio_tasks.warn_of_training_left_out(input_p)


def steps_for(epochs: float, input_p: pax_fiddle.Config) -> int:
    if isinstance(input_p.cls, Counted):
        sequences = input_p.cls.sequences_per_epoch(input_p)
    elif issubclass(input_p.cls, seqio_input.SeqIOInput):
        sequences = hosts.from_first(lambda: _count_stream(input_p))
    else:
        raise InputError(
            f"{input_p.cls.__name__} has no epochs. Use NUM_TRAIN_STEPS, not NUM_TRAIN_EPOCHS."
        )
    store = inputs.whole_store(input_p.data) if issubclass(input_p.cls, StoreInput) else None
    steps = steps_of(
        epochs, sequences, _global_batch(input_p), of_chats=bool(store and store.chats)
    )
    _log.info("%g epoch(s) of %s sequences take %s steps.", epochs, f"{sequences:,}", f"{steps:,}")
    return steps


def check_schedule(spec: Spec, task_p: pax_fiddle.Config) -> None:
    """Warns of a schedule that does not fit the run, now that its epochs are known as steps."""
    if schedule := real_schedule(task_p):
        for found in schedule_against_epochs(spec, schedule, int(task_p.train.num_train_steps)):
            _log.warning("%s", found.message)
