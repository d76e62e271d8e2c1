"""What a job folder keeps for an export or for generating, when weights and data may be gone."""

from collections.abc import Mapping
from typing import Any

from paxml_exps import storage
from paxml_exps.catalog.attributes import source_of_weights
from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats import imported, job_folder
from paxml_exps.formats.checkpoint_files import find_checkpoint
from paxml_exps.provenance import makeup
from paxml_exps.training.tracking import run_tokenizer
from paxml_exps.training.tracking.run_tokenizer import BOS_ID, EOS_ID

INITIAL_POSITIONS = "initial_positions"


def _positions_at(initial: str) -> int | None:
    """Returns the longest sequence that these weights are known to take, if records tell."""
    try:
        record = job_folder.read_record(find_checkpoint(initial)[1].parent.parent)
    except InputError:
        return None
    if imported.KEY in record:
        return record[imported.KEY]["positions"]
    before = record.get(INITIAL_POSITIONS)
    if not record or (before is None and source_of_weights(record["attributes"])):
        return None
    return max(before or 0, record.get("input", {}).get("seq_len") or 0) or None


def initial_positions(record: Mapping[str, Any], attributes: Mapping[str, Any]) -> int | None:
    """Returns the context of a run's first weights: 0 if they were random, None if unknown."""
    if imported.KEY in record:
        return record[imported.KEY]["positions"]
    if known := record.get(INITIAL_POSITIONS):
        return known
    initial = makeup.parent_of(attributes, record.get("working_directory", ""))
    return _positions_at(initial) if initial else 0


def to_record(
    earlier: Mapping[str, Any], experiment: Experiment, folder: storage.Location
) -> dict[str, Any]:
    """Keeps the tokenizer in `folder`, and returns the facts for run.json.

    `earlier` is the run's record, if it resumes.
    """
    run_tokenizer.keep(experiment, earlier, folder)
    attributes = experiment.spec().attributes
    positions = earlier.get(INITIAL_POSITIONS) if earlier else initial_positions({}, attributes)
    stored = run_tokenizer.stores_separators(experiment)
    return {
        **({BOS_ID: stored.bos_id} if stored else {}),
        INITIAL_POSITIONS: positions or None,
        EOS_ID: stored.eos_id if stored and stored.adds_eos else earlier.get(EOS_ID),
    }
