"""The families of models. Pax's `model_params` builds each, and we wire what it leaves out."""

import fiddle as fdl
from jax import numpy as jnp
from paxml.tasks.lm import model_params
from praxis import layers, pax_fiddle
from praxis.layers.injection import fp8_nvidia_gpu

from paxml_exps.catalog.attributes import lenient
from paxml_exps.catalog.mesh import MeshShape, declared_mesh
from paxml_exps.catalog.spec import Trait
from paxml_exps.modeling import kinds
from paxml_exps.modeling.mlp import NextTokenMlp
from paxml_exps.recipes import configs
from paxml_exps.recipes.model import Model
from paxml_exps.recipes.parametrized import parametrize
from paxml_exps.training.configs.config_parts import is_a

Remat = layers.AutodiffCheckpointType


class _ForPax:
    """An experiment as Pax's builders read it. They also set up an optimizer, which we replace."""

    DECAY_END = 0

    def __init__(self, experiment: "SpmdTransformer") -> None:
        self._experiment = experiment
        if mesh := declared_mesh(experiment):  # whose axes may be named
            ici, dcn = (
                list(sizes) if mesh.is_listed else [1, 1, 1] for sizes in (mesh.ici, mesh.dcn)
            )
            self.ICI_MESH_SHAPE = ici
            self.DCN_MESH_SHAPE = None if experiment.DCN_MESH_SHAPE is None else dcn
        if experiment._has_own_head_width():
            self.DIMS_PER_HEAD = None

    def __getattr__(self, name: str) -> object:
        return getattr(self._experiment, name)


class Mlp(Model):
    """A stack of dense layers between a tied embedding and softmax."""

    _traits = {Trait.MLP}

    NUM_LAYER = 8
    INPUT_DIM = 1024
    HIDDEN_DIM = 1024
    OUTPUT_DIM = INPUT_DIM

    MESH_SHAPE = [1, 1, 1]
    MLP_WEIGHT_SHARDING = [-1, -1]
    SOFTMAX_WEIGHT_SHARDING = [-1, -1]
    TRAINING_OPTIMIZED_SHARDING = True
    DECAY_END = 300_000

    def architecture(self) -> pax_fiddle.Config:
        task_p = model_params.ClassificationModelAdam.task(self)
        fdl.update_callable(task_p.model, NextTokenMlp)
        return task_p


class Transformer(Model):
    """What the pmap and SPMD transformers have in common."""

    _traits = {Trait.TRANSFORMER}

    VOCAB_SIZE = 32_000
    ACTIVATION_CLS = layers.ReLU
    USE_GATED_ACTIVATION = False
    USE_BIAS = False
    ATTEN_LOGIT_CAP = 50.0
    DROPOUT_PROB = 0.0
    PACKED_INPUT = True
    USE_REPEATED_LAYER = False
    REPEAT_PREFIX_SEP = "#"

    OPTIMIZER: str | None = None
    ADAM_BETA1 = 0.9
    ADAM_BETA2 = 0.99
    ADAM_EPSILON = 1e-6
    NESTEROV = False
    NORMALIZE_GRADIENTS = False
    SCHEDULE_FREE = False
    SCHEDULE_FREE_BETA = 0.9

    def task(self) -> pax_fiddle.Config:
        task_p = super().task()
        task_p.train.learner.repeat_prefix_sep = self.REPEAT_PREFIX_SEP
        for kind, edit_task in kinds.having("edit_task"):
            edit_task(task_p, kind(self))
        parametrize(self, task_p)
        return task_p


class PmapTransformer(Transformer):
    """A decoder that every attached device holds whole. It declares no mesh."""

    NUM_LAYERS = 32
    MODEL_DIMS = 1024
    HIDDEN_DIMS = MODEL_DIMS * 4
    NUM_HEADS = 16
    INPUT_DROPOUT_PROB = 0.0
    REL_POS_EMB_DIM: int | None = None
    DECAY_END = 300_000

    def architecture(self) -> pax_fiddle.Config:
        return model_params.TransformerLmPmapAdam.task(self)


