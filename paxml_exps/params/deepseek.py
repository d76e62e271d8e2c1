"""DeepSeek-V3's architecture on C4, at two published shapes, from random weights."""

from paxml.experiment_registry import register

from paxml_exps.catalog.attributes import tokenizers
from paxml_exps.params.today import Pretraining
from paxml_exps.recipes.architectures import Remat


class DeepSeek(Pretraining):
    """Latent attention, and small experts of which some are shared, behind a sigmoid router."""

    NUM_KV_HEADS = None
    DIMS_PER_HEAD = 192
    KV_RANK = 512
    ROTARY_INTERLEAVED = True
    SIGMOID_ROUTER = True
    BALANCE_LOSS = 1e-4


@register
class DeepSeekV3(DeepSeek):
    """DeepSeek-V3, with 8 of 256 experts and a shared one for each token, for a v5p-1024."""

    NUM_LAYERS = 61
    MODEL_DIMS = 7168
    HIDDEN_DIMS = 2048
    NUM_HEADS = 128
    QUERY_RANK = 1536
    DENSE_LAYERS = 3
    DENSE_HIDDEN_DIMS = 18_432
    NUM_EXPERTS = 256
    EXPERTS_PER_TOKEN = 8
    SHARED_EXPERTS = 1
    ROUTER_GROUPS = 8
    GROUPS_PER_TOKEN = 4
    ROUTED_SCALE = 2.5
    VOCAB_SIZE = 129_280
    DEFAULT_TOKENIZER = tokenizers.DEEPSEEK_V3
    ROPE_SCALING = {
        "rope_type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "attention_factor": 1.0,
        "beta_fast": 32,
        "beta_slow": 1,
    }
    ROPE_LOGIT_GAIN = 1.0
    MAX_SEQ_LEN = 4096
    LEARNING_RATE = 2.2e-4
    ICI_MESH_SHAPE = {"data": 64, "expert": 8}
    PERCORE_BATCH_SIZE = 6
    CHECKPOINT_POLICY = Remat.SAVE_CONTEXT_AND_OUT_PROJ
    OFFLOAD_ACTIVATIONS = ["input", "context", "out"]


@register
class Moonlight16B(DeepSeek):
    """Moonlight 16B-A3B, with 6 of 64 experts and two shared ones for each token, for a v5p-64."""

    NUM_LAYERS = 27
    MODEL_DIMS = 2048
    HIDDEN_DIMS = 1408
    NUM_HEADS = 16
    DENSE_LAYERS = 1
    DENSE_HIDDEN_DIMS = 11_264
    NUM_EXPERTS = 64
    EXPERTS_PER_TOKEN = 6
    SHARED_EXPERTS = 2
    ROUTED_SCALE = 2.446
    VOCAB_SIZE = 163_840
    LAYERNORM_EPSILON = 1e-5
    ROPE_THETA = 50_000
    ICI_MESH_SHAPE = {"data": 32}
    PERCORE_BATCH_SIZE = 4
    CHECKPOINT_POLICY = Remat.SAVE_DOT_EXCEPT_LOGITS
