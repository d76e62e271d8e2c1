"""What to change when an experiment does not fit, and the findings of `check --target`."""

import math
from collections.abc import Iterator, Mapping

from paxml_exps.catalog import checks, figures
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.mesh import mesh_attribute
from paxml_exps.catalog.overrides import as_flags
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import Finding, error, warning
from paxml_exps.errors import InputError
from paxml_exps.planning import placement
from paxml_exps.planning.estimate import Estimate, estimate
from paxml_exps.planning.hardware import GIB, Target
from paxml_exps.planning.search import LOSS_CHUNK
from paxml_exps.planning.workload import mesh_and_batch, workload_of

# The attributes that a finding names when a device's memory is short, and when a host's is.
DEVICE_MEMORY, HOST_MEMORY = "PERCORE_BATCH_SIZE", "OFFLOAD_ACTIVATIONS"
_WORTH_SAYING = 0.03  # of the memory


def gib(size: float) -> str:
    return f"{size / GIB:,.2f} GiB" if size >= GIB / 10 else f"{size / 2**20:.1f} MiB"


def search_hint(target: Target) -> str:
    return f"`paxml-exps plan` with {target.flags} --search ranks the layouts of this slice."


def split_axes_note(spec: Spec, target: Target) -> str:
    said = (
        f"The mesh's axes are not products of whole axes of the slice ({target.topology}), so "
        "some share its links. "
    )
    if spec.has(Trait.PROTECTED):
        return said + "Pax's own builder refuses that; a run lays it out as `compile` does."
    return said + "Plain paxml.main refuses that; `paxml-exps run` lays it out as `compile` does."


def _savings(spec: Spec) -> Iterator[dict[str, object]]:
    """Changes that leave the numbers as they are, the cheapest in time first."""
    a = spec.values
    yield {"ATTENTION": "flash"}
    yield {"LOSS_CHUNK_TOKENS": LOSS_CHUNK}
    yield {"CHECKPOINT_POLICY": "SAVE_NOTHING"}
    passes, each = getattr(a, "GRADIENT_ACCUMULATION_STEPS", 1), a.PERCORE_BATCH_SIZE
    for factor in range(2, int(each) + 1):
        if each % factor == 0:
            smaller = int(each // factor)
            yield {"GRADIENT_ACCUMULATION_STEPS": passes * factor, "PERCORE_BATCH_SIZE": smaller}


def remedy(spec: Spec, target: Target, needed: int) -> str:
    """What to change in an experiment that needs `needed` bytes a device, which is too many."""

    def size(changes: Mapping[str, object]) -> float:
        changed = spec.overridden(changes)
        if not changes.keys() <= vars(spec.values).keys():
            return math.inf
        if changes and checks.errors_in(checks.check(changed)):
            return math.inf
        return estimate(workload_of(changed, figures.derive(changed)), target).hbm_bytes

    if spec.has(Trait.MLP):
        return "Lower PERCORE_BATCH_SIZE, or shard the weights further."
    if spec.has(Trait.CUSTOM):
        return f"Lower PERCORE_BATCH_SIZE, or shard the weights further. {search_hint(target)}"
    chosen: dict[str, object] = {}
    least = size(chosen)
    scale = max(1, needed / least)  # where the compiler found more than the formulas do
    for change in _savings(spec):
        if (after := size(chosen | change)) < least * (1 - _WORTH_SAYING):
            chosen, least = chosen | change, after
            if least * scale <= target.chip.usable_bytes:
                return (
                    f"With {as_flags(chosen)} it needs about {gib(least)}, at the same global "
                    f"batch. {search_hint(target)}"
                )
    return f"It needs a mesh that shards it further, or a larger slice. {search_hint(target)}"


def remedy_for(spec: Spec, found: Estimate) -> str:
    """What to change in an experiment that does not fit by its estimate."""
    if found.host_share > 1:
        return (
            "Take some names out of OFFLOAD_ACTIVATIONS, or lower PERCORE_BATCH_SIZE. "
            + search_hint(found.target)
        )
    return remedy(spec, found.target, found.hbm_bytes)


def verdict(found: Estimate) -> str:
    capacity = found.target.chip.usable_bytes
    if found.host_share > 1:
        return (
            f"It does not fit: each device offloads about {gib(found.offloaded_bytes)}, which "
            f"takes {found.host_share:.0%} of a host's memory on {found.target}."
        )
    sizes = f"about {gib(found.hbm_bytes)} a device, of {gib(capacity)} on {found.target}"
    if found.is_close:
        likely = "probably fits" if found.fits else "probably does not fit"
        return f"It {likely}: it needs {sizes}. That is close, so ask `paxml-exps compile`."
    return f"It {'fits' if found.fits else 'does not fit'}: it needs {sizes}."


def findings(examined: CheckedExperiment, target: Target) -> Iterator[Finding]:
    """An error if it does not fit by the estimate, and a warning if it only just does."""
    spec, known = examined.spec, examined.figures
    if known is None:
        return
    name = mesh_attribute(spec.values)
    try:
        mesh, batch = mesh_and_batch(spec, known)
        if problem := placement.mismatch(mesh, batch, target):
            yield error(name, f"{name}: {problem} {search_hint(target)}")
            return
        if placement.place(mesh.ici, target).splits_axes:
            yield warning(
                name, f"{name} is {mesh.written(mesh.ici)}. {split_axes_note(spec, target)}"
            )
        found = estimate(workload_of(spec, known), target)
    except InputError as reason:
        yield warning(None, f"Its memory was not checked. {reason}")
        return
    if found.is_close or not found.fits:
        said = verdict(found)
        said += "" if found.fits else f" {remedy_for(spec, found)}"
        cause = HOST_MEMORY if found.host_share > 1 else DEVICE_MEMORY
        yield (warning if found.fits else error)(cause, said)
