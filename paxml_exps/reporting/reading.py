"""What a report knows of each run, read from job folders and from the folders of sweeps."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.formats import job_folder, metrics_file
from paxml_exps.formats.checkpoint_files import require_unmoved
from paxml_exps.formats.metrics_file import Row
from paxml_exps.formats.record import Ending, RunRecord, RunState, Start
from paxml_exps.reporting.thinning import is_figure, thinned
from paxml_exps.sweeps.outcomes import Outcome, outcome_of
from paxml_exps.sweeps.record import SweepRecord

CURVES = {
    "loss": "Training loss",
    "eval_log_pplx": "Validation log-perplexity",
    "learning_rate": "Learning rate",
    "tokens_per_second": "Tokens a second",
}
CURVES_IF_NONZERO = {"grad_norm": "Gradient norm", "skipped_updates": "Skipped updates"}
CURVES_IF_SCORED = {"hellaswag_acc_norm": "HellaSwag acc_norm", "hellaswag_acc": "HellaSwag acc"}
CURVES_OF_PAIRS = {
    "dpo_margin": "Training margin",
    "dpo_accuracy": "Training accuracy",
    "eval_dpo_loss": "Validation DPO loss",
    "eval_dpo_margin": "Validation margin",
    "eval_dpo_accuracy": "Validation accuracy",
}


@dataclasses.dataclass(frozen=True)
class ReportedRun:
    name: str
    record: RunRecord
    rows: list[Row]  # of a long run, those that shape its curves
    colour: str = ""
    dash: str = "solid"
    speed: float | None = None  # the median over all its rows
    as_trial: Outcome | None = None
    sweep: SweepRecord | None = None

    @functools.cached_property
    def outcome(self) -> Outcome:
        return self.as_trial or outcome_of(self.name, self.record, self.rows)

    def series(self, key: str, dataset: str | None = None) -> list[Row]:
        rows = (row for row in self.rows if dataset in (None, row.get("dataset", "")))
        return [row for row in rows if is_figure(row.get(key))]

    def values(self, key: str, dataset: str | None = None) -> list[float]:
        """Returns the figure of each row in that series."""
        return [value for row in self.series(key, dataset) if is_figure(value := row.get(key))]

    def last(self, key: str, dataset: str | None = None) -> Row | None:
        rows = (row for row in reversed(self.rows) if dataset in (None, row.get("dataset", "")))
        return next((row for row in rows if key in row), None)

    @property
    def datasets(self) -> list[str]:
        rows = [*self.series("eval_log_pplx"), *self.series("eval_dpo_loss")]
        return list(dict.fromkeys(row.get("dataset", "") for row in rows))

    @property
    def restarts(self) -> list[Start]:
        """Leaves out the starts that only take a trial on from a halving."""
        pauses = [Ending(RunState.FINISHED, s) for s in self.sweep.halve_at] if self.sweep else []
        return [start for start in self.record.starts[1:] if start.after not in pauses]


def _run(name: str, path: storage.Location) -> ReportedRun | None:
    require_unmoved(path)
    if not (record := job_folder.read_typed(path)):
        return None
    keys = [*CURVES, *CURVES_IF_NONZERO, *CURVES_IF_SCORED, *CURVES_OF_PAIRS]
    rows, speed = thinned(metrics_file.rows_in(path), keys)
    return ReportedRun(name, record, rows, speed=speed)


def _trials(path: storage.Location, sweep: SweepRecord, prefix: str) -> Iterator[ReportedRun]:
    for trial in sweep.trials:
        if run := _run(prefix + trial.folder, path / trial.folder):
            yield dataclasses.replace(run, as_trial=run.outcome.as_trial(trial, sweep), sweep=sweep)


def _no_run(folder: str, path: storage.Location) -> InputError:
    inside = (path / name for name, size in sorted(path.children().items()) if size is None)
    run = next((each for each in inside if (each / job_folder.RUN_FILE).stat()), None)
    hint = f", such as {run}" if run else ""
    why = f"has no {job_folder.RUN_FILE}" if path.exists() else "does not exist"
    return InputError(f"{folder} {why}. Name the job folder of a run{hint}.")


def read_runs(folders: Sequence[str]) -> list[ReportedRun]:
    """A sweep's folder stands for those of its trials that have started."""
    runs: dict[str, ReportedRun] = {}
    for folder in (folders := list(dict.fromkeys(folders))):
        if run := _run(folder, path := storage.at(folder)):
            runs.setdefault(folder, run)
        elif sweep := SweepRecord.read(path):
            prefix = f"{folder.rstrip('/')}/" * (len(folders) > 1)
            if not (trials := {run.name: run for run in _trials(path, sweep, prefix)}):
                raise InputError(f"No trial of the sweep in {folder} has started yet.")
            runs |= trials
        else:
            raise _no_run(folder, path)
    return list(runs.values())
