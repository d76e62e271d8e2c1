"""Between Pax's weights, a layer at a time, and transformers' tensors, by one table both ways."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from paxml_exps.catalog.shape import Weight
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import hf_config
from paxml_exps.exchange.hf.decoder import Decoder

Weights = dict[str, np.ndarray]  # under the names of pax_weights.py

_SOFTMAX, _EMBEDDING = "softmax.logits_ffn.linear.w", "embedding_lookup.emb_var"
_FINAL_SCALE, _HEAD = "final_ln.scale", "lm_head.weight"
_PROJECTIONS = ("query", "key", "value")
_BUFFERS = re.compile(r"\.attn\.(masked_)?bias$|\.inv_freq$")  # constants, saved by old releases


@dataclasses.dataclass(frozen=True)
class _Rule:
    """The tensor is the weight with its axes in the order of `groups`, each group merged."""

    ours: str
    theirs: str
    shape: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]
    offset: int = 0  # Praxis's norms multiply by 1 + scale

    @property
    def _axes(self) -> list[int]:
        return [axis for group in self.groups for axis in group]

    @property
    def their_shape(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis] for axis in group) for group in self.groups)

    def to_theirs(self, weight: np.ndarray) -> np.ndarray:
        tensor = weight.reshape(self.shape).transpose(self._axes).reshape(self.their_shape)
        tensor = tensor.astype(np.float64) + self.offset if self.offset else tensor
        return np.ascontiguousarray(tensor, np.float32)

    def to_ours(self, tensor: np.ndarray) -> np.ndarray:
        split = tensor.astype(np.float32).reshape([self.shape[axis] for axis in self._axes])
        return split.transpose(np.argsort(self._axes)) - self.offset


_SAME = (0,), (1,)
# By a weight's name without its last part, transformers' module. A layer's is below its block.
_GPT2 = {
    "position_emb": "transformer.wpe",
    "final_ln": "transformer.ln_f",
    "layer_norm": "ln_1",
    "self_attention.combined_qkv": "attn.c_attn",
    "self_attention.post": "attn.c_proj",
    "ff_layer.layer_norm": "ln_2",
    "ff_layer.ffn_layer1": "mlp.c_fc",
    "ff_layer.ffn_layer2": "mlp.c_proj",
}
_LLAMA = {
    "final_ln": "model.norm",
    "layer_norm": "input_layernorm",
    **{f"self_attention.{name}": f"self_attn.{name[0]}_proj" for name in _PROJECTIONS},
    "self_attention.post": "self_attn.o_proj",
    "ff_layer.layer_norm": "post_attention_layernorm",
    "ff_layer.ffn_layer1_gate": "mlp.gate_proj",
    "ff_layer.ffn_layer1": "mlp.up_proj",
    "ff_layer.ffn_layer2": "mlp.down_proj",
}
_MODULES = {
    hf_config.GPT2: _GPT2,
    hf_config.VAULTGEMMA: {**_LLAMA, "ff_layer.layer_norm": "pre_feedforward_layernorm"},
}


def _weights_of(decoder: Decoder, kind: str) -> Iterator[Weight]:
    """GPT-2 has one projection for all three, and always biases. Qwen2 has none after attention."""
    is_gpt2 = kind == hf_config.GPT2
    for weight in dataclasses.replace(
        decoder, attention_bias=is_gpt2 or decoder.attention_bias
    ).weights:
        module, _, part = weight.name.removeprefix("self_attention.").partition(".")
        if is_gpt2 and module == "query":
            name, dimensions = (
                f"self_attention.combined_qkv.{part}",
                ((3, None), *weight.dimensions),
            )
            yield dataclasses.replace(weight, name=name, dimensions=dimensions)
        elif not (
            module in _PROJECTIONS
            if is_gpt2
            else (kind, module, part) == (hf_config.QWEN2, "post", "b")
        ):
            yield weight


def _groups(weight: Weight, is_gpt2: bool) -> tuple[tuple[int, ...], ...]:
    """GPT-2's layers hold a product's inputs first. Every other matrix has its outputs first."""
    axes = tuple(range(len(weight.sizes)))
    if not weight.is_matrix:
        return (axes,)
    if weight.name.endswith("emb_var"):
        return _SAME
    width = int("combined_qkv" in weight.name)
    sides = (width,), axes[:width] + axes[width + 1 :]
    has_inputs_first = not weight.name.endswith("post.w")
    return sides if has_inputs_first == (is_gpt2 and bool(weight.layers)) else sides[::-1]


def _rules(decoder: Decoder, kind: str) -> list[_Rule]:
    is_gpt2, rules = kind == hf_config.GPT2, []
    table = "transformer.wte" if is_gpt2 else "model.embed_tokens"
    modules = {
        "softmax.logits_ffn": table if decoder.is_tied else "lm_head",
        "embedding_lookup": table,
        **_MODULES.get(kind, _LLAMA),
    }
    for weight in _weights_of(decoder, kind):
        ours, part = re.split(r"(?:\.linear|\.bias)?\.(?=\w+$)", weight.name)
        theirs = f"{modules[ours]}.{'bias' if part in ('b', 'bias') else 'weight'}"
        offset = int(part == "scale" and kind != hf_config.VAULTGEMMA)  # whose norms are Praxis's
        rule = _Rule(weight.name, theirs, weight.sizes, _groups(weight, is_gpt2), offset)
        block = "transformer.h" if is_gpt2 else "model.layers"
        rules += [
            dataclasses.replace(rule, ours=f"{i}.{weight.name}", theirs=f"{block}.{i}.{theirs}")
            for i in range(weight.layers or 0)
        ] or [rule]
    return rules


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def _full_name(name: str, kind: str) -> str:
    """A model that was saved without its head, as GPT-2 was, has no prefix."""
    prefix = "transformer." if kind == hf_config.GPT2 else "model."
    return name if name.startswith((prefix, "lm_head.")) else prefix + name


def to_pax(decoder: Decoder, kind: str, tensors: Mapping[str, Any], source: str) -> Weights:
    """Raises InputError unless the tensors are just those that the config describes."""
    rules = _rules(decoder, kind)
    saved_as = {_full_name(name, kind): name for name in tensors if not _BUFFERS.search(name)}
    if decoder.is_tied and _HEAD in saved_as:
        head = saved_as.pop(_HEAD)
        table = saved_as.setdefault(rules[0].theirs, head)
        if not np.array_equal(tensors[head], tensors[table]):
            raise InputError(
                f"{source} has tie_word_embeddings, but {head} differs from {table}. "
                "Set it to false in config.json."
            )
    if absent := [rule.theirs for rule in rules if rule.theirs not in saved_as]:
        raise InputError(f"{source} lacks {_listed(absent)}. Get the whole model again.")
    if extra := sorted(saved_as[name] for name in set(saved_as) - {rule.theirs for rule in rules}):
        raise InputError(
            f"{source} has tensors that its config.json does not describe, and that would be "
            f"lost: {_listed(extra)}. Save it as a plain causal language model."
        )
    weights = {}
    for rule in rules:
        tensor = tensors[name := saved_as[rule.theirs]]
        if tensor.shape != rule.their_shape:
            raise InputError(
                f"{name} of {source} has the shape {list(tensor.shape)}, but its config.json "
                f"gives {list(rule.their_shape)}. Use the config.json that was saved with it."
            )
        weights[rule.ours] = rule.to_ours(tensor)
        if not np.isfinite(weights[rule.ours]).all():
            raise InputError(f"{name} of {source} is not finite. Get the model again.")
    if kind == hf_config.QWEN2:
        zeros = np.zeros(decoder.width, np.float32)
        weights.update({f"{i}.self_attention.post.b": zeros for i in range(decoder.layers)})
    return weights


def _match_attention(decoder: Decoder, weights: Weights, layer: int) -> None:
    """GPT-2 has one projection for all three, and always biases. Llama has three."""
    attention = f"{layer}.self_attention"
    for part in "wb":
        combined = f"{attention}.combined_qkv.{part}"
        apart = [f"{attention}.{name}.{part}" for name in _PROJECTIONS]
        if decoder.is_llama and combined in weights:
            weights.update(zip(apart, weights.pop(combined), strict=True))
        elif not decoder.is_llama and apart[0] in weights:
            weights[combined] = np.stack([weights.pop(name) for name in apart])
    if not (decoder.is_llama or decoder.attention_bias):
        weights[f"{attention}.combined_qkv.b"] = np.zeros(3 * decoder.width)
        weights[f"{attention}.post.b"] = np.zeros(decoder.width)


def _match_embedding_scale(decoder: Decoder, weights: Weights, kind: str) -> None:
    """VaultGemma multiplies embeddings by the root of the width, and Llama does not."""
    power = decoder.scales_embedding - (kind == hf_config.VAULTGEMMA)
    if not power:
        return
    factor, table = decoder.width ** (power / 2), _SOFTMAX if decoder.is_tied else _EMBEDDING
    weights[table] = weights[table].astype(np.float32) * factor
    if decoder.is_tied:  # the last norm takes the factor out of the logits again
        weights[_FINAL_SCALE] = (1 + weights[_FINAL_SCALE].astype(np.float64)) / factor - 1


def from_pax(decoder: Decoder, kind: str, weights: Weights) -> Weights:
    """In float32. Raises InputError for a weight that has no place."""
    weights, rules = dict(weights), _rules(decoder, kind)
    for layer in range(decoder.layers):
        _match_attention(decoder, weights, layer)
    if odd := sorted(set(weights) ^ {rule.ours for rule in rules}):
        raise InputError(f"These weights have no counterpart in {kind}: {_listed(odd)}.")
    _match_embedding_scale(decoder, weights, kind)
    return {rule.theirs: rule.to_theirs(weights[rule.ours]) for rule in rules}
