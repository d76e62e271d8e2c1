"""Finding one's way in a transformer's config, and swapping its parts."""

from typing import Any

import fiddle as fdl
from praxis import layers

from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.spec import Trait
from paxml_exps.errors import InputError
from paxml_exps.modeling.attention import FlashAttention, FlashLm
from paxml_exps.modeling.softmax import ChunkedSharedSoftmax, ChunkedSoftmax
from paxml_exps.training import config_parts
from paxml_exps.training.config_parts import is_a as is_a


def layer_stack(task_p: Any) -> Any:
    """The StackedTransformer config, inside any pipeline and scan."""
    stack = task_p.model.lm_tpl.stacked_transformer_tpl
    if is_a(stack, layers.PipelinedTransformer):
        stack = stack.pipeline_stage
    return stack.block if is_a(stack, layers.StackedTransformerRepeated) else stack


def transformer_layer(task_p: Any) -> Any:
    """The template of every layer."""
    return layer_stack(task_p).transformer_layer_params_tpl


def token_embedding(task_p: Any) -> Any:
    lm = task_p.model.lm_tpl
    return lm.softmax_tpl if lm.separate_embedding_tpl is None else lm.separate_embedding_tpl


def set_lookup_style(task_p: Any, style: str) -> None:
    token_embedding(task_p).lookup_style = style
    positions = task_p.model.lm_tpl.position_emb_tpl
    if positions is not None and is_a(positions, layers.TrainablePositionalEmbedding):
        positions.lookup_style = style


def _swap(config: Any, plain: type, ours: type, *, otherwise: str) -> None:
    """Keeps the config's settings. Replacing any class but `plain` would drop a user's code."""
    if (cls := fdl.get_callable(config)) is plain:
        fdl.update_callable(config, ours)
    elif not issubclass(cls, ours):
        raise InputError(
            f"The model has a {cls.__name__} in place of Praxis's {plain.__name__}. "
            f"Derive it from {ours.__module__}.{ours.__name__}, or use {otherwise}."
        )


def use_flash_attention(task_p: Any) -> None:
    attention, otherwise = transformer_layer(task_p).tr_atten_tpl, "ATTENTION='plain'"
    _swap(task_p.model.lm_tpl, layers.TransformerLm, FlashLm, otherwise=otherwise)
    _swap(attention, layers.DotProductAttention, FlashAttention, otherwise=otherwise)


def use_chunked_loss(task_p: Any, chunk_tokens: int) -> None:
    softmax, otherwise = task_p.model.lm_tpl.softmax_tpl, "LOSS_CHUNK_TOKENS=None"
    if getattr(task_p.model.lm_tpl, "entropy_loss_weight", None):
        raise InputError(f"entropy_loss_weight needs all the logits. Use {otherwise}.")
    if is_a(softmax, layers.SharedEmbeddingSoftmax):
        _swap(softmax, layers.SharedEmbeddingSoftmax, ChunkedSharedSoftmax, otherwise=otherwise)
    else:
        _swap(softmax, layers.FullSoftmax, ChunkedSoftmax, otherwise=otherwise)
    softmax.chunk_tokens = chunk_tokens


def set_declared(task_p: Any, experiment: object, family: Trait) -> None:
    """Sets the fields of the attributes whose rows name this family."""
    rows = {name: row for name, row in ATTRIBUTES.items() if row.family is family and row.field}
    config_parts.write(config_parts.parts_of(task_p), rows, experiment)
