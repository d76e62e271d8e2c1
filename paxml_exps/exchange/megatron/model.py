"""A transformer's layers as Megatron's flags."""

from collections.abc import Mapping
from typing import Any

from paxml_exps.catalog.layers.shared_rows import PAX_NORM_EPSILON, Sizes
from paxml_exps.catalog.spec import Trait
from paxml_exps.errors import InputError
from paxml_exps.exchange.megatron.translation import Translation

GPT3_INIT_STD = 0.006
_ACTIVATIONS = {  # by ACTIVATION_CLS and USE_GATED_ACTIVATION
    ("GELU", False): None,
    ("SquaredReLU", False): "squared_relu",
    ("SiLU", True): "swiglu",
    ("Swish", True): "swiglu",
}
_LACKING = {
    "RELATIVE_BIAS": "T5's relative position bias",
    "REL_POS_EMB_DIM": "Transformer-XL's relative embeddings",
    "ENABLE_DCONV": "the depthwise convolution",
}


def implied_params(flags: Mapping[str, Any]) -> int:
    """The parameters of the model that Megatron builds from these flags, tied ones once."""
    get, width, hidden = flags.get, flags["hidden_size"], flags["ffn_hidden_size"]
    heads = flags["num_attention_heads"]
    qkv = width + 2 * (width // heads) * get("num_query_groups", heads)
    up = hidden * (2 if get("swiglu") else 1)
    norm = width * (1 if get("normalization") == "RMSNorm" else 2)
    layer = width * (qkv + width + up + hidden) + 2 * norm
    if not get("disable_bias_linear"):
        layer += qkv + up + 2 * width
    elif get("add_qkv_bias"):
        layer += qkv
    rows = flags["padded_vocab_size"] * (2 if get("untie_embeddings_and_output_weights") else 1)
    if flags["position_embedding_type"] == "learned_absolute":
        rows += flags["max_position_embeddings"]
    return flags["num_layers"] * layer + norm + rows * width


def _is_plain_pax(t: Translation) -> bool:
    """Whether the layers are as Praxis has them by default."""
    return not t.spec.traits & {Trait.GPT3, Trait.LLAMA}


def _is_upstream_gpt3(t: Translation) -> bool:
    """Pax's own has biases and no cap on its logits, whatever the attributes say."""
    return t.spec.has(Trait.UPSTREAM) and t.spec.has(Trait.GPT3)


def add_dimensions(t: Translation) -> None:
    """Adds the sizes that the layout is checked against."""
    heads = (sizes := Sizes(t.spec.values)).heads
    if sizes.has_own_head_width:
        raise InputError(
            f"The script for Megatron cannot express DIMS_PER_HEAD={sizes.head_width}, which is "
            "not MODEL_DIMS / NUM_HEADS. To export another model, add --set DIMS_PER_HEAD=None"
        )
    if sizes.PARAMETRIZATION:
        raise InputError(
            "The script for Megatron cannot express PARAMETRIZATION's multipliers and rates. To "
            "export the standard model, add --set PARAMETRIZATION=None, and tune its rate anew."
        )
    groups = t.read("NUM_KV_HEADS") or heads
    t.covered("NUM_HEADS", "DIMS_PER_HEAD", "MAX_SEQ_LEN")
    t.flags.update(
        num_layers=t.read("NUM_LAYERS"),
        hidden_size=t.read("MODEL_DIMS"),
        ffn_hidden_size=t.read("HIDDEN_DIMS"),
        num_attention_heads=heads,
        seq_length=t.figures.seq_len,
    )
    if groups != heads:
        t.flags.update(group_query_attention=True, num_query_groups=groups)


def _positions(t: Translation) -> None:
    learned, rotary = t.read("TRAINABLE_POSITION_EMB"), t.read("USE_ROTARY_POSITION_EMB")
    rows, theta = t.read("TRAINABLE_PE_MAX_SEQ_LEN"), t.read("ROPE_THETA", 10_000)
    sinusoids = not learned and not t.spec.has(Trait.LLAMA)
    kind = "rope" if rotary else "learned_absolute" if learned or sinusoids else "none"
    rows = rows if learned and not rotary else t.figures.seq_len
    t.flags.update(position_embedding_type=kind, max_position_embeddings=rows)
    if rotary:
        t.flags["rotary_base"] = base = max(round(theta), 1)
        if base != theta:
            t.differ("ROPE_THETA", f"Megatron takes a whole number: {base}, not {theta}.")
    if rotary and (learned or sinusoids):
        t.replace(
            "TRAINABLE_POSITION_EMB",
            f"The {'learned' if learned else 'sinusoidal'} positions beside the rotary ones are "
            "left out.",
            TRAINABLE_POSITION_EMB=False,
        )
    elif sinusoids:
        t.differ(
            "TRAINABLE_POSITION_EMB",
            "Megatron has no sinusoidal positions, and learns them.",
            rows * t.flags["hidden_size"],
        )


def _biases(t: Translation) -> None:
    in_attention = t.read("USE_BIAS") or _is_upstream_gpt3(t)
    layers, width = t.flags["num_layers"], t.flags["hidden_size"]
    if t.spec.has(Trait.LLAMA):
        t.flags.update(disable_bias_linear=True, add_qkv_bias=bool(in_attention))
        if in_attention:
            t.differ("USE_BIAS", "The attention's output has no bias.", -layers * width)
    elif not in_attention:
        why = "The attention gets biases, since the feed-forward block has them."
        t.replace("USE_BIAS", why, USE_BIAS=True)
    if _is_plain_pax(t):
        head = width // t.flags["num_attention_heads"]
        t.differ(None, "Queries lose Pax's learned scale of each dimension.", -layers * head)
        t.differ(None, "The logits lose their bias.", -t.read("VOCAB_SIZE"))


def _blocks(t: Translation) -> None:
    activation, gated = t.read("ACTIVATION_CLS"), bool(t.read("USE_GATED_ACTIVATION"))
    if flag := _ACTIVATIONS.get((activation, gated), "swiglu" if gated else None):
        t.flags.update({flag: True, "no_bias_gelu_fusion": flag == "squared_relu"})
    if (activation, gated) not in _ACTIVATIONS:
        ours, theirs = (f"gated {activation}", "SwiGLU") if gated else (activation, "GELU")
        t.differ("ACTIVATION_CLS", f"Megatron has no flag for {ours}, and uses {theirs}.")
    if t.spec.has(Trait.LLAMA):
        t.flags["normalization"] = "RMSNorm"
    t.flags["norm_epsilon"] = t.read("LAYERNORM_EPSILON", PAX_NORM_EPSILON)
    if (policy := t.read("NORM_POLICY", "pre")) != "pre":
        t.replace("NORM_POLICY", f"Norms come before each block, not {policy}.", NORM_POLICY="pre")
    for name, feature in _LACKING.items():
        if t.read(name):
            t.replace(name, f"Megatron's GPT lacks {feature}.", **{name: None})
    if (cap := t.read_or("ATTEN_LOGIT_CAP", 0)) > 0:
        t.flags["attn_logit_softcapping"] = cap
    if (model := t.read("MODEL_CLASS", "LanguageModel")) != "LanguageModel":
        t.differ("MODEL_CLASS", f"Megatron trains a plain language model, not {model}.")


def _embeddings(t: Translation) -> None:
    vocabulary, shards = t.read("VOCAB_SIZE"), t.flags["tensor_model_parallel_size"]
    padded, untied = -(-vocabulary // shards) * shards, bool(t.read("SEPARATE_EMBEDDING"))
    t.flags.update(padded_vocab_size=padded, untie_embeddings_and_output_weights=untied)
    if padded != vocabulary:
        t.differ(
            "VOCAB_SIZE",
            f"It is padded from {vocabulary:,} to {padded:,} for {shards} tensor shards, and the "
            "new rows take part in the softmax.",
            (padded - vocabulary) * t.flags["hidden_size"] * (1 + untied),
        )
    if t.read("SCALE_EMBEDDING", _is_plain_pax(t)):
        name = "SCALE_EMBEDDING" if t.spec.has(Trait.LLAMA) else None
        t.differ(name, "The input embedding is not multiplied by the root of the width.")
    if (cap := t.read("SOFTMAX_CAP_LOGITS")) and not _is_upstream_gpt3(t):
        t.differ("SOFTMAX_CAP_LOGITS", f"The output logits are not capped at {cap}.")


def _randomness(t: Translation) -> None:
    if t.spec.has(Trait.GPT3):
        t.flags["init_method_std"] = GPT3_INIT_STD
        t.differ(None, "Each block's output weights start smaller, by the root of twice the depth.")
    else:
        t.differ(None, "The initial weights have Megatron's distribution.")
    dropout = t.read("DROPOUT_PROB", 0.0)
    t.flags.update(hidden_dropout=dropout, attention_dropout=dropout)
    if dropout:
        t.differ("DROPOUT_PROB", "It also drops the embeddings, and not the feed-forward's units.")
    if (at_input := t.read("INPUT_DROPOUT_PROB")) and at_input != dropout:
        t.differ("INPUT_DROPOUT_PROB", f"The embeddings are dropped at {dropout}, not {at_input}.")


def _precision(t: Translation) -> None:
    ours, scale = t.read("FPROP_DTYPE", "float32"), t.choices.loss_scale
    dtype = "float16" if t.choices.fp16 else ours
    if scale is not None and dtype != "float16":
        raise InputError(f"--loss-scale is for float16, and this is {dtype}. Add --fp16.")
    t.flags.update(bf16=dtype == "bfloat16", fp16=dtype == "float16", loss_scale=scale)
    if dtype != ours:
        t.differ("FPROP_DTYPE", f"--fp16 replaces {ours}.")
    if (stored := t.read("PARAM_DTYPE", "float32")) != "float32":
        t.differ("PARAM_DTYPE", f"Megatron updates float32 weights, not {stored}.")
    if t.read("USE_FP8"):
        t.flags["fp8_format"] = "hybrid"
        t.replace("USE_FP8", "Megatron does not count FP8's scales as parameters.", USE_FP8=False)
    if not t.read("ALLOW_TF32", True) and dtype == "float32":
        t.environment["NVIDIA_TF32_OVERRIDE"] = "0"


def _memory(t: Translation) -> None:
    policy = t.read("CHECKPOINT_POLICY", "SAVE_EVERYTHING")
    if policy == "SAVE_NOTHING":
        t.flags.update(
            recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1
        )
    elif policy != "SAVE_EVERYTHING":
        t.flags["recompute_granularity"] = "selective"
        t.differ("CHECKPOINT_POLICY", f"In place of {policy}, only attention is recomputed.")
    if t.read("ATTENTION") == "flash" and (t.flags["bf16"] or t.flags["fp16"]):
        t.flags["attention_backend"] = "flash"  # otherwise Megatron picks a kernel


def add_layers(t: Translation) -> None:
    """Call this after the layout is added, since that pads the vocabulary."""
    for part in (_positions, _blocks, _biases, _embeddings, _randomness, _precision, _memory):
        part(t)
