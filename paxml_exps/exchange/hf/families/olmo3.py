"""OLMo 3, whose norms follow each block, and span all the queries and all the keys of a token."""

from collections.abc import Iterator, Mapping

from paxml_exps.catalog.terms.value_types import POSITIVE
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.families.llama import LlamaLike, sizes
from paxml_exps.exchange.hf.mapping import rotary
from paxml_exps.exchange.hf.mapping.config import OBJECT, Config
from paxml_exps.exchange.hf.mapping.family import Values
from paxml_exps.exchange.hf.mapping.places import norm
from paxml_exps.exchange.hf.mapping.rotary import GLOBAL, LOCAL

_THETA = 500_000
_LOCAL_THETA = f"the rope_theta of {LOCAL}"  # no key of its own holds it


class Olmo3(LlamaLike):
    """Its local layers are never scaled.

    Transformers 4 gives them rope_theta too. Release 5 gives them the default base, unless
    rope_parameters states theirs.
    """

    model_type = "olmo3"
    architecture = "Olmo3ForCausalLM"
    defaults = {
        **sizes(50_304, 32, 4096, 32, None),
        "intermediate_size": 11_008,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": _THETA,
        "attention_bias": False,
        "sliding_window": 4096,
        "layer_types": None,
    }
    fixed = {"NORM_POLICY": "post", "QK_NORM": True, "QK_NORM_ACROSS_HEADS": True}
    places = {
        **LlamaLike.places,
        **norm("layer_norm", "post_attention_layernorm"),
        **norm("ff_layer.layer_norm", "post_feedforward_layernorm"),
    }

    def is_local(self, config: Config, layer: int) -> bool:
        return layer % 4 != 3

    def read_rotary(self, config: Config) -> Mapping[str, object] | None:
        config.values[_LOCAL_THETA] = _THETA
        return rotary.read_by_layer_type(config, _LOCAL_THETA)

    def read(self, config: Config) -> Values:
        older = config.values["rope_theta"]
        attributes = super().read(config)
        newer = Config(config.get("rope_parameters", OBJECT) or {}, config.source)
        is_stated = "rope_theta" in (newer.get(LOCAL, OBJECT) or {})
        if older != _THETA and not is_stated and "L" in str(attributes["WINDOW_PATTERN"]):
            config.beyond.append(
                f"rope_theta = {older}, which transformers 4 gives to the local layers and 5 does "
                f"not. State their base in rope_parameters, under {LOCAL}"
            )
        return attributes | {"LOCAL_ROPE_THETA": config.get(_LOCAL_THETA, POSITIVE)}

    def write(self, decoder: Decoder) -> Values:
        config, a = super().write(decoder), decoder.values
        plain = {"rope_type": "default", "rope_theta": config["rope_theta"]}
        config["rope_parameters"] = {
            GLOBAL: plain | rotary.written(a.ROPE_SCALING or {}),
            LOCAL: plain | {"rope_theta": float(a.LOCAL_ROPE_THETA or a.ROPE_THETA)},
        }
        return config

    def obstacles(self, decoder: Decoder) -> Iterator[str]:
        yield from super().obstacles(decoder)
        if (local := decoder.values.LOCAL_ROPE_THETA) not in (None, decoder.values.ROPE_THETA):
            yield f"LOCAL_ROPE_THETA: it is {local}, and transformers 4.57 would use ROPE_THETA"

    def windows_in_4_51(self, config: Mapping[str, object]) -> str | None:
        return None
