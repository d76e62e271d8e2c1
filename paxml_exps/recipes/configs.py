"""Finding one's way in a transformer's config, and swapping its parts."""

import dataclasses
from collections.abc import Sequence

import fiddle as fdl
from praxis import layers, pax_fiddle, py_utils
from praxis.layers import base_ops

from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.layers import table
from paxml_exps.catalog.mesh import Mesh, Role
from paxml_exps.catalog.spec import Trait
from paxml_exps.errors import InputError
from paxml_exps.modeling import kinds, offload, precise
from paxml_exps.modeling.attention import FlashAttention, FlashLm
from paxml_exps.modeling.softmax import ChunkedSharedSoftmax, ChunkedSoftmax
from paxml_exps.modeling.stacking import mixed
from paxml_exps.training.configs import config_parts
from paxml_exps.training.configs.config_parts import is_a


def layer_stack(task_p: pax_fiddle.Config) -> pax_fiddle.Config:
    """The StackedTransformer config, inside any pipeline and scan."""
    stack = task_p.model.lm_tpl.stacked_transformer_tpl
    if is_a(stack, layers.PipelinedTransformer):
        stack = stack.pipeline_stage
    return stack.block if is_a(stack, layers.StackedTransformerRepeated) else stack


def transformer_layer(task_p: pax_fiddle.Config) -> pax_fiddle.Config:
    """The template of every layer."""
    return layer_stack(task_p).transformer_layer_params_tpl


def token_embedding(task_p: pax_fiddle.Config) -> pax_fiddle.Config:
    lm = task_p.model.lm_tpl
    return lm.softmax_tpl if lm.separate_embedding_tpl is None else lm.separate_embedding_tpl


def set_lookup_style(task_p: pax_fiddle.Config, style: str) -> None:
    token_embedding(task_p).lookup_style = style
    positions = task_p.model.lm_tpl.position_emb_tpl
    if positions is not None and is_a(positions, layers.TrainablePositionalEmbedding):
        positions.lookup_style = style


def _swap(config: pax_fiddle.Config, plain: type, ours: type, *, otherwise: str) -> None:
    """Keeps the config's settings. Replacing any class but `plain` would drop a user's code."""
    if (cls := fdl.get_callable(config)) is plain:
        fdl.update_callable(config, ours)
    elif not issubclass(cls, ours):
        raise InputError(
            f"The model has a {cls.__name__} in place of Praxis's {plain.__name__}. "
            f"Derive it from {ours.__module__}.{ours.__name__}, or use {otherwise}."
        )


def use_flash_attention(task_p: pax_fiddle.Config) -> None:
    attention, otherwise = transformer_layer(task_p).tr_atten_tpl, "ATTENTION='plain'"
    _swap(task_p.model.lm_tpl, layers.TransformerLm, FlashLm, otherwise=otherwise)
    _swap(attention, layers.DotProductAttention, FlashAttention, otherwise=otherwise)


def use_chunked_loss(task_p: pax_fiddle.Config, chunk_tokens: int) -> None:
    softmax, otherwise = task_p.model.lm_tpl.softmax_tpl, "LOSS_CHUNK_TOKENS=None"
    if getattr(task_p.model.lm_tpl, "entropy_loss_weight", None):
        raise InputError(f"entropy_loss_weight needs all the logits. Use {otherwise}.")
    if is_a(softmax, layers.SharedEmbeddingSoftmax):
        _swap(softmax, layers.SharedEmbeddingSoftmax, ChunkedSharedSoftmax, otherwise=otherwise)
    else:
        _swap(softmax, layers.FullSoftmax, ChunkedSoftmax, otherwise=otherwise)
    softmax.chunk_tokens = chunk_tokens


