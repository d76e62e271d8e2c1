"""The mesh against the devices that are attached."""

import math
import shlex
from collections.abc import Iterator

from paxml_exps.catalog.attributes.budget import BATCH_TOKENS
from paxml_exps.catalog.mesh import Mesh, batch_on, mesh_attribute
from paxml_exps.catalog.shape import has_experts
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import Finding, error


def overrides_for(spec: Spec, mesh: Mesh, devices: int) -> dict[str, object]:
    """Settings that run the same model, data parallel, on one slice of `devices`."""
    a = spec.values
    # Experts' weights are not padded.
    axis = "replica" if has_experts(spec) and a.MODEL_DIMS % devices else "data"
    changes: dict[str, object] = {
        mesh_attribute(a): mesh.written([devices if each == axis else 1 for each in mesh.axes])
    }
    if math.prod(mesh.dcn) > 1:
        changes["DCN_MESH_SHAPE"] = mesh.written([1] * len(mesh.axes))
    for name in ("PERCORE_BATCH_SIZE", "PERCORE_EVAL_BATCH_SIZE"):
        if (getattr(a, name, None) or 0) % 1:
            changes[name] = math.ceil(getattr(a, name))
    if spec.has(Trait.PIPELINE):
        changes["NUM_STAGES"] = 1
        if a.NUM_MICROBATCHES:
            changes["NUM_MICROBATCHES"] = 1
        else:
            changes["MICROBATCH_SIZE"] = batch_on(devices, 1)
    return {name: value for name, value in changes.items() if value != getattr(a, name)}


def attached(spec: Spec, mesh: Mesh, devices: int, platform: str) -> Iterator[Finding]:
    if mesh.devices == devices:
        return
    name = mesh_attribute(spec.values)
    shape = f"{name} {mesh.written(mesh.ici)}"
    if math.prod(mesh.dcn) > 1:
        shape += f" x DCN_MESH_SHAPE {list(mesh.dcn)}"
    message = f"{shape} needs {mesh.devices} devices, but JAX finds {devices} ({platform})."
    if name in spec.settings:
        flags = " ".join(
            f"--set {shlex.quote(f'{key}={value}'.replace(' ', ''))}"
            for key, value in overrides_for(spec, mesh, devices).items()
        )
        batch = f"the batch of {devices} device(s)"
        batch = "the same batch in more passes" if spec.attributes.get(BATCH_TOKENS) else batch
        message += (
            f"\nTo train a miniature of it here: paxml-exps smoke {spec.name}"
            f"\nTo train it at full size, with {batch}, add: {flags}"
        )
    yield error(name, message)
