"""One self-contained HTML page about some job folders. It needs no JAX."""

import dataclasses
import importlib.resources
import io
import json
from collections.abc import Sequence
from typing import Any

import jinja2
import markupsafe
import matplotlib
from matplotlib import figure, ticker

from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.reporting.thinning import is_figure, thinned
from paxml_exps.storage import job_folder, metrics_file
from paxml_exps.storage.checkpoint_files import require_unmoved

_CHARTS = {
    "loss": "Training loss",
    "eval_log_pplx": "Validation log-perplexity",
    "learning_rate": "Learning rate",
    "tokens_per_second": "Tokens a second",
}
_CHARTS_IF_NONZERO = {"grad_norm": "Gradient norm", "skipped_updates": "Skipped updates"}
_CHARTS_IF_SCORED = {"hellaswag_acc_norm": "HellaSwag acc_norm", "hellaswag_acc": "HellaSwag acc"}
# Okabe and Ito's palette, which people with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("solid", "dashed", "dotted")
_MARKERS = "osD^v"
_ABSENT = "(absent)"


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    record: dict[str, Any]
    rows: list[dict[str, Any]]  # of a long run, those that shape its curves
    colour: str
    dash: str
    speed: float | None = None  # the median over all its rows

    def series(self, key: str, dataset: str | None = None) -> list[dict[str, Any]]:
        rows = (row for row in self.rows if dataset in (None, row.get("dataset", "")))
        return [row for row in rows if is_figure(row.get(key))]

    def last(self, key: str) -> dict[str, Any] | None:
        return next((row for row in reversed(self.rows) if key in row), None)

    @property
    def datasets(self) -> list[str]:
        return list(dict.fromkeys(row.get("dataset", "") for row in self.series("eval_log_pplx")))

    @property
    def restarts(self) -> list[dict[str, Any]]:
        return self.record.get("starts", [])[1:]


def read_runs(folders: Sequence[str]) -> list[Run]:
    runs = []
    for number, folder in enumerate(dict.fromkeys(folders)):
        require_unmoved(path := storage.at(folder))
        if not (record := job_folder.read_record(path)):
            inside = (path / name for name, size in sorted(path.children().items()) if size is None)
            run = next((each for each in inside if (each / job_folder.RUN_FILE).stat()), None)
            hint = f", such as {run}" if run else ""
            why = f"has no {job_folder.RUN_FILE}" if path.exists() else "does not exist"
            raise InputError(f"{folder} {why}. Name the job folder of a run{hint}.")
        turn, colour = divmod(number, len(_COLOURS))
        style = _COLOURS[colour], _DASHES[turn % len(_DASHES)]
        keys = [*_CHARTS, *_CHARTS_IF_NONZERO, *_CHARTS_IF_SCORED]
        rows, speed = thinned(metrics_file.rows_in(path), keys)
        runs.append(Run(folder, record, rows, *style, speed))
    return runs


def _draw(axes: Any, run: Run, key: str) -> None:
    datasets: Sequence[str | None] = run.datasets if key == "eval_log_pplx" else [None]
    for number, dataset in enumerate(datasets):
        rows = run.series(key, dataset)
        has_marks = dataset is not None or len(rows) == 1 or key in _CHARTS_IF_SCORED
        axes.plot(
            [row["step"] for row in rows],
            [row[key] for row in rows],
            color=run.colour,
            linestyle=run.dash,
            linewidth=1.3,
            marker=_MARKERS[number % len(_MARKERS)] if has_marks else None,
            markersize=4,
        )
        for row in rows:
            if not row.get("complete", True):
                axes.plot(row["step"], row[key], "o", color=run.colour, markerfacecolor="white")
    for restart in run.restarts:
        axes.axvline(restart["step"], color=run.colour, linewidth=0.8, linestyle=":", alpha=0.7)


def _chart(runs: Sequence[Run], key: str) -> markupsafe.Markup | None:
    """Holds no text of the user's, so it is safe to put in as it is."""
    if not any(run.series(key) for run in runs):
        return None
    picture = figure.Figure(figsize=(6, 3.2), layout="constrained")
    axes = picture.subplots()
    for run in runs:
        _draw(axes, run, key)
    axes.set_xlabel("Step")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    if key in ("learning_rate", "tokens_per_second"):
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(ticker.EngFormatter() if key[0] == "t" else "{x:.3g}")
    if key == "grad_norm" and all(row[key] > 0 for run in runs for row in run.series(key)):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(ticker.LogFormatter())
    if key == "skipped_updates":
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        picture.savefig(text := io.StringIO(), format="svg", metadata={"Creator": None})
    return markupsafe.Markup(text.getvalue()[text.getvalue().index("<svg") :])


def _settings(runs: Sequence[Run]) -> dict[str, list[str]]:
    tables = [
        {**run.record["attributes"], **{f"{k} version": v for k, v in versions.items()}}
        for run in runs
        for versions in [run.record.get("versions", {})]
    ]
    names = sorted({name for table in tables for name in table})
    return {name: [_text(table.get(name, _ABSENT)) for table in tables] for name in names}


def _text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, list | dict) else str(value)


def render(runs: Sequence[Run]) -> str:
    source = importlib.resources.files(__package__).joinpath("report.html").read_text("utf-8")
    settings = _settings(runs)
    differing = {name: values for name, values in settings.items() if len(set(values)) > 1}
    has_hellaswag = any(run.series("hellaswag_acc") for run in runs)
    seen = {
        key: title
        for key, title in _CHARTS_IF_NONZERO.items()
        if any(row[key] for run in runs for row in run.series(key))
    }
    titles = _CHARTS | seen | (_CHARTS_IF_SCORED if has_hellaswag else {})
    return jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        runs=runs,
        charts={title: _chart(runs, key) for key, title in titles.items()},
        has_hellaswag=has_hellaswag,
        differing=differing,
        shared={name: values[0] for name, values in settings.items() if name not in differing},
    )
