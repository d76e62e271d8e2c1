"""`paxml-exps list`."""

import click

from paxml_exps.api.experiments import FoundExperiment, experiments
from paxml_exps.catalog import names
from paxml_exps.cli import options, output
from paxml_exps.errors import InputError

_KEYS = ("params", "devices", "global_batch", "seq_len", "ici_mesh", "dcn_mesh", "mesh_axes")


def _record(one: FoundExperiment) -> dict[str, object]:
    spec, figures = one.spec, one.figures.flat() if one.checked.figures else {}
    if not figures:
        output.note(f"{spec.name} cannot be built. See `paxml-exps check {spec.name}`.")
    identity = {"name": spec.name, "path": spec.path, "summary": spec.summary}
    return identity | {key: figures.get(key) for key in _KEYS}


def _row(one: FoundExperiment) -> list[str]:
    if not one.checked.figures:
        return [one.name, *"-" * 5]
    ici, dcn = (output.mesh(sizes or ()) for sizes in (one.ici_mesh, one.dcn_mesh))
    mesh = f"{ici} * {dcn} DCN" if set(one.dcn_mesh or ()) - {1} else ici
    if (axes := one.mesh_axes or {}).keys() & {"expert", "sequence"}:
        mesh = output.mesh({axis: size for axis, size in axes.items() if size > 1})
    numbers = map(output.count, (one.params, one.devices, one.global_batch, one.seq_len))
    return [one.name, *numbers, mesh or ("pmap" if one.params else "-")]


@click.command("list")
@click.argument("pattern", default="*")
@options.modules
@options.as_json
def command(pattern: str, modules: tuple[str, ...], as_json: bool) -> None:
    """List experiments with their parameters, devices, batch and mesh.

    PATTERN is part of a name, or a glob.
    """
    found = experiments(pattern, modules=modules)
    records = [_record(one) for one in found]
    if as_json:
        output.print_json(records)
    elif records:
        header = ("Experiment", "Params", "Devices", "Batch", "Sequence", "Mesh")
        output.print_table(header, map(_row, found), right=(1, 2, 3, 4))
    else:
        hint = names.did_you_mean(pattern, (one.name for one in experiments(modules=modules)), 3)
        raise InputError(f"No experiment matches {pattern}.{hint}")
