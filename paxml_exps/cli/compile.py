"""`paxml-exps compile`."""

import click

from paxml_exps.api import compiling
from paxml_exps.cli import options, output, targets
from paxml_exps.compiler.reports import Compiled
from paxml_exps.lookup.entries import Catalog
from paxml_exps.planning import advice


def _print_peaks(found: Compiled) -> None:
    rows = [(name, advice.gib(size)) for name, size in compiling.peaks(found).items()]
    output.print_table(("Peak of", "HBM a device"), rows, right=(1,))
    print()


def _print_collectives(found: Compiled) -> None:
    rows = [(each.kind, f"{each.calls:,}", advice.gib(each.bytes)) for each in found.collectives]
    if rows:
        output.print_table(("Collective", "Calls a step", "Results a device"), rows, right=(1, 2))
        print()


@click.command("compile")
@click.argument("name")
@targets.options(required=True)
@click.option(
    "--memory-only", is_flag=True, help="Stop before generating code, which takes most of the time."
)
@click.option("--no-cache", is_flag=True, help="Compile even if the result is known.")
@options.sets
@options.modules
@options.as_json
def command(
    name: str,
    target: str,
    slices: int | None,
    memory_only: bool,
    no_cache: bool,
    sets: tuple[str, ...],
    modules: tuple[str, ...],
    as_json: bool,
) -> None:
    """Compile a run's programs for a TPU slice, without one. Exits 1 if one does not fit."""
    entry = Catalog(modules).find(name, sets)
    found = compiling.compile_for(entry, target, slices, memory_only=memory_only, no_cache=no_cache)
    if as_json:
        output.print_json(found.to_json())
    else:
        targets.print_heading(found)
        targets.print_memory(found.hbm_parts, found.capacity_bytes)
        _print_peaks(found)
        if found.fits:
            _print_collectives(found)
        print(found.verdict)
    if not found.fits:
        raise SystemExit(1)
