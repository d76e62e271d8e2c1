"""`paxml-exps plan`."""

import click

from paxml_exps.catalog.attributes import FLAT
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.schedule import Schedule
from paxml_exps.catalog.spec import Trait
from paxml_exps.cli import options, output, searching, targets
from paxml_exps.lookup.entries import Catalog, Entry
from paxml_exps.planning import advice
from paxml_exps.planning.estimate import Estimate, basis_of, estimate
from paxml_exps.planning.hardware import Target
from paxml_exps.planning.search import SHORTLIST
from paxml_exps.planning.workload import workload_of

_LABELS = {"recompute": "recomputation", "ici": "ICI", "dcn": "DCN"}


def _amount(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _print_time(found: Estimate, schedule: Schedule | None) -> None:
    parts = {**found.step_parts, "total": found.step_seconds}
    rows = [
        (_LABELS.get(name, name), f"{seconds:.3g} s", f"{seconds / found.step_seconds:.0%}")
        for name, seconds in parts.items()
    ]
    output.print_table(("Step, estimated", "", ""), rows, right=(1, 2))
    print(
        f"\nMFU {found.mfu:.1%} ({found.mfu_palm:.1%} as PaLM counts attention), "
        f"{output.count(round(found.tokens_per_second))} tokens/s.\n"
        f"Its {found.work.steps:,} steps take {_amount(found.days)} days and "
        f"{_amount(found.chip_hours)} chip-hours."
    )
    if schedule and schedule.kind != FLAT and schedule.decay_end < found.work.steps:
        share = schedule.decay_end / found.work.steps
        days, hours = _amount(share * found.days), _amount(share * found.chip_hours)
        print(
            f"The {schedule.decay_end:,.0f} to the end of its decay take "
            f"{days} days and {hours} chip-hours."
        )
    print(f"{basis_of(found.work)}\n")


def _plan(entry: Entry, examined: CheckedExperiment, target: Target, as_json: bool) -> None:
    targets.require_match(examined, target)
    spec, capacity = examined.spec, target.chip.usable_bytes
    found = estimate(workload_of(spec, examined.figures), target)
    if found.splits_axes:
        output.note(advice.split_axes_note(spec, target))
    verdict = advice.verdict(found)
    if not found.fits:
        verdict += f"\n{advice.remedy(spec, target, found.hbm_bytes)}"
    if as_json:
        more = {"capacity_bytes": capacity, "verdict": verdict, "basis": basis_of(found.work)}
        output.print_json(targets.identity(entry, target) | found.flat() | more)
        return
    targets.print_heading(entry, target)
    targets.print_memory(found.hbm_parts, capacity)
    _print_time(found, examined.require_figures().schedule)
    print(verdict)


@click.command("plan")
@click.argument("name")
@targets.options(required=True)
@click.option("--search", is_flag=True, help="Rank other layouts, at the same global batch.")
@click.option(
    "--verify",
    type=click.IntRange(1, SHORTLIST),
    metavar="K",
    help="Search, and compile the best K.",
)
@click.option("--emit", is_flag=True, help="Search, and print only the winner, as a subclass.")
@options.sets
@options.modules
@options.as_json
def command(
    name: str,
    target: str,
    slices: int | None,
    search: bool,
    verify: int | None,
    emit: bool,
    sets: tuple[str, ...],
    modules: tuple[str, ...],
    as_json: bool,
) -> None:
    """Estimate memory, speed and cost on a TPU slice, at once. A search exits 1 if nothing fits."""
    entry = Catalog(modules).find(name, sets)
    examined = targets.examine(entry)
    if examined.spec.has(Trait.CUSTOM):
        output.note(
            f"{name} has code of its own. This is for the shape and the optimizer that it builds, "
            "and only `compile` sees what else it does to memory."
        )
    get = examined.spec.attributes.get
    if not get("ALLOW_TF32", True) and get("FPROP_DTYPE") == "float32":
        output.note("The estimates leave out ALLOW_TF32=False, which makes products much slower.")
    if get("USE_FP8"):
        output.note("The estimates leave out USE_FP8, and count its products as bfloat16 ones.")
    if search or verify or emit:
        where = targets.chosen(target, slices, None)  # the declared slices are up for change too
        searching.run(entry, examined, where, verify=verify or 0, emit=emit, as_json=as_json)
    else:
        _plan(entry, examined, targets.chosen(target, slices, examined.figures), as_json)
