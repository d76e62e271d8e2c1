"""Finding one's way in a transformer's config."""

from typing import Any

import fiddle as fdl
from praxis import layers


def is_a(config: Any, cls: type) -> bool:
    return issubclass(fdl.get_callable(config), cls)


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
