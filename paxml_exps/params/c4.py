"""Experiments on C4, up to MLPerf's GPT-3. The wiring that they use is exported here too."""

from jax import numpy as jnp
from paxml.experiment_registry import register
from praxis import layers

from paxml_exps.data.registry import TaskRegistry as TaskRegistry
from paxml_exps.params import sizes
from paxml_exps.recipes.architectures import Pipelined, Remat, SpmdTransformer
from paxml_exps.recipes.datasets import GPT_EOS_ID as GPT_EOS_ID
from paxml_exps.recipes.datasets import C4UnsupervisedDataset, SyntheticDataset
from paxml_exps.recipes.early_stopping import EarlyStoppingFn as EarlyStoppingFn
from paxml_exps.recipes.gpt3 import Gpt3, MLPerfRules
from paxml_exps.recipes.gpt3 import configure_gpt3_task as configure_gpt3_task
from paxml_exps.recipes.model import ScheduledAdam
from paxml_exps.recipes.optimizer import (
    set_adam_and_learning_rate_schedule as set_adam_and_learning_rate_schedule,
)

_PADDED_VOCAB = 51_200  # MLPerf's 50,257 pieces, rounded up to suit the TPU


class TransformerLmSpmdAdam(ScheduledAdam, SpmdTransformer):
    """An SPMD transformer in float32 under Adam. A subclass adds a mesh and a dataset."""

    NUM_LAYERS = 32
    MODEL_DIMS = 1024
    HIDDEN_DIMS = MODEL_DIMS * 4
    NUM_HEADS = 16
    DIMS_PER_HEAD: int | None = None
    FPROP_DTYPE = jnp.float32
    SPIKE_RECOVERY = False  # so that its losses are always those of Pax's own


class TransformerLmSpmdPipelineAdam(Pipelined, TransformerLmSpmdAdam):
    """The same in stages."""


@register
class LmCloudSpmdAdam(TransformerLmSpmdAdam, SyntheticDataset):
    """Two unrolled layers on synthetic data."""

    NUM_LAYERS = 2
    MODEL_DIMS = 2048
    HIDDEN_DIMS = MODEL_DIMS * 4
    DIMS_PER_HEAD = 128
    ACTIVATION_CLS = layers.GELU
    CHECKPOINT_POLICY = Remat.SAVE_EVERYTHING
    ICI_MESH_SHAPE = [1, 4, 2]


@register
class LmCloudSpmdAdamLimitSteps(LmCloudSpmdAdam):
    """A short run of LmCloudSpmdAdam."""

    NUM_TRAIN_STEPS = 4000


@register
class C4SpmdAdam(TransformerLmSpmdAdam, C4UnsupervisedDataset):
    """Unrolled layers on C4, with T5's vocabulary."""

    NUM_LAYERS = 24
    MODEL_DIMS = 2048
    HIDDEN_DIMS = MODEL_DIMS * 4
    NUM_HEADS = 32
    VOCAB_SIZE = 32_128
    ACTIVATION_CLS = layers.GELU
    CHECKPOINT_POLICY = Remat.SAVE_EVERYTHING
    ICI_MESH_SHAPE = [1, 4, 2]
    CHECKPOINT_EVERY_N_STEPS = 1000


@register
class C4SpmdPipelineAdam(TransformerLmSpmdPipelineAdam, C4SpmdAdam):
    """C4SpmdAdam in stages."""

    NUM_STAGES = 2
    ICI_MESH_SHAPE = [2, 1, 2, 2]
    MICROBATCH_SIZE = 2
    EMB_W_DATA_DIMS = ("replica", "data")
    CHECKPOINT_POLICY = Remat.SAVE_DOT_FOR_MLPERF_200B


class C4SpmdScannedAdam(C4SpmdAdam):
    """Scanned layers in bfloat16. A subclass gives the size, the heads and the mesh."""

    DIMS_PER_HEAD = 128
    VOCAB_SIZE = 32_000
    FPROP_DTYPE = jnp.bfloat16
    USE_REPEATED_LAYER = True
    CHECKPOINT_POLICY = Remat.SAVE_NOTHING
    SUMMARY_INTERVAL_STEPS = 10


@register
class C4Spmd1BAdam4Replicas(sizes.Size1B, C4SpmdScannedAdam):
    """For a v4-8."""

    NUM_HEADS = 20
    ICI_MESH_SHAPE = [1, 4, 1]
    PERCORE_BATCH_SIZE = 32


