"""`paxml-exps show`."""

import dataclasses
from typing import Any

import click

from paxml_exps.catalog.attributes import ATTRIBUTES, FLAT
from paxml_exps.catalog.figures import Figures
from paxml_exps.catalog.spec import Spec
from paxml_exps.cli import chart, options, output
from paxml_exps.cli.lookup import Catalog, Entry
from paxml_exps.errors import InputError


def _summary_lines(figures: Figures) -> dict[str, str]:
    lines = {"Parameters": f"{figures.params:,} ({output.count(figures.params)})"}
    if figures.flops_per_token:
        lines["FLOPs a token"] = f"{figures.flops_per_token:.4g}, forward and backward"
    if mesh := figures.mesh:
        axes = (
            f"{axis}={i * d}" + (f" ({d} over DCN)" if d > 1 else "")
            for axis, i, d in zip(mesh.axes, mesh.ici, mesh.dcn, strict=True)
        )
        lines["Mesh"] = f"{mesh.devices:,} device(s): {', '.join(axes)}"
    else:
        lines["Mesh"] = "none: pmap, whose batch grows with the attached devices"
    if figures.global_batch:
        length = f" of {figures.seq_len:,} tokens" if figures.seq_len else ""
        lines["Global batch"] = f"{figures.global_batch:,} sequences{length}"
    tokens = f", {output.count(figures.tokens)} tokens" if figures.tokens else ""
    lines["Run"] = f"{figures.steps:,} steps{tokens}"
    if pipeline := figures.pipeline:
        lines["Pipeline"] = (
            f"{pipeline.stages} stages x {pipeline.repeats} repeat(s), "
            f"{pipeline.microbatches} microbatches, bubble {pipeline.bubble:.1%}"
        )
    if schedule := figures.schedule:
        decay = (
            f"{schedule.kind.split('_')[2]} decay to {schedule.peak * schedule.min_ratio:g} "
            f"at step {schedule.decay_end:,.0f}"
        )
        lines["Learning rate"] = (
            f"{schedule.peak:g} after {schedule.warmup_steps:,.0f} steps of warm-up; "
            f"{'then flat' if schedule.kind == FLAT else decay}"
        )
    return lines


def _print_overview(spec: Spec, figures: Figures) -> None:
    print(f"{spec.path}\n{spec.summary}".strip() + "\n")
    order = {name: position for position, name in enumerate(ATTRIBUTES)}
    names = sorted(spec.settings, key=lambda name: order.get(name, len(order)))
    rows = [(name, str(spec.settings[name].value), spec.settings[name].origin) for name in names]
    output.print_table(("Attribute", "Value", "Set by"), rows)
    print()
    for label, text in _summary_lines(figures).items():
        print(f"{label:<14} {text}")
    if figures.schedule:
        print(f"\n{chart.draw(figures.schedule, figures.steps)}")


def _axes(axis: Any) -> str:
    return "+".join(axis) if isinstance(axis, tuple) else axis or "-"


def _weights(entry: Entry) -> list[Any]:
    with entry.inspected() as experiment:
        from paxml_exps.inspection.measure import weights

        return weights(experiment)


def _print_weights(weights: list[Any]) -> None:
    rows = [
        (w.name, str(list(w.shape)), w.dtype, f"{w.size:,}", ", ".join(map(_axes, w.sharding)))
        for w in weights
    ]
    rows.append(("Total", "", "", f"{sum(w.size for w in weights):,}", ""))
    output.print_table(("Weight", "Shape", "Type", "Parameters", "Sharding"), rows, right=(3,))


@click.command("show")
@click.argument("name")
@click.option("--fiddle", is_flag=True, help="Print the full task and dataset configs.")
@click.option("--model", is_flag=True, help="Print the weights, with shapes and sharding.")
@click.option("--plot", metavar="FILE", help="Save the schedule as an image (.png, .svg, .pdf).")
@options.sets
@options.modules
@options.as_json
def command(
    name: str,
    fiddle: bool,
    model: bool,
    plot: str | None,
    sets: tuple[str, ...],
    modules: tuple[str, ...],
    as_json: bool,
) -> None:
    """Show an experiment's attributes, who set each, and what follows from them."""
    entry = Catalog(modules).find(name, sets)
    examined = entry.examine()
    spec, figures = examined.spec, examined.require_figures()
    for change in entry.consequences():
        output.note(change)
    if spec.epochs:
        output.note(
            f"The run is {spec.epochs:g} epoch(s), whose steps depend on the data. The steps and "
            "tokens here are NUM_TRAIN_STEPS's."
        )
    if plot and figures.schedule is None:
        raise InputError(f"{spec.name} has a schedule of its own kind, which cannot be drawn.")
    if plot and figures.schedule:
        chart.save(figures.schedule, figures.steps, spec.name, plot)
    fields = entry.config_fields() if fiddle else {}
    weights = _weights(entry) if model else []
    if as_json:
        record = {"name": spec.name, "path": spec.path, "summary": spec.summary, **figures.flat()}
        record["attributes"] = spec.attributes
        record["set_by"] = {key: setting.origin for key, setting in spec.settings.items()}
        extras = {"config": fields, "weights": list(map(dataclasses.asdict, weights))}
        output.print_json(record | {key: value for key, value in extras.items() if value})
        return
    for path, value in fields.items():
        print(f"{path}: {value}")
    if model:
        _print_weights(weights)
    if not (fiddle or model):
        _print_overview(spec, figures)
    if examined.findings:
        output.note(f"`paxml-exps check` has {len(examined.findings)} finding(s) on it.")
