"""The first weights and the weight decay of MLPerf's reference for Llama 3.1 8B.

That is NeMo on Megatron-Core, and both are Megatron's defaults, which the rules do not spell out.
"""

import dataclasses
import math

import fiddle as fdl
import jax
import optax
from flax import linen as nn
from praxis import base_layer, layers, pax_fiddle

from paxml_exps.catalog import mlperf
from paxml_exps.modeling.optimizers.layerwise import AdamW
from paxml_exps.modeling.optimizers.stacks import Stacks
from paxml_exps.recipes import configs


class ResidualProjection(layers.AttentionProjection):
    """The projection that writes to the residual stream draws its weights by `output_init`."""

    output_init: base_layer.WeightInit | None = None

    @nn.nowrap
    def create_variable(
        self, name: str, weight: base_layer.WeightHParams, **more: object
    ) -> jax.Array:
        if name == "w" and self.is_output_projection:
            weight.init = self.output_init
        return super().create_variable(name, weight, **more)


class ResidualFeedForward(layers.FeedForward):
    """The last layer of a feed-forward block draws its weights by `output_init`."""

    output_init: base_layer.WeightInit | None = None

    @nn.nowrap
    def create_child(self, name: str, params: pax_fiddle.Config) -> base_layer.BaseLayer:
        if name == "linear" and self.name == "ffn_layer2":
            params.weight_init = self.output_init
        return super().create_child(name, params)


class AdamWOnAllMatrices(AdamW):
    """It also decays the embeddings."""

    def _chain(self, stacks: Stacks) -> optax.GradientTransformation:
        return super()._chain(
            jax.tree.map(lambda s: dataclasses.replace(s, decays=len(s.shape) > 1), stacks)
        )


def set_first_weights(task_p: pax_fiddle.Config, depth: int) -> None:
    """The two matrices of a layer that add to the residual stream start smaller with depth."""
    layer, gaussian = configs.transformer_layer(task_p), base_layer.WeightInit.Gaussian
    tables = task_p.model.lm_tpl.softmax_tpl, configs.token_embedding(task_p)
    for config in (task_p.model, *tables, layer.tr_fflayer_tpl):
        config.params_init = gaussian(mlperf.LLAMA_INIT_STDDEV)
    for config, plain, ours in (
        (layer.tr_atten_tpl.proj_tpl, layers.AttentionProjection, ResidualProjection),
        (
            getattr(layer.tr_fflayer_tpl, "fflayer_tpl", None),
            layers.FeedForward,
            ResidualFeedForward,
        ),
    ):
        # QK_NORM and experts bring layers of their own, and break the rules anyway.
        if config is not None and fdl.get_callable(config) is plain:
            fdl.update_callable(config, ours)
            config.output_init = gaussian(mlperf.LLAMA_INIT_STDDEV / math.sqrt(2 * depth))


def decay_embeddings(task_p: pax_fiddle.Config) -> None:
    if fdl.get_callable(optimizer := task_p.train.learner.optimizer) is AdamW:
        fdl.update_callable(optimizer, AdamWOnAllMatrices)
