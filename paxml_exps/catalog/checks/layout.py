"""Rules about the mesh, the batch and the pipeline."""

import math
from collections.abc import Iterator

from paxml_exps.catalog import mesh as meshes
from paxml_exps.catalog.attributes import Attributes, lenient
from paxml_exps.catalog.layers.shared_rows import Sizes
from paxml_exps.catalog.mesh import Role
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import (
    Finding,
    divisors_near,
    either,
    error,
    multiples_near,
    neighbours,
    unless_multiple,
    warning,
)
from paxml_exps.catalog.terms.value_types import MOST_DEVICES, MOST_SEQUENCES


def _named_axes(
    spec: Spec, name: str, shape: dict[str, int], axes: tuple[str, ...]
) -> Iterator[Finding]:
    if spec.has(Trait.UPSTREAM):
        listed = [shape.get(axis, 1) for axis in axes]
        yield error(name, f"Pax's own classes take {name} only as a list. Use {name}={listed}.")
    elif shape.get("stage", 1) > 1 and "stage" not in axes:
        yield error(
            name,
            f"{name} has a stage axis, but {spec.name} has no pipeline. Put Pipelined first "
            "among its bases, or leave the axis out.",
        )
    elif "stage" in axes and (more := [a for a, n in shape.items() if n > 1 and a not in axes]):
        yield error(name, f"A pipeline cannot have the {more[0]} axis. Use one or the other.")