class SpmdTransformer(Transformer):
    """A decoder sharded over a mesh of [replica, data, mdl]."""

    _traits = {Trait.SPMD}
    _pax_builder = model_params.TransformerLmSpmdAdafactor

    NUM_LAYERS = 10
    MODEL_DIMS = 2048
    HIDDEN_DIMS = MODEL_DIMS * 4
    NUM_HEADS: int | None = None
    DIMS_PER_HEAD: int | None = 128
    COMBINE_QKV = True
    NORM_POLICY = "pre"
    SEPARATE_EMBEDDING = False
    EMBEDDING_LOOKUP_STYLE = "matmul"
    TRAINABLE_POSITION_EMB = False
    TRAINABLE_PE_MAX_SEQ_LEN = 16_384
    USE_ROTARY_POSITION_EMB = False
    RELATIVE_BIAS = False
    ENABLE_DCONV = False
    SOFTMAX_CAP_LOGITS: float | None = 30.0
    MODEL_CLASS = layers.LanguageModel

    FPROP_DTYPE = jnp.bfloat16
    USE_FP8 = False
    CHECKPOINT_POLICY = Remat.SAVE_NOTHING
    ATTENTION = "plain"
    LOSS_CHUNK_TOKENS: int | None = None

    ICI_MESH_SHAPE: MeshShape | None = None
    DCN_MESH_SHAPE: MeshShape | None = [1, 1, 1]
    TRAINING_OPTIMIZED_SHARDING = True

    def _has_own_head_width(self) -> bool:
        """Whether the heads do not add up to the width, which Pax's builder would refuse."""
        return False

    def architecture(self) -> pax_fiddle.Config:
        task_p = self._pax_builder.task(_ForPax(self))
        lm, layer = task_p.model.lm_tpl, configs.transformer_layer(task_p)
        if (mesh := declared_mesh(self)) and not mesh.is_listed:
            configs.shard_by_roles(task_p, mesh, self.TRAINING_OPTIMIZED_SHARDING)
        lm.packed_input = self.PACKED_INPUT
        layer.tr_atten_tpl.use_bias = self.USE_BIAS
        configs.set_lookup_style(task_p, self.EMBEDDING_LOOKUP_STYLE)
        if self.USE_FP8:
            attention, dense = layer.tr_atten_tpl, layer.tr_fflayer_tpl.fflayer_tpl
            for projection in (
                attention.proj_tpl,
                attention.combined_qkv_proj_tpl,
                dense.linear_tpl,
            ):
                projection.einsum_tpl = pax_fiddle.Config(fp8_nvidia_gpu.Fp8EinsumOp)
        if self.ATTENTION == "flash":
            configs.use_flash_attention(task_p)
        if self.LOSS_CHUNK_TOKENS:
            configs.use_chunked_loss(task_p, self.LOSS_CHUNK_TOKENS)
        if lenient(self).KEEP_PRECISION:
            configs.keep_precision(task_p)
        is_unrolled = is_a(lm.stacked_transformer_tpl, layers.StackedTransformer)
        if is_unrolled and self.CHECKPOINT_POLICY != Remat.SAVE_EVERYTHING:
            lm.stacked_transformer_tpl.set(remat=True, checkpoint_policy=self.CHECKPOINT_POLICY)
        names = lenient(self).OFFLOAD_ACTIVATIONS
        if names and self.CHECKPOINT_POLICY != Remat.SAVE_EVERYTHING:
            configs.offload_activations(task_p, names)
        configs.arrange_layers(task_p, self)
        configs.set_declared(task_p, self, Trait.SPMD)
        return task_p


class Pipelined(SpmdTransformer):
    """Put it first among the bases of an SPMD experiment to split its layers into stages.

    The mesh becomes [stage, replica, data, mdl].
    """

    _traits = {Trait.PIPELINE}
    _pax_builder = model_params.TransformerLmSpmdPipelineAdafactor

    NUM_STAGES = 1
    CIRCULAR_REPEAT = 1
    MICROBATCH_SIZE: int | None = None
    NUM_MICROBATCHES: int | None = None
    STREAM_IO = False
    PIPELINE_BROADCAST_INPUTS = False
    EMB_W_DATA_DIMS: str | tuple[str, ...] = "data"
    DCN_MESH_SHAPE = [1, 1, 1, 1]
    USE_REPEATED_LAYER = False

    def architecture(self) -> pax_fiddle.Config:
        task_p = super().architecture()
        if self.USE_REPEATED_LAYER:
            # Praxis's pipeline fails on any summary from a scanned layer. A layer's are level 3.
            task_p.summary_verbosity = 2
        return task_p