@register
class C4Spmd1BAdam4ReplicasLimitSteps(C4Spmd1BAdam4Replicas):
    """A short run of C4Spmd1BAdam4Replicas."""

    NUM_TRAIN_STEPS = 15_000


@register
class C4Spmd2BAdam4Replicas(sizes.Size2B, C4SpmdScannedAdam):
    """For a v4-8."""

    NUM_HEADS = 24
    ICI_MESH_SHAPE = [1, 4, 1]
    PERCORE_BATCH_SIZE = 32


@register
class C4Spmd16BAdam32Replicas(sizes.Size16B, C4SpmdScannedAdam):
    """For a v4-64."""

    NUM_HEADS = 48
    ICI_MESH_SHAPE = [1, 16, 2]
    PERCORE_BATCH_SIZE = 16


@register
class C4Spmd32BAdam64Replicas(sizes.Size32B, C4SpmdScannedAdam):
    """For a v4-128."""

    NUM_HEADS = 64
    ICI_MESH_SHAPE = [1, 16, 4]
    PERCORE_BATCH_SIZE = 8


class C4SpmdGpt3AdamOrgHP(sizes.Size175B, Gpt3, C4SpmdAdam):
    """GPT-3 with the paper's hyperparameters. A subclass gives the mesh."""

    NUM_HEADS = 96
    USE_REPEATED_LAYER = True


@register
class C4SpmdGpt3Tiny(C4SpmdGpt3AdamOrgHP):
    """The GPT-3 recipe for one CPU device."""

    NUM_LAYERS = 2
    MODEL_DIMS = 64
    HIDDEN_DIMS = MODEL_DIMS * 4
    NUM_HEADS = 4
    VOCAB_SIZE = 50_304
    MAX_SEQ_LEN = 128
    TRAINABLE_PE_MAX_SEQ_LEN = 2048
    EMBEDDING_LOOKUP_STYLE = "index"
    LOSS_CHUNK_TOKENS = 128
    KEEP_PRECISION = True  # imports of GPT-2 are built on this class
    CHECKPOINT_POLICY = Remat.SAVE_EVERYTHING

    ICI_MESH_SHAPE = [1, 1, 1]
    PERCORE_BATCH_SIZE = 4

    LEARNING_RATE = 3e-3
    NUM_TRAIN_STEPS = 300
    LR_COS_WARMUP = 20
    LR_COS_DECAY_START = None
    LR_COS_DECAY_END = NUM_TRAIN_STEPS
    SUMMARY_INTERVAL_STEPS = 1
    EVAL_AT_START = True
    SPIKE_RECOVERY = True


@register
class C4SpmdGpt3L16AdamOrgHP(C4SpmdGpt3AdamOrgHP):
    """A sixth of GPT-3's layers, in bfloat16."""

    NUM_LAYERS = 16
    FPROP_DTYPE = jnp.bfloat16
    ICI_MESH_SHAPE = [1, 16, 4]
    PERCORE_BATCH_SIZE = 3
    EVAL_INTERVAL_STEPS = 25_000


class _FullScale:
    """What the runs of the whole GPT-3 share."""

    VOCAB_SIZE = _PADDED_VOCAB
    SUMMARY_INTERVAL_STEPS = 1
    CHECKPOINT_MAX_TO_KEEP = 100


@register
class C4SpmdGpt3AdamOrgHPBS1p5k1536Replicas(_FullScale, C4SpmdGpt3AdamOrgHP):
    """GPT-3 without a pipeline."""

    ICI_MESH_SHAPE = [1, 64, 24]
    EVAL_INTERVAL_STEPS = 25


class C4SpmdPipelineGpt3AdamOrgHP(sizes.Size175B, Gpt3, C4SpmdPipelineAdam):
    """GPT-3 in stages. A subclass gives the mesh, the stages and the microbatch."""

    NUM_HEADS = 96


