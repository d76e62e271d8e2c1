"""The charts of figures over training. Losses share one only if they can be compared."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import msgspec

from paxml_exps.formats.metrics_file import Row
from paxml_exps.reporting.events import LEGEND, Kind
from paxml_exps.reporting.figures import TITLES, Series
from paxml_exps.reporting.reading import ReportedRun
from paxml_exps.reporting.study import Study, listed
from paxml_exps.reporting.thinning import Stretch
from paxml_exps.sweeps.measures import Measure, comparable

_Range = Literal["loss", "from zero", "factors", "plain"]  # how the page chooses a vertical axis
_RANGES: dict[str, _Range] = {
    "loss": "loss",
    "eval_log_pplx": "loss",
    "eval_bits_per_byte": "loss",
    "eval_dpo_loss": "loss",
    "learning_rate": "from zero",
    "tokens_per_second": "from zero",
    "grad_norm": "factors",
}
_NOISY = ("loss", "grad_norm", "dpo_margin", "dpo_accuracy")
_WITH_ALL_EVENTS = ("loss", "grad_norm")


class Line(msgspec.Struct, frozen=True):
    """Where a point stands for several rows, it has their mean and their extremes."""

    run: int
    steps: list[float]
    values: list[float]
    lows: list[float] | None
    highs: list[float] | None
    partial: list[float]  # the steps at which only a part of the set was scored


class Chart(msgspec.Struct, frozen=True):
    title: str
    subtitle: str
    y: _Range
    is_noisy: bool
    has_dots: bool
    events: list[Kind]  # the kinds that it marks
    lines: list[Line]


@dataclasses.dataclass(frozen=True)
class _Piece:
    run: ReportedRun
    series: Series
    measure: Measure


def _measure(run: ReportedRun, series: Series) -> Measure:
    if row := run.figures.validations.get(series):
        found = Measure.of(run.record.at(row["step"]), row)
        # A score on a part of a set is drawn with the others, and marked.
        return dataclasses.replace(found, part=0, text=None) if found.part else found
    if series.key != "loss":
        return Measure("", "")  # A figure such as the rate compares across all runs.
    # A training loss goes by the tokenizer, and by whether it is that of DPO.
    like: Row = {"step": 0, "eval_dpo_loss": None} if run.figures.last("dpo_loss") else {"step": 0}
    return dataclasses.replace(Measure.of(run.record, like), data="", contents=None)


def _sorted_into_charts(runs: Sequence[ReportedRun], key: str) -> list[list[_Piece]]:
    pieces = [
        _Piece(run, series, _measure(run, series))
        for run in runs
        for series in run.figures.curves
        if series.key == key
    ]
    measures = [piece.measure for piece in pieces]
    return [
        [piece for piece in pieces if piece.measure in alike]
        for alike in comparable(measures, by_bytes=key == "eval_bits_per_byte")
    ]


def said_of_tokenizer(run: ReportedRun) -> str:
    get = run.record.attributes.get
    named = get("TOKENIZER") or (run.record.input.tokenizer or "")[:8]
    return f"the tokenizer {named}" if named else f"a vocabulary of {get('VOCAB_SIZE')}"


def _subtitles(study: Study, charts: Sequence[Sequence[_Piece]]) -> list[str]:
    """Names each chart's set, and whatever else tells it from the others of that figure."""
    measures = {piece.measure for chart in charts for piece in chart}
    has_tokenizers = any(a.has_other_tokenizer(b) for a in measures for b in measures)
    found = []
    for chart in charts:
        sets = listed([*dict.fromkeys(filter(None, (piece.series.dataset for piece in chart)))], 2)
        words = [f"on {sets}"] * bool(sets)
        if len({said_of_tokenizer(piece.run) for piece in chart}) == 1 and has_tokenizers:
            words.append(f"with {said_of_tokenizer(chart[0].run)}")
        if chart[0].series.key == "loss":
            words += ["of DPO"] * bool(chart[0].run.figures.last("dpo_loss"))
            if len({piece.run.record.input.data for piece in chart} - {None}) > 1:
                words.append("on different data, so they may not compare")
        found.append(", ".join(words))
    for number, (chart, said) in enumerate(zip(charts, list(found), strict=True)):
        if sum(each.startswith(said) for each in found) > 1:
            names = [*dict.fromkeys(study.short_name(piece.run) for piece in chart)]
            found[number] = f"{said}, of {listed(names, 2)}".lstrip(", ")
    return found


def _rounded(values: Iterator[float]) -> list[float]:
    return [float(f"{value:.6g}") for value in values]


def _line(number: int, stretches: Sequence[Stretch]) -> Line:
    is_thinned = any(each.count > 1 for each in stretches)
    return Line(
        number,
        [round(each.step, 1) for each in stretches],
        _rounded(each.mean for each in stretches),
        _rounded(each.low for each in stretches) if is_thinned else None,
        _rounded(each.high for each in stretches) if is_thinned else None,
        [round(each.step, 1) for each in stretches if each.is_partial],
    )


def _lines(study: Study, chart: Sequence[_Piece], numbers: Mapping[ReportedRun, int]) -> list[Line]:
    by_run = collections.defaultdict[tuple[ReportedRun, str], list[Stretch]](list)
    for piece in chart:
        stretches, until = piece.run.figures.curves[piece.series].stretches, study.end(piece.run)
        by_run[piece.run, piece.series.dataset] += [s for s in stretches if s.step <= until]
    return [_line(numbers[run], found) for (run, _), found in by_run.items() if found]


def _events_in(key: str) -> list[Kind]:
    if key in _WITH_ALL_EVENTS:
        return [*LEGEND]
    return ["branch", "rollback", "divergence"] if _RANGES.get(key) == "loss" else ["branch"]


def charts_of(study: Study, numbers: Mapping[ReportedRun, int]) -> Iterator[Chart]:
    """The figures that the runs are ranked by come first. `numbers` has the runs to draw."""
    ranked = [group.key for group in study.ranking.groups if len(study.runs) > 1]
    for key in dict.fromkeys([*ranked, *TITLES]):
        charts = _sorted_into_charts([*numbers], key)
        for chart, subtitle in zip(charts, _subtitles(study, charts), strict=True):
            if lines := _lines(study, chart, numbers):
                yield Chart(
                    title=TITLES[key],
                    subtitle=subtitle,
                    y=_RANGES.get(key, "plain"),
                    is_noisy=key in _NOISY,
                    has_dots=key.startswith(("eval_", "hellaswag_")),
                    events=_events_in(key),
                    lines=lines,
                )
