"""The charts with one mark for each run: its score against a setting, or against its FLOPs."""

from collections.abc import Iterator, Mapping, Sequence

import msgspec
import numpy as np

from paxml_exps.reporting.reading import ReportedRun
from paxml_exps.reporting.settings import as_numbers
from paxml_exps.reporting.study import Study
from paxml_exps.sweeps import seeds
from paxml_exps.sweeps.law import Forecast
from paxml_exps.sweeps.outcomes import ENDED, Outcome
from paxml_exps.sweeps.ranking import Group, is_spread_by_factors

_MOST_SETTINGS = 6
_FEWEST_RUNS = 4  # Fewer are read more quickly from the table.


class Point(msgspec.Struct, frozen=True):
    run: int
    x: float
    y: float | None  # None if it diverged
    is_best: bool
    is_cut_short: bool


class Fit(msgspec.Struct, frozen=True):
    """A ladder's law up to the full experiment, with the interval of the forecast there."""

    xs: list[float]
    ys: list[float]
    low: float
    high: float

    @classmethod
    def of(cls, forecast: Forecast, least: float) -> "Fit":
        span = np.geomspace(least, forecast.flops).tolist()
        return cls(span, [*map(forecast.law.loss, span)], forecast.low, forecast.high)


class Scatter(msgspec.Struct, frozen=True):
    group: int
    title: str
    x_label: str
    points: list[Point]
    is_log: bool
    labels: list[str] | None = None  # If the values are no numbers, `x` is an index into these.
    fit: Fit | None = None


def _places(study: Study, name: str, runs: Sequence[Outcome]) -> tuple[list[float], list[str]]:
    """Returns where each run lies on a setting's axis, and the labels if those are no numbers."""
    texts = [study.settings.deciding[name][run.name] for run in runs]
    if numbers := as_numbers(texts):
        return numbers, []
    labels = sorted(set(texts))
    return [*map(labels.index, texts)], labels


def _of_group(
    study: Study, index: int, group: Group, numbers: Mapping[ReportedRun, int]
) -> Iterator[Scatter]:
    rivals, winner = study.ranking.rivals(group), study.winner_of(group)

    def point(run: Outcome, x: float) -> Point:
        score = None if run.loss is None else group.score(run)
        return Point(numbers[study.runs[run.name]], x, score, run is winner, run.state not in ENDED)

    if study.forecast:
        if points := [point(run, flops) for run in rivals if (flops := run.flops)]:
            found = study.forecast.forecast
            fit = Fit.of(found, min(each.x for each in points)) if found else None
            yield Scatter(index, "The ladder and its forecast", "FLOPs", points, True, fit=fit)
        return
    names = [name for name in study.varied if not seeds.is_seed(name)] or study.varied
    for name in names[:_MOST_SETTINGS] if len(rivals) >= _FEWEST_RUNS else ():
        places, labels = _places(study, name, rivals)
        if len(set(places)) > 1:
            title = f"{group.title[0].upper()}{group.title[1:]} against {name}"
            points = [*map(point, rivals, places)]
            yield Scatter(index, title, name, points, is_spread_by_factors(places), labels or None)


def scatters_of(study: Study, numbers: Mapping[ReportedRun, int]) -> Iterator[Scatter]:
    for index, group in enumerate(study.ranking.groups):
        yield from _of_group(study, index, group, numbers)
