"""The Llama family: RMSNorm, rotary grouped-query attention, a gated block, and no biases."""

import math

import fiddle as fdl
from jax import numpy as jnp
from praxis import base_layer, layers, pax_fiddle

from paxml_exps.catalog.layers.shared_rows import Sizes
from paxml_exps.catalog.spec import Trait
from paxml_exps.modeling.grouped_attention import GroupedAttention, GroupedFlashAttention
from paxml_exps.recipes import configs
from paxml_exps.recipes.architectures import SpmdTransformer
from paxml_exps.recipes.model import ScheduledAdam

_INIT_GAIN = math.sqrt(2 / 5)  # over the root of a weight's fan-in


class Llama(ScheduledAdam, SpmdTransformer):
    """Llama's layers at any size and on any mesh. A subclass adds a mesh and a dataset."""

    _traits = {Trait.LLAMA}

    NUM_KV_HEADS: int | None = None
    DIMS_PER_HEAD: int | None = None
    NUM_HEADS: int | None = 16
    COMBINE_QKV = False
    USE_ROTARY_POSITION_EMB = True
    ROPE_THETA: float = 10_000
    LAYERNORM_EPSILON = 1e-6
    ACTIVATION_CLS = layers.SiLU
    USE_GATED_ACTIVATION = True
    SCALE_EMBEDDING = False
    ATTEN_LOGIT_CAP = 0.0
    SOFTMAX_CAP_LOGITS: float | None = None
    EMBEDDING_LOOKUP_STYLE = "index"
    PARAM_DTYPE = jnp.float32
    MIN_SHARDED_MB = 0.1

    OPTIMIZER: str | None = "adamw"
    WEIGHT_DECAY = 0.1
    CLIP_GRADIENT_NORM_TO_VALUE = 1.0
    ADAM_BETA2 = 0.95
    ADAM_EPSILON = 1e-8

    CHECKPOINT_EVERY_MINUTES: float | None = 30

    def architecture(self) -> pax_fiddle.Config:
        task_p = super().architecture()
        task_p.model.dtype = self.PARAM_DTYPE
        self._set_layers(task_p)
        configs.keep_precision(task_p)
        configs.name_projections(task_p)
        self._set_initial_weights(task_p)
        self._keep_small_weights_whole(task_p)
        configs.set_declared(task_p, self, Trait.LLAMA)
        return task_p

    def _has_own_head_width(self) -> bool:
        return Sizes(self).has_own_head_width

    def _set_layers(self, task_p: pax_fiddle.Config) -> None:
        lm, layer = task_p.model.lm_tpl, configs.transformer_layer(task_p)
        norm = pax_fiddle.Config(layers.RmsNorm, epsilon=self.LAYERNORM_EPSILON, direct_scale=False)
        layer.ln_tpl, layer.tr_fflayer_tpl.ln_tpl = norm.clone(), norm.clone()
        lm.final_ln_tpl = norm
        layer.tr_fflayer_tpl.has_bias = lm.softmax_tpl.feed_forward_tpl.has_bias = False
        configs.token_embedding(task_p).scale_sqrt_depth = self.SCALE_EMBEDDING
        if not self.TRAINABLE_POSITION_EMB:
            lm.position_emb_tpl = None

        attention, is_flash = layer.tr_atten_tpl, self.ATTENTION == "flash"
        fdl.update_callable(attention, GroupedFlashAttention if is_flash else GroupedAttention)
        attention.set(num_kv_heads=self.NUM_KV_HEADS, internal_enable_per_dim_scale=False)
        attention.rotary_position_emb_tpl.max_timescale = self.ROPE_THETA
        if self._has_own_head_width():
            configs.layer_stack(task_p).dim_per_head = self.DIMS_PER_HEAD
            attention.scale_query_by_dim_per_head = True

    def _set_initial_weights(self, task_p: pax_fiddle.Config) -> None:
        """Only the feed-forward block has a weight whose fan-in is not the model's width."""
        for config in (task_p.model, task_p.model.lm_tpl.softmax_tpl):
            config.params_init = base_layer.WeightInit.Gaussian(_INIT_GAIN / self.MODEL_DIMS**0.5)
        block = configs.transformer_layer(task_p).tr_fflayer_tpl
        block.params_init = base_layer.WeightInit.GaussianSqrtFanIn(_INIT_GAIN)

    def _keep_small_weights_whole(self, task_p: pax_fiddle.Config) -> None:
        def is_small(columns: int) -> bool:
            size = self.MODEL_DIMS * columns * jnp.dtype(self.PARAM_DTYPE).itemsize
            return size < self.MIN_SHARDED_MB * 2**20

        lm, layer = task_p.model.lm_tpl, configs.transformer_layer(task_p)
        sizes = Sizes(self)
        layer.tr_atten_tpl.shard_kv_weights = not is_small(sizes.kv_heads * sizes.head_width)
        if is_small(self.MODEL_DIMS):
            layer.tr_atten_tpl.weight_split_dims_mapping.proj = None
        if is_small(self.HIDDEN_DIMS):
            layer.tr_fflayer_tpl.weight_split_dims_mapping.set(ffn0=None, ffn1=None)
        if is_small(self.VOCAB_SIZE):
            for table in (lm.softmax_tpl, configs.token_embedding(task_p)):
                table.weight_split_dims_mapping.wt = None
        if self.TRAINABLE_POSITION_EMB and is_small(self.TRAINABLE_PE_MAX_SEQ_LEN):
            lm.position_emb_tpl.weight_split_dims_mapping.wt = None
