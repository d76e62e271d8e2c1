"""Finding out what one of a run's programs needs, with the TPU's compiler or without it."""

import dataclasses
import functools
import gc
import resource
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
from fiddle import history

from paxml_exps.catalog.attributes.run import SPLIT_GENERATOR
from paxml_exps.compiler import (
    costs,
    hlo,
    kernels,
    lifetimes,
    lowering,
    partitioner,
    reports,
    tpu_compiler,
)
from paxml_exps.compiler.dataflow import Graph
from paxml_exps.compiler.reports import Basis, Compiled, CompileRequest, KernelError, Program
from paxml_exps.planning.placement import place
from paxml_exps.planning.rates import Device
from paxml_exps.stack.state import versions
from paxml_exps.training import trainer
from paxml_exps.training.environment import collect_garbage_seldom
from paxml_exps.training.experiment import Experiment
from paxml_exps.training.hosts import compiler_options, device_mesh


def _lower(traced: "jax.stages.Traced", steps: lowering.Steps) -> jax.stages.Lowered:
    try:
        return steps.lower(traced)
    except Exception as problem:
        frames = traceback.extract_tb(problem.__traceback__)
        if not any("pallas" in Path(frame.filename).parts for frame in frames):
            raise
        said = " ".join(str(problem).split())[:600]
        raise KernelError(f"A Pallas kernel cannot be lowered for the TPU. {said}") from problem


def _judged(
    job: CompileRequest, program: Program, steps: lowering.Steps, total: int, temporaries: int
) -> Compiled:
    """`total` is the memory of the program itself, with its arguments."""
    parts = steps.state_parts() | {"temporaries": temporaries}
    # A validation is not given the optimizer's state, which stays on the device all the same.
    unseen = parts["optimizer"] if program is Program.VALIDATION else 0
    parts["other"] = max(0, total + unseen - sum(parts.values()))
    return Compiled(
        fits=sum(parts.values()) <= job.target.chip.usable_bytes,
        hbm_parts=parts,
        capacity_bytes=job.target.chip.usable_bytes,
        largest_temporaries=[],
        collectives=[],
        splits_axes=place(steps.declared_mesh.ici, job.target).splits_axes,
        generated_code=False,
        versions={name: v for name, v in versions().items() if name in ("jax", "libtpu")},
        seconds=0,
        cpu_seconds=0,
        host_bytes=0,
        basis=job.basis.value,
        flags=compiler_options.in_effect(job.options),
    )


def partitioned(
    steps: lowering.Steps, job: CompileRequest, program: Program, report: Callable[[str], None]
) -> Compiled:
    """`steps` are on a mesh of CPU devices."""
    traced = steps.trace(program)
    lowered = _lower(traced, steps)
    report(f"Partitioning {program.value}")
    split = partitioner.partition(lowered, simplifies=program is not Program.INIT)
    flags = compiler_options.in_effect(job.options)
    graph = Graph.of(split.text, splits_random=flags.get(SPLIT_GENERATOR, "true") != "false")
    memory = lifetimes.memory(graph, job.target.chip.usable_bytes)
    largest = dict.fromkeys(str(value.array) for value in memory.largest)
    device, is_step = Device(steps.declared_mesh, job.target), program is Program.TRAIN
    found = costs.operations(graph, device, steps.mesh.devices.shape) if is_step else []
    return dataclasses.replace(
        _judged(job, program, steps, memory.total, memory.temporaries),
        basis=Basis.PARTITIONER.value,
        largest_temporaries=list(largest)[: reports.LARGEST],
        collectives=costs.collectives(found),
        flop_parts=costs.flop_parts(found),
        operations=found,
        rematerializations=partitioner.rematerializations(split.log, graph),
        kernel_refusals=kernels.refusals(traced.jaxpr, job.target.chip, flags),
    )


