"""Experiments on synthetic data, for measuring models and meshes."""

from jax import numpy as jnp
from paxml.experiment_registry import register
from praxis import layers

from paxml_exps.params import sizes
from paxml_exps.recipes.architectures import (
    Mlp,
    Pipelined,
    PmapTransformer,
    Remat,
    SpmdTransformer,
)
from paxml_exps.recipes.datasets import SyntheticDataset


class LmCloudMlp(Mlp, SyntheticDataset):
    """Ten steps of an MLP that eight replicas each hold whole."""

    MESH_SHAPE = [8, 1, 1]
    NUM_TRAIN_STEPS = 10
    SUMMARY_INTERVAL_STEPS = 5
    CHECKPOINT_EVERY_N_STEPS = 5
    SPIKE_RECOVERY = False  # so that its losses are always those of Pax's own


@register
class LargeMlp(LmCloudMlp):
    """A wide MLP."""

    INPUT_DIM = 4096
    HIDDEN_DIM = 7168
    OUTPUT_DIM = INPUT_DIM


@register
class SmallMlp(LmCloudMlp):
    """A narrow MLP."""


@register
class LmCloudTransformerAdam(PmapTransformer, SyntheticDataset):
    """Data parallelism through pmap, on however many devices there are."""

    REPEAT_PREFIX_SEP = "_"
    SPIKE_RECOVERY = False  # so that its losses are always those of Pax's own


@register
class LmCloudTransformerAdamTest(LmCloudTransformerAdam):
    """A shallow model, to try pmap."""

    NUM_LAYERS = 2


@register
class LmCloudTransformerAdamLimitSteps(LmCloudTransformerAdam):
    """A short run under pmap."""

    NUM_LAYERS = 10
    NUM_TRAIN_STEPS = 2000


class LmCloudSpmd(SpmdTransformer, SyntheticDataset):
    """Scanned layers in bfloat16. A subclass gives the size and the mesh."""

    ACTIVATION_CLS = layers.GELU
    USE_REPEATED_LAYER = True
    REPEAT_PREFIX_SEP = "_"
    LEARNING_RATE = 2.5e-4
    DECAY_END = 300_000
    SPIKE_RECOVERY = False  # so that its losses are always those of Pax's own


@register
class LmCloudSpmdTest(LmCloudSpmd):
    """Small enough for one CPU device."""

    NUM_LAYERS = 2
    MODEL_DIMS = 64
    HIDDEN_DIMS = MODEL_DIMS * 4
    DIMS_PER_HEAD = 8
    ICI_MESH_SHAPE = [1, 1, 1]
    PERCORE_BATCH_SIZE = 4


@register
class LmCloudSpmd2B(sizes.Size2B, LmCloudSpmd):
    """Fully sharded data parallelism on one host."""

    ICI_MESH_SHAPE = [1, 4, 1]
    PERCORE_BATCH_SIZE = 8


@register
class LmCloudSpmd2BLimitSteps(LmCloudSpmd2B):
    """A short run of LmCloudSpmd2B."""

    NUM_TRAIN_STEPS = 300


@register
class LmCloudSpmd32B(sizes.Size32B, LmCloudSpmd):
    """A point of the weak-scaling series."""

    ICI_MESH_SHAPE = [1, 16, 4]
    PERCORE_BATCH_SIZE = 8
    CHECKPOINT_POLICY = Remat.SAVE_CONTEXT_AND_OUT_PROJ


@register
class LmCloudSpmd64B(sizes.Size64B, LmCloudSpmd):
    """A point of the weak-scaling series."""

    ICI_MESH_SHAPE = [1, 16, 8]
    PERCORE_BATCH_SIZE = 4
    CHECKPOINT_POLICY = Remat.SAVE_CONTEXT_AND_OUT_PROJ


@register
class LmCloudSpmd128B(sizes.Size128B, LmCloudSpmd):
    """A point of the weak-scaling series."""

    ICI_MESH_SHAPE = [1, 64, 4]
    PERCORE_BATCH_SIZE = 4


@register
class LmCloudSpmd256B(sizes.Size256B, LmCloudSpmd):
    """A point of the weak-scaling series."""

    ICI_MESH_SHAPE = [1, 64, 8]
    PERCORE_BATCH_SIZE = 4


@register
class LmCloudSpmd512B(sizes.Size512B, LmCloudSpmd):
    """A point of the weak-scaling series."""

    ICI_MESH_SHAPE = [1, 64, 16]
    PERCORE_BATCH_SIZE = 4


@register
class LmCloudSpmd1024B(sizes.Size1024B, LmCloudSpmd):
    """A point of the weak-scaling series."""

    ICI_MESH_SHAPE = [1, 256, 8]
    PERCORE_BATCH_SIZE = 2


class LmCloudSpmdPipeline(Pipelined, LmCloudSpmd):
    """A subclass gives the size, the mesh, the stages and the microbatch."""

    REPEAT_PREFIX_SEP = "#"


@register
class LmCloudSpmdPipeline9B(sizes.Size9B, LmCloudSpmdPipeline):
    """A deep pipeline of replicas, in float32."""

    FPROP_DTYPE = jnp.float32
    NUM_STAGES = 16
    ICI_MESH_SHAPE = [NUM_STAGES, 4, 1, 1]
    PERCORE_BATCH_SIZE = 8
    MICROBATCH_SIZE = 4


@register
class LmCloudSpmdPipeline175B(sizes.Size175B, LmCloudSpmdPipeline):
    """A stage on each GPU host, with tensor parallelism inside it and a fractional batch."""

    NUM_HEADS = 96
    MAX_SEQ_LEN = 2048
    NUM_STAGES = 8
    ICI_MESH_SHAPE = [1, 1, 1, 16]
    DCN_MESH_SHAPE = [NUM_STAGES, 1, 1, 1]
    PERCORE_BATCH_SIZE = 0.75
    MICROBATCH_SIZE = 2


@register
class LmCloudSpmdMultislice2B(sizes.Size2B, LmCloudSpmd):
    """A replica on each slice."""

    ICI_MESH_SHAPE = [1, 4, 1]
    DCN_MESH_SHAPE = [2, 1, 1]


@register
class LmCloudSpmdPipelineMultislice2B(sizes.Size2B, LmCloudSpmdPipeline):
    """A stage on each slice."""

    NUM_STAGES = 2
    ICI_MESH_SHAPE = [1, 4, 1, 1]
    DCN_MESH_SHAPE = [NUM_STAGES, 1, 1, 1]
    MICROBATCH_SIZE = 4
    EMB_W_DATA_DIMS = ("replica", "data")
    STREAM_IO = True


@register
class LmCloudSpmdPipelineMultislice2BCircular(LmCloudSpmdPipelineMultislice2B):
    """A stage on each slice, which every microbatch visits several times."""

    CIRCULAR_REPEAT = 3
    MICROBATCH_SIZE = 8
