"""The report's charts, as SVG. Matplotlib escapes their text."""

import io
import math
import warnings
from collections.abc import Callable, Sequence

import markupsafe
import matplotlib
import numpy as np
from matplotlib import figure, ticker
from matplotlib.axes import Axes

from paxml_exps.reporting.reading import CURVES_IF_SCORED, ReportedRun
from paxml_exps.sweeps.law import Forecast
from paxml_exps.sweeps.outcomes import ENDED, Outcome
from paxml_exps.sweeps.ranking import is_number, is_spread_by_factors

GREY, _RED = "#b4b4b4", "#b00020"
_MARKERS = "osD^v"
_LOSS = "Validation loss"
_LONGEST_LABEL, _MOST_LABELS = 18, 8
_BLOWN_UP = 1.5  # times the usual first loss


def _svg(axes: Axes) -> markupsafe.Markup:
    axes.grid(color="#e6e6e6")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    assert isinstance(axes.figure, figure.Figure)
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser has its own fonts
        axes.figure.savefig(text := io.StringIO(), format="svg", metadata={"Creator": None})
    return markupsafe.Markup(text.getvalue()[text.getvalue().index("<svg") :])


def _axes(x_label: str, y_label: str = "") -> Axes:
    axes = figure.Figure(figsize=(6, 3.2), layout="constrained").subplots()
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label)
    axes.ticklabel_format(useOffset=False)
    return axes


def log_ticks(low: float, high: float) -> list[float]:
    """Returns round values, and enough of them to read a logarithmic axis by."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 5, 7)):
        values = (float(f"{step}e{power}") for power in powers for step in steps)
        if len(ticks := [value for value in values if low <= value <= high]) >= 4:
            return ticks[:: math.ceil(len(ticks) / _MOST_LABELS)]
    even = ticker.MaxNLocator(6, steps=[1, 2, 2.5, 5, 10], min_n_ticks=4).tick_values(low, high)
    return [value for value in even if low <= value <= high]


def _make_logarithmic(axes: Axes, which: str, labels: str | ticker.Formatter = "{x:g}") -> None:
    """Call it once all is drawn."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_locator(ticker.FixedLocator(log_ticks(*getattr(axes, f"get_{which}lim")())))
    axis.set_major_formatter(labels)
    axis.set_minor_locator(ticker.NullLocator())


def _line(
    axes: Axes, run: ReportedRun, xs: Sequence[float], ys: Sequence[float], mark: str | None
) -> None:
    is_grey = run.colour == GREY
    axes.plot(
        xs,
        ys,
        color=run.colour,
        linestyle=run.dash,
        linewidth=0.7 if is_grey else 1.3,
        marker=mark,
        markersize=2 if is_grey else 4,
    )


def _draw(axes: Axes, run: ReportedRun, key: str) -> None:
    datasets: Sequence[str | None] = run.datasets if key.startswith("eval_") else [None]
    for number, dataset in enumerate(datasets):
        rows, values = run.series(key, dataset), run.values(key, dataset)
        has_marks = dataset is not None or len(rows) == 1 or key in CURVES_IF_SCORED
        mark = _MARKERS[number % len(_MARKERS)] if has_marks else None
        _line(axes, run, [row["step"] for row in rows], values, mark)
        points = zip(rows, values, strict=True)
        if partial := [(row["step"], y) for row, y in points if not row.get("complete", True)]:
            size = 3 if run.colour == GREY else 6
            axes.plot(*zip(*partial, strict=True), "o", color=run.colour, mfc="white", ms=size)
    for restart in run.restarts if run.colour != GREY else ():
        axes.axvline(restart.step, color=run.colour, linewidth=0.8, linestyle=":", alpha=0.7)


def _leave_out_blow_ups(axes: Axes, runs: Sequence[ReportedRun]) -> None:
    """One run whose loss explodes must not flatten the curves of the others."""
    low, high = axes.dataLim.intervaly
    firsts = [losses[0] for run in runs if (losses := run.values("loss"))]
    top = _BLOWN_UP * float(np.median(firsts)) if len(firsts) > 1 else math.inf
    if low < top < high:
        axes.set_ylim(low - 0.05 * (top - low), top)


