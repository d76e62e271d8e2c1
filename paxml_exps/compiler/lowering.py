"""Compiling an experiment's programs for a TPU slice that is not attached."""

import concurrent.futures
import math
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax import numpy as jnp
from jax.experimental import topologies
from paxml import programs, trainer_lib
from praxis import base_hyperparams

from paxml_exps import pax_adapter
from paxml_exps.catalog.mesh import global_batch
from paxml_exps.compiler import hlo, reports
from paxml_exps.compiler.reports import Program
from paxml_exps.data.input_specs import static_specs
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.planning.hardware import Target
from paxml_exps.planning.placement import fed_rows
from paxml_exps.stack.state import versions
from paxml_exps.training import trainer
from paxml_exps.training.experiment import Experiment
from paxml_exps.training.hosts import device_mesh
from paxml_exps.training.preflight import set_precision

_POLL_SECONDS = 0.1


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


def _bytes_on_one_device(placed: Any) -> int:
    leaves = jax.tree.leaves(placed)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


class _Run:
    """Follows Pax's executor up to its first step, with shapes in the place of arrays."""

    def __init__(self, experiment: Any, target: Target, batch: int) -> None:
        if type(experiment).partitioner is not Experiment.partitioner:
            raise InputError(
                f"{type(experiment).__name__} has a partitioner() of its own, which would build "
                "its mesh from this machine's devices. Compile a subclass that has Experiment's."
            )
        self._experiment, self._target, self._batch = experiment, target, batch
        devices, task_p = devices_of(target), experiment.task()
        task_p.model.fprop_dtype = jnp.dtype(task_p.model.fprop_dtype)
        self._task = base_hyperparams.instantiate(task_p)
        self._partitioner = device_mesh.partitioner_on(self._task, devices)
        self._mesh = self._partitioner.global_mesh
        provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
        self._shapes = provider.get_input_specs()
        key = jax.random.PRNGKey(self._task.train.random_seed)
        with self._mesh:
            inputs = _with_rows(self._shapes, batch)
            self._partitioner.setup(self._task, key, train_inputs_shape_dtype=inputs)
            self._metadata = metadata = self._partitioner.get_train_state_metadata()
        self._key = pax_adapter.placed(key, jax.sharding.PartitionSpec(), self._mesh)
        self.state = pax_adapter.placed(metadata.padded_global_shapes, metadata.partition_specs, self._mesh)
        self.splits_axes = not device_mesh.pax_can_arrange(self._task.model, devices)

    def lower(self, program: Program) -> Any:
        steps = {
            Program.TRAIN: self._train_step,
            Program.INIT: self._first_weights,
            Program.VALIDATION: self._validation_step,
        }
        with self._mesh:
            return steps[program]()

    def _step(self, partition: Callable[[Any], Any], state: Any, shapes: Any, batch: int) -> Any:
        # The input pads a fractional batch to whole rows a device, and the step drops them.
        inputs = _with_rows(shapes, fed_rows(batch, self._target))
        step, input_specs = partition(inputs)
        static = trainer_lib.BaseStepFnStaticArgs(unpadded_global_batch_size=batch)
        return step.lower(state, self._key, pax_adapter.placed(inputs, input_specs, self._mesh), static)

    def _without_data(self, program: Any) -> Any:
        return pax_adapter.step_without_data(program, self._task, self._partitioner)

    def _train_step(self) -> Any:
        partition = self._without_data(self._experiment.train_programs()[0])
        return self._step(partition, self.state, self._shapes, self._batch)

    def _first_weights(self) -> Any:
        def make(key: Any) -> Any:
            return trainer_lib.initialize_partitioned_model_states(
                self._task,
                key,
                self._metadata.input_shape_dtype,
                self._metadata.partition_specs,
                global_mesh=self._mesh,
                do_init_checkpoint_rules=False,
                var_weight_hparams=self._metadata.var_weight_hparams,
            )[0]

        shardings = jax.tree.map(lambda x: x.sharding, self.state)
        return jax.jit(make, out_shardings=shardings).lower(self._key)

    def _validation_step(self) -> Any:
        """Of the set whose batches hold the most tokens."""

        def batch_of(input_p: Any) -> tuple[Any, int]:
            if provider_p := static_specs(input_p):
                shapes = base_hyperparams.instantiate(provider_p).get_input_specs()
            else:
                shapes = self._shapes
            declared = hasattr(self._experiment, "PERCORE_BATCH_SIZE") and global_batch(
                self._experiment, training=False
            )
            return shapes, declared or self._batch

        def tokens(input_p: Any) -> int:
            return sum(x.size for x in jax.tree.leaves(_with_rows(*batch_of(input_p))))

        largest = max(self._experiment.eval_datasets(), key=tokens)
        partition = self._without_data(programs.SingleTaskEvalProgram(largest))
        return self._step(partition, self.state.to_eval_state(), *batch_of(largest))


