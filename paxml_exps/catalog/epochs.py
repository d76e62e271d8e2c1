"""The steps of a run whose length is NUM_TRAIN_EPOCHS."""

from paxml_exps.catalog import inputs, manifest
from paxml_exps.catalog.figures import Figures
from paxml_exps.catalog.spec import Spec
from paxml_exps.errors import InputError


def steps_of(epochs: float, sequences: int, batch: int) -> int:
    return max(round(epochs * sequences / batch), 1)


def steps_on_store(spec: Spec, figures: Figures) -> int | None:
    """None unless the data is a whole token store on this machine, and the batch is known."""
    if not (spec.epochs and spec.reads_data and figures.global_batch and figures.seq_len):
        return None
    folder = inputs.store_of(inputs.chosen_inputs(spec.values, spec.overrides).data)
    try:
        shards = manifest.read_manifest(folder).train.shards if folder else ()
    except InputError:  # which is said when the store is opened
        return None
    windows = -(-sum(shard.length for shard in shards) // figures.seq_len)
    return steps_of(spec.epochs, windows, figures.global_batch) if windows else None
