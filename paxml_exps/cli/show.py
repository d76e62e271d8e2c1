"""`paxml-exps show`."""

import dataclasses
from typing import TYPE_CHECKING

import click

from paxml_exps.api.experiments import FoundExperiment
from paxml_exps.catalog.attributes import ATTRIBUTES, FLAT
from paxml_exps.catalog.corpora.supply import Supply
from paxml_exps.catalog.figures import Figures
from paxml_exps.catalog.overrides import Data
from paxml_exps.catalog.spec import Built, Spec
from paxml_exps.cli import buckets, chart, options, output
from paxml_exps.errors import InputError
from paxml_exps.lookup.entries import Catalog

if TYPE_CHECKING:
    from paxml_exps.inspection.measure import Weight


def _summary_lines(figures: Figures) -> dict[str, str]:
    lines = {"Parameters": f"{figures.params:,} ({output.count(figures.params)})"}
    if active := figures.active_params:
        lines["Active"] = f"{active:,} ({output.count(active)}) for each token"
    if trained := figures.trainable_params:
        lines["Trainable"] = f"{trained:,} ({output.count(trained)}), and the others are frozen"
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


def _built_lines(built: Built) -> dict[str, str]:
    lines = {"Optimizer": built.optimizer}
    if built.attributes:
        lines["Model"] = (
            "{NUM_LAYERS} layers of width {MODEL_DIMS:,}, {NUM_HEADS} heads, feed-forward "
            "{HIDDEN_DIMS:,}, vocabulary {VOCAB_SIZE:,}, in {FPROP_DTYPE}"
        ).format(**built.attributes) + (f"; with {built.unmodelled}" if built.unmodelled else "")
    return lines


def _print_overview(spec: Spec, figures: Figures, corpora: list[Supply]) -> None:
    print(f"{spec.path}\n{spec.summary}".strip() + "\n")
    order = {name: position for position, name in enumerate(ATTRIBUTES)}
    names = sorted(spec.settings, key=lambda name: order.get(name, len(order)))
    instead = {name: f", over {was.value} of {was.origin}" for name, was in spec.stated.items()}
    rows = [
        (n, str(spec.settings[n].value), spec.settings[n].origin + instead.get(n, ""))
        for n in names
    ]
    output.print_table(("Attribute", "Value", "Set by"), rows)
    print()
    lines = (_built_lines(spec.built) if spec.built else {}) | _summary_lines(figures)
    for label, text in lines.items():
        print(f"{label:<14} {text}")
    if corpora:
        print()
        supplied = [
            (c.name, f"{c.share:.1%}", output.count(c.tokens), f"{c.epochs:,.3g}") for c in corpora
        ]
        output.print_table(("Corpus", "Share", "Tokens", "Epochs"), supplied, right=(1, 2, 3))
    if figures.schedule:
        print(f"\n{chart.draw(figures.schedule, figures.steps)}")


def _axes(axis: str | tuple[str, ...] | None) -> str:
    return "+".join(axis) if isinstance(axis, tuple) else axis or "-"


def _print_weights(weights: "list[Weight]") -> None:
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
@click.option(
    "--plot",
    metavar="FILE",
    callback=buckets.only_on_disk,
    help="Save the schedule as an image (.png, .svg, .pdf).",
)
@options.data
@options.budget
@options.sets
@options.modules
@options.as_json
def command(
    name: str,
    fiddle: bool,
    model: bool,
    plot: str | None,
    data: Data | None,
    sets: tuple[str, ...],
    modules: tuple[str, ...],
    as_json: bool,
) -> None:
    """Show an experiment's attributes, who set each, and what follows from them."""
    one = FoundExperiment(Catalog(modules).find(name).with_options(sets, data))
    spec, figures = one.spec, one.figures
    for note in one.notes:
        output.note(note)
    if plot and figures.schedule is None:
        raise InputError(f"{spec.name} has a schedule of its own kind, which cannot be drawn.")
    if plot and figures.schedule:
        chart.save(figures.schedule, figures.steps, spec.name, plot)
    fields = one.config() if fiddle else {}
    weights = one.weights() if model else []
    if as_json:
        extras: dict[str, object] = {
            "config": fields,
            "weights": list(map(dataclasses.asdict, weights)),
        }
        output.print_json(one.to_json() | {key: value for key, value in extras.items() if value})
        return
    for path, value in fields.items():
        print(f"{path}: {value}")
    if model:
        _print_weights(weights)
    if not (fiddle or model):
        _print_overview(spec, figures, one.corpora)
    if one.checked.findings:
        output.note(f"`paxml-exps check` has {len(one.checked.findings)} finding(s) on it.")
