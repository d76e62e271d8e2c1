"""Between Pax's weights, a layer at a time, and transformers' tensors, by one table both ways."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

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


_VECTOR, _SAME, _TRANSPOSED = ((0,),), ((0,), (1,)), ((1,), (0,))


def _embeddings(d: Decoder, table: str) -> Iterator[_Rule]:
    yield _Rule(_SOFTMAX, table if d.is_tied else _HEAD, (d.width, d.vocabulary), _TRANSPOSED)
    if not d.is_tied:
        yield _Rule(_EMBEDDING, table, (d.vocabulary, d.width), _SAME)


def _gpt2(d: Decoder) -> Iterator[_Rule]:
    def norm(ours: str, theirs: str) -> Iterator[_Rule]:
        yield _Rule(f"{ours}.scale", f"{theirs}.weight", (d.width,), _VECTOR, offset=1)
        yield _Rule(f"{ours}.bias", f"{theirs}.bias", (d.width,), _VECTOR)

    def dense(ours: str, theirs: str, *shape: int) -> Iterator[_Rule]:
        yield _Rule(f"{ours}.linear.w", f"{theirs}.weight", shape, _SAME)
        yield _Rule(f"{ours}.bias.b", f"{theirs}.bias", shape[1:], _VECTOR)

    width, heads = d.width, (d.heads, d.head_width)
    yield from _embeddings(d, "transformer.wte.weight")
    yield _Rule("position_emb.emb_var", "transformer.wpe.weight", (d.positions, width), _SAME)
    yield from norm("final_ln", "transformer.ln_f")
    for i in range(d.layers):
        block, qkv = f"transformer.h.{i}", f"{i}.self_attention.combined_qkv"
        yield from norm(f"{i}.layer_norm", f"{block}.ln_1")
        yield _Rule(
            f"{qkv}.w", f"{block}.attn.c_attn.weight", (3, width, *heads), ((1,), (0, 2, 3))
        )
        yield _Rule(f"{qkv}.b", f"{block}.attn.c_attn.bias", (3, *heads), ((0, 1, 2),))
        post = f"{i}.self_attention.post"
        yield _Rule(f"{post}.w", f"{block}.attn.c_proj.weight", (width, *heads), ((1, 2), (0,)))
        yield _Rule(f"{post}.b", f"{block}.attn.c_proj.bias", (width,), _VECTOR)
        yield from norm(f"{i}.ff_layer.layer_norm", f"{block}.ln_2")
        yield from dense(f"{i}.ff_layer.ffn_layer1", f"{block}.mlp.c_fc", width, d.hidden)
        yield from dense(f"{i}.ff_layer.ffn_layer2", f"{block}.mlp.c_proj", d.hidden, width)


def _llama_attention(d: Decoder, ours: str, theirs: str, kind: str) -> Iterator[_Rule]:
    for name in _PROJECTIONS:
        heads = d.heads if name == "query" else d.kv_heads, d.head_width
        weight, tensor = f"{ours}.{name}", f"{theirs}.{name[0]}_proj"
        yield _Rule(f"{weight}.w", f"{tensor}.weight", (d.width, *heads), ((1, 2), (0,)))
        if d.attention_bias:
            yield _Rule(f"{weight}.b", f"{tensor}.bias", heads, ((0, 1),))
    shape = d.width, d.heads, d.head_width
    yield _Rule(f"{ours}.post.w", f"{theirs}.o_proj.weight", shape, ((0,), (1, 2)))
    if d.attention_bias and kind != hf_config.QWEN2:
        yield _Rule(f"{ours}.post.b", f"{theirs}.o_proj.bias", (d.width,), _VECTOR)


def _llama(d: Decoder, kind: str) -> Iterator[_Rule]:
    is_gemma = kind == hf_config.VAULTGEMMA  # whose norms are like Praxis's

    def norm(ours: str, theirs: str) -> _Rule:
        return _Rule(f"{ours}.scale", f"{theirs}.weight", (d.width,), _VECTOR, int(not is_gemma))

    yield from _embeddings(d, "model.embed_tokens.weight")
    yield norm("final_ln", "model.norm")
    second_norm = "pre_feedforward_layernorm" if is_gemma else "post_attention_layernorm"
    for i in range(d.layers):
        block = f"model.layers.{i}"
        yield norm(f"{i}.layer_norm", f"{block}.input_layernorm")
        yield from _llama_attention(d, f"{i}.self_attention", f"{block}.self_attn", kind)
        yield norm(f"{i}.ff_layer.layer_norm", f"{block}.{second_norm}")
        for ours, theirs, shape in (
            ("ffn_layer1_gate", "gate_proj", (d.width, d.hidden)),
            ("ffn_layer1", "up_proj", (d.width, d.hidden)),
            ("ffn_layer2", "down_proj", (d.hidden, d.width)),
        ):
            weight, tensor = f"{i}.ff_layer.{ours}.linear.w", f"{block}.mlp.{theirs}.weight"
            yield _Rule(weight, tensor, shape, _TRANSPOSED)


def _rules(decoder: Decoder, kind: str) -> list[_Rule]:
    return list(_gpt2(decoder) if kind == hf_config.GPT2 else _llama(decoder, kind))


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
