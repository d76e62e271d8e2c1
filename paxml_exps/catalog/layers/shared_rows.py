"""The attributes of the model that belong to no single kind of layer."""

from paxml_exps.catalog.terms.rows import Fact, View, row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import (
    BOOL,
    COUNT,
    DEPTH,
    FRACTION,
    NON_NEGATIVE,
    NUMBER,
    POSITIVE,
    SIZE,
    TEXT,
    Type,
    class_among,
    one_of,
)

PAX_NORM_EPSILON = 1e-6
DTYPES = one_of("float32", "bfloat16", "float16")
STORED_DTYPES = one_of("float32", "bfloat16")
MODELS = class_among("LanguageModel")
ACTIVATIONS = class_among(
    *("GELU", "ReLU", "SiLU", "Swish", "SquaredReLU", "CubedReLU", "LeakyReLU", "SineReLU"),
    *("ReLU6", "ELU", "Sigmoid", "Tanh", "Softplus", "Exp", "Identity"),
)
REMAT_POLICIES = one_of(
    *("SAVE_NOTHING", "SAVE_EVERYTHING", "SAVE_QKV_OUT_PROJ", "SAVE_QKV_OUT_PROJ_SEPARATE"),
    *("SAVE_OUT_PROJ", "SAVE_CONTEXT", "SAVE_CONTEXT_AND_OUT_PROJ", "SAVE_DOT_ONLY"),
    *("SAVE_DOT_WITH_NO_BATCH_DIM", "SAVE_DOT_FOR_MLPERF_200B", "SAVE_DOT_EXCEPT_LOGITS"),
    *("SAVE_DOT_EXCEPT_LOGITS_FFN1", "SAVE_ITERATION_INPUT", "SAVE_TRANSFORMER_LAYER_OUTPUT"),
    *("SAVE_QUANTIZED", "SAVE_UNET_CONV", "SAVE_UNET_ALL_CONV"),
)

# What a layer can move to the host, in the order of its forward pass: its input, the results of
# attention's three projections, attention's result before and after the output projection, and the
# results of the feed-forward block's first product and of its gate's.
OFFLOADABLE = ("input", "query", "key", "value", "context", "out", "up", "gate")
_OFFLOADED = Type(
    f"a list of different names among {', '.join(OFFLOADABLE)}, such as ['input', 'out']",
    lambda value: (
        isinstance(value, list)
        and all(name in OFFLOADABLE for name in value)
        and 0 < len(value) == len(set(value))
    ),
)


def _base(type_: Type, name: str) -> int | None:
    meaning = f"{name} of the model on which the rate was tuned."
    return row(type_.or_none(), meaning, family=Trait.SPMD, needs="PARAMETRIZATION")


