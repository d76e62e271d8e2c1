"""One self-contained HTML page about some job folders. It needs no JAX."""

import collections
import dataclasses
import importlib.resources
import json
import os
from collections.abc import Iterator, Sequence

import jinja2
import markupsafe

from paxml_exps.catalog.attributes import ATTRIBUTES, SOURCES_OF_WEIGHTS
from paxml_exps.catalog.spec import STEPS, SWEEP
from paxml_exps.formats.record import Notice, RunRecord
from paxml_exps.provenance import makeup
from paxml_exps.provenance.comparison import code_of, differences
from paxml_exps.reporting import charts
from paxml_exps.reporting.reading import (
    CURVES,
    CURVES_IF_NONZERO,
    CURVES_IF_SCORED,
    CURVES_OF_PAIRS,
    ReportedRun,
)
from paxml_exps.storage.file_kind import FileKind
from paxml_exps.sweeps.law import verdict_on
from paxml_exps.sweeps.outcomes import Outcome
from paxml_exps.sweeps.ranking import Edge, Ranking
from paxml_exps.sweeps.record import SweepRecord

# The reports of every release begin so.
KIND = FileKind(
    "a report",
    rb'\A\s*<!doctype html>\n<html lang="en">\n<head>\n(<meta .*\n)+'
    rb"<meta .*default-src 'none'; style-src 'unsafe-inline'\">\n<title>",
)
# Okabe and Ito's palette, which people with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_ABSENT = "(absent)"
_MOST_COLUMNS = 4  # of runs, or of settings, side by side
_MOST_PLOTTED = 8  # of the settings in which runs differ that no sweep made
_OF_A_RUNG = ("NUM_LAYERS", "MODEL_DIMS")

_Charts = dict[str, markupsafe.Markup | None]


@dataclasses.dataclass(frozen=True)
class _Group:
    """Runs whose losses can be compared, best first."""

    runs: list[ReportedRun]
    edges: list[Edge]
    charts: _Charts


def _text(value: object) -> str:
    return json.dumps(value) if isinstance(value, list | dict) else str(value)


def _may_change_loss(name: str) -> bool:
    others = (*makeup.OF_THE_BATCH, *SOURCES_OF_WEIGHTS, STEPS, "NUM_TRAIN_EPOCHS", "DATA")
    return makeup.decides_result(name) or name in others or name not in (*ATTRIBUTES, SWEEP)


def _content(record: RunRecord) -> dict[str, str]:
    """Describes the data, weights and code that the attributes name, by their content."""
    digests = " ".join(
        word[:8] for word in (record.input.contents or record.input.data or "").split()
    )
    found = {"the training data": digests, "the first weights": record.first_weights}
    for fields in code_of(record).values():
        found |= {f"the code's {field}": text for field, text in fields.items()}
    return {name: str(value) for name, value in found.items() if value}


def _earlier_values(record: RunRecord) -> dict[str, str]:
    """Says, for each setting that has changed, what it was and for how long."""
    found = collections.defaultdict[str, str](str)
    later = [*(period.made_of for period in record.periods[1:]), record]
    for period, following in zip(record.periods, later, strict=False):
        for each in differences(period.made_of, following.replaced(first_weights=None)):
            found[each.subject] += f"{_text(each.there)} up to step {period.until:,}, then "
    return found


def _settings_of(run: ReportedRun) -> dict[str, str]:
    record = run.record
    versions = {f"{name} version": v for name, v in record.versions.items()}
    values = run.outcome.attributes | _content(record) | versions
    earlier = {} if run.sweep else _earlier_values(record)  # a sweep's trials share their parent
    values |= (
        {"the global batch": record.input.global_batch} if "the global batch" in earlier else {}
    )
    return {name: earlier.get(name, "") + _text(value) for name, value in values.items()}


def _settings(runs: Sequence[ReportedRun]) -> dict[str, dict[str, str]]:
    """Returns the values as text, by setting and then by run."""
    tables = {run.name: _settings_of(run) for run in runs}
    names = sorted({name for table in tables.values() for name in table})
    return {
        name: {run: table.get(name, _ABSENT) for run, table in tables.items()} for name in names
    }


def _swept(runs: Sequence[ReportedRun], differing: dict[str, dict[str, str]]) -> list[str]:
    """Returns what the sweeps varied, or else the attributes in whose values the runs differ."""
    if all(run.sweep for run in runs):
        named = (name for run in runs if run.sweep for name in run.sweep.swept)
        if found := [name for name in dict.fromkeys(named) if name in differing]:
            return found
    common = (name for name, values in differing.items() if _ABSENT not in values.values())
    found = [name for name in common if name.isupper() and _may_change_loss(name)]
    return sorted(found, key=lambda name: -len(set(differing[name].values())))[:_MOST_PLOTTED]


