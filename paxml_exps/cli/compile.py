"""`paxml-exps compile`."""

import dataclasses

import click

from paxml_exps.catalog.spec import Spec
from paxml_exps.cli import options, output, targets
from paxml_exps.compiler import child
from paxml_exps.compiler.reports import Compiled, Program
from paxml_exps.lookup.entries import Catalog
from paxml_exps.planning import advice
from paxml_exps.planning.compiler_flags import GENERATOR_FLAG
from paxml_exps.planning.hardware import Target


def _remedy(spec: Spec, target: Target, found: Compiled) -> str:
    if found.too_large == Program.VALIDATION:
        return "Lower PERCORE_EVAL_BATCH_SIZE, or set LOSS_CHUNK_TOKENS or ATTENTION=flash."
    if found.too_large == Program.INIT:
        return (
            f"Keep {GENERATOR_FLAG} if you have turned it off, or shard the weights further. "
            f"{advice.search_hint(target)}"
        )
    return advice.remedy(spec, target, found.hbm_bytes)


def _peaks(found: Compiled) -> dict[str, int]:
    sizes = (found.hbm_bytes, found.init_bytes, found.validation_bytes)
    return {program.value: size for program, size in zip(Program, sizes, strict=True) if size}


def _verdict(spec: Spec, target: Target, found: Compiled) -> str:
    needed = _peaks(found)[found.too_large] if found.too_large else found.peak_bytes
    sizes = f"{advice.gib(needed)} a device, of {advice.gib(found.capacity_bytes)}"
    if found.fits:
        rest = "" if found.generated_code else " Its code was not generated, and is not counted."
        return f"It fits: it needs {sizes}.{rest}"
    return (
        f"Out of memory: it needs {sizes}, for {found.too_large}. Its largest temporaries are "
        f"{', '.join(found.largest_temporaries)}.\n{_remedy(spec, target, found)}"
    )


def _print_peaks(found: Compiled) -> None:
    rows = [(name, advice.gib(size)) for name, size in _peaks(found).items()]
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
    examined = targets.examine(entry)
    where = targets.chosen(target, slices, examined.figures)
    targets.require_match(examined, where)
    found, cached = child.compile_for(entry, where, memory_only=memory_only, fresh=no_cache)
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
        _print_peaks(found)
        if found.fits:
            _print_collectives(found)
        print(verdict)
    if not found.fits:
        raise SystemExit(1)
