"""Phi-3 and phi-4, which fuse a layer's projections, and may turn only a part of each head."""

from paxml_exps.catalog.layers.kinds.rotary import PartialRotary
from paxml_exps.catalog.terms.rope import ORIGINAL
from paxml_exps.catalog.terms.value_types import POSITIVE
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.families.llama import LlamaLike, sizes
from paxml_exps.exchange.hf.mapping import rotary
from paxml_exps.exchange.hf.mapping.config import Config, Key
from paxml_exps.exchange.hf.mapping.family import Values
from paxml_exps.exchange.hf.mapping.places import fused

_FRACTION = "partial_rotary_factor"


def _fraction(decoder: Decoder) -> float:
    return float(PartialRotary(decoder.values).ROTARY_FRACTION)


class Phi3(LlamaLike):
    model_type = "phi3"
    architecture = "Phi3ForCausalLM"
    defaults = {
        **sizes(32_064, 32, 3072, 32, None),
        "intermediate_size": 8192,
        "hidden_act": "silu",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        _FRACTION: 1.0,
    }
    keys = {**LlamaLike.keys, _FRACTION: Key("ROTARY_FRACTION", POSITIVE.up_to(1), write=_fraction)}
    # The published configs still name the code that they had before transformers knew them.
    plain = {key: v for key, v in LlamaLike.plain.items() if key not in (_FRACTION, "auto_map")}
    places = {
        **LlamaLike.places,
        **fused("self_attn.qkv_proj", *(f"self_attention.{n}" for n in ("query", "key", "value"))),
        **fused("mlp.gate_up_proj", "ff_layer.ffn_layer1_gate", "ff_layer.ffn_layer1"),
    }

    def read_rotary(self, config: Config) -> None:
        """Transformers takes su and yarn for longrope here, and knows no other scaling."""
        given = rotary.parameters(config)
        config.values |= {key: given[key] for key in ("rope_theta", _FRACTION) if key in given}
        kind = given.get("rope_type", given.get("type"))
        if kind in ("longrope", "su", "yarn"):
            config.beyond.append(
                f"rope_scaling, or rope_parameters, of the type {kind!r}: phi3's longrope turns "
                "each token by other angles once the sequence grows past its original length"
            )
        elif kind != "default" and given.keys() - {"rope_theta", _FRACTION}:
            config.beyond.append(f"rope_scaling, or rope_parameters, of the type {kind!r}")

    def write(self, decoder: Decoder) -> Values:
        return super().write(decoder) | {ORIGINAL: decoder.positions}
