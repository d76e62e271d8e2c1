"""The private names of Pax, Fiddle and Orbax that we need, under public ones.

No other module reads them. tests/test_pax_adapter.py holds each against the installed libraries.
"""

import asyncio
import collections
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import tensorflow as tf
from etils import epath
from fiddle._src import config as fiddle_config
from fiddle._src import history, signatures
from paxml import (
    checkpoint_creators,
    checkpoints,
    executors,
    partitioning,
    programs,
    seqio_input,
    tasks_lib,
    train,
    trainer_lib,
)
from paxml.train_states import TrainState
from praxis import base_input, base_layer, pax_fiddle, py_utils, pytypes

create_checkpointer = checkpoint_creators._create_checkpointer
parse_duration = checkpoint_creators._parse_duration
restore_external = checkpoint_creators._restore_from_external_checkpoint
_stock_ordered_arguments = fiddle_config.ordered_arguments
_IMMUTABLE = frozenset({type(None), bool, int, float, str})


def replace_checkpointer(create: Callable[..., object]) -> None:
    train._create_checkpointer = create


def _copy_config(config: pax_fiddle.Config, memo: dict[int, object]) -> pax_fiddle.Config:
    """Copies deeply as Fiddle does, without a visit to what never changes."""
    twin = memo[id(config)] = object.__new__(type(config))
    tags = {name: set(each) for name, each in config.__argument_tags__.items()}
    entries = {name: list(each) for name, each in config.__argument_history__.items()}
    vars(twin).update(
        vars(config),
        __fn_or_cls__=copy.deepcopy(config.__fn_or_cls__, memo),
        __arguments__={
            name: value if type(value) in _IMMUTABLE else copy.deepcopy(value, memo)
            for name, value in config.__arguments__.items()
        },
        __argument_tags__=collections.defaultdict(set, tags),
        __argument_history__=history.History(entries),
    )
    return twin


def _ordered_arguments(config: pax_fiddle.Config, **options: bool) -> dict[str, object]:
    """Orders a config's arguments quickly in the usual case, and leaves the others to Fiddle."""
    given, info = config.__arguments__, config.__signature_info__
    if options == {"include_defaults": False} and not info.has_var_keyword:
        ordered = {name: given[name] for name in info.signature.parameters if name in given}
        if len(ordered) == len(given):
            return ordered
    return _stock_ordered_arguments(config, **options)


def speed_up_configs() -> None:
    """Praxis copies and builds every layer's config anew each time that it traces a model."""
    # Fiddle's own cache holds its keys weakly, which a tuple does not allow, so it stays empty.
    signatures._type_hints_cache = {}
    pax_fiddle.Config.__deepcopy__ = _copy_config
    fiddle_config.ordered_arguments = _ordered_arguments
    # Fiddle can cache nothing about these wrappers, and would inspect each of them several times.
    pax_fiddle.TemplateWrapper.__signature__ = inspect.Signature()
    pax_fiddle.TemplateWrapper.__annotations__ = {}


def zarr_names(state: TrainState) -> list[str]:
    return list(checkpoints._tensorstore_prepare(state)[1])


def write_tree_files(
    handler: checkpoints.PaxCheckpointHandler,
    folder: epath.Path,
    state: TrainState,
    arguments: TrainState,
) -> None:
    """Writes the files that Orbax keeps beside the arrays."""
    handler._write_metadata_file(folder, state, arguments)
    infos, _ = handler._get_param_infos(state, folder, arguments)
    asyncio.run(handler._write_aggregate_file(folder, state, infos, arguments)).result()


def in_bfloat16(
    variables: pytypes.NestedJTensor,
    weights_p: base_layer.NestedWeightHParams,
    batch: py_utils.NestedMap,
) -> tuple[pytypes.NestedJTensor, py_utils.NestedMap]:
    """Casts the weights and the batch to bfloat16, as Pax's own steps do."""
    cast = trainer_lib._maybe_to_bfloat16_vars(variables, weights_p)
    return cast, jax.tree.map(trainer_lib._maybe_to_bfloat16, batch)


def passes_features_through(converter: seqio_input.LanguageModelFeatures) -> bool:
    return bool(converter._passthrough_features)