def mesh_rank(spec: Spec) -> Iterator[Finding]:
    if not spec.traits & {Trait.SPMD, Trait.MLP}:
        return
    a, pipelined = spec.values, spec.has(Trait.PIPELINE)
    axes = meshes.PIPELINE_AXES if pipelined else meshes.AXES
    for name in ("MESH_SHAPE",) if spec.has(Trait.MLP) else ("ICI_MESH_SHAPE", "DCN_MESH_SHAPE"):
        if isinstance(shape := getattr(a, name), dict):
            yield from _named_axes(spec, name, shape, axes)
            continue
        if (shape is None and not pipelined) or len(shape or ()) == len(axes):
            continue
        size = math.prod(shape or ())
        example = [size if axis == "data" else 1 for axis in axes]
        if pipelined and name == "ICI_MESH_SHAPE" and size % a.NUM_STAGES == 0:
            example = [a.NUM_STAGES, 1, size // a.NUM_STAGES, 1]
        yield error(
            name,
            f"{name} is {shape}, but needs {len(axes)} axes: [{', '.join(axes)}]. "
            f"For example {name}={example}.",
        )


def mesh_size(spec: Spec) -> Iterator[Finding]:
    if not spec.traits & {Trait.SPMD, Trait.MLP}:
        return
    if (mesh := meshes.declared_mesh(spec.values)) and mesh.devices > MOST_DEVICES:
        name = meshes.mesh_attribute(spec.values)
        yield error(name, f"{name} makes a mesh of over {MOST_DEVICES:,} devices. Use fewer.")


def _batch_attributes(spec: Spec) -> list[str]:
    names = ["PERCORE_BATCH_SIZE"]
    if getattr(spec.values, "EVAL_INTERVAL_STEPS", True):
        names.append("PERCORE_EVAL_BATCH_SIZE")
    known = spec.traits & {Trait.MLP, Trait.TRANSFORMER}
    return [name for name in names if known and getattr(spec.values, name, None)]


def batch(spec: Spec) -> Iterator[Finding]:
    for name in _batch_attributes(spec):
        mesh, each = meshes.declared_mesh(spec.values), getattr(spec.values, name)
        if mesh is None:
            if each % 1:
                yield error(
                    name, f"{name} is {each}, but pmap cannot split one. Use {math.ceil(each)}."
                )
            continue
        whole, exact = meshes.batch_on(mesh.devices, each), each * mesh.devices
        said = f"{name} ({each}) x {mesh.devices} devices is {exact:g} sequences"
        if whole == 0:
            yield error(name, f"{said}. Use at least {name}={1 / mesh.devices}.")
        elif whole * (passes := meshes.accumulation_steps(spec.values)) > MOST_SEQUENCES:
            yield error(
                name,
                f"{said}, in each of {passes} pass(es). A global batch is at most "
                f"{MOST_SEQUENCES:,}. Lower it, or GRADIENT_ACCUMULATION_STEPS.",
            )
        elif abs(exact - whole) > 1e-6:
            fix = f"{name}={whole / mesh.devices}"
            yield warning(name, f"{said}, which is cut to {whole}. {fix} says so.")


def stages(spec: Spec) -> Iterator[Finding]:
    a = spec.values
    if not spec.has(Trait.PIPELINE) or (mesh := meshes.declared_mesh(a)) is None:
        return
    if mesh.sizes["stage"] != a.NUM_STAGES:
        yield error(
            "NUM_STAGES",
            f"NUM_STAGES is {a.NUM_STAGES}, but the stage axis has {mesh.sizes['stage']} devices "
            f"({mesh.ici[0]} in ICI_MESH_SHAPE x {mesh.dcn[0]} in DCN_MESH_SHAPE). "
            f"Use NUM_STAGES={mesh.sizes['stage']}.",
        )
    blocks = a.NUM_STAGES * a.CIRCULAR_REPEAT
    if a.NUM_LAYERS % blocks:
        yield error(
            "NUM_LAYERS",
            f"NUM_LAYERS ({a.NUM_LAYERS}) is no multiple of NUM_STAGES ({a.NUM_STAGES}) x "
            f"CIRCULAR_REPEAT ({a.CIRCULAR_REPEAT}). "
            f"Use NUM_LAYERS={either(multiples_near(a.NUM_LAYERS, blocks))}.",
        )
    if (a.MICROBATCH_SIZE is None) == (a.NUM_MICROBATCHES is None):
        yield error(
            "MICROBATCH_SIZE",
            f"MICROBATCH_SIZE is {a.MICROBATCH_SIZE} and NUM_MICROBATCHES is "
            f"{a.NUM_MICROBATCHES}. Give exactly one a number, and set the other to None.",
        )


def microbatches(spec: Spec) -> Iterator[Finding]:
    a = spec.values
    if not spec.has(Trait.PIPELINE) or (mesh := meshes.declared_mesh(a)) is None:
        return
    name = "NUM_MICROBATCHES" if a.NUM_MICROBATCHES else "MICROBATCH_SIZE"
    value = getattr(a, name)
    batches = {n: meshes.batch_on(mesh.devices, getattr(a, n)) for n in _batch_attributes(spec)}

    def works(candidate: int) -> bool:
        return not any(meshes.microbatch_problem(a, size, candidate) for size in batches.values())

    for source, size in batches.items():
        if problem := meshes.microbatch_problem(a, size, value):
            options = neighbours(value, works, size)
            unit = a.NUM_STAGES * value
            fix = f"{name}={either(options)}" if options else f"a global batch of {unit}"
            yield error(
                name,
                f"{source} makes a global batch of {size}, and {name} ({value}) {problem}. "
                f"Use {fix}.",
            )
            return
    if not batches:
        return
    size = batches["PERCORE_BATCH_SIZE"]
    rows, shards = size // value if a.NUM_MICROBATCHES else value, mesh.splits[Role.BATCH]
    if rows % shards:
        yield warning(
            name,
            f"{name} ({value}) makes microbatches of {rows}, which the {shards} devices of "
            f"replica x data do not share evenly, so some idle. A microbatch of "
            f"{either(multiples_near(rows, shards))} would fill them.",
        )


def _fitting(a: Attributes, name: str, value: int, size: int) -> list[str]:
    """Nearby values that an axis of `size` divides, and that leave the heads whole."""
    also = " with DIMS_PER_HEAD=None" if a.NUM_HEADS and a.DIMS_PER_HEAD else ""
    heads = Sizes(a).heads
    if name == "NUM_HEADS":
        also = " with DIMS_PER_HEAD=None" if a.DIMS_PER_HEAD else ""
        unit = math.lcm(size, getattr(a, "NUM_KV_HEADS", None) or 1)
        options = neighbours(value, lambda n: n % unit == a.MODEL_DIMS % n == 0, a.MODEL_DIMS)
    elif name == "NUM_KV_HEADS":
        also, options = "", neighbours(value, lambda n: n % size == heads % n == 0, heads)
    elif name == "MODEL_DIMS":
        options = multiples_near(value, math.lcm(size, a.NUM_HEADS or a.DIMS_PER_HEAD or 1))
    else:  # a smaller vocabulary may no longer hold the tokenizer
        also, options = "", multiples_near(value, size)[-1 if name == "VOCAB_SIZE" else 0 :]
    return [f"{name}={either(options)}{also}"] if options else []


def sequence_axis(spec: Spec) -> Iterator[Finding]:
    """The sequence is split by hand, so nothing is padded for it."""
    a = lenient(spec.values)
    if not spec.has(Trait.SPMD) or (mesh := meshes.declared_mesh(spec.values)) is None:
        return
    parts = mesh.splits[Role.SEQUENCE]
    yield from unless_multiple("MAX_SEQ_LEN", a.MAX_SEQ_LEN or 0, parts, "sequence axis")
    if parts > 1 and a.ATTENTION != "flash":
        yield warning(
            "ATTENTION",
            "Plain attention also computes the masked logits of a sequence. Use ATTENTION=flash.",
        )


def padding(spec: Spec) -> Iterator[Finding]:
    """Pax pads what an axis does not divide: the numbers stay right, and devices do idle work."""
    a = spec.values
    if not spec.has(Trait.SPMD) or (mesh := meshes.declared_mesh(a)) is None:
        return
    split = [
        ("NUM_HEADS", Sizes(a).heads, "mdl"),
        ("NUM_KV_HEADS", spec.has(Trait.LLAMA) and (a.NUM_KV_HEADS or 0), "mdl"),
        ("VOCAB_SIZE", a.VOCAB_SIZE, "mdl"),
        ("HIDDEN_DIMS", a.HIDDEN_DIMS, "mdl"),
        ("MODEL_DIMS", a.MODEL_DIMS, "data"),
    ]
    for name, value, axis in split:
        if value % (size := mesh.sizes[axis]):
            fixes = [
                *_fitting(a, name, value, size),
                f"{axis}={either(divisors_near(size, value))}",
            ]
            yield warning(
                name,
                f"{name} ({value}) is no multiple of the mesh's {axis} axis ({size}), so Pax pads "
                f"it to {multiples_near(value, size)[-1]}. What fits: {'; '.join(fixes)}.",
            )
    if spec.has(Trait.PIPELINE) or "PERCORE_BATCH_SIZE" not in spec.settings:
        return
    total, shards = meshes.batch_on(mesh.devices, a.PERCORE_BATCH_SIZE), mesh.splits[Role.BATCH]
    if total % shards:
        fits = multiples_near(total, shards)[-1] / mesh.devices
        yield warning(
            "PERCORE_BATCH_SIZE",
            f"PERCORE_BATCH_SIZE makes a global batch of {total}, which the {shards} devices of "
            f"replica x data do not share evenly, so some idle. PERCORE_BATCH_SIZE={fits} fits.",
        )
