"""The steps of a run whose length is NUM_TRAIN_EPOCHS."""

from paxml_exps.catalog import inputs
from paxml_exps.catalog.corpora.supply import training_ids
from paxml_exps.catalog.figures import Figures
from paxml_exps.catalog.spec import Spec


def steps_of(epochs: float, sequences: int, batch: int) -> int:
    return max(round(epochs * sequences / batch), 1)


def steps_on_store(spec: Spec, figures: Figures) -> int | None:
    """None unless the data is a whole token store within reach, and the batch is known."""
    if not (spec.epochs and spec.reads_data and figures.global_batch and figures.seq_len):
        return None
    store = inputs.whole_store(inputs.chosen_inputs(spec.values, spec.overrides).data)
    windows = -(-training_ids(store) // figures.seq_len) if store else 0
    return steps_of(spec.epochs, windows, figures.global_batch) if windows else None