def keep_precision(task_p: pax_fiddle.Config) -> None:
    """Puts the layers of `modeling.precise` in place of Praxis's. It leaves a user's own alone."""
    lm, layer = task_p.model.lm_tpl, transformer_layer(task_p)
    parts = [layer.ln_tpl, layer.tr_fflayer_tpl.ln_tpl, lm.final_ln_tpl]
    parts += [
        layer.tr_atten_tpl.qk_einsum_tpl,
        lm.softmax_tpl.feed_forward_tpl.linear_tpl.einsum_tpl,
    ]
    for embedding in (token_embedding(task_p), lm.position_emb_tpl):
        parts += [getattr(embedding, name, None) for name in ("array_lookup", "array_lookup_tpl")]
    for part in parts:
        if part is not None and (ours := precise.IN_PLACE_OF.get(fdl.get_callable(part))):
            fdl.update_callable(part, ours)


def name_projections(task_p: pax_fiddle.Config) -> None:
    """Lets a policy keep or offload queries, keys and values that have a matrix each."""
    product = transformer_layer(task_p).tr_atten_tpl.proj_tpl.einsum_tpl
    if fdl.get_callable(product) is base_ops.EinsumOp:
        fdl.update_callable(product, offload.NamedProjectionEinsum)


def offload_activations(task_p: pax_fiddle.Config, names: Sequence[str]) -> None:
    """Adds these to the policy by which the layers are recomputed. It leaves a pipeline alone."""
    pipeline, scan, stack = config_parts.stack_of(task_p)
    if pipeline is not None:
        return
    holder = stack if scan is None else scan
    policy = offload.Policy.of(holder.checkpoint_policy)
    holder.checkpoint_policy = dataclasses.replace(policy, offloaded=tuple(names))
    name_projections(task_p)
    if "input" in names:
        layer, otherwise = transformer_layer(task_p), "OFFLOAD_ACTIVATIONS without 'input'"
        _swap(layer, layers.Transformer, offload.NamedInputTransformer, otherwise=otherwise)


def set_declared(task_p: pax_fiddle.Config, experiment: object, family: Trait) -> None:
    """Builds this family's chosen kinds of layer, and sets the fields of its attributes."""
    for cls, edit_template in kinds.having("edit_template"):
        if cls.FAMILY is family and (kind := cls(experiment)).pattern():
            edit_template(config_parts.parts_of(task_p), kind)
    rows = {name: row for name, row in ATTRIBUTES.items() if row.family is family and row.field}
    config_parts.write(config_parts.parts_of(task_p), rows, experiment)


def shard_by_roles(task_p: pax_fiddle.Config, mesh: Mesh, shards_activations: bool) -> None:
    """Pax's own sharding, for a mesh with more axes than its builder takes."""
    batch, weights = mesh.axes_for(Role.BATCH), mesh.axes_for(Role.WEIGHTS)
    sequence = next(iter(mesh.axes_for(Role.SEQUENCE)), None)
    shape = {"ici_mesh_shape": list(mesh.ici), "dcn_mesh_shape": list(mesh.dcn)}
    task_p.model.set(**shape, mesh_axis_names=list(mesh.axes))
    # Pax feeds whole sequences, which XLA cannot regroup and cut into parts in one move.
    task_p.train.inputs_split_mapping = py_utils.NestedMap(map_1d=(batch,), map_2d=(batch, None))
    split = [batch, sequence, "mdl"]
    fdl.get_callable(task_p.model.lm_tpl).set_custom_sharding_params(
        task_p.model.lm_tpl,
        **shape,
        mesh_axis_names=list(mesh.axes),
        w_df=[weights, "mdl"],
        w_dnh=[weights, "mdl", None],
        w_vd=["mdl", weights],
        a_bld=split if shards_activations else [batch, sequence, None],
        a_blf=split,
        a_blnh=[*split, None],
        a_blv=split,
    )


def arrange_layers(task_p: pax_fiddle.Config, experiment: object) -> None:
    """Lets the stack and its scan run layers that differ."""
    traits = {t for cls in type(experiment).__mro__ for t in vars(cls).get("_traits", ())}
    mixed.arrange(table.chosen_by(experiment, traits), *config_parts.stack_of(task_p))