class Model:
    """Model"""

    NUM_LAYERS: int = row(DEPTH, "Transformer layers.", Fact.SHAPES)
    MODEL_DIMS: int = row(SIZE, "Width of the residual stream.", Fact.SHAPES, field="lm.model_dims")
    HIDDEN_DIMS: int = row(
        SIZE, "Width of the feed-forward block.", Fact.SHAPES, field="stack.hidden_dims"
    )
    NUM_HEADS: int | None = row(
        SIZE.or_none(),
        "Attention heads. None: MODEL_DIMS / DIMS_PER_HEAD.",
        Fact.SHAPES,
        field="stack.num_heads",
    )
    NUM_KV_HEADS: int | None = row(
        SIZE.or_none(),
        "Key-value heads, which groups share. None: all.",
        Fact.SHAPES,
        field="attention.num_kv_heads",
    )
    DIMS_PER_HEAD: int | None = row(
        SIZE.or_none(), "Width of a head. None: MODEL_DIMS / NUM_HEADS.", Fact.SHAPES
    )
    VOCAB_SIZE: int = row(
        SIZE,
        "Rows of the embedding; at least the tokenizer's pieces.",
        Fact.SHAPES,
        field="lm.vocab_size",
    )
    ACTIVATION_CLS: str = row(ACTIVATIONS, "Activation of the feed-forward block.")
    USE_GATED_ACTIVATION: bool = row(
        BOOL,
        "Gate the activation with a second projection.",
        Fact.SHAPES,
        field="block.use_gated_activation",
    )
    USE_BIAS: bool = row(
        BOOL, "Biases in the attention projections.", Fact.SHAPES, field="attention.use_bias"
    )
    COMBINE_QKV: bool = row(
        BOOL,
        "One matrix for queries, keys and values.",
        Fact.SHAPES,
        Fact.ARRANGEMENT,
        field="attention.combine_qkv",
    )
    NORM_POLICY: str = row(
        one_of("pre", "post", "post_skip", "primer_hybrid"),
        "Where norms go.",
        field="layer.norm_policy",
    )
    QK_NORM: bool = row(
        BOOL,
        "RMSNorm on each head's queries and keys.",
        Fact.SHAPES,
        family=Trait.SPMD,
        default=False,
        field="attention.proj_tpl.normalizes_qk",
        wiring="qk_norm.add_to",
    )
    LAYERNORM_EPSILON: float = row(
        NON_NEGATIVE, "Epsilon of every layer norm.", field="layer.ln_tpl.epsilon"
    )
    SEPARATE_EMBEDDING: bool = row(BOOL, "Untie the input embedding from the softmax.", Fact.SHAPES)
    SCALE_EMBEDDING: bool = row(
        BOOL,
        "Multiply the input embedding by the root of MODEL_DIMS.",
        field="embedding.scale_sqrt_depth",
    )
    EMBEDDING_LOOKUP_STYLE: str = row(
        one_of("index", "matmul"),
        "Gather rows, or multiply one-hot.",
        Fact.SAME_SCORES,
        Fact.ARRANGEMENT,
        field="embedding.lookup_style",
    )
    TRAINABLE_POSITION_EMB: bool = row(
        BOOL, "Learned position embeddings, not sinusoids.", Fact.SHAPES
    )
    TRAINABLE_PE_MAX_SEQ_LEN: int = row(
        SIZE, "Rows of the learned position embedding.", Fact.SHAPES, needs="TRAINABLE_POSITION_EMB"
    )
    USE_ROTARY_POSITION_EMB: bool = row(BOOL, "Rotary embeddings in attention.")
    ROPE_THETA: float = row(
        POSITIVE,
        "The base of the rotary embeddings' wavelengths.",
        needs="USE_ROTARY_POSITION_EMB",
        field="attention.rotary_position_emb_tpl.max_timescale",
    )
    RELATIVE_BIAS: bool = row(BOOL, "T5's relative position bias in attention.", Fact.SHAPES)
    REL_POS_EMB_DIM: int | None = row(
        SIZE.or_none(), "Width of Transformer-XL's relative embeddings.", Fact.SHAPES
    )
    ENABLE_DCONV: bool = row(
        BOOL,
        "Primer's depthwise convolution on queries, keys and values.",
        Fact.SHAPES,
        field="attention.dconv_qkv",
    )
    ATTEN_LOGIT_CAP: float | None = row(
        NUMBER.or_none(),
        "Tanh cap on attention logits; 0 or less: none.",
        field="attention.atten_logit_cap",
    )
    SOFTMAX_CAP_LOGITS: float | None = row(
        NUMBER.or_none(), "Tanh cap on output logits; 0: none.", field="softmax.soft_cap_logits"
    )
    Z_LOSS: float = row(
        NON_NEGATIVE,
        "Weight of the squared log of the softmax's sum, in the training loss.",
        Fact.SAME_SCORES,
        family=Trait.SPMD,
        default=0.0,
        field="softmax.z_loss_weight",
    )
    PARAMETRIZATION: str | None = row(
        one_of("mup", "completep").or_none(),
        "Lets a rate hold at other widths, and with completep at other depths too.",
        family=Trait.SPMD,
    )
    BASE_MODEL_DIMS: int | None = _base(SIZE, "The width")
    BASE_DIMS_PER_HEAD: int | None = _base(SIZE, "The width of a head")
    BASE_NUM_LAYERS: int | None = _base(DEPTH, "For completep, the depth")
    DROPOUT_PROB: float = row(
        FRACTION, "Dropout in the layers.", Fact.SAME_SCORES, field="stack.dropout_prob"
    )
    INPUT_DROPOUT_PROB: float = row(
        FRACTION, "Dropout on the input of the first layer.", Fact.SAME_SCORES
    )
    PACKED_INPUT: bool = row(
        BOOL, "Keep attention within each packed segment.", field="lm.packed_input"
    )
    MODEL_CLASS: str = row(MODELS, "The Praxis model around the transformer.")
    NUM_LAYER: int = row(DEPTH, "Layers of an MLP.", Fact.SHAPES)
    INPUT_DIM: int = row(SIZE, "Input width of an MLP, and its vocabulary.", Fact.SHAPES)
    HIDDEN_DIM: int = row(SIZE, "Hidden width of an MLP.", Fact.SHAPES)
    OUTPUT_DIM: int = row(SIZE, "Output width of an MLP; equal to INPUT_DIM.", Fact.SHAPES)


