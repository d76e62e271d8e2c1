"""The steps of a run whose length is NUM_TRAIN_EPOCHS."""

import math

from paxml_exps.catalog import inputs
from paxml_exps.catalog.corpora.packing import places_an_epoch
from paxml_exps.catalog.figures import Figures
from paxml_exps.catalog.spec import Spec


def steps_of(epochs: float, sequences: int, batch: int, *, of_chats: bool = False) -> int:
    """For chats it rounds up, so that every example is trained in each whole epoch."""
    return max((math.ceil if of_chats else round)(epochs * sequences / batch), 1)


def steps_on_store(spec: Spec, figures: Figures) -> int | None:
    """None unless the data is a whole token store within reach, and the batch is known."""
    if not (spec.epochs and spec.reads_data and figures.global_batch and figures.seq_len):
        return None
    store = inputs.whole_store(inputs.chosen_inputs(spec.values, spec.overrides).data)
    if not (store and (rows := -(-places_an_epoch(store, figures.seq_len) // figures.seq_len))):
        return None
    return steps_of(spec.epochs, rows, figures.global_batch, of_chats=bool(store.chats))
