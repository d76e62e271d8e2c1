"""Parameter counts and FLOPs from attributes. Tests hold them against the real models."""

from typing import Any

from paxml_exps.catalog.spec import Spec, Trait

_PLAIN_ENDS = {Trait.GPT3, Trait.LLAMA}  # no learned scale on queries, and no bias on logits
_RELATIVE_BUCKETS = 32
_DCONV_KERNEL = 3
_FP8_STATE = 3 * (1 + 1024)  # of a product: a scale and a history for input, kernel and gradient


def num_heads(experiment: Any) -> int:
    return experiment.NUM_HEADS or experiment.MODEL_DIMS // experiment.DIMS_PER_HEAD


def key_width(experiment: Any) -> int:
    """The width of all key heads together, and of all value heads."""
    heads = num_heads(experiment)
    return experiment.MODEL_DIMS // heads * (getattr(experiment, "NUM_KV_HEADS", None) or heads)


def _mlp_matrices(a: Any) -> list[tuple[int, int]]:
    widths = [a.INPUT_DIM, *[a.HIDDEN_DIM] * (a.NUM_LAYER - 1), a.OUTPUT_DIM]
    softmax = (a.INPUT_DIM, a.INPUT_DIM)
    return [*zip(widths, widths[1:], strict=False), softmax]  # noqa: RUF007


def _attention_params(spec: Spec) -> int:
    a, get = spec.values, spec.attributes.get
    width, heads = a.MODEL_DIMS, num_heads(a)
    count = 2 * (width + key_width(a)) * (width + bool(get("USE_BIAS")))
    if not spec.traits & _PLAIN_ENDS:
        count += width // heads  # Pax's learned scale of each query dimension
    if spec.has(Trait.SPMD):
        count += heads * _RELATIVE_BUCKETS if a.RELATIVE_BIAS else 0
        count += 3 * _DCONV_KERNEL * width if a.ENABLE_DCONV else 0
    elif a.REL_POS_EMB_DIM:
        count += (a.REL_POS_EMB_DIM + (2 if a.USE_BIAS else 0)) * width
    return count


def _transformer_params(spec: Spec) -> int:
    a, is_spmd = spec.values, spec.has(Trait.SPMD)
    width, hidden, bias = a.MODEL_DIMS, a.HIDDEN_DIMS, not spec.has(Trait.LLAMA)
    norm = (1 + bias) * width
    ways_up = 2 if a.USE_GATED_ACTIVATION else 1
    feed_forward = ways_up * (width + bias) * hidden + (hidden + bias) * width
    norms = 4 * norm if is_spmd and a.NORM_POLICY == "primer_hybrid" else 2 * norm
    count = a.NUM_LAYERS * (_attention_params(spec) + feed_forward + norms) + norm
    count += a.VOCAB_SIZE * (width if spec.traits & _PLAIN_ENDS else width + 1)
    if is_spmd and a.USE_FP8:
        products = (2 if a.COMBINE_QKV else 4) + ways_up + 1
        count += a.NUM_LAYERS * products * _FP8_STATE
    if is_spmd and a.SEPARATE_EMBEDDING:
        count += a.VOCAB_SIZE * width
    if is_spmd and a.TRAINABLE_POSITION_EMB:
        count += a.TRAINABLE_PE_MAX_SEQ_LEN * width
    return count


def count_params(spec: Spec) -> int:
    """Trained weights, before any padding for the mesh."""
    if spec.has(Trait.MLP):
        return sum((rows + 1) * columns for rows, columns in _mlp_matrices(spec.values))
    return _transformer_params(spec)


def training_flops_per_token(
    *,
    layers: int,
    width: int,
    hidden: int,
    gated: bool,
    vocab: int,
    seq_len: int,
    keys: int | None = None,
) -> int:
    """Forward and backward matrix products of a transformer, as PaLM counts them for MFU.

    `keys` is the width of the key heads, where it is not the model's.
    """
    attention = 2 * (width + (keys or width))
    weights = layers * (attention + (3 if gated else 2) * hidden) * width + vocab * width
    return 6 * weights + 12 * layers * width * seq_len


def flops_per_token(spec: Spec) -> int:
    a = spec.values
    if spec.has(Trait.MLP):
        return 6 * sum(rows * columns for rows, columns in _mlp_matrices(a))
    return training_flops_per_token(
        layers=a.NUM_LAYERS,
        width=a.MODEL_DIMS,
        hidden=a.HIDDEN_DIMS,
        gated=a.USE_GATED_ACTIVATION,
        vocab=a.VOCAB_SIZE,
        seq_len=a.MAX_SEQ_LEN,
        keys=key_width(a),
    )
