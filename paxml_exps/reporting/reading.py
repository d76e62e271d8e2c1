"""What a report knows of each run, read from job folders and from the folders of sweeps."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

from paxml_exps import storage
from paxml_exps.catalog.attributes import source_of_weights
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.formats import job_folder, metrics_file
from paxml_exps.formats.checkpoint_files import require_unmoved
from paxml_exps.formats.record import Ending, RunRecord, RunState, Start
from paxml_exps.provenance import makeup
from paxml_exps.reporting import costs
from paxml_exps.reporting.figures import Figures
from paxml_exps.sweeps.outcomes import Outcome, outcome_of
from paxml_exps.sweeps.record import SweepRecord, Trial

_FEW_RUNS = 12
_POINTS_OF_FEW, _POINTS_OF_MANY = 1024, 256  # of one curve, at most


@dataclasses.dataclass(eq=False)
class ReportedRun:
    name: str
    folder: storage.Location
    record: RunRecord
    figures: Figures
    outcome: Outcome
    sweep: SweepRecord | None = None
    parent: "ReportedRun | None" = None  # the run whose steps it continues, if that was found

    @property
    def first_step(self) -> int:
        return costs.first_step(self.record)

    @property
    def source_of_weights(self) -> str | None:
        return source_of_weights(self.record.attributes)

    @property
    def lineage(self) -> "list[ReportedRun]":
        return [self, *(self.parent.lineage if self.parent else ())]

    @property
    def restarts(self) -> list[Start]:
        """Leaves out the starts that only take a trial on from a halving."""
        pauses = [Ending(RunState.FINISHED, s) for s in self.sweep.halve_at] if self.sweep else []
        return [start for start in self.record.starts[1:] if start.after not in pauses]

    @property
    def _last_step(self) -> int:
        return max(costs.last_step(self.record), self.figures.last_step)

    def _recorded_from(self, first: int) -> dict[str, costs.Scale | None]:
        return {
            costs.TOKENS: costs.tokens_between(self.record, first, self._last_step),
            costs.FLOPS: costs.flops_between(self.record, self.outcome, first, self._last_step),
        }

    @functools.cached_property
    def own_scales(self) -> dict[str, costs.Scale | None]:
        """Returns the costs of the steps that it took itself, with None for unknown ones."""
        hours = self.figures.stopwatch.hours(self._last_step)
        return self._recorded_from(self.first_step) | {costs.HOURS: hours}

    @functools.cached_property
    def scales(self) -> dict[str, costs.Scale]:
        """Returns the costs that are known. A branch's go on from its parent's."""
        found = self.own_scales
        if first := self.first_step:
            before = self.parent.scales if self.parent else {}
            found = {
                name: own.raised_by(before[name].at(first))
                for name, own in found.items()
                if own and name in before
            }
            if self.record.attributes.get("BRANCH_FROM") and self.record.history is not None:
                found = self._recorded_from(0) | found  # Its history begins with its parent's.
        return {name: scale for name, scale in found.items() if scale}

    @property
    def reported_step(self) -> int:
        """Returns the step of its score, or else its last step."""
        return self.record.step if self.outcome.loss is None else self.outcome.scored_step

    def cost(self, name: str) -> float | None:
        return self.scales[name].at(self.reported_step) if name in self.scales else None


@dataclasses.dataclass(frozen=True)
class _Found:
    folder: storage.Location
    record: RunRecord
    as_trial: tuple[Trial, SweepRecord] | None = None

    def read(self, name: str, points: int) -> ReportedRun:
        figures = Figures(self.record, points)
        outcome = outcome_of(name, self.record, map(figures.add, metrics_file.rows_in(self.folder)))
        if not self.as_trial:
            return ReportedRun(name, self.folder, self.record, figures, outcome)
        outcome = outcome.as_trial(*self.as_trial)
        return ReportedRun(name, self.folder, self.record, figures, outcome, self.as_trial[1])


def _record_in(path: storage.Location) -> RunRecord | None:
    require_unmoved(path)
    return job_folder.read_typed(path)


def _no_run(folder: str, path: storage.Location) -> InputError:
    inside = (path / name for name, size in sorted(path.children().items()) if size is None)
    run = next((each for each in inside if (each / job_folder.RUN_FILE).stat()), None)
    hint = f", such as {run}" if run else ""
    why = f"has no {job_folder.RUN_FILE}" if path.exists() else "does not exist"
    return InputError(f"{folder} {why}. Name the job folder of a run{hint}.")


def _find(folders: Sequence[str]) -> dict[str, _Found]:
    found: dict[str, _Found] = {}
    for folder in folders:
        if record := _record_in(path := storage.at(folder)):
            found.setdefault(folder, _Found(path, record))
        elif sweep := SweepRecord.read(path):
            prefix = f"{folder.rstrip('/')}/" * (len(folders) > 1)
            trials = {
                prefix + trial.folder: _Found(path / trial.folder, record, (trial, sweep))
                for trial in sweep.trials
                if (record := _record_in(path / trial.folder))
            }
            if not trials:
                raise InputError(f"No trial of the sweep in {folder} has started yet.")
            found |= trials
        else:
            raise _no_run(folder, path)
    return found


def _places_of_parent(run: ReportedRun) -> Iterator[storage.Location]:
    """Yields the folders that the run's checkpoint may have come from.

    A report on a disk asks no bucket that its user has not named.
    """
    given = makeup.parent_of(run.record.attributes, run.record.working_directory)
    if given and ("://" not in given or run.folder.is_remote):
        place = storage.at(given)
        yield from (place, place.parent, place.parent.parent)


def _parent_of(run: ReportedRun, known: Sequence[ReportedRun], points: int) -> ReportedRun | None:
    """Knows a parent by its id. Formats 1 and 2 record none, so there its place and age decide."""
    first, fork = run.record.first_weights, run.first_step
    if not fork or (first and first.step != fork):
        return None

    def could_be(record: RunRecord) -> bool:
        if not costs.first_step(record) < fork <= costs.last_step(record):
            return False
        if first:
            return record.run_id == first.run_id
        return any(start.time <= run.record.starts[0].time for start in record.starts)

    if first and (named := next((each for each in known if could_be(each.record)), None)):
        return named
    with contextlib.suppress(ExpsError):  # The report then says what it lacks.
        for place in _places_of_parent(run):
            if (record := _record_in(place)) and could_be(record):
                same = (each for each in known if each.record == record)
                return next(same, None) or _Found(place, record).read(str(place), points)
    return None


def read_runs(folders: Sequence[str]) -> list[ReportedRun]:
    """A sweep's folder stands for those of its trials that have started."""
    found = _find(list(dict.fromkeys(folders)))
    points = _POINTS_OF_FEW if len(found) <= _FEW_RUNS else _POINTS_OF_MANY
    runs = [each.read(name, points) for name, each in found.items()]
    known = list(runs)
    for run in known:  # The list grows by the parents that were not named.
        run.parent = _parent_of(run, known, points)
        if run.parent and run.parent not in known:
            known.append(run.parent)
    return runs
