"""Lowering an experiment's programs for a TPU slice that is not attached. No array is made."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax import numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from paxml import partitioning, programs, trainer_lib
from paxml.train_states import TrainState
from praxis import base_hyperparams, pax_fiddle
from praxis.pytypes import NestedShapeDtypeLike as Shapes

from paxml_exps import pax_adapter
from paxml_exps.catalog.mesh import Mesh as DeclaredMesh
from paxml_exps.catalog.mesh import global_batch
from paxml_exps.compiler.reports import Program
from paxml_exps.data.input_specs import static_specs
from paxml_exps.modeling.target_chip import TargetChip, tracing_for
from paxml_exps.planning.hardware import Target
from paxml_exps.planning.placement import fed_rows
from paxml_exps.training.experiment import Experiment
from paxml_exps.training.hosts import device_mesh
from paxml_exps.training.starting.preflight import set_precision


def _with_rows(shapes: Shapes, rows: int) -> Shapes:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), shapes)


def _bytes_on_one_device(placed: Shapes) -> int:
    leaves = (x for x in jax.tree.leaves(placed) if "host" not in (x.sharding.memory_kind or ""))
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _jitted(step: Callable[..., object]) -> jax.stages.Wrapped:
    """Pax hides the jitted function in a wrapper, which lowers only for the mesh's own platform."""
    inside = [step] if hasattr(step, "trace") else inspect.getclosurevars(step).nonlocals.values()
    return next(each for each in inside if hasattr(each, "trace"))


def _has_own_partitioner(experiment: Experiment) -> bool:
    return type(experiment).partitioner is not Experiment.partitioner


def _uses_pmap(experiment: Experiment) -> bool:
    return experiment.task().model.mesh_shape is None


def takes_any_devices(experiment: Experiment) -> bool:
    """Says whether it can be laid out on given devices.

    Otherwise it takes JAX's own, which are never those of a slice that is not attached.
    """
    return not (_has_own_partitioner(experiment) or _uses_pmap(experiment))


def validates(experiment: Experiment) -> bool:
    return bool(experiment.task().train.eval_interval_steps and experiment.eval_datasets())


class Steps:
    """Follows Pax's executor up to its first step, with shapes in the place of arrays."""

    mesh: Mesh
    _partitioner: partitioning.Partitioner

    def __init__(
        self,
        experiment: Experiment,
        target: Target,
        batch: int | None,
        devices: Sequence[jax.Device],
    ) -> None:
        """`batch` is the global one, which under pmap follows from the input."""
        self._experiment, self._target, self._batch = experiment, target, batch or 0
        set_precision(experiment.ALLOW_TF32)
        task_p = experiment.task()
        task_p.model.fprop_dtype = jnp.dtype(task_p.model.fprop_dtype)
        self.task = base_hyperparams.instantiate(task_p)
        provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
        self._shapes = provider.get_input_specs()
        self._seed = jax.random.PRNGKey(self.task.train.random_seed)
        self._arrange(devices)
        with self._tracing():
            inputs = _with_rows(self._shapes, self._rows(None))
            self._partitioner.setup(self.task, self._seed, train_inputs_shape_dtype=inputs)
            self._metadata = self._partitioner.get_train_state_metadata()
        self._state = self._placed_state()

    def state_parts(self) -> dict[str, int]:
        """Returns the bytes that each part of the state takes on one device."""
        return {
            "weights": _bytes_on_one_device(self._state.mdl_vars),
            "optimizer": _bytes_on_one_device(self._state.opt_states),
        }

    @property
    def declared_mesh(self) -> DeclaredMesh:
        ici, dcn = self.task.model.ici_mesh_shape, self.task.model.dcn_mesh_shape
        return DeclaredMesh(self.mesh.axis_names, tuple(ici), tuple(dcn or [1] * len(ici)))

    def trace(self, program: Program) -> "jax.stages.Traced":
        steps = {
            Program.TRAIN: self._train_step,
            Program.INIT: self._first_weights,
            Program.VALIDATION: self._validation_step,
        }
        with self._tracing():
            return steps[program]()

    def lower(self, traced: "jax.stages.Traced") -> jax.stages.Lowered:
        with self._tracing():
            return traced.lower(lowering_platforms=("tpu",))

    def _train_step(self) -> "jax.stages.Traced":
        program = self._experiment.train_programs()[0]
        return self._step(program, self._state, self._shapes, self._rows(None))

    def _validation_step(self) -> "jax.stages.Traced":
        """Traces the step of the validation set whose batches hold the most tokens."""

        def batch_of(input_p: pax_fiddle.Config) -> tuple[Shapes, int]:
            if provider_p := static_specs(input_p):
                shapes = base_hyperparams.instantiate(provider_p).get_input_specs()
            else:
                shapes = self._shapes
            return shapes, self._rows(input_p)

        def tokens(input_p: pax_fiddle.Config) -> int:
            return sum(x.size for x in jax.tree.leaves(_with_rows(*batch_of(input_p))))

        largest = max(self._experiment.eval_datasets(), key=tokens)
        program = programs.SingleTaskEvalProgram(largest)
        return self._step(program, self._state.to_eval_state(), *batch_of(largest))

    def _partition(
        self, program: programs.Program, inputs: Shapes
    ) -> tuple[Callable[..., object], Shapes]:
        return pax_adapter.step_without_data(program, self.task, self._partitioner)(inputs)

    def _on_every_device(self, shape: jax.ShapeDtypeStruct) -> Shapes:
        return pax_adapter.placed(shape, PartitionSpec(), self.mesh)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with tracing_for(TargetChip("tpu", self._target.chip.name)), self.mesh:
            yield

    def _arrange(self, devices: Sequence[jax.Device]) -> None:
        model = self.task.model
        if _has_own_partitioner(self._experiment) and (own := self._experiment.partitioner()):
            self._partitioner = own
        elif devices[0].platform == "tpu":
            self._partitioner = device_mesh.partitioner_on(self.task, devices)
        else:  # a program numbers the devices by their place in the mesh, so any order will do
            self._partitioner = partitioning.PjitPartitioner(
                init_is_eval=False,
                reshard_inputs=True,
                task=self.task,
                device_mesh=np.reshape(devices, model.mesh_shape),
            )
        self.mesh = self._partitioner.global_mesh

    def _rows(self, validation_p: pax_fiddle.Config | None) -> int:
        """Returns the batch that the model sees in training, or on this validation set."""
        if validation_p is None or not hasattr(self._experiment, "PERCORE_BATCH_SIZE"):
            return self._batch
        return global_batch(self._experiment, training=False) or self._batch

    def _placed_state(self) -> TrainState:
        shapes, specs = self._metadata.padded_global_shapes, self._metadata.partition_specs
        return pax_adapter.placed(shapes, specs, self.mesh)

    def _step(
        self, program: programs.Program, state: TrainState, shapes: Shapes, rows: int
    ) -> "jax.stages.Traced":
        # The input pads a fractional batch to whole rows a device, and the step drops them.
        inputs = _with_rows(shapes, fed_rows(rows, self._target))
        step, input_specs = self._partition(program, inputs)
        static = trainer_lib.BaseStepFnStaticArgs(unpadded_global_batch_size=rows)
        inputs = pax_adapter.placed(inputs, input_specs, self.mesh)
        return _jitted(step).trace(state, self._on_every_device(self._seed), inputs, static)

    def _initialiser(self) -> Callable[[jax.Array], TrainState]:
        return lambda key: trainer_lib.initialize_partitioned_model_states(
            self.task,
            key,
            self._metadata.input_shape_dtype,
            self._metadata.partition_specs,
            global_mesh=self.mesh,
            do_init_checkpoint_rules=False,
            var_weight_hparams=self._metadata.var_weight_hparams,
        )[0]

    def _first_weights(self) -> "jax.stages.Traced":
        shardings = jax.tree.map(lambda x: x.sharding, self._state)
        make = jax.jit(self._initialiser(), out_shardings=shardings)
        return make.trace(self._on_every_device(self._seed))


