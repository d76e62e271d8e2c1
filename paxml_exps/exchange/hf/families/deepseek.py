"""DeepSeek-V3: latent attention, dense first layers, shared experts and a sigmoid router."""

import dataclasses
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from paxml_exps.catalog.layers.kinds.dense_layers import DenseLayers
from paxml_exps.catalog.layers.kinds.latent_attention import LatentAttention
from paxml_exps.catalog.layers.kinds.shared_experts import SharedExperts
from paxml_exps.catalog.layers.kinds.sigmoid_router import SigmoidRouter
from paxml_exps.catalog.terms.value_types import BOOL, COUNT, NON_NEGATIVE, POSITIVE, WHOLE
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.families.llama import LlamaLike, sizes
from paxml_exps.exchange.hf.mapping import experts, rotary
from paxml_exps.exchange.hf.mapping.config import Config, Key
from paxml_exps.exchange.hf.mapping.family import Values
from paxml_exps.exchange.hf.mapping.places import Place, linear, norm

_log = logging.getLogger(__name__)

_STILL, _TURNING, _GAIN = "qk_nope_head_dim", "qk_rope_head_dim", "mscale_all_dim"
_BIAS = "ff_layer.choice_bias"
_OF_PREDICTION = re.compile(r"(.*layers\.(\d+)\.)eh_proj\.weight")
# Transformers ignores these keys, but other readers and the published code do not.
_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
_SHARED = {
    **linear("ff_layer.ffn_layer1_gate", "mlp.shared_experts.gate_proj"),
    **linear("ff_layer.ffn_layer1", "mlp.shared_experts.up_proj"),
    **linear("ff_layer.ffn_layer2", "mlp.shared_experts.down_proj"),
}


def _dense_layers(decoder: Decoder) -> int:
    a = decoder.values
    return DenseLayers(a).DENSE_LAYERS if a.NUM_EXPERTS else a.NUM_LAYERS


def _dense_width(decoder: Decoder) -> int:
    return DenseLayers(decoder.values).DENSE_HIDDEN_DIMS or decoder.values.HIDDEN_DIMS


def _mscales(scaling: Mapping[str, object], gain: float) -> Values:
    """Some readers ignore attention_factor, and take it to follow from these two keys."""
    factor, ratio = scaling["factor"], scaling.get("attention_factor")
    if not (isinstance(factor, int | float) and isinstance(ratio, int | float) and factor > 1):
        return {_GAIN: gain}
    unit = 0.1 * math.log(factor)
    return {_GAIN: gain, "mscale": round((ratio * (1 + gain * unit) - 1) / unit, 9)}