def _compiled(
    experiment: Experiment,
    job: CompileRequest,
    program: Program,
    split: Compiled | None,
    *,
    folder: Path,
    report: Callable[[str], None],
) -> Compiled:
    """`split` is what the partitioner found for the same program, if it was asked."""
    devices = tpu_compiler.devices_of(job.target)
    refused = compiler_options.refusals(job.options, devices[0])
    options = {name: value for name, value in job.options.items() if name not in refused}
    steps = lowering.steps_of(experiment, job.target, job.batch, devices)
    lowered = _lower(steps.trace(program), steps)
    report(f"Placing the buffers of {program.value}")
    outcome = tpu_compiler.compile_lowered(
        lowered, options, folder, memory_only=job.memory_only, report=report
    )
    buffers, code = outcome.buffers, outcome.code_bytes
    job = dataclasses.replace(job, options=options)
    found = _judged(job, program, steps, buffers.total, buffers.temporaries)
    found = dataclasses.replace(
        found,
        fits=not outcome.refusal and (found.fits or program is not Program.VALIDATION),
        hbm_parts=found.hbm_parts | ({} if code is None else {"code": code}),
        capacity_bytes=reports.stated_capacity(outcome.refusal) or found.capacity_bytes,
        largest_temporaries=buffers.largest,
        collectives=hlo.collectives(reports.program_text(folder)),
        splits_axes=not device_mesh.pax_can_arrange(steps.task.model, devices),
        generated_code=code is not None,
    )
    if not split:
        return found
    device = Device(steps.declared_mesh, job.target)
    return dataclasses.replace(
        found,
        flop_parts=split.flop_parts,
        operations=costs.with_cycles(split.operations, outcome.text, device),
        rematerializations=split.rematerializations,
        # The compiler judges a kernel only when it generates its code.
        kernel_refusals=[] if found.generated_code else split.kernel_refusals,
    )


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime


def prepare(devices: int) -> None:
    """Call it before JAX starts."""
    gc.freeze()  # what was imported would be searched again and again
    collect_garbage_seldom()
    history.set_tracking(enabled=False)  # of the line that set each field of a config
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    trainer.prepare()
    jax.config.update("jax_enable_compilation_cache", False)  # a hit would write no reports
    jax.config.update("jax_traceback_filtering", "off")  # its frames tell a kernel's refusal


def compile_programs(
    load: Callable[[], Experiment],
    job: CompileRequest,
    programs: Sequence[Program],
    *,
    folder: Path,
    report: Callable[[str], None],
) -> list[Compiled | None]:
    """Call it in a process that has not started JAX, and that ends afterwards.

    The TPU's compiler takes only one program, and writes its reports into `folder`. `report` hears
    of each stage. None stands for a validation that the experiment does not have.
    """
    started, spent, target = time.monotonic(), _cpu_seconds(), job.target
    # Under pmap, an input sizes its batch for one host, so only one host is imitated.
    prepare(target.devices if job.batch else target.devices // target.hosts)
    experiment, results = load(), list[Compiled | None]()
    on_cpus = functools.cache(
        lambda: lowering.steps_of(experiment, target, job.batch, jax.devices())
    )
    for program in programs:
        if program is Program.VALIDATION and not lowering.validates(experiment):
            results.append(None)
            continue
        report(f"Tracing {program.value}")
        if job.basis is Basis.COMPILER and lowering.takes_any_devices(experiment):
            # The compiler's text is hard to count FLOPs in, so the train step is also partitioned.
            is_step = program is Program.TRAIN
            split = partitioned(on_cpus(), job, program, report) if is_step else None
            found = _compiled(experiment, job, program, split, folder=folder, report=report)
        else:
            found = partitioned(on_cpus(), job, program, report)
        found = dataclasses.replace(
            found,
            too_large=None if found.fits else program.value,
            seconds=round(time.monotonic() - started, 1),
            cpu_seconds=round(_cpu_seconds() - spent, 1),
            host_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        )
        results.append(found)
        started, spent = time.monotonic(), _cpu_seconds()
    return results
