"""Today's open models on C4, with their published shapes, from random weights.

Each names a slice that `plan` finds its layout to fit. docs/limits.md says what that is worth.
"""

from paxml.experiment_registry import register
from praxis import layers

from paxml_exps.catalog import mlperf
from paxml_exps.catalog.attributes import COSINE, tokenizers
from paxml_exps.catalog.mesh import MeshShape
from paxml_exps.recipes.architectures import Remat
from paxml_exps.recipes.datasets import C4UnsupervisedDataset
from paxml_exps.recipes.llama import Llama
from paxml_exps.recipes.mlperf_llama import MLPerfLlamaRules


def _llama3_rope(factor: float) -> dict[str, object]:
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }


class Pretraining(Llama, C4UnsupervisedDataset):
    """AdamW with a cosine, on scanned layers with flash attention and a chunked loss.

    Documents are kept apart. A subclass names its tokenizer, or else raw data must be given one.
    """

    NUM_KV_HEADS: int | None = 8
    SEPARATE_EMBEDDING = True
    MAX_SEQ_LEN = 8192
    DEFAULT_TOKENIZER: str | None = None
    RESET_AT_DOCUMENTS = True

    USE_REPEATED_LAYER = True
    ATTENTION = "flash"
    LOSS_CHUNK_TOKENS: int | None = 2048
    ICI_MESH_SHAPE: MeshShape = {"data": 1}

    LEARNING_RATE: float | None = 3e-4
    NUM_TRAIN_STEPS = 100_000
    LR_SCHEDULE = COSINE
    LR_COS_WARMUP: int | None = 2000
    LR_COS_DECAY_START: int | None = None
    LR_COS_DECAY_END: int | None = NUM_TRAIN_STEPS
    SUMMARY_INTERVAL_STEPS = 10
    EVAL_INTERVAL_STEPS = 1000
    CHECKPOINT_EVERY_N_STEPS = 1000


class Llama3(Pretraining):
    VOCAB_SIZE = 128_256
    DEFAULT_TOKENIZER = tokenizers.LLAMA3
    LAYERNORM_EPSILON = 1e-5
    ROPE_THETA = 500_000
    ROPE_SCALING = _llama3_rope(8.0)


class Qwen3(Pretraining):
    VOCAB_SIZE = 151_936
    DEFAULT_TOKENIZER = tokenizers.QWEN3
    DIMS_PER_HEAD = 128
    QK_NORM = True
    ROPE_THETA = 1_000_000
    MAX_SEQ_LEN = 4096


@register
class Llama32_1B(Llama3):
    """Llama 3.2 1B, for a v6e-8."""

    NUM_LAYERS = 16
    MODEL_DIMS = 2048
    HIDDEN_DIMS = 8192
    NUM_HEADS = 32
    SEPARATE_EMBEDDING = False
    ROPE_SCALING = _llama3_rope(32.0)
    ICI_MESH_SHAPE = {"data": 8}
    PERCORE_BATCH_SIZE = 4
    CHECKPOINT_POLICY = Remat.SAVE_CONTEXT


@register
class Llama31_8B(Llama3):
    """Llama 3.1 8B, for a v6e-16."""

    NUM_LAYERS = 32
    MODEL_DIMS = 4096
    HIDDEN_DIMS = 14_336
    NUM_HEADS = 32
    ICI_MESH_SHAPE = {"data": 16}
    PERCORE_BATCH_SIZE = 2
    CHECKPOINT_POLICY = Remat.SAVE_CONTEXT
    OFFLOAD_ACTIVATIONS: list[str] | None = ["up"]  # over a third of what would be recomputed


@register
class C4Llama31_8BMLPerf(MLPerfLlamaRules, Llama31_8B):
    """MLPerf's Llama 3.1 8B benchmark at a global batch of 32, for a v6e-16."""

    LEARNING_RATE = 8e-4
    LR_COS_WARMUP = 128
    LR_COS_DECAY_START = LR_COS_WARMUP
    EVAL_INTERVAL_STEPS = mlperf.llama_eval_interval(32)
    EVAL_STEPS = mlperf.LLAMA_EVAL_SEQUENCES // 32


@register
class Llama31_70B(Llama3):
    """Llama 3.1 70B, for a v5p-256."""

    NUM_LAYERS = 80
    MODEL_DIMS = 8192
    HIDDEN_DIMS = 28_672
    NUM_HEADS = 64
    LEARNING_RATE = 1.5e-4
    ICI_MESH_SHAPE = {"data": 128}
    PERCORE_BATCH_SIZE = 2
    CHECKPOINT_POLICY = Remat.SAVE_DOT_FOR_MLPERF_200B
    OFFLOAD_ACTIVATIONS: list[str] | None = ["input", "context", "out"]


@register
class Llama31_405B(Llama3):
    """Llama 3.1 405B, for a v5p-1024."""

    NUM_LAYERS = 126
    MODEL_DIMS = 16_384
    HIDDEN_DIMS = 53_248
    NUM_HEADS = 128
    LEARNING_RATE = 8e-5
    LR_COS_WARMUP = 8000
    ICI_MESH_SHAPE = {"data": 512}
    PERCORE_BATCH_SIZE = 1


