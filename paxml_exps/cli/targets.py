"""The options that name a TPU slice, and printing what was found for one."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import click

from paxml_exps.catalog import checks
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.figures import Figures
from paxml_exps.cli import output
from paxml_exps.errors import InputError
from paxml_exps.lookup.entries import Entry
from paxml_exps.planning import advice, placement
from paxml_exps.planning.hardware import Target, parse_target
from paxml_exps.planning.workload import mesh_and_batch


def options(*, required: bool) -> Callable[[Any], Any]:
    target = click.option(
        "--target",
        required=required,
        metavar="SLICE",
        help="A slice of v4, v5e, v5p, v6e or tpu7x, such as v5p-128.",
    )
    slices = click.option(
        "--slices",
        type=click.IntRange(1, 1024),
        metavar="N",
        help="How many of them. By default, as many as DCN_MESH_SHAPE has.",
    )
    return lambda command: target(slices(command))


def chosen(name: str, slices: int | None, figures: Figures | None) -> Target:
    declared = math.prod(figures.mesh.dcn) if figures and figures.mesh else 1
    return parse_target(name, slices or declared)


def examine(entry: Entry) -> CheckedExperiment:
    """An experiment that has a mesh and no errors. Says what code and overrides changed."""
    examined = entry.examine()
    checks.require_no_errors(examined.findings)
    mesh_and_batch(examined.spec, examined.require_figures())
    for note in (*examined.notes, *entry.consequences()):
        output.note(note)
    return examined


def require_match(examined: CheckedExperiment, target: Target) -> None:
    mesh, batch = mesh_and_batch(examined.spec, examined.require_figures())
    if problem := placement.mismatch(mesh, batch, target):
        raise InputError(f"{problem}\n{advice.search_hint(target)}")


def identity(entry: Entry, target: Target) -> dict[str, Any]:
    """The first keys of `--json` output."""
    return {
        "name": entry.base.name,
        "target": target.name,
        "slices": target.slices,
        "topology": target.topology,
        "devices": target.devices,
    }


def print_heading(entry: Entry, target: Target) -> None:
    each = " each" if target.slices > 1 else ""
    chips = f"{target.chips:,} chip(s), {target.topology}{each}"
    print(f"{entry.base.name} on {target} ({chips})\n")


def print_memory(parts: Mapping[str, int], capacity: int) -> None:
    sizes = {**parts, "total": sum(parts.values())}
    rows = [(name, advice.gib(n), f"{n / capacity:.0%}") for name, n in sizes.items()]
    output.print_table(("HBM a device", "", f"of {advice.gib(capacity)}"), rows, right=(1, 2))
    print()