class DeepseekV3(LlamaLike):
    model_type = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"
    defaults = {
        **{k: v for k, v in sizes(129_280, 61, 7168, 128, 128).items() if k != "head_dim"},
        "hidden_act": "silu",
        "max_position_embeddings": 4096,
        "attention_bias": False,
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        _STILL: 128,
        _TURNING: 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "intermediate_size": 18_432,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    }
    keys = {
        **LlamaLike.keys,
        **experts.KEYS,
        "kv_lora_rank": Key("KV_RANK", COUNT),
        "q_lora_rank": Key("QUERY_RANK", COUNT.or_none()),
        _STILL: Key(
            "DIMS_PER_HEAD",
            COUNT,
            lambda config: config.get(_STILL, COUNT) + config.get(_TURNING, COUNT),
            lambda decoder: decoder.head_width - LatentAttention(decoder.values).ROTARY_DIMS,
        ),
        _TURNING: Key("ROTARY_DIMS", COUNT),
        "v_head_dim": Key("VALUE_DIMS", COUNT),
        "rope_interleave": Key("ROTARY_INTERLEAVED", BOOL),
        "first_k_dense_replace": Key("DENSE_LAYERS", WHOLE, write=_dense_layers),
        "intermediate_size": Key("DENSE_HIDDEN_DIMS", COUNT, write=_dense_width),
        "moe_intermediate_size": Key("HIDDEN_DIMS", COUNT),
        "n_routed_experts": Key("NUM_EXPERTS", COUNT),
        "n_shared_experts": Key("SHARED_EXPERTS", WHOLE),
        "n_group": Key("ROUTER_GROUPS", COUNT),
        "topk_group": Key("GROUPS_PER_TOKEN", COUNT),
        "routed_scaling_factor": Key("ROUTED_SCALE", POSITIVE),
    }
    aliases = {"num_local_experts": "n_routed_experts"}
    fixed = {"SIGMOID_ROUTER": True, "BALANCE_LOSS": 1e-4}  # the bias does most of the balancing
    # The published configs name code of their own, which transformers has since taken in.
    plain = {**{k: v for k, v in LlamaLike.plain.items() if k != "auto_map"}, **_ROUTER}
    places = {
        **LlamaLike.places,
        **experts.apart(),
        _BIAS: Place("mlp.gate.e_score_correction_bias", is_buffer=True),
        **linear("self_attention.query_latent", "self_attn.q_a_proj"),
        **norm("self_attention.query_latent_norm", "self_attn.q_a_layernorm"),
        **linear("self_attention.kv_latent", "self_attn.kv_a_proj_with_mqa"),
        **norm("self_attention.kv_latent_norm", "self_attn.kv_a_layernorm"),
        **linear("self_attention.key", "self_attn.kv_b_proj", interleaves=True),
        **linear("self_attention.value", "self_attn.kv_b_proj", interleaves=True, part=1),
    }
    other_places = experts.TOGETHER

    def read(self, config: Config) -> Values:
        found, given = super().read(config), Config(rotary.parameters(config), config.source)
        config.require({"head_dim": found["ROTARY_DIMS"]}, config.values)
        config.require({"num_key_value_heads": found["NUM_HEADS"]}, config.values)
        if found["ROPE_SCALING"]:
            found["ROPE_LOGIT_GAIN"] = float(given.get(_GAIN, NON_NEGATIVE.or_none()) or 0)
        if config.get("first_k_dense_replace", WHOLE) >= config.get("num_hidden_layers", COUNT):
            # Every layer is dense, so all attributes of experts stay at their defaults.
            found["HIDDEN_DIMS"] = found["DENSE_HIDDEN_DIMS"]
            for name in ("NUM_EXPERTS", "DENSE_LAYERS", "SIGMOID_ROUTER"):
                del found[name]
        return found

    def write(self, decoder: Decoder) -> Values:
        config = super().write(decoder) | _ROUTER | {"num_nextn_predict_layers": 0}
        scaling, gain = decoder.values.ROPE_SCALING, LatentAttention(decoder.values).ROPE_LOGIT_GAIN
        if scaling and gain:
            config["rope_scaling"] = rotary.written(scaling) | _mscales(scaling, float(gain))
        return config

    def differing(self, decoder: Decoder, read_back: Decoder) -> list[str]:
        """It passes over attributes that are only spelled in another way."""
        is_same = {
            "DENSE_HIDDEN_DIMS": _dense_width(decoder) == _dense_width(read_back),
            "ROPE_LOGIT_GAIN": not decoder.values.ROPE_SCALING,
        }
        return [name for name in super().differing(decoder, read_back) if not is_same.get(name)]

    def obstacles(self, decoder: Decoder) -> Iterator[str]:
        if decoder.values.NUM_EXPERTS == 1:
            yield "NUM_EXPERTS: it is 1, and would have to be at least 2"

    def beyond_4_51(self, decoder: Decoder) -> Iterator[str]:
        if not LatentAttention(decoder.values).QUERY_RANK:
            yield "QUERY_RANK"

    def places_in(self, decoder: Decoder, layer: int | None) -> Mapping[str, Place]:
        places, router = dict(self.places), SigmoidRouter(decoder.values)
        if router.GROUPS_PER_TOKEN < router.ROUTER_GROUPS:
            # Transformers 4 gives the groups that lose a rank of 0, which beats any negative one.
            places[_BIAS] = dataclasses.replace(places[_BIAS], is_lifted=True)
        if LatentAttention(decoder.values).QUERY_RANK:
            places |= linear("self_attention.query", "self_attn.q_b_proj")
        return places | _SHARED if (layer or 0) >= _dense_layers(decoder) else places

    def wanted(self, names: Sequence[str], decoder: Decoder, source: str) -> list[str]:
        matches = filter(None, map(_OF_PREDICTION.fullmatch, names))
        extra = tuple(sorted(m[1] for m in matches if int(m[2]) >= decoder.values.NUM_LAYERS))
        if extra:
            _log.warning(
                "%s of %s is left out. It predicts a further token, and the logits do not use it.",
                " and ".join(layer.rstrip(".") for layer in extra),
                source,
            )
        if not SharedExperts(decoder.values).SHARED_EXPERTS:  # transformers saves empty tensors
            names = [name for name in names if ".shared_experts." not in name]
        return super().wanted([n for n in names if not n.startswith(extra)], decoder, source)
