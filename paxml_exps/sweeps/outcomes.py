"""How far a run has come, and what it scored on which measure."""

import dataclasses
import math
import types
from collections.abc import Iterable, Mapping
from typing import cast

from paxml_exps import storage
from paxml_exps.catalog.attributes import Attributes
from paxml_exps.catalog.shape import Shape
from paxml_exps.catalog.spec import STEPS
from paxml_exps.formats import job_folder, metrics_file
from paxml_exps.formats.metrics_file import Row
from paxml_exps.formats.record import RunRecord
from paxml_exps.sweeps.measures import Measure
from paxml_exps.sweeps.record import SweepRecord, Trial
from paxml_exps.training.tracking.trackers import RunState

# The states of a trial, beside those of a run.
PENDING, PAUSED, STOPPED_EARLY = "pending", "paused", "stopped_early"
TRAINED = (RunState.FINISHED.value, RunState.TARGET_REACHED.value)
ENDED = (*TRAINED, RunState.DIVERGED.value)


@dataclasses.dataclass(frozen=True)
class Outcome:
    name: str
    state: str = PENDING
    step: int = 0
    attributes: dict[str, object] = dataclasses.field(default_factory=dict)
    loss: float | None = None  # of the last validation, on its first set. None after divergence
    scored_step: int = 0
    dataset: str = ""
    measure: Measure | None = None
    record: RunRecord | None = None
    flops_per_token: int | None = None
    tokens_per_byte: float | None = None  # among the tokens that were scored

    @property
    def is_of_pairs(self) -> bool:
        """Tells whether `loss` is DPO's, and no log-perplexity."""
        return bool(self.measure and self.measure.dpo)

    @property
    def bits_per_byte(self) -> float | None:
        if self.loss is None or self.tokens_per_byte is None:
            return None
        return self.loss * self.tokens_per_byte / math.log(2)

    @property
    def tokens(self) -> int | None:
        """Counts the tokens trained on before `loss` was measured."""
        return self.record.tokens_at(self.scored_step) if self.record else None

    @property
    def flops(self) -> float | None:
        return self.tokens and self.flops_per_token and float(self.tokens * self.flops_per_token)

    def as_trial(self, trial: Trial, sweep: SweepRecord) -> "Outcome":
        """A run that ends at a halving calls itself finished, and that step its length."""
        state, attributes = self.state, self.attributes
        if attributes.get(STEPS) in sweep.halve_at:
            attributes = {**attributes, STEPS: trial.steps}
        if state == RunState.FINISHED and self.step in sweep.halve_at and self.step < trial.steps:
            state = STOPPED_EARLY if trial.stopped_at == self.step else PAUSED
        flops = trial.flops_per_token or self.flops_per_token
        return dataclasses.replace(self, state=state, attributes=attributes, flops_per_token=flops)


def _last_validation(rows: Iterable[Row]) -> Row | None:
    last = None
    for row in rows:
        is_validation = "eval_log_pplx" in row or "eval_dpo_loss" in row
        if is_validation and (last is None or row["step"] != last["step"]):
            last = row
    return last


def _flops_per_token(attributes: Mapping[str, object]) -> int | None:
    """Returns None for anything but a transformer."""
    try:
        values = cast(Attributes, types.SimpleNamespace(**attributes))
        return Shape.of(values).flops_per_token(values.MAX_SEQ_LEN)
    except (TypeError, AttributeError, KeyError, ZeroDivisionError):
        return None


def outcome_of(name: str, record: RunRecord, rows: Iterable[Row]) -> Outcome:
    """Reads it from run.json, and from the rows of metrics.jsonl as they stream by."""
    found = Outcome(
        name,
        record.state.value,
        record.step,
        record.attributes,
        record=record,
        flops_per_token=_flops_per_token(record.attributes),
    )
    if (row := _last_validation(rows)) is None:
        return found
    loss = row.get("eval_log_pplx", row.get("eval_dpo_loss"))
    counts = isinstance(loss, int | float) and math.isfinite(loss)
    tokens, size = row.get("eval_tokens"), row.get("eval_bytes")
    return dataclasses.replace(
        found,
        loss=loss if counts and found.state != RunState.DIVERGED else None,
        scored_step=row["step"],
        dataset=str(row.get("dataset", "")),
        measure=Measure.of(record.at(row["step"]), row),
        tokens_per_byte=tokens / size if tokens and size else None,
    )


def read_trial(folder: storage.Location, trial: Trial, sweep: SweepRecord) -> Outcome:
    if not (record := job_folder.read_typed(place := folder / trial.folder)):
        return Outcome(trial.folder)
    return outcome_of(trial.folder, record, metrics_file.rows_in(place)).as_trial(trial, sweep)
