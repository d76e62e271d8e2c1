"""Compiling a run's programs for a TPU slice, without one."""

import dataclasses
from typing import Any

from paxml_exps import notes
from paxml_exps.api import targets
from paxml_exps.api.results import with_notes
from paxml_exps.catalog.spec import Spec
from paxml_exps.compiler import child
from paxml_exps.compiler.reports import Compiled, Program
from paxml_exps.lookup.entries import Entry
from paxml_exps.planning import advice
from paxml_exps.planning.compiler_flags import GENERATOR_FLAG
from paxml_exps.planning.hardware import Target


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compilation(Compiled, targets.OnTarget):
    verdict: str
    cached: bool

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"hbm_bytes": self.hbm_bytes}


def _remedy(spec: Spec, target: Target, found: Compiled) -> str:
    if found.too_large == Program.VALIDATION:
        return "Lower PERCORE_EVAL_BATCH_SIZE, or set LOSS_CHUNK_TOKENS or ATTENTION=flash."
    if found.too_large == Program.INIT:
        return (
            f"Keep {GENERATOR_FLAG} if you have turned it off, or shard the weights further. "
            f"{advice.search_hint(target)}"
        )
    return advice.remedy(spec, target, found.hbm_bytes)


def peaks(found: Compiled) -> dict[str, int]:
    sizes = (found.hbm_bytes, found.init_bytes, found.validation_bytes)
    return {program.value: size for program, size in zip(Program, sizes, strict=True) if size}


def _verdict(spec: Spec, target: Target, found: Compiled) -> str:
    needed = peaks(found)[found.too_large] if found.too_large else found.peak_bytes
    sizes = f"{advice.gib(needed)} a device, of {advice.gib(found.capacity_bytes)}"
    if found.fits:
        rest = "" if found.generated_code else " Its code was not generated, and is not counted."
        return f"It fits: it needs {sizes}.{rest}"
    return (
        f"Out of memory: it needs {sizes}, for {found.too_large}. Its largest temporaries are "
        f"{', '.join(found.largest_temporaries)}.\n{_remedy(spec, target, found)}"
    )


@with_notes
def compile_for(
    entry: Entry, target: str, slices: int | None, *, memory_only: bool, no_cache: bool
) -> Compilation:
    checked = targets.examine(entry := targets.spread(entry, target, slices))
    targets.require_match(checked, where := targets.chosen(target, slices, checked.figures))
    found, cached = child.compile_for(entry, where, memory_only=memory_only, fresh=no_cache)
    if cached:
        notes.note("This result is from the cache. --no-cache compiles again.")
    if found.splits_axes:
        notes.note(advice.split_axes_note(checked.spec, where))
    return Compilation(
        **targets.identity(entry, where),
        **{field.name: getattr(found, field.name) for field in dataclasses.fields(found)},
        verdict=_verdict(checked.spec, where, found),
        cached=cached,
    )
