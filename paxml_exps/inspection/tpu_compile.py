"""Compiling an experiment's train step for a TPU slice that is not attached."""

import concurrent.futures
import dataclasses
import math
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax import numpy as jnp
from jax.experimental import topologies
from paxml import trainer_lib
from praxis import base_hyperparams

from paxml_exps.errors import ExpsError, InputError
from paxml_exps.planning import compiled, hlo
from paxml_exps.planning.hardware import Target
from paxml_exps.planning.placement import fed_rows
from paxml_exps.stack.state import versions
from paxml_exps.training import device_mesh, trainer
from paxml_exps.training.experiment import Experiment
from paxml_exps.training.preflight import set_precision

_POLL_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class _Lowered:
    step: Any
    state: Any  # shapes, with their shardings
    splits_axes: bool


def devices_of(target: Target) -> list[Any]:
    """Devices that can be compiled for, and nothing else."""
    return topologies.get_topology_desc(
        platform="tpu",
        topology_name=f"{target.chip.compiler_name}:{target.topology}",
        chip_config_name="megacore" if target.chip.is_megacore else "default",
        chips_per_host_bounds=target.host_bounds,
        num_slices=target.slices,
        wrap=[*target.wraps, False][:3],
    ).devices


def _with_rows(shapes: Any, rows: int) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), shapes)


def _placed(shapes: Any, specs: Any, mesh: Any) -> Any:
    def place(shape: Any, spec: Any) -> Any:
        sharding = jax.sharding.NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=sharding)

    return jax.tree.map(place, shapes, specs)


def _bytes_on_one_device(placed: Any) -> int:
    leaves = jax.tree.leaves(placed)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _lower(experiment: Any, target: Target, batch: int) -> _Lowered:
    """Follows Pax's executor up to its first step, with shapes in the place of arrays."""
    if type(experiment).partitioner is not Experiment.partitioner:
        raise InputError(
            f"{type(experiment).__name__} has a partitioner() of its own, which would build its "
            "mesh from this machine's devices. Compile a subclass that has Experiment's."
        )
    devices, task_p = devices_of(target), experiment.task()
    task_p.model.fprop_dtype = jnp.dtype(task_p.model.fprop_dtype)
    task = base_hyperparams.instantiate(task_p)
    partitioner = device_mesh.partitioner_on(task, devices)
    mesh = partitioner.global_mesh
    provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
    shapes = provider.get_input_specs()
    key = jax.random.PRNGKey(task.train.random_seed)
    with mesh:
        partitioner.setup(task, key, train_inputs_shape_dtype=_with_rows(shapes, batch))
        metadata = partitioner.get_train_state_metadata()
        # The input pads a fractional batch to whole rows a device, and the step drops them.
        inputs = _with_rows(shapes, fed_rows(batch, target))
        program = experiment.train_programs()[0]
        program._task, program._partitioner = task, partitioner  # its setup() needs the data
        step, input_specs = program._get_train_step(inputs)
        state = _placed(metadata.padded_global_shapes, metadata.partition_specs, mesh)
        lowered = step.lower(
            state,
            _placed(key, jax.sharding.PartitionSpec(), mesh),
            _placed(inputs, input_specs, mesh),
            trainer_lib.BaseStepFnStaticArgs(unpadded_global_batch_size=batch),
        )
    return _Lowered(lowered, state, not device_mesh.pax_can_arrange(task.model, devices))


def compile_step(
    load: Callable[[], Any],
    target: Target,
    batch: int,
    *,
    folder: Path,
    memory_only: bool,
    report: Callable[[str], None],
) -> compiled.Compiled:
    """Call it in a process that ends afterwards: with `memory_only` the compiler is left running.

    The compiler writes its reports into `folder`. `report` hears of each stage.
    """
    started = time.monotonic()
    trainer.prepare()
    jax.config.update("jax_enable_compilation_cache", False)  # a hit would write no reports
    report("Tracing the train step")
    experiment = load()
    set_precision(experiment.ALLOW_TF32)
    lowered = _lower(experiment, target, batch)
    report("Partitioning it and placing its buffers")
    pool = concurrent.futures.ThreadPoolExecutor(1)
    job = pool.submit(lowered.step.compile, {"xla_dump_to": str(folder)})
    while not (job.done() or any(folder.glob(compiled.PLACED))):
        time.sleep(_POLL_SECONDS)
    code, refusal = {}, ""
    if job.done() or not memory_only:
        if not job.done():
            report("Generating code")
        try:
            code["code"] = job.result().memory_analysis().generated_code_size_in_bytes
        except jax.errors.JaxRuntimeError as problem:
            refusal = str(problem)
    buffers = compiled.Buffers.read(folder)
    if buffers is None or (refusal and not compiled.is_out_of_hbm(refusal)):
        said = refusal.partition("\n")[0] or "It wrote no report of its memory."
        raise ExpsError(f"The TPU compiler failed. {said[:500]}")
    parts = {
        "weights": _bytes_on_one_device(lowered.state.mdl_vars),
        "optimizer": _bytes_on_one_device(lowered.state.opt_states),
        "temporaries": buffers.temporaries,
    }
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return compiled.Compiled(
        fits=not refusal,
        hbm_parts={**parts, "other": buffers.total - sum(parts.values()), **code},
        capacity_bytes=compiled.stated_capacity(refusal) or target.chip.usable_bytes,
        largest_temporaries=buffers.largest,
        collectives=hlo.collectives(compiled.program_text(folder)),
        splits_axes=lowered.splits_axes,
        generated_code=bool(code),
        versions={name: v for name, v in versions().items() if name in ("jax", "libtpu")},
        seconds=round(time.monotonic() - started, 1),
        cpu_seconds=round(usage.ru_utime + usage.ru_stime, 1),
        host_bytes=usage.ru_maxrss * 1024,
    )
