"""`paxml-exps compile`."""

import dataclasses

import click

from paxml_exps.catalog.spec import Spec
from paxml_exps.cli import compiling, options, output, targets
from paxml_exps.cli.lookup import Catalog
from paxml_exps.planning import advice
from paxml_exps.planning.compiled import Compiled
from paxml_exps.planning.hardware import Target


def _verdict(spec: Spec, target: Target, found: Compiled) -> str:
    sizes = f"{advice.gib(found.hbm_bytes)} a device, of {advice.gib(found.capacity_bytes)}"
    if found.fits:
        rest = "" if found.generated_code else " Its code was not generated, and is not counted."
        return f"It fits: it needs {sizes}.{rest}"
    return (
        f"Out of memory: it needs {sizes}. Its largest temporaries are "
        f"{', '.join(found.largest_temporaries)}.\n{advice.remedy(spec, target, found.hbm_bytes)}"
    )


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
    """Compile the train step for a TPU slice, without one. Exits 1 if it does not fit."""
    entry = Catalog(modules).find(name, sets)
    examined = targets.examine(entry)
    where = targets.chosen(target, slices, examined.figures)
    targets.require_match(examined, where)
    found, cached = compiling.compile_for(entry, where, memory_only=memory_only, fresh=no_cache)
    if cached:
        output.note("This result is from the cache. --no-cache compiles again.")
    if found.splits_axes:
        output.note(advice.split_axes_note(examined.spec, where))
    verdict = _verdict(examined.spec, where, found)
    if as_json:
        summary = {"hbm_bytes": found.hbm_bytes, "verdict": verdict, "cached": cached}
        output.print_json(targets.identity(entry, where) | summary | dataclasses.asdict(found))
    else:
        targets.print_heading(entry, where)
        targets.print_memory(found.hbm_parts, found.capacity_bytes)
        if found.fits:
            _print_collectives(found)
        print(verdict)
    if not found.fits:
        raise SystemExit(1)