def against_steps(runs: Sequence[ReportedRun], key: str) -> markupsafe.Markup | None:
    """The first run is drawn on top."""
    if not any(run.series(key) for run in runs):
        return None
    axes = _axes("Step")
    for run in reversed(runs):
        _draw(axes, run, key)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    if key in ("loss", "eval_log_pplx"):
        _leave_out_blow_ups(axes, runs)
    if key in ("learning_rate", "tokens_per_second"):
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(ticker.EngFormatter() if key[0] == "t" else "{x:.3g}")
    values = [value for run in runs for value in run.values(key)]
    if key == "grad_norm" and min(values) > 0:
        _make_logarithmic(axes, "y")
    if key == "learning_rate":
        peaks = [max(rates) for run in runs if (rates := run.values(key))]
        if is_spread_by_factors(peaks):
            axes.set_ylim(min(peaks) / 30, max(peaks) * 1.5)
            _make_logarithmic(axes, "y")
    if key == "skipped_updates":
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    return _svg(axes)


def _validations(
    runs: Sequence[ReportedRun], per_token: Callable[[Outcome], float], label: str
) -> Axes | None:
    axes = _axes(label, _LOSS)
    for run in reversed(runs):
        found = run.outcome
        rows = [row for row in run.series("eval_log_pplx", found.dataset) if row["step"]]
        if rows and found.record and found.tokens and (each := per_token(found)):
            xs = [float((found.record.tokens_at(row["step"]) or 0) * each) for row in rows]
            _line(axes, run, xs, [row["eval_log_pplx"] or 0.0 for row in rows], "o")
    if not axes.lines:
        return None
    _leave_out_blow_ups(axes, runs)
    return axes


def against_tokens(runs: Sequence[ReportedRun]) -> markupsafe.Markup | None:
    if axes := _validations(runs, lambda _: 1, "Tokens"):
        _make_logarithmic(axes, "x", ticker.EngFormatter())
    return _svg(axes) if axes else None


def against_flops(runs: Sequence[ReportedRun]) -> markupsafe.Markup | None:
    if axes := _validations(runs, lambda found: found.flops_per_token or 0, "FLOPs"):
        _make_logarithmic(axes, "x")
    return _svg(axes) if axes else None


def _mark_loss(axes: Axes, run: ReportedRun, x: float) -> None:
    """A run that was cut short is hollow. One that diverged is a cross at the top."""
    if (found := run.outcome).loss is None:
        axes.plot(x, 1, "x", color=_RED, transform=axes.get_xaxis_transform(), clip_on=False)
    else:
        inside = run.colour if found.state in ENDED else "white"
        axes.plot(x, found.loss, "o", color=run.colour, markerfacecolor=inside)


def against_value(
    runs: Sequence[ReportedRun], name: str, texts: Sequence[str]
) -> markupsafe.Markup:
    """The first run is the best. `texts` are the runs' values as the page writes them."""
    axes = _axes(name, "Validation DPO loss" if runs[0].outcome.is_of_pairs else _LOSS)
    values = [value for run in runs if is_number(value := run.outcome.attributes.get(name))]
    labels = None if len(values) == len(runs) else sorted(set(texts))
    places: Sequence[float] = [labels.index(text) for text in texts] if labels else values
    for run, place in reversed(list(zip(runs, places, strict=True))):
        _mark_loss(axes, run, place)
    axes.plot(places[0], runs[0].outcome.loss or 0, "*", color=runs[0].colour, markersize=16)
    if is_spread_by_factors([run.outcome.loss for run in runs if run.outcome.loss is not None]):
        _make_logarithmic(axes, "y")
    if labels:
        cut = [t if len(t) <= _LONGEST_LABEL else f"…{t[1 - _LONGEST_LABEL :]}" for t in labels]
        angle, side = (30, "right") if sum(map(len, cut)) > 50 else (0, "center")
        axes.set_xticks(range(len(labels)), cut, parse_math=False, rotation=angle, ha=side)
        axes.set_xlim(-0.5, len(labels) - 0.5)
    elif is_spread_by_factors(values):
        _make_logarithmic(axes, "x")
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=all(v % 1 == 0 for v in values)))
    return _svg(axes)


def of_ladder(runs: Sequence[ReportedRun], forecast: Forecast | None) -> markupsafe.Markup | None:
    if not (rungs := [(run, flops) for run in runs if (flops := run.outcome.flops)]):
        return None
    axes = _axes("FLOPs", _LOSS)
    if forecast:
        span = np.geomspace(min(flops for _, flops in rungs), forecast.flops)
        axes.plot(span, list(map(forecast.law.loss, span)), "--", color="#666", linewidth=1)
        middle = forecast.eval_log_pplx
        bar = [[middle - forecast.low], [forecast.high - middle]]
        axes.errorbar(forecast.flops, middle, bar, fmt="D", color="#1c1c1c", capsize=4)
    for run, flops in rungs:
        _mark_loss(axes, run, flops)
    _make_logarithmic(axes, "x")
    return _svg(axes)
