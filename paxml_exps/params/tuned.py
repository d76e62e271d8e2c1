"""Layouts for today's chips, each found by `plan --search` and confirmed by `compile --profile`.

They keep the model, the global batch and the schedule of their base. The TPU's compiler has seen
only the one for v5e, and none was timed on a TPU.
"""

from jax import numpy as jnp
from paxml.experiment_registry import register

from paxml_exps.params import c4
from paxml_exps.recipes.architectures import Remat


@register
class C4SpmdGpt3V5p1024(c4.C4SpmdGpt3AdamOrgHPBS1p5k1536Replicas):
    """GPT-3 in bfloat16, for a v5p-1024."""

    FPROP_DTYPE = jnp.bfloat16
    ICI_MESH_SHAPE = [1, 512, 1]
    PERCORE_BATCH_SIZE = 3
    CHECKPOINT_POLICY = Remat.SAVE_DOT_EXCEPT_LOGITS
    OFFLOAD_ACTIVATIONS = ["input", "query", "key", "value", "context", "out"]
    ATTENTION = "flash"
    SPIKE_RECOVERY = True


@register
class C4SpmdGpt3V6e256(c4.C4SpmdGpt3AdamOrgHPBS1p5k1536Replicas):
    """GPT-3 in bfloat16, for a v6e-256."""

    FPROP_DTYPE = jnp.bfloat16
    ICI_MESH_SHAPE = [1, 256, 1]
    PERCORE_BATCH_SIZE = 6
    CHECKPOINT_POLICY = Remat.SAVE_CONTEXT_AND_OUT_PROJ
    OFFLOAD_ACTIVATIONS = ["input", "context", "out"]
    ATTENTION = "flash"
    SPIKE_RECOVERY = True


@register
class C4Spmd16BV5e256(c4.C4Spmd16BAdam32Replicas):
    """For a v5e-256."""

    ICI_MESH_SHAPE = [1, 256, 1]  # the search prefers [1, 16, 16], which the profile finds slower
    PERCORE_BATCH_SIZE = 2
    CHECKPOINT_POLICY = Remat.SAVE_DOT_EXCEPT_LOGITS
    ATTENTION = "flash"
    SPIKE_RECOVERY = True


@register
class C4Spmd16BV6e64(c4.C4Spmd16BAdam32Replicas):
    """For a v6e-64."""

    ICI_MESH_SHAPE = [1, 64, 1]
    PERCORE_BATCH_SIZE = 8
    CHECKPOINT_POLICY = Remat.SAVE_DOT_FOR_MLPERF_200B
    OFFLOAD_ACTIVATIONS = ["input"]
    ATTENTION = "flash"
    SPIKE_RECOVERY = True
