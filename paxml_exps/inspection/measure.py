"""The figures of an experiment, read off its real configs instead of its attributes."""

import dataclasses
import math
from typing import Any

import jax
from jax import numpy as jnp
from paxml import base_experiment
from praxis import base_hyperparams, base_layer, layers

from paxml_exps.catalog import sizes
from paxml_exps.catalog.figures import Figures, Pipeline
from paxml_exps.catalog.mesh import Mesh, accumulation_steps, batch_on
from paxml_exps.data.c4_input import C4Input
from paxml_exps.data.store_input import StoreInput
from paxml_exps.data.synthetic import SyntheticInput
from paxml_exps.recipes import configs
from paxml_exps.training.config_facts import real_mesh, real_schedule


@dataclasses.dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    dtype: str
    sharding: tuple[Any, ...]  # for each dimension: a mesh axis, several, or None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _seq_len(input_p: Any) -> int | None:
    lengths = getattr(input_p, "task_feature_lengths", None)
    return sum(lengths.values()) if lengths else getattr(input_p, "seq_len", None)


def _global_batch(experiment: base_experiment.BaseExperiment, mesh: Mesh | None) -> int | None:
    input_p = experiment.train_datasets()[0]
    if mesh and issubclass(input_p.cls, C4Input | StoreInput | SyntheticInput):
        return input_p.batch_size * (input_p.num_infeed_hosts or 1)
    size = getattr(
        input_p, "batch_size", None
    )  # of one host, and perhaps of this machine's devices
    if mesh and (each := getattr(experiment, "PERCORE_BATCH_SIZE", None)):
        declared = batch_on(mesh.devices, each)
        if size in (None, declared, batch_on(jax.device_count(), each)):
            return declared
    return size if mesh and mesh.devices == 1 else None


def weights(experiment: base_experiment.BaseExperiment) -> list[Weight]:
    """The trained weights of the real model, from an initialisation that allocates nothing."""
    model = base_hyperparams.instantiate(experiment.task()).model
    provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
    shapes = provider.get_input_specs()
    if rows := _global_batch(experiment, real_mesh(model)):  # which microbatches must divide
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), shapes)
    with base_layer.JaxContext.new_context():
        found = model.abstract_init_with_metadata(shapes)[base_layer.PARAMS]
    result = []
    for path, weight in jax.tree_util.tree_flatten_with_path(found)[0]:
        prefix = list(weight.repeat_prefix or ())
        splits = [
            *(weight.repeat_prefix_split_dims_mapping or [None] * len(prefix)),
            *(weight.tensor_split_dims_mapping or [None] * len(weight.shape)),
        ]
        axes = model.mesh_axis_names
        sharding = tuple(base_layer.to_partition_spec(splits, axes)) if axes else ()
        name = ".".join(str(getattr(key, "key", key)) for key in path)
        result.append(
            Weight(name, (*prefix, *weight.shape), jnp.dtype(weight.dtype).name, sharding)
        )
    return result


def _pipeline(stack_p: Any, batch: int | None) -> Pipeline | None:
    if not (batch and stack_p and configs.is_a(stack_p, layers.PipelinedTransformer)):
        return None
    count = stack_p.num_pipeline_microbatches or batch // stack_p.pipeline_microbatch_size
    return Pipeline(stack_p.num_pipeline_stages, stack_p.circular_repeat, count)


def _flops_per_token(task_p: Any, seq_len: int | None) -> int | None:
    """None for anything but a dense transformer of Praxis's own layers."""
    lm = getattr(task_p.model, "lm_tpl", None)
    if lm is None or seq_len is None:
        return None
    stack = configs.layer_stack(task_p)
    if not configs.is_a(stack, layers.StackedTransformer) or stack.num_experts:
        return None
    if stack.dim_per_head and stack.dim_per_head * stack.num_heads != lm.model_dims:
        return None
    layer, outer, count = stack.transformer_layer_params_tpl, lm.stacked_transformer_tpl, 1
    if isinstance(layer, list | tuple) or not configs.is_a(
        layer.tr_atten_tpl, layers.DotProductAttention
    ):
        return None
    if configs.is_a(outer, layers.PipelinedTransformer):
        count, outer = outer.num_pipeline_stages * outer.circular_repeat, outer.pipeline_stage
    if configs.is_a(outer, layers.StackedTransformerRepeated):
        count *= outer.x_times
    key_heads = getattr(layer.tr_atten_tpl, "num_kv_heads", None) or stack.num_heads
    return sizes.training_flops_per_token(
        layers=count * stack.num_layers,
        width=lm.model_dims,
        hidden=stack.hidden_dims,
        gated=layer.tr_fflayer_tpl.use_gated_activation,
        vocab=lm.vocab_size,
        seq_len=seq_len,
        keys=lm.model_dims // stack.num_heads * key_heads,
    )


def measure(experiment: base_experiment.BaseExperiment) -> Figures:
    task_p, input_p = experiment.task(), experiment.train_datasets()[0]
    mesh, seq_len = real_mesh(task_p.model), _seq_len(input_p)
    batch = _global_batch(experiment, mesh)
    at_once = batch and batch // accumulation_steps(experiment)
    lm = getattr(task_p.model, "lm_tpl", None)
    return Figures(
        params=sum(weight.size for weight in weights(experiment)),
        flops_per_token=_flops_per_token(task_p, seq_len),
        mesh=mesh,
        global_batch=batch,
        seq_len=seq_len,
        steps=int(task_p.train.num_train_steps),
        schedule=real_schedule(task_p),
        pipeline=_pipeline(lm and lm.stacked_transformer_tpl, at_once),
    )
