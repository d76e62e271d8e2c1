"""What a job folder keeps for an export or for generating, when weights and data may be gone."""

from collections.abc import Mapping

from paxml_exps import storage
from paxml_exps.catalog.attributes import source_of_weights
from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats import job_folder
from paxml_exps.formats.checkpoint_files import find_checkpoint
from paxml_exps.formats.record import RunRecord
from paxml_exps.provenance import makeup
from paxml_exps.training.tracking import run_tokenizer


def _positions_at(initial: str) -> int | None:
    """Returns the longest sequence that these weights are known to take, if records tell."""
    try:
        record = job_folder.read_typed(find_checkpoint(initial)[1].parent.parent)
    except InputError:
        return None
    if record is None:
        return None
    if record.imported:
        return record.imported.positions
    if record.initial_positions is None and source_of_weights(record.attributes):
        return None
    return max(record.initial_positions or 0, record.input.seq_len or 0) or None


def initial_positions(record: RunRecord | None, attributes: Mapping[str, object]) -> int | None:
    """Returns the context of a run's first weights: 0 if they were random, None if unknown."""
    if record and record.imported:
        return record.imported.positions
    if record and record.initial_positions:
        return record.initial_positions
    initial = makeup.parent_of(attributes, record.working_directory if record else "")
    return _positions_at(initial) if initial else 0


def to_record(
    earlier: RunRecord | None, experiment: Experiment, folder: storage.Location
) -> dict[str, int | None]:
    """Keeps the tokenizer in `folder`, and returns the facts for run.json.

    `earlier` is the run's record, if it resumes.
    """
    run_tokenizer.keep(experiment, earlier, folder)
    attributes = experiment.spec().attributes
    positions = earlier.initial_positions if earlier else initial_positions(None, attributes)
    eos_id = earlier.eos_id if earlier and isinstance(earlier.eos_id, int) else None
    stored = run_tokenizer.stores_separators(experiment)
    return {
        **({"bos_id": stored.bos_id} if stored else {}),
        "initial_positions": positions or None,
        "eos_id": stored.eos_id if stored and stored.adds_eos else eos_id,
    }
