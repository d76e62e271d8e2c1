"""One self-contained HTML page about some job folders. It needs no JAX.

The text and the tables are written here. The page's own script draws the charts, from the data that
the page carries.
"""

import base64
import collections
import functools
import hashlib
import importlib.resources
import json
from collections.abc import Mapping

import jinja2
import markupsafe
import msgspec

from paxml_exps.reporting import costs, curves, events, scatters
from paxml_exps.reporting.reading import ReportedRun
from paxml_exps.reporting.settings import as_numbers
from paxml_exps.reporting.study import Study, listed
from paxml_exps.storage.file_kind import FileKind
from paxml_exps.sweeps.ranking import Group

# The reports of every release begin so.
KIND = FileKind(
    "a report",
    rb'\A\s*<!doctype html>\n<html lang="en">\n<head>\n(<meta .*\n)+'
    rb"<meta .*default-src 'none'; style-src 'unsafe-inline'\">\n<title>",
)
_SCRIPTS = ("axes.js", "charts.js", "controls.js")
_COLOURS = 8  # in report.css
_LEADERS = 5  # If there are more runs than colours, the other colours are for those picked by hand.
_MOST_COLUMNS = 4  # of runs, or of settings, side by side
_MOST_VALUES = 10  # of one setting, in a list


class _Run(msgspec.Struct, frozen=True):
    name: str
    settings: str
    colour: int | None
    has_diverged: bool
    parent: int | None
    first_step: int
    scales: dict[str, costs.Scale]
    events: list[events.Event]


class _Data(msgspec.Struct, frozen=True):
    """What the script draws. Everything names a run by its index in `runs`."""

    runs: list[_Run]
    curves: list[curves.Chart]
    scatters: list[scatters.Scatter]
    spare_colours: list[int]
    x: str
    is_log: bool


def _source(name: str) -> str:
    return (importlib.resources.files(__package__) / "page" / name).read_text("utf-8")


def _colours(study: Study) -> dict[str, int]:
    """Gives the colours to the best runs of each group."""
    places = {run.name: n for group in study.ranking.groups for n, run in enumerate(group)}
    leading = sorted(study.runs, key=lambda name: places.get(name, len(study.runs)))
    count = _COLOURS if len(leading) <= _COLOURS else _LEADERS
    return {name: colour for colour, name in enumerate(leading[:count])}


def _first_axis(study: Study) -> str:
    """Steps compare only among runs whose steps are of one size."""
    runs = study.runs.values()
    sizes = {run.record.tokens_of_a_step for run in runs}
    wanted = costs.FLOPS if study.forecast else costs.TOKENS if len(sizes) > 1 else "steps"
    return wanted if all(wanted in run.scales for run in runs) else "steps"


def _data(study: Study, numbers: Mapping[ReportedRun, int]) -> _Data:
    colours = _colours(study)
    runs = [
        _Run(
            name=study.short_name(run),
            settings=study.values_of(run.name, study.varied),
            colour=colours.get(run.name),
            has_diverged=run.outcome.state == "diverged",
            parent=numbers[run.parent] if run.parent else None,
            first_step=run.first_step,
            scales=run.scales,
            events=[each for each in events.events_of(run) if each.step <= study.end(run)],
        )
        for run in numbers
    ]
    return _Data(
        runs,
        [*curves.charts_of(study, numbers)],
        [*scatters.scatters_of(study, numbers)],
        spare_colours=[*range(min(len(colours), _COLOURS - 1), _COLOURS)],
        x=_first_axis(study),
        is_log=bool(study.forecast),
    )


def _as_script(data: _Data) -> markupsafe.Markup:
    """Without a "<", no text of a user's can end the element. Bytes that are no UTF-8 survive."""
    text = json.dumps(msgspec.to_builtins(data), separators=(",", ":"), allow_nan=False)
    return markupsafe.Markup(text.replace("<", "\\u003c"))


def _summary_of(by_run: Mapping[str, str]) -> str:
    """Lists a setting's values, or gives their range if they are many numbers."""
    values = [value for value, _ in collections.Counter(by_run.values()).most_common()]
    if as_numbers(values):
        values.sort(key=float)
        if len(values) > _MOST_VALUES:
            return f"{len(values)} values from {values[0]} to {values[-1]}"
    return listed(values, _MOST_VALUES)


def _subtitle_of(study: Study, group: Group) -> str:
    first = group[0]
    said = f"on {'part of ' * bool(first.measure and first.measure.part)}{first.dataset}"
    return (
        said
        if group.by_bytes
        else f"{said}, with {curves.said_of_tokenizer(study.runs[first.name])}"
    )


def render(study: Study) -> str:
    runs = [*study.runs.values()]
    numbers = {run: number for number, run in enumerate([*runs, *study.unnamed_parents])}
    data, script = _data(study, numbers), "\n".join(map(_source, _SCRIPTS))
    template = jinja2.Template(
        _source("report.html"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return template.render(
        study=study,
        runs=runs,
        numbers=numbers,
        best=study.best,
        columns=study.varied[:_MOST_COLUMNS] if len(runs) > _MOST_COLUMNS else [],
        events=[(run, event) for run in runs for event in data.runs[numbers[run]].events],
        legend={
            kind: text
            for kind, text in events.LEGEND.items()
            if any(event.kind == kind for run in data.runs for event in run.events)
        },
        warnings=[(run, notice) for run in runs for notice in run.record.notices],
        costs=costs.NAMES,
        written=costs.written,
        summary_of=_summary_of,
        subtitle_of=functools.partial(_subtitle_of, study),
        has_hellaswag=any(run.figures.last("hellaswag_acc") for run in runs),
        has_partial=any(line.partial for chart in data.curves for line in chart.lines),
        is_crowded=len(runs) > _COLOURS,
        fit_side_by_side=len(runs) <= _MOST_COLUMNS,
        data=data,
        data_json=_as_script(data),
        style=markupsafe.Markup(_source("report.css")),
        script=markupsafe.Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
