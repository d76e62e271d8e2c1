"""Writing an average as a job folder: run.json, the tokenizer, and the weights at step 0."""

import dataclasses
import logging
import math
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from paxml_exps import storage
from paxml_exps.catalog.spec import ACCEPT
from paxml_exps.errors import InputError
from paxml_exps.exchange.averaging.mean import Mean
from paxml_exps.exchange.averaging.sources import Source, require_one_model
from paxml_exps.exchange.hf import importing, new_folder
from paxml_exps.exchange.hf.adapters.merging import ALL_WEIGHTS_TRAINED
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats import imported, kept_tokenizer
from paxml_exps.formats.record import Average, Import
from paxml_exps.provenance import makeup
from paxml_exps.recipes.variants import variant
from paxml_exps.training.origins import code
from paxml_exps.training.tracking import run_tokenizer
from paxml_exps.training.tracking.job_tracker import JobFolder
from paxml_exps.training.tracking.trackers import RunState

_log = logging.getLogger(__name__)

# These belong to the run that wrote a checkpoint, and not to its model.
_OF_THE_RUN = {
    **dict.fromkeys((*makeup.OF_THE_START, "JOB_DIR")),
    **ALL_WEIGHTS_TRAINED,
    ACCEPT: False,
}


def _experiment(pattern: Source, *, is_merged: bool) -> Experiment:
    """An adapter's update is often below the last bit that a weight has in 16 bits."""
    now = pattern.experiment.spec().attributes
    wanted = _OF_THE_RUN | ({"PARAM_DTYPE": "float32"} if is_merged else {})
    changes = {name: value for name, value in wanted.items() if now.get(name, value) != value}
    return variant(type(pattern.experiment), changes)()


def _as_import(about: Import, source: storage.Location, folder: storage.Location) -> Import:
    """Copies an import's tokenizer. The weights are no longer those of the model that it names."""
    for name in {about.tokenizer, *kept_tokenizer.names_in(source)}:
        (folder / name).write((source / name).read())
    return msgspec.structs.replace(about, model=None, revision=None, adapter=None, replaced=())


def _keep_tokenizer(pattern: Source, folder: storage.Location, *, is_merged: bool) -> str | None:
    """Copies a run's tokenizer, and returns its path within the folder."""
    if kept := kept_tokenizer.find(pattern.job_dir):
        note, companions = kept.note, kept_tokenizer.companions_of(kept.file)
        if is_merged and note.imported:  # so that an export does not round the update away
            unrounded = dataclasses.replace(note.imported, dtype="float32")
            note = dataclasses.replace(note, imported=unrounded)
        kept_tokenizer.keep(folder, note, kept.file.read(), companions, replaces=True)
    else:  # the run is one of an earlier release or of stock Pax, or has no tokenizer
        try:
            run_tokenizer.keep(pattern.experiment, pattern.record, folder)
        except InputError as problem:
            _log.warning("The average has no copy of the tokenizer. %s", problem)
    copy = kept_tokenizer.find(folder)
    return f"{copy.file.parent.name}/{copy.file.name}" if copy else None


def _inherited(pattern: Source) -> dict[str, object]:
    """Returns the keys of run.json by which the data, the tokenizer and the context are known."""
    record, made_of = pattern.record, pattern.made_of
    facts = {n: getattr(made_of, n) for n in ("input", "validation", "validation_contents")}
    facts |= {n: getattr(record, n) for n in ("initial_positions", "bos_id", "eos_id") if record}
    return {name: value for name, value in facts.items() if value is not msgspec.UNSET}


def _save(experiment: Experiment, sources: Sequence[Source], home: storage.Location) -> int:
    """Returns how many numbers it has written."""
    writer = importing.WeightsWriter(experiment)

    def blocks(number: int) -> Iterator[np.ndarray]:
        names, whole, like = writer.arrays[number]
        means = mean.of(names, like)
        if number == len(writer.arrays) - 1:  # before the checkpoint counts as one
            mean.finish()
        for block in means if like.shape else [means.reshape(whole.shape)]:
            # The writer holds its newest blocks for a while, and a view would hold the whole stack.
            yield block.astype(like.dtype, copy=len(names) > 1)

    with Mean(sources) as mean:
        if not writer.write(list(map(blocks, range(len(writer.arrays)))), home):
            raise InputError("The average is not finite. Leave out checkpoints of a diverged run.")
    return sum(math.prod(array.whole.shape) for array in writer.arrays)


def write_average(sources: Sequence[Source], place: Path | storage.Location) -> Average:
    """Call `trainer.prepare()` first."""
    # Reading a stack of layers for a model without stacks would keep all of its stacks in memory.
    pattern = min(reversed(sources), key=lambda each: len(each.arrays) or math.inf)
    for source in sources:
        if source is not pattern:
            require_one_model(source, pattern)
    is_merged = any(each.has_adapters for each in sources)
    experiment, facts = _experiment(pattern, is_merged=is_merged), _inherited(pattern)
    with new_folder.filling(place, direct=["checkpoints/*"]) as path:
        folder = storage.at(path)
        tokenizer: str | None
        if about := pattern.record and pattern.record.imported:
            about = msgspec.structs.replace(about, dtype="float32" if is_merged else about.dtype)
            facts[imported.KEY] = _as_import(about, pattern.job_dir, folder)
            tokenizer = about.tokenizer
        else:
            tokenizer = _keep_tokenizer(pattern, folder, is_merged=is_merged)
        params = _save(experiment, sources, folder if isinstance(place, Path) else place)
        parts = [makeup.first_weights(str(s.checkpoint), s.step, s.checkpoint) for s in sources]
        facts[imported.AVERAGED] = average = Average(parts, params, tokenizer)
        spec = experiment.spec()
        facts |= {
            "run_id": uuid.uuid4().hex[:12],
            "code": code.of(experiment, spec, only_task=True),
        }
        record = JobFolder(folder, spec, msgspec.to_builtins(facts))
        record.start(0, 0)
        record.finish(RunState.FINISHED, 0)
    return average