@register
class C4SpmdPipelineGpt3SmallAdam8Replicas(C4SpmdPipelineGpt3AdamOrgHP):
    """A small GPT-3 in stages, in bfloat16."""

    NUM_LAYERS = 24
    MODEL_DIMS = 3072
    HIDDEN_DIMS = MODEL_DIMS * 4
    NUM_HEADS = 24
    DIMS_PER_HEAD = 128
    VOCAB_SIZE = _PADDED_VOCAB
    FPROP_DTYPE = jnp.bfloat16
    PERCORE_BATCH_SIZE = 64
    MICROBATCH_SIZE = 8
    LEARNING_RATE = 2e-4
    EVAL_INTERVAL_STEPS = 10
    SUMMARY_INTERVAL_STEPS = 5
    CHECKPOINT_EVERY_N_STEPS = 200
    CHECKPOINT_MAX_TO_KEEP = 1000


@register
class C4SpmdPipelineGpt3AdamOrgHPBS1p5k768Replicas(_FullScale, C4SpmdPipelineGpt3AdamOrgHP):
    """GPT-3 in stages, with the paper's hyperparameters."""

    NUM_STAGES = 8
    ICI_MESH_SHAPE = [NUM_STAGES, 1, 8, 12]
    PERCORE_BATCH_SIZE = 2
    MICROBATCH_SIZE = 8
    EVAL_INTERVAL_STEPS = 25
    CHECKPOINT_EVERY_N_STEPS = 50


class C4SpmdPipelineGpt3AdamMLPerfHP(MLPerfRules, _FullScale, C4SpmdPipelineGpt3AdamOrgHP):
    """GPT-3 in stages under MLPerf's rules. A subclass also gives its validation interval."""


@register
class C4SpmdPipelineGpt3AdamMLPerfHPBS1p5k768Replicas(C4SpmdPipelineGpt3AdamMLPerfHP):
    """One of MLPerf's reference batch sizes."""

    NUM_STAGES = 8
    ICI_MESH_SHAPE = [NUM_STAGES, 1, 8, 12]
    PERCORE_BATCH_SIZE = 2
    MICROBATCH_SIZE = 8
    EVAL_INTERVAL_STEPS = 16
    CHECKPOINT_EVERY_N_STEPS = 2 * EVAL_INTERVAL_STEPS


@register
class C4SpmdPipelineGpt3AdamMLPerfHPBS2k512Replicas(C4SpmdPipelineGpt3AdamMLPerfHP):
    """One of MLPerf's reference batch sizes."""

    NUM_STAGES = 8
    ICI_MESH_SHAPE = [NUM_STAGES, 1, 8, 8]
    PERCORE_BATCH_SIZE = 4
    MICROBATCH_SIZE = 8
    STREAM_IO = True
    EVAL_INTERVAL_STEPS = 12
    CHECKPOINT_EVERY_N_STEPS = 2 * EVAL_INTERVAL_STEPS


@register
class C4SpmdPipelineGpt3AdamMLPerfHPBS3k768Replicas(C4SpmdPipelineGpt3AdamMLPerfHP):
    """One of MLPerf's reference batch sizes."""

    NUM_STAGES = 4
    ICI_MESH_SHAPE = [NUM_STAGES, 1, 16, 12]
    PERCORE_BATCH_SIZE = 4
    MICROBATCH_SIZE = 16
    STREAM_IO = True
    EVAL_INTERVAL_STEPS = 8
    CHECKPOINT_EVERY_N_STEPS = 2 * EVAL_INTERVAL_STEPS


@register
class C4SpmdPipelineGpt3AdamMLPerfHPBS4k1024Replicas(C4SpmdPipelineGpt3AdamMLPerfHP):
    """One of MLPerf's reference batch sizes."""

    NUM_STAGES = 8
    ICI_MESH_SHAPE = [NUM_STAGES, 1, 8, 16]
    PERCORE_BATCH_SIZE = 4
    MICROBATCH_SIZE = 8
    STREAM_IO = True
    EVAL_INTERVAL_STEPS = 6
    CHECKPOINT_EVERY_N_STEPS = 2 * EVAL_INTERVAL_STEPS


@register
class C4SpmdPipelineGpt3AdamMLPerfHPBS8k1024Replicas(C4SpmdPipelineGpt3AdamMLPerfHP):
    """One of MLPerf's reference batch sizes."""

    NUM_STAGES = 4
    ICI_MESH_SHAPE = [NUM_STAGES, 1, 16, 16]
    PERCORE_BATCH_SIZE = 8
    MICROBATCH_SIZE = 16
    STREAM_IO = True
    EVAL_INTERVAL_STEPS = 3
    CHECKPOINT_EVERY_N_STEPS = 2 * EVAL_INTERVAL_STEPS