def step_without_data(
    program: programs.Program, task: tasks_lib.SingleTask, partitioner: partitioning.Partitioner
) -> Callable[
    [pytypes.NestedShapeDtypeLike],
    tuple[partitioning.PartitionedStepFn, pytypes.NestedPartitionSpec],
]:
    """Returns the function that partitions a train or eval program's step.

    This spares the program's `setup`, which would build its input.
    """
    program._task, program._partitioner = task, partitioner
    is_eval = isinstance(program, programs.BaseEvalProgram)
    return program._get_eval_step if is_eval else program._get_train_step


def compile_train_step(
    program: programs.BaseTrainProgram, state: TrainState, shapes: pytypes.NestedShapeDtypeLike
) -> None:
    """Compiles the step for the shapes of a global batch. JAX keeps it for the first call."""
    mesh = program._partitioner.global_mesh
    step, specs = program._get_train_step(shapes)
    static = trainer_lib.BaseStepFnStaticArgs(program.train_unpadded_global_batch_size)
    step.lower(state, program._train_prng_seed, placed(shapes, specs, mesh), static).compile()


def placed(
    shapes: pytypes.NestedShapeDtypeLike,
    specs: pytypes.NestedPartitionSpec,
    mesh: jax.sharding.Mesh,
) -> pytypes.NestedShapeDtypeStruct:
    """Returns abstract arrays of these shapes, which are sharded over the mesh."""

    def place(
        shape: jax.ShapeDtypeStruct, spec: jax.sharding.PartitionSpec
    ) -> jax.ShapeDtypeStruct:
        sharding = jax.sharding.NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=sharding)

    return jax.tree.map(place, shapes, specs)


def _public(name: str) -> Any:
    return property(
        lambda self: getattr(self, name), lambda self, value: setattr(self, name, value)
    )


class InputInsides:
    """Gives access to the private state of one of Praxis's inputs."""

    def __init__(self, pipeline: base_input.BaseInput) -> None:
        self._pipeline = pipeline

    @property
    def stream(self) -> Iterator[py_utils.NestedMap]:
        """This is SeqIO's iterator over NumPy batches."""
        return self._pipeline._iter

    @stream.setter
    def stream(self, stream: Iterator[py_utils.NestedMap]) -> None:
        self._pipeline._iter = stream

    @property
    def peeked(self) -> py_utils.NestedMap | None:
        return self._pipeline._peek

    @peeked.setter
    def peeked(self, batch: py_utils.NestedMap) -> None:
        self._pipeline._peek = batch


def tensor_iterator(stream: Any) -> tf.data.Iterator:
    """Returns the tf.data iterator that an iterator over NumPy batches wraps."""
    return stream._iterator


class SeqIOInput(seqio_input.SeqIOInput):
    def edit_examples(self, examples: tf.data.Dataset) -> tf.data.Dataset:
        """A subclass can change this host's examples here, before they are batched."""
        return examples

    def _get_backing_ds(self, *args: object, **kwargs: object) -> tf.data.Dataset:
        return self.edit_examples(super()._get_backing_ds(*args, **kwargs))


class Executor(executors.DefaultExecutor):
    task = _public("_task")
    partitioner = _public("_partitioner")
    checkpointer = _public("_checkpointer")
    train_state = _public("_partitioned_train_state")
    train_input = _public("_train_input_pipeline")
    train_program = _public("_train_program")
    eval_programs = _public("_eval_programs")

    def has_train_input(self, config: pax_fiddle.Config, pipeline: base_input.BaseInput) -> None:
        """`setup` calls this hook as soon as it has built the training input."""

    def _maybe_create_train_input(
        self, task: tasks_lib.SingleTask, step: int | None, train_input_p: pax_fiddle.Config
    ) -> tuple[base_input.BaseInput | None, ...]:
        inputs = super()._maybe_create_train_input(task, step, train_input_p)
        self.has_train_input(train_input_p, inputs[0])
        return inputs


class EvalProgram(programs.SingleTaskEvalProgram):
    task = _public("_task")
    partitioner = _public("_partitioner")
    input_p = _public("_input_p")
    input_name = _public("_name")
    job_dir = _public("_job_log_dir")
    batch_count = _public("_eval_num_steps")
    writer = _public("_eval_summary_writer")
    partitioned_step = _public("_get_eval_step")

    def after_loop(self, *results: object) -> tuple[object, ...]:
        """A subclass can change the batches' results here, before Pax sums them up."""
        return results

    def _run_eval_loop(self, state: TrainState) -> tuple[object, ...]:
        return self.after_loop(*super()._run_eval_loop(state))