class PmapSteps(Steps):
    """Each device has the whole state, and a batch of its own. It takes JAX's first devices."""

    @property
    def declared_mesh(self) -> DeclaredMesh:
        return DeclaredMesh(("replica",), (self._target.devices_per_slice,), (self._target.slices,))

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with tracing_for(TargetChip("tpu", self._target.chip.name)):
            yield

    def _arrange(self, devices: Sequence[jax.Device]) -> None:
        self._partitioner = partitioning.PmapPartitioner(init_is_eval=False)
        self.mesh = Mesh(np.array(devices), ("replica",))

    def _rows(self, validation_p: pax_fiddle.Config | None) -> int:
        input_p = validation_p or self._experiment.train_datasets()[0]
        return math.ceil(input_p.cls.get_batch_size(input_p) / jax.local_device_count())

    def _one_each(self, shapes: Shapes) -> Shapes:
        sharding = jax.NamedSharding(self.mesh, PartitionSpec("replica"))
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self.mesh.size, *x.shape), x.dtype, sharding=sharding),
            shapes,
        )

    def _placed_state(self) -> TrainState:
        return self._one_each(self._metadata.unpadded_global_shapes)

    def _step(
        self, program: programs.Program, state: TrainState, shapes: Shapes, rows: int
    ) -> "jax.stages.Traced":
        inputs = _with_rows(shapes, rows)
        step, _ = self._partition(program, inputs)
        donated = () if isinstance(program, programs.BaseEvalProgram) else (0,)
        whole = jax.jit(step, static_argnums=3, donate_argnums=donated)
        static = trainer_lib.BaseStepFnStaticArgs(unpadded_global_batch_size=None)
        return whole.trace(state, self._one_each(self._seed), self._one_each(inputs), static)

    def _first_weights(self) -> "jax.stages.Traced":
        def make(key: jax.Array) -> TrainState:
            return trainer_lib.initialize_model_state(
                self.task,
                key,
                self._metadata.input_shape_dtype,
                do_init_checkpoint_rules=False,
                var_weight_hparams=self._metadata.var_weight_hparams,
            )[0]

        return jax.jit(make).trace(self._seed)


def steps_of(
    experiment: Experiment, target: Target, batch: int | None, devices: Sequence[jax.Device]
) -> Steps:
    return (PmapSteps if _uses_pmap(experiment) else Steps)(experiment, target, batch, devices)
