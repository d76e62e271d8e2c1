"""The figures of an experiment, read off its real configs instead of its attributes."""

import dataclasses
import math

import jax
from jax import numpy as jnp
from paxml import base_experiment, tasks_lib
from praxis import base_hyperparams, base_layer, optimizers, pax_fiddle

from paxml_exps.catalog.figures import Figures, Pipeline
from paxml_exps.catalog.mesh import accumulation_steps
from paxml_exps.catalog.spec import Built
from paxml_exps.inspection.real_transformer import RealTransformer
from paxml_exps.modeling.optimizers.layerwise import Layerwise
from paxml_exps.training.configs.built_attributes import real_batch, real_seq_len
from paxml_exps.training.configs.config_facts import real_mesh, real_schedule
from paxml_exps.training.configs.config_parts import is_a, stack_of


@dataclasses.dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    dtype: str
    sharding: tuple[
        str | tuple[str, ...] | None, ...
    ]  # for each dimension: a mesh axis, several, or None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _abstract(
    experiment: base_experiment.BaseExperiment,
) -> tuple[tasks_lib.SingleTask, base_layer.NestedWeightHParams]:
    """Returns the real task and its variables, from an initialisation that allocates nothing."""
    task = base_hyperparams.instantiate(experiment.task())
    provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
    shapes = provider.get_input_specs()
    if rows := real_batch(experiment, real_mesh(task.model)):  # which microbatches must divide
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), shapes)
    with base_layer.JaxContext.new_context():
        return task, task.model.abstract_init_with_metadata(shapes)


def weights(experiment: base_experiment.BaseExperiment) -> list[Weight]:
    """Lists the trained weights of the real model."""
    return _weights(*_abstract(experiment))


def _weights(task: tasks_lib.SingleTask, variables: base_layer.NestedWeightHParams) -> list[Weight]:
    result = []
    for path, weight in jax.tree_util.tree_flatten_with_path(variables[base_layer.PARAMS])[0]:
        prefix = list(weight.repeat_prefix or ())
        splits = [
            *(weight.repeat_prefix_split_dims_mapping or [None] * len(prefix)),
            *(weight.tensor_split_dims_mapping or [None] * len(weight.shape)),
        ]
        axes = task.model.mesh_axis_names
        sharding = tuple(base_layer.to_partition_spec(splits, axes)) if axes else ()
        name = ".".join(str(getattr(key, "key", key)) for key in path)
        result.append(
            Weight(name, (*prefix, *weight.shape), jnp.dtype(weight.dtype).name, sharding)
        )
    return result


def _pipeline(stack_p: pax_fiddle.Config, batch: int | None) -> Pipeline | None:
    if not batch or stack_p is None:
        return None
    count = stack_p.num_pipeline_microbatches or batch // stack_p.pipeline_microbatch_size
    return Pipeline(stack_p.num_pipeline_stages, stack_p.circular_repeat, count)


def _trained_params(task: tasks_lib.SingleTask, variables: base_layer.NestedWeightHParams) -> int:
    is_frozen = tasks_lib.get_excluded_var_mask_for_grad(variables, task.learners[0])
    trained = tasks_lib.filter_vars_for_grad_or_opt(variables, is_frozen)[base_layer.PARAMS]
    return sum(math.prod(weight.full_shape) for weight in jax.tree.leaves(trained))


def _optimizer_bytes(
    learner_p: pax_fiddle.Config,
    task: tasks_lib.SingleTask,
    variables: base_layer.NestedWeightHParams,
    trained: int,
) -> float | None:
    """Returns the state's bytes for each trained weight, or None where the formulas know them."""
    optimizer_p = learner_p.optimizer
    is_adam = is_a(optimizer_p, optimizers.Adam) and not optimizer_p.ema_decay
    is_alone = not getattr(learner_p, "auxiliary_optimizers", None)
    is_known = is_adam or is_a(optimizer_p, Layerwise)
    if is_alone and is_known and not learner_p.keep_optimizer_state_for_excluded_vars:
        return None
    state = task.create_train_state_unpadded_shapes(variables).opt_states
    size = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(state))
    return size / max(trained, 1)


def measure_built(experiment: base_experiment.BaseExperiment) -> tuple[Figures, Built]:
    task_p, (task, variables) = experiment.task(), _abstract(experiment)
    mesh, seq_len = real_mesh(task_p.model), real_seq_len(experiment.train_datasets()[0])
    batch = real_batch(experiment, mesh)
    at_once = batch and batch // accumulation_steps(experiment)
    params = sum(weight.size for weight in _weights(task, variables))
    model = RealTransformer(task_p, variables, seq_len)
    trained = _trained_params(task, variables)
    figures = Figures(
        params=params,
        flops_per_token=seq_len and model.flops_per_token(seq_len),
        mesh=mesh,
        global_batch=batch,
        seq_len=seq_len,
        steps=int(task_p.train.num_train_steps),
        schedule=real_schedule(task_p),
        pipeline=_pipeline(stack_of(task_p)[0], at_once),
        active_params=model.active_params(params),
        trainable_params=trained if trained < params else None,
    )
    return figures, Built(
        model.attributes,
        task_p.train.learner.optimizer.cls.__name__,
        _optimizer_bytes(task_p.train.learner, task, variables, trained),
        model.unmodelled(),
        model.measured,
    )
