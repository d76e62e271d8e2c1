"""`paxml-exps plan`."""

import click

from paxml_exps.api import planning, searching
from paxml_exps.api.planning import amount, bill
from paxml_exps.catalog.attributes import FLAT
from paxml_exps.catalog.overrides import Data
from paxml_exps.cli import options, output, targets
from paxml_exps.errors import ExpsError
from paxml_exps.lookup.entries import Catalog, Entry
from paxml_exps.planning import advice
from paxml_exps.planning.search import SHORTLIST, in_order

_LABELS = {"recompute": "recomputation", "ici": "ICI", "dcn": "DCN", "host": "offloading"}
_SHOWN = 10


def _ranges(found: planning.Plan | searching.Search) -> str:
    said = "Expect a step of {:.3g} to {:.3g} s".format(*found.step_seconds_range)
    if found.cost_range:
        said += ", and a cost of {:,.2f} to {:,.2f} for all steps".format(*found.cost_range)
    if not (found.budget and found.budget.tokens):
        return f"{said}."
    least, most = found.days_range
    unit, factor = ("days", 1) if most >= 2 else ("hours", 24)
    time = f"{amount(least * factor)} to {amount(most * factor)} {unit}"
    return f"{said}.\nThe budget of {output.count(found.budget.tokens)} tokens takes {time}."


def _print_plan(found: planning.Plan) -> None:
    targets.print_heading(found)
    targets.print_memory(found.hbm_parts, found.capacity_bytes)
    if found.offloaded_bytes:
        print(f"Each device also keeps {advice.gib(found.offloaded_bytes)} on its host.\n")
    parts = {**found.step_parts, "total": found.step_seconds}
    rows = [
        (_LABELS.get(name, name), f"{seconds:.3g} s", f"{seconds / found.step_seconds:.0%}")
        for name, seconds in parts.items()
    ]
    output.print_table(("Step, estimated", "", ""), rows, right=(1, 2))
    print(
        f"\nMFU {found.mfu:.1%} ({found.mfu_palm:.1%} as PaLM counts attention), "
        f"{output.count(round(found.tokens_per_second))} tokens/s.\n"
        f"Its {found.steps:,} steps take {amount(found.days)} days and "
        f"{bill(found.chip_hours, found.cost)}."
    )
    if (schedule := found.schedule) and schedule.kind != FLAT and schedule.decay_end < found.steps:
        share = schedule.decay_end / found.steps
        part = bill(share * found.chip_hours, found.cost and share * found.cost)
        print(
            f"The {schedule.decay_end:,.0f} to the end of its decay take "
            f"{amount(share * found.days)} days and {part}."
        )
    print(f"{_ranges(found)}\n{found.basis}\n\n{found.verdict}")


def _row(each: searching.RankedLayout) -> list[str]:
    layout, pipeline = each.estimate.work.layout, each.estimate.work.layout.pipeline
    ici, dcn = (output.mesh(layout.mesh.written(shape)) for shape in (each.ici_mesh, each.dcn_mesh))
    said = "failed" if each.compiler_error else ""
    if found := each.report:
        said = advice.gib(found.peak_bytes) + ("" if found.fits else ", out of memory")
    return [
        f"{ici} * {dcn} DCN" if each.estimate.target.slices > 1 else ici,
        f"{pipeline.microbatches} x {pipeline.repeats} repeat(s)" if pipeline else "-",
        str(layout.passes),
        layout.remat,
        ",".join(in_order(layout.offloaded)) or "-",
        "flash" if layout.flash else "plain",
        output.count(layout.loss_chunk),
        advice.gib(each.hbm_bytes),
        f"{each.step_seconds:.3g} s",
        f"{each.mfu:.1%}",
        said,
    ]


def _print_search(found: searching.Search, verify: int) -> None:
    targets.print_heading(found)
    header = ["Mesh", "Microbatches", "Passes", "Remat", "Offload", "Attention", "Loss chunk"]
    header += ["HBM", "Step", "MFU", "Compiler" if verify else ""]
    rows = map(_row, found.candidates[: max(_SHOWN, verify)])
    output.print_table(header, rows, right=(2, 6, 7, 8, 9))
    print(f"\nThe first takes {amount(found.days)} days and {bill(found.chip_hours, found.cost)}.")
    print(f"{_ranges(found)}\n{found.basis}")
    if found.subclass:
        print(f"\nThe best, as --emit prints it:\n\n{found.subclass}")


def search_and_print(
    entry: Entry,
    target: str,
    slices: int | None,
    *,
    verify: int,
    emit: bool,
    as_json: bool,
    price: float | None = None,
) -> None:
    found = searching.search(entry, target, slices, verify, price)
    if as_json:
        output.print_json(found.to_json())
    elif not emit:
        _print_search(found, verify)
    elif found.subclass:
        print(found.subclass)
    if found.problem:
        raise ExpsError(found.problem)


@click.command("plan")
@click.argument("name")
@targets.options(required=True)
@targets.price
@click.option("--search", is_flag=True, help="Rank other layouts, at the same global batch.")
@click.option(
    "--verify",
    type=click.IntRange(1, SHORTLIST),
    metavar="K",
    help="Search, and compile the best K.",
)
@click.option("--emit", is_flag=True, help="Search, and print only the winner, as a subclass.")
@options.data
@options.budget
@options.sets
@options.modules
@options.as_json
def command(
    name: str,
    target: str,
    slices: int | None,
    price: float | None,
    search: bool,
    verify: int | None,
    emit: bool,
    data: Data | None,
    sets: tuple[str, ...],
    modules: tuple[str, ...],
    as_json: bool,
) -> None:
    """Estimate memory, speed and cost on a TPU slice, at once. A search exits 1 if nothing fits."""
    entry = Catalog(modules).find(name).with_options(sets, data)
    if search or verify or emit:
        search_and_print(
            entry, target, slices, verify=verify or 0, emit=emit, as_json=as_json, price=price
        )
    elif as_json:
        output.print_json(planning.plan(entry, target, slices, price).to_json())
    else:
        _print_plan(planning.plan(entry, target, slices, price))
