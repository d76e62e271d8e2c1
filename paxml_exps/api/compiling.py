"""Compiling a run's programs for a TPU slice, without one."""

import dataclasses

from paxml_exps import notes
from paxml_exps.api import targets
from paxml_exps.api.results import with_notes
from paxml_exps.catalog.figures import Figures
from paxml_exps.catalog.spec import Spec
from paxml_exps.compiler import bottlenecks, child
from paxml_exps.compiler.reports import Basis, Compiled, Part, Program
from paxml_exps.errors import InputError
from paxml_exps.lookup.entries import Entry
from paxml_exps.planning import advice
from paxml_exps.planning.compiler_flags import GENERATOR_FLAG, options_for
from paxml_exps.planning.hardware import Target


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compilation(Compiled, targets.OnTarget):
    """Without a profile, `operations` is empty and the fields below `cached` are None."""

    verdict: str
    cached: bool
    step_seconds: float | None = None
    step_parts: dict[str, float] | None = None
    advice: list[str] | None = None

    def to_json(self) -> dict[str, object]:
        derived = {"hbm_bytes": self.hbm_bytes, "flops": self.flops, "is_close": self.is_close}
        return super().to_json() | derived


def _remedy(spec: Spec, target: Target, found: Compiled) -> str:
    if found.too_large == Program.VALIDATION:
        return "Lower PERCORE_EVAL_BATCH_SIZE, or set LOSS_CHUNK_TOKENS or ATTENTION=flash."
    if found.too_large == Program.INIT:
        return (
            f"Keep {GENERATOR_FLAG} if you have turned it off, or shard the weights further. "
            f"{advice.search_hint(target)}"
        )
    try:
        return advice.remedy(spec, target, found.hbm_bytes)
    except InputError:  # the formulas do not cover it
        return "Lower PERCORE_BATCH_SIZE, or shard the weights further."


def peaks(found: Compiled) -> dict[str, int]:
    sizes = (found.hbm_bytes, found.init_bytes, found.validation_bytes)
    return {program.value: size for program, size in zip(Program, sizes, strict=True) if size}


def verdict(spec: Spec, target: Target, found: Compiled) -> str:
    is_estimate = found.basis == Basis.PARTITIONER
    needed = peaks(found)[found.too_large] if found.too_large else found.peak_bytes
    sizes = f"{'about ' * is_estimate}{advice.gib(needed)} a device"
    sizes += f", of {advice.gib(found.capacity_bytes)}"
    if not found.fits:
        said = (
            f"{'Probably out' if found.is_close else 'Out'} of memory: it needs {sizes}, for "
            f"{found.too_large}. Its largest temporaries are "
            f"{', '.join(found.largest_temporaries)}.\n{_remedy(spec, target, found)}"
        )
    else:
        said = f"It {'probably ' * found.is_close}fits: it needs {sizes}."
        if not (found.generated_code or is_estimate):
            said += " Its code was not generated, and is not counted."
    if found.is_close and "libtpu" not in found.versions:
        said += f"\nThat is close. The TPU's compiler can settle it: {child.install_command()}"
    return said


def _profiled(found: Compilation, figures: Figures) -> Compilation:
    parts = {
        part.value: seconds
        for part in Part
        if (seconds := sum(each.seconds for each in found.operations if each.part == part))
    }
    advised = bottlenecks.advice(found, figures.pipeline.bubble if figures.pipeline else 0)
    return dataclasses.replace(
        found, step_seconds=sum(parts.values()), step_parts=parts, advice=advised
    )


@with_notes
def compile_for(
    entry: Entry,
    target: str,
    slices: int | None,
    *,
    memory_only: bool,
    no_cache: bool,
    profile: bool = False,
) -> Compilation:
    checked = targets.examine(entry := targets.spread(entry, target, slices), needs_mesh=False)
    figures = checked.require_figures()
    where = targets.chosen(target, slices, figures)
    if figures.mesh:
        targets.require_match(checked, where)
    found, cached = child.compile_for(entry, where, memory_only=memory_only, fresh=no_cache)
    if cached:
        notes.note("This result is from the cache. --no-cache compiles again.")
    if found.splits_axes:
        notes.note(advice.split_axes_note(checked.spec, where))
    if found.basis == Basis.COMPILER:
        for name in sorted(options_for(where, checked.spec).keys() - found.flags.keys()):
            notes.note(f"The compiler refuses the option {name}, so it is left out.")
    said = verdict(checked.spec, where, found)
    for each in advice.findings(checked, where):  # only the formulas count a host's memory
        if each.attribute == advice.HOST_MEMORY and found.fits:
            found = dataclasses.replace(found, fits=False, too_large=Program.TRAIN.value)
            said = each.message
    fields = {field.name: getattr(found, field.name) for field in dataclasses.fields(found)}
    result = Compilation(**targets.identity(entry, where), **fields, verdict=said, cached=cached)
    return _profiled(result, figures) if profile else dataclasses.replace(result, operations=[])