class Memory:
    """Memory and precision"""

    FPROP_DTYPE: str = row(DTYPES, "Type of activations. float16 is only for `export megatron`.")
    PARAM_DTYPE: str = row(STORED_DTYPES, "Type of the weights. Without it, they are float32.")
    KEEP_PRECISION: bool = row(
        BOOL,
        "Give GPT-3 float32 norms and logits in bfloat16, as a Llama always has.",
        family=Trait.GPT3,
        default=False,
    )
    USE_FP8: bool = row(BOOL, "FP8 matrix products, for GPUs that have them.")
    USE_REPEATED_LAYER: bool = row(
        BOOL, "Scan over layers, which compiles one instead of all.", Fact.ARRANGEMENT
    )
    CHECKPOINT_POLICY: str = row(
        REMAT_POLICIES, "What the backward pass keeps; the rest is redone.", Fact.FREE
    )
    OFFLOAD_ACTIVATIONS: list[str] | None = row(
        _OFFLOADED.or_none(),
        "Those of each layer that wait for the backward pass in the host's memory.",
        Fact.FREE,
        family=Trait.SPMD,
    )
    ATTENTION: str = row(
        one_of("plain", "flash"), "Flash attention never holds all its logits.", Fact.FREE
    )
    LOSS_CHUNK_TOKENS: int | None = row(
        COUNT.or_none(),
        "Tokens whose logits a device holds. None: all.",
        Fact.ARRANGEMENT,
        field="softmax.chunk_tokens",
    )
    REPEAT_PREFIX_SEP: str = row(
        TEXT, "Separator in checkpoints' names for scanned layers.", Fact.ARRANGEMENT
    )


class Sizes(View, Model, Memory):
    """The model's attributes, with the sizes that they leave to be worked out."""

    @property
    def heads(self) -> int:
        return self.NUM_HEADS or self.MODEL_DIMS // (self.DIMS_PER_HEAD or 1)

    @property
    def kv_heads(self) -> int:
        return self.NUM_KV_HEADS or self.heads

    @property
    def head_width(self) -> int:
        return self.DIMS_PER_HEAD or self.MODEL_DIMS // self.heads

    @property
    def has_own_head_width(self) -> bool:
        """Whether the heads together are wider or narrower than the model."""
        return self.heads * self.head_width != self.MODEL_DIMS

    @property
    def epsilon(self) -> float:
        return PAX_NORM_EPSILON if self.LAYERNORM_EPSILON is None else self.LAYERNORM_EPSILON
