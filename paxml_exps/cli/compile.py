"""`paxml-exps compile`."""

import collections

import click

from paxml_exps.api import compiling
from paxml_exps.api.planning import amount
from paxml_exps.catalog.overrides import Data
from paxml_exps.cli import options, output, targets
from paxml_exps.compiler.reports import Basis, Compiled
from paxml_exps.lookup.entries import Catalog
from paxml_exps.planning import advice

_SLOWEST = 12  # of the operations, which are printed
_BASES = {
    Basis.COMPILER: "Basis: the TPU compiler.",
    Basis.PARTITIONER: "Basis: the partitioner. Memory is estimated from the buffers' lifetimes.",
}


def _print_peaks(found: Compiled) -> None:
    rows = [(name, advice.gib(size)) for name, size in compiling.peaks(found).items()]
    output.print_table(("Peak of", "HBM a device"), rows, right=(1,))
    print()


def _print_collectives(found: Compiled) -> None:
    rows = [(each.kind, f"{each.calls:,}", advice.gib(each.bytes)) for each in found.collectives]
    if rows:
        output.print_table(("Collective", "Calls a step", "Results a device"), rows, right=(1, 2))
        print()


def _print_work(found: Compiled) -> None:
    parts = " and ".join(f"{amount(n / 1e12)} in {part}" for part, n in found.flop_parts.items())
    print(f"TFLOP that a device executes in a step: {parts}.")
    for each, count in collections.Counter(found.rematerializations).items():
        print(
            f"Involuntary rematerialization in {each.layer} ({each.phase}): every device gathers "
            f"the whole of {count} array(s), of which it has {each.shape}."
        )
    print()


def _print_profile(found: compiling.Compilation) -> None:
    assert found.step_parts and found.step_seconds
    step = found.step_seconds
    parts = {**found.step_parts, "total": step}
    rows = [(name, f"{amount(time)} s", f"{time / step:.0%}") for name, time in parts.items()]
    output.print_table(("A step", "", ""), rows, right=(1, 2))
    print()
    slowest = [
        (
            each.layer,
            each.phase,
            " ".join(filter(None, (each.kind, each.shape, "+".join(each.axes)))),
            f"{each.calls:,}",
            f"{each.seconds / step:.1%}",
        )
        for each in found.operations[:_SLOWEST]
    ]
    output.print_table(("Slowest in", "Pass", "Operation", "Calls", "Step"), slowest, right=(3, 4))
    source = "the compiler's cycles" if found.generated_code else "the chip's rates"
    print(f"\nThese times are estimates from {source}. Nothing was timed on a TPU.")
    print(*found.advice or (), "", sep="\n")


@click.command("compile")
@click.argument("name")
@targets.options(required=True)
@click.option(
    "--memory-only", is_flag=True, help="With libtpu, stop before the slow generation of code."
)
@click.option("--profile", is_flag=True, help="Also estimate where the time of a step goes.")
@click.option("--no-cache", is_flag=True, help="Compile even if the result is known.")
@options.data
@options.budget
@options.sets
@options.modules
@options.as_json
def command(
    name: str,
    target: str,
    slices: int | None,
    memory_only: bool,
    profile: bool,
    no_cache: bool,
    data: Data | None,
    sets: tuple[str, ...],
    modules: tuple[str, ...],
    as_json: bool,
) -> None:
    """Compile a run's programs for a TPU slice, without one. Exits 1 if one does not fit.

    With libtpu it asks the TPU's compiler. Otherwise it partitions the same programs with JAX.
    """
    entry = Catalog(modules).find(name).with_options(sets, data)
    found = compiling.compile_for(
        entry, target, slices, memory_only=memory_only, no_cache=no_cache, profile=profile
    )
    if as_json:
        output.print_json(found.to_json())
    else:
        targets.print_heading(found)
        targets.print_memory(found.hbm_parts, found.capacity_bytes)
        _print_peaks(found)
        _print_collectives(found)
        _print_work(found)
        if profile:
            _print_profile(found)
        print(_BASES[Basis(found.basis)], found.verdict, *found.kernel_refusals, sep="\n")
    if not found.fits or found.kernel_refusals:
        raise SystemExit(1)