@register
class Qwen3_600M(Qwen3):
    """Qwen3 0.6B, for a v6e-8."""

    NUM_LAYERS = 28
    MODEL_DIMS = 1024
    HIDDEN_DIMS = 3072
    NUM_HEADS = 16
    SEPARATE_EMBEDDING = False
    ICI_MESH_SHAPE = {"data": 8}
    PERCORE_BATCH_SIZE = 8
    CHECKPOINT_POLICY = Remat.SAVE_CONTEXT


@register
class Qwen3_8B(Qwen3):
    """Qwen3 8B, for a v6e-16."""

    NUM_LAYERS = 36
    MODEL_DIMS = 4096
    HIDDEN_DIMS = 12_288
    NUM_HEADS = 32
    ICI_MESH_SHAPE = {"data": 16}
    PERCORE_BATCH_SIZE = 4


@register
class Gemma3_1B(Pretraining):
    """Gemma 3 1B, with five local layers to each global one, for a v6e-8."""

    NUM_LAYERS = 26
    MODEL_DIMS = 1152
    HIDDEN_DIMS = 6912
    NUM_HEADS = 4
    NUM_KV_HEADS = 1
    DIMS_PER_HEAD = 256
    VOCAB_SIZE = 262_144
    DEFAULT_TOKENIZER = tokenizers.GEMMA3
    SEPARATE_EMBEDDING = False
    SCALE_EMBEDDING = True
    ACTIVATION_CLS = layers.GELU
    NORM_POLICY = "primer_hybrid"
    QK_NORM = True
    ROPE_THETA = 1_000_000
    SLIDING_WINDOW = 512
    WINDOW_PATTERN = "LLLLLG"
    LOCAL_ROPE_THETA = 10_000
    USE_REPEATED_LAYER = False  # its pattern does not come out even, so a scan would save nothing
    ICI_MESH_SHAPE = {"data": 8}
    PERCORE_BATCH_SIZE = 2
    CHECKPOINT_POLICY = Remat.SAVE_DOT_EXCEPT_LOGITS


@register
class SmolLM3_3B(Pretraining):
    """SmolLM3 3B, with no rotary embeddings in every fourth layer, for a v6e-8."""

    NUM_LAYERS = 36
    MODEL_DIMS = 2048
    HIDDEN_DIMS = 11_008
    NUM_HEADS = 16
    NUM_KV_HEADS = 4
    VOCAB_SIZE = 128_256
    DEFAULT_TOKENIZER = tokenizers.SMOLLM3
    SEPARATE_EMBEDDING = False
    ROPE_THETA = 5_000_000
    ROTARY_PATTERN = "RRRN"
    MAX_SEQ_LEN = 4096
    ICI_MESH_SHAPE = {"data": 8}
    PERCORE_BATCH_SIZE = 8
    CHECKPOINT_POLICY = Remat.SAVE_CONTEXT


@register
class Mixtral8x7B(Pretraining):
    """Mixtral 8x7B, with 2 of 8 experts for each token, for a v5p-128."""

    NUM_LAYERS = 32
    MODEL_DIMS = 4096
    HIDDEN_DIMS = 14_336
    NUM_HEADS = 32
    NUM_EXPERTS = 8
    VOCAB_SIZE = 32_000
    DEFAULT_TOKENIZER = tokenizers.MIXTRAL
    LAYERNORM_EPSILON = 1e-5
    ROPE_THETA = 1_000_000
    MAX_SEQ_LEN = 4096
    ICI_MESH_SHAPE = {"data": 64}
    PERCORE_BATCH_SIZE = 4
    CHECKPOINT_POLICY = Remat.SAVE_DOT_EXCEPT_LOGITS


@register
class Qwen3Moe30B(Qwen3):
    """Qwen3 30B-A3B, with 8 of 128 experts for each token, for a v5p-128."""

    NUM_LAYERS = 48
    MODEL_DIMS = 2048
    HIDDEN_DIMS = 768
    NUM_HEADS = 32
    NUM_KV_HEADS = 4
    NUM_EXPERTS = 128
    EXPERTS_PER_TOKEN = 8
    ICI_MESH_SHAPE = {"data": 64}
    PERCORE_BATCH_SIZE = 4
    CHECKPOINT_POLICY = Remat.SAVE_DOT_EXCEPT_LOGITS


@register
class GptOss20B(Pretraining):
    """gpt-oss-20b, with sinks and 4 of 32 experts for each token, for a v5p-64."""

    NUM_LAYERS = 24
    MODEL_DIMS = 2880
    HIDDEN_DIMS = 2880
    NUM_HEADS = 64
    DIMS_PER_HEAD = 64
    USE_BIAS = True
    ATTENTION_SINKS = True
    SLIDING_WINDOW = 128
    WINDOW_PATTERN = "LG"
    NUM_EXPERTS = 32
    EXPERTS_PER_TOKEN = 4
    EXPERT_BIAS = True
    GATE_LIMIT = 7.0
    BALANCE_LOSS = 0.004
    VOCAB_SIZE = 201_088
    DEFAULT_TOKENIZER = tokenizers.GPT_OSS
    LAYERNORM_EPSILON = 1e-5
    ROPE_THETA = 150_000
    ROPE_SCALING = {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    }
    MAX_SEQ_LEN = 4096
    ICI_MESH_SHAPE = {"data": 32}
    PERCORE_BATCH_SIZE = 8
    CHECKPOINT_POLICY = Remat.SAVE_DOT_EXCEPT_LOGITS
