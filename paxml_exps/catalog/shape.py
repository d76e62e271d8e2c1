"""Parameter counts and FLOPs from attributes. Tests hold them against the real models."""

from collections.abc import Iterable
from typing import Any

from paxml_exps.catalog.spec import Spec, Trait

Sides = tuple[int, int]  # of a matrix

SAME_MODEL = 0.01  # a class's code may add this share of weights before formulas are refused
_PLAIN_ENDS = {Trait.GPT3, Trait.LLAMA}  # no learned scale on queries, and no bias on logits
_RELATIVE_BUCKETS = 32
_DCONV_KERNEL = 3
_FP8_STATE = 3 * (1 + 1024)  # of a product: a scale and a history for input, kernel and gradient


def num_heads(experiment: Any) -> int:
    return experiment.NUM_HEADS or experiment.MODEL_DIMS // experiment.DIMS_PER_HEAD


def head_width(experiment: Any) -> int:
    stated = getattr(experiment, "DIMS_PER_HEAD", None)
    return stated or experiment.MODEL_DIMS // num_heads(experiment)


def query_width(experiment: Any) -> int:
    """The width of all query heads together: the model's, unless a class's code says otherwise."""
    return num_heads(experiment) * head_width(experiment)


def key_width(experiment: Any) -> int:
    """The width of all key heads together, and of all value heads."""
    heads = getattr(experiment, "NUM_KV_HEADS", None) or num_heads(experiment)
    return heads * head_width(experiment)


def layer_matrices(a: Any) -> list[Sides]:
    """The matrices of one layer of a transformer."""
    attention = [query_width(a), key_width(a)] * 2
    feed_forward = [a.HIDDEN_DIMS] * (3 if a.USE_GATED_ACTIVATION else 2)
    return [(a.MODEL_DIMS, side) for side in attention + feed_forward]


def matrices(a: Any) -> list[Sides]:
    """Those of all its layers, and its embeddings."""
    tables = [a.VOCAB_SIZE] * (2 if getattr(a, "SEPARATE_EMBEDDING", False) else 1)
    if getattr(a, "TRAINABLE_POSITION_EMB", False):
        tables.append(a.TRAINABLE_PE_MAX_SEQ_LEN)
    return layer_matrices(a) * a.NUM_LAYERS + [(a.MODEL_DIMS, side) for side in tables]


def weights_in(some: Iterable[Sides]) -> int:
    return sum(rows * columns for rows, columns in some)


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
    queries: int | None = None,
) -> int:
    """Forward and backward matrix products of a transformer, as PaLM counts them for MFU.

    `keys` and `queries` are the widths of those heads, where they are not the model's.
    """
    queries = queries or width
    attention = 2 * (queries + (keys or width))
    weights = layers * (attention + (3 if gated else 2) * hidden) * width + vocab * width
    return 6 * weights + attention_flops(layers, queries, seq_len)


def attention_flops(layers: int, queries: int, seq_len: int) -> int:
    """A token's, forward and backward, against every position: the masked half too."""
    return 12 * layers * queries * seq_len


def transformer_flops(a: Any, seq_len: int) -> int:
    return training_flops_per_token(
        layers=a.NUM_LAYERS,
        width=a.MODEL_DIMS,
        hidden=a.HIDDEN_DIMS,
        gated=a.USE_GATED_ACTIVATION,
        vocab=a.VOCAB_SIZE,
        seq_len=seq_len,
        keys=key_width(a),
        queries=query_width(a),
    )


def flops_per_token(spec: Spec) -> int:
    a = spec.values
    if spec.has(Trait.MLP):
        return 6 * weights_in(_mlp_matrices(a))
    return transformer_flops(a, a.MAX_SEQ_LEN)
