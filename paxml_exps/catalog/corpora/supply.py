"""The tokens and the epochs that each corpus of a run will supply."""

import dataclasses

from paxml_exps.catalog import inputs
from paxml_exps.catalog.corpora.drawing import drawing_for
from paxml_exps.catalog.corpora.packing import places_an_epoch
from paxml_exps.catalog.figures import Figures
from paxml_exps.catalog.spec import Spec
from paxml_exps.catalog.starting import first_step
from paxml_exps.formats.manifest import Manifest


@dataclasses.dataclass(frozen=True)
class Supply:
    name: str
    data: str
    share: float  # of the run's tokens
    tokens: int
    epochs: float

    def __str__(self) -> str:
        return (
            f"{self.name} supplies {self.share:.1%} of the run: {self.tokens:,} tokens, "
            f"or {self.epochs:,.3g} epoch(s)."
        )


def training_ids(store: Manifest) -> int:
    """With any separators."""
    return sum(shard.length for shard in store.train.shards)


def supplies(spec: Spec, figures: Figures) -> list[Supply]:
    """From the run's first step on, so a branch's leave out what its parent has read.

    Empty unless the batch is known, and every corpus is a whole token store within reach.
    """
    batch, length = figures.global_batch, figures.seq_len
    if not (spec.reads_data and batch and length and figures.steps):
        return []
    corpora = inputs.chosen_corpora(spec.values, spec.overrides)
    stores = [store for path in corpora.values() if (store := inputs.whole_store(path))]
    sizes, places = [*map(training_ids, stores)], [places_an_epoch(s, length) for s in stores]
    if not (stores and len(stores) == len(corpora) and all(places)):
        return []
    weights = (len(sizes) > 1 and spec.values.DATA_WEIGHTS) or sizes
    skipped = spec.values.TRAINING_NUM_BATCHES_TO_SKIP or 0
    if (first := first_step(spec)) is None or (steps := figures.steps - first) <= 0:
        return []
    drawing = drawing_for(weights, batch, first_step=first, skipped=skipped)
    before, after = (drawing.counts((skipped + done) * batch) for done in (0, steps))
    return [
        Supply(name, path, rows / batch / steps, rows * length, rows * length / size)
        for (name, path), size, a, b in zip(corpora.items(), places, before, after, strict=True)
        for rows in [b - a]
    ]