def _validates(experiment: Any) -> bool:
    return bool(experiment.task().train.eval_interval_steps and experiment.eval_datasets())


def compile_step(
    load: Callable[[], Any],
    target: Target,
    batch: int,
    *,
    folder: Path,
    memory_only: bool,
    report: Callable[[str], None],
    program: Program = Program.TRAIN,
) -> reports.Compiled | None:
    """Call it in a process that ends afterwards: with `memory_only` the compiler is left running.

    The compiler writes its reports into `folder`. `report` hears of each stage. None stands for a
    validation that the experiment does not have.
    """
    started = time.monotonic()
    trainer.prepare()
    jax.config.update("jax_enable_compilation_cache", False)  # a hit would write no reports
    experiment = load()
    if program is Program.VALIDATION and not _validates(experiment):
        return None
    report(f"Tracing {program.value}")
    set_precision(experiment.ALLOW_TF32)
    run = _Run(experiment, target, batch)
    lowered = run.lower(program)
    report("Partitioning it and placing its buffers")
    pool = concurrent.futures.ThreadPoolExecutor(1)
    job = pool.submit(lowered.compile, {"xla_dump_to": str(folder)})
    while not (job.done() or any(folder.glob(reports.PLACED))):
        time.sleep(_POLL_SECONDS)
    code, refusal = {}, ""
    if job.done() or not memory_only:
        if not job.done():
            report("Generating code")
        try:
            code["code"] = job.result().memory_analysis().generated_code_size_in_bytes
        except jax.errors.JaxRuntimeError as problem:
            refusal = str(problem)
    buffers = reports.Buffers.read(folder)
    if buffers is None or (refusal and not reports.is_out_of_hbm(refusal)):
        said = refusal.partition("\n")[0] or "It wrote no report of its memory."
        raise ExpsError(f"The TPU compiler failed. {said[:500]}")
    parts = {
        "weights": _bytes_on_one_device(run.state.mdl_vars),
        "optimizer": _bytes_on_one_device(run.state.opt_states),
        "temporaries": buffers.temporaries,
    }
    # A validation is not given the optimizer's state, which stays on the device all the same.
    unseen = parts["optimizer"] if program is Program.VALIDATION else 0
    parts |= {"other": buffers.total + unseen - sum(parts.values()), **code}
    capacity = reports.stated_capacity(refusal) or target.chip.usable_bytes
    fits = not refusal and not (unseen and sum(parts.values()) > capacity)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return reports.Compiled(
        fits=fits,
        too_large=None if fits else program.value,
        hbm_parts=parts,
        capacity_bytes=capacity,
        largest_temporaries=buffers.largest,
        collectives=hlo.collectives(reports.program_text(folder)),
        splits_axes=run.splits_axes,
        generated_code=bool(code),
        versions={name: v for name, v in versions().items() if name in ("jax", "libtpu")},
        seconds=round(time.monotonic() - started, 1),
        cpu_seconds=round(usage.ru_utime + usage.ru_stime, 1),
        host_bytes=usage.ru_maxrss * 1024,
    )