def _coloured(runs: Sequence[ReportedRun], ranking: Ranking) -> dict[str, ReportedRun]:
    """Orders the runs by rank. The best of each group get colours, and the rest are grey."""
    places = {each.name: place for group in ranking.groups for place, each in enumerate(group)}
    leading = sorted(ranking.in_order, key=lambda each: places.get(each.name, len(runs)))
    colours = dict(zip((each.name for each in leading), _COLOURS, strict=False))
    by_name = {run.name: run for run in runs}
    return {
        each.name: dataclasses.replace(
            by_name[each.name], colour=colours.get(each.name, charts.GREY)
        )
        for each in ranking.in_order
    }


def _curves(runs: Sequence[ReportedRun]) -> _Charts:
    seen = {
        key: title
        for key, title in CURVES_IF_NONZERO.items()
        if any(value for run in runs for value in run.values(key))
    }
    has_hellaswag = any(run.series("hellaswag_acc") for run in runs)
    titles = CURVES | seen | (CURVES_IF_SCORED if has_hellaswag else {})
    titles |= {k: title for k, title in CURVES_OF_PAIRS.items() if any(r.series(k) for r in runs)}
    return {title: charts.against_steps(runs, key) for key, title in titles.items()}


def _against_compute(runs: Sequence[ReportedRun]) -> _Charts:
    drawn = {"tokens": charts.against_tokens(runs), "FLOPs": charts.against_flops(runs)}
    return {f"Loss against {name}": chart for name, chart in drawn.items() if chart}


def _group(
    group: list[Outcome],
    ranking: Ranking,
    runs: dict[str, ReportedRun],
    swept: dict[str, dict[str, str]],
) -> _Group:
    rivals, drawn = [runs[each.name] for each in ranking.rivals(group)], _Charts()
    for name, values in swept.items():
        if len(set(texts := [values[run.name] for run in rivals])) > 1:
            drawn[f"Loss against {name}"] = charts.against_value(rivals, name, texts)
    ranked = rivals[: len(group)]
    if len(group) > 1:
        drawn |= _against_compute(ranked)
    return _Group(ranked, ranking.edges(group, list(swept)), drawn)


def _of_sweeps(runs: Sequence[ReportedRun]) -> Iterator[str]:
    sweeps: dict[int, SweepRecord] = {id(run.sweep): run.sweep for run in runs if run.sweep}
    yield from (caveat for sweep in sweeps.values() for caveat in sweep.caveats())
    if count := sum(len(s.trials) for s in sweeps.values()) - sum(bool(run.sweep) for run in runs):
        yield f"{count} more trial(s) have not started."


def _shared_folder(runs: Sequence[ReportedRun]) -> str:
    """Returns the folder with its last slash. `commonpath` would take a slash from gs://."""
    start = os.path.commonprefix([run.name.rstrip("/") for run in runs])  # noqa: RUF071
    return start[: start.rfind("/") + 1]


def _warnings(runs: Sequence[ReportedRun]) -> list[tuple[ReportedRun, Notice]]:
    return [(run, notice) for run in runs for notice in run.record.notices]


def render(runs: Sequence[ReportedRun]) -> str:
    ranking = Ranking.of([run.outcome for run in runs])
    by_name = _coloured(runs, ranking)
    settings = _settings(runs := list(by_name.values()))
    differing = {name: by_run for name, by_run in settings.items() if len(set(by_run.values())) > 1}
    curves, caveats, verdict = _curves(runs), list(_of_sweeps(runs)), None
    sweep = runs[0].sweep if all(run.sweep is runs[0].sweep for run in runs) else None
    swept = {name: differing[name] for name in _swept(runs, differing)}
    if sweep and sweep.full_flops:
        verdict = verdict_on(ranking.in_order, sweep.full_flops)
        caveats += verdict.caveats
        swept = {name: by_run for name, by_run in swept.items() if name in _OF_A_RUNG}
        fit = {"The ladder and its forecast": charts.of_ladder(runs, verdict.forecast)}
        curves = fit | _against_compute(runs) | curves
        groups = [_Group([by_name[o.name] for o in group], [], {}) for group in ranking.groups]
    elif len(runs) > 1:
        caveats += ranking.caveats()
        groups = [_group(group, ranking, by_name, swept) for group in ranking.groups]
    else:
        groups, curves = [], curves | _against_compute(runs)
    is_crowded = len(runs) > len(_COLOURS)
    source = importlib.resources.files(__package__).joinpath("report.html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        runs=runs,
        groups=groups,
        unranked=[by_name[each.name] for each in ranking.unranked],
        columns=dict(list(swept.items())[:_MOST_COLUMNS]),
        caveats=caveats,
        verdict=verdict,
        charts=curves,
        has_hellaswag=any(run.series("hellaswag_acc") for run in runs),
        warnings=_warnings(runs),
        is_crowded=is_crowded,
        parent=_shared_folder(runs) if is_crowded else "",
        fit_side_by_side=len(runs) <= _MOST_COLUMNS,
        differing=differing,
        shared={
            name: by_run[runs[0].name] for name, by_run in settings.items() if name not in differing
        },
    )
