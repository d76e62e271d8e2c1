"""The attributes of the model and its layout."""

from paxml_exps.catalog.value_types import (
    AXES,
    BOOL,
    COUNT,
    FRACTION,
    MESH,
    NON_NEGATIVE,
    NUMBER,
    POSITIVE,
    SPLIT,
    TEXT,
    Type,
    class_among,
    one_of,
)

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

GROUPS: dict[str, dict[str, tuple[Type, str]]] = {
    "Model": {
        "NUM_LAYERS": (COUNT, "Transformer layers."),
        "MODEL_DIMS": (COUNT, "Width of the residual stream."),
        "HIDDEN_DIMS": (COUNT, "Width of the feed-forward block."),
        "NUM_HEADS": (COUNT.or_none(), "Attention heads. None: MODEL_DIMS / DIMS_PER_HEAD."),
        "NUM_KV_HEADS": (COUNT.or_none(), "Key-value heads, which groups share. None: all."),
        "DIMS_PER_HEAD": (COUNT.or_none(), "Width of a head. None: MODEL_DIMS / NUM_HEADS."),
        "VOCAB_SIZE": (COUNT, "Rows of the embedding; at least the tokenizer's pieces."),
        "ACTIVATION_CLS": (ACTIVATIONS, "Activation of the feed-forward block."),
        "USE_GATED_ACTIVATION": (BOOL, "Gate the activation with a second projection."),
        "USE_BIAS": (BOOL, "Biases in the attention projections."),
        "COMBINE_QKV": (BOOL, "One matrix for queries, keys and values."),
        "NORM_POLICY": (one_of("pre", "post", "post_skip", "primer_hybrid"), "Where norms go."),
        "LAYERNORM_EPSILON": (NON_NEGATIVE, "Epsilon of every layer norm."),
        "SEPARATE_EMBEDDING": (BOOL, "Untie the input embedding from the softmax."),
        "SCALE_EMBEDDING": (BOOL, "Multiply the input embedding by the root of MODEL_DIMS."),
        "EMBEDDING_LOOKUP_STYLE": (one_of("index", "matmul"), "Gather rows, or multiply one-hot."),
        "TRAINABLE_POSITION_EMB": (BOOL, "Learned position embeddings, not sinusoids."),
        "TRAINABLE_PE_MAX_SEQ_LEN": (COUNT, "Rows of the learned position embedding."),
        "USE_ROTARY_POSITION_EMB": (BOOL, "Rotary embeddings in attention."),
        "ROPE_THETA": (POSITIVE, "The base of the rotary embeddings' wavelengths."),
        "RELATIVE_BIAS": (BOOL, "T5's relative position bias in attention."),
        "REL_POS_EMB_DIM": (COUNT.or_none(), "Width of Transformer-XL's relative embeddings."),
        "ENABLE_DCONV": (BOOL, "Primer's depthwise convolution on queries, keys and values."),
        "ATTEN_LOGIT_CAP": (NUMBER.or_none(), "Tanh cap on attention logits; 0 or less: none."),
        "SOFTMAX_CAP_LOGITS": (NUMBER.or_none(), "Tanh cap on output logits; 0: none."),
        "DROPOUT_PROB": (FRACTION, "Dropout in the layers."),
        "INPUT_DROPOUT_PROB": (FRACTION, "Dropout on the input of the first layer."),
        "PACKED_INPUT": (BOOL, "Keep attention within each packed segment."),
        "MODEL_CLASS": (MODELS, "The Praxis model around the transformer."),
        "NUM_LAYER": (COUNT, "Layers of an MLP."),
        "INPUT_DIM": (COUNT, "Input width of an MLP, and its vocabulary."),
        "HIDDEN_DIM": (COUNT, "Hidden width of an MLP."),
        "OUTPUT_DIM": (COUNT, "Output width of an MLP; equal to INPUT_DIM."),
    },
    "Memory and precision": {
        "FPROP_DTYPE": (DTYPES, "Type of activations."),
        "PARAM_DTYPE": (STORED_DTYPES, "Type of the weights. Without it, they are float32."),
        "USE_FP8": (BOOL, "FP8 matrix products, for GPUs that have them."),
        "USE_REPEATED_LAYER": (BOOL, "Scan over layers, which compiles one instead of all."),
        "CHECKPOINT_POLICY": (REMAT_POLICIES, "What the backward pass keeps; the rest is redone."),
        "ATTENTION": (one_of("plain", "flash"), "Flash attention never holds all its logits."),
        "LOSS_CHUNK_TOKENS": (COUNT.or_none(), "Tokens whose logits a device holds. None: all."),
        "REPEAT_PREFIX_SEP": (TEXT, "Separator in checkpoints' names for scanned layers."),
    },
    "Mesh": {
        "ICI_MESH_SHAPE": (MESH.or_none(), "Devices in a slice: [(stage,) replica, data, mdl]."),
        "DCN_MESH_SHAPE": (MESH.or_none(), "Slices along the same axes."),
        "TRAINING_OPTIMIZED_SHARDING": (BOOL, "Shard activations over mdl between layers."),
        "MIN_SHARDED_MB": (NON_NEGATIVE, "A layer's weight below this size is not sharded."),
        "MESH_SHAPE": (MESH, "The mesh of an MLP: [replica, data, mdl]."),
        "MLP_WEIGHT_SHARDING": (SPLIT.or_none(), "Mesh axes of an MLP's weights."),
        "SOFTMAX_WEIGHT_SHARDING": (SPLIT.or_none(), "Mesh axes of an MLP's softmax."),
    },
    "Pipeline": {
        "NUM_STAGES": (COUNT, "Pipeline stages; the size of the mesh's stage axis."),
        "CIRCULAR_REPEAT": (COUNT, "Times that a microbatch goes round the stages."),
        "MICROBATCH_SIZE": (COUNT.or_none(), "Sequences a microbatch. Set this or the next."),
        "NUM_MICROBATCHES": (COUNT.or_none(), "Microbatches a step."),
        "STREAM_IO": (BOOL, "Stream inputs and outputs through the stages; suits DCN."),
        "PIPELINE_BROADCAST_INPUTS": (BOOL, "Pass masks from stage to stage with activations."),
        "EMB_W_DATA_DIMS": (AXES.or_none(), "Mesh axes of the embedding's width."),
    },
}
