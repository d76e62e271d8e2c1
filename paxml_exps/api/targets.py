"""An experiment against the TPU slice that it is planned or compiled for."""

import dataclasses
import math
from typing import TypedDict

from paxml_exps import notes
from paxml_exps.api.results import Result
from paxml_exps.catalog import checks
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.figures import Figures
from paxml_exps.errors import InputError
from paxml_exps.lookup.entries import Entry
from paxml_exps.lookup.fine_tuning import Accelerators
from paxml_exps.planning import advice, placement
from paxml_exps.planning.hardware import Target, parse_target
from paxml_exps.planning.workload import mesh_and_batch

MOST_SLICES = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnTarget(Result):
    name: str
    target: str
    slices: int
    topology: str
    devices: int

    @property
    def hardware(self) -> Target:
        return parse_target(self.target, self.slices)


def chosen(name: str, slices: int | None, figures: Figures | None) -> Target:
    if slices is not None and not 1 <= slices <= MOST_SLICES:
        raise InputError(f"The number of slices is from 1 to {MOST_SLICES}, not {slices}.")
    declared = math.prod(figures.mesh.dcn) if figures and figures.mesh else 1
    return parse_target(name, slices or declared)


def tuned_for(entry: Entry, name: str, slices: int | None) -> Entry:
    """Fits an import's defaults for fine-tuning to the slice."""
    if not entry.tuning:
        return entry
    target = chosen(name, slices, None)
    return entry.meant_for(Accelerators(target.devices_per_slice, target.slices))


def spread(entry: Entry, name: str, slices: int | None) -> Entry:
    """A config.json has no mesh, so it gets the slice's unless the user has given one."""
    entry = tuned_for(entry, name, slices)
    ici, dcn = "ICI_MESH_SHAPE", "DCN_MESH_SHAPE"
    if not entry.config or entry.overrides.get(ici) is not entry.imported.get(ici):
        return entry
    target = chosen(name, slices, None)
    mesh = {ici: {"data": target.devices_per_slice}}
    said = f"{entry.name} has no mesh, so it is sharded over the {target.devices_per_slice:,} "
    said += f"device(s) of a {target.name} on the data axis"
    if target.slices > 1 and dcn not in entry.overrides:
        mesh[dcn] = {"replica": target.slices}
        said += f", with a replica on each of the {target.slices} slices"
    notes.note(f"{said}. --set {ici}=... gives it another.")
    return dataclasses.replace(
        entry, overrides={**entry.overrides, **mesh}, imported={**entry.imported, **mesh}
    )


def examine(entry: Entry, *, needs_mesh: bool = True) -> CheckedExperiment:
    """Refuses an experiment that has errors, and notes what its code and overrides changed."""
    examined = entry.examine()
    checks.require_no_errors(examined.findings)
    if needs_mesh:
        mesh_and_batch(examined.spec, examined.require_figures())
    for note in (*examined.notes, *entry.consequences()):
        notes.note(note)
    return examined


def require_match(examined: CheckedExperiment, target: Target) -> None:
    mesh, batch = mesh_and_batch(examined.spec, examined.require_figures())
    if problem := placement.mismatch(mesh, batch, target):
        raise InputError(f"{problem}\n{advice.search_hint(target)}")


class Identity(TypedDict):
    """These are the fields of OnTarget, for a result that extends it."""

    name: str
    target: str
    slices: int
    topology: str
    devices: int


def identity(entry: Entry, target: Target) -> Identity:
    return {
        "name": entry.name,
        "target": target.name,
        "slices": target.slices,
        "topology": target.topology,
        "devices": target.devices,
    }
