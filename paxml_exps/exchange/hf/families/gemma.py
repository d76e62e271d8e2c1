"""The Gemmas, which scale their embedding, cap their logits and have windows in some layers."""

import dataclasses
import logging
import re
from collections.abc import Iterator, Mapping, Sequence

from paxml_exps.catalog.terms.value_types import COUNT, POSITIVE, TEXT
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.families.llama import LlamaLike, sizes
from paxml_exps.exchange.hf.mapping import rotary
from paxml_exps.exchange.hf.mapping.config import OBJECT, Config, Key
from paxml_exps.exchange.hf.mapping.family import Gguf, Values
from paxml_exps.exchange.hf.mapping.places import norm

_log = logging.getLogger(__name__)

_LOCAL_THETA, _PERIOD = "rope_local_base_freq", "sliding_window_pattern"
_OF_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_BESIDE_VISION = re.compile(r"^(model\.)?language_model\.")
_DEFAULTS = {
    **sizes(256_000, 26, 2304, 8, 4),
    "intermediate_size": 9216,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "layer_types": None,
}
_PLACES = {
    **LlamaLike.places,
    **norm("ff_layer.layer_norm", "pre_feedforward_layernorm"),
    **norm("pre_layer_norm", "input_layernorm"),
    **norm("post_layer_norm", "post_attention_layernorm"),
    **norm("ff_layer.pre_layer_norm", "pre_feedforward_layernorm"),
    **norm("ff_layer.post_layer_norm", "post_feedforward_layernorm"),
}


def _query_scale_width(decoder: Decoder) -> float:
    width = decoder.values.QUERY_SCALE_WIDTH or decoder.head_width
    return width if width % 1 else int(width)


def _local_theta(decoder: Decoder) -> float:
    return float(decoder.values.LOCAL_ROPE_THETA or decoder.values.ROPE_THETA)


class _GemmaLike(LlamaLike):
    defaults = {**_DEFAULTS, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    keys = {
        **LlamaLike.keys,
        "hidden_activation": Key("ACTIVATION_CLS", TEXT),
        "attn_logit_softcapping": Key(
            "ATTEN_LOGIT_CAP",
            POSITIVE.or_none(),
            write=lambda decoder: float(decoder.values.ATTEN_LOGIT_CAP or 0) or None,
        ),
        "final_logit_softcapping": Key("SOFTMAX_CAP_LOGITS", POSITIVE.or_none()),
        "query_pre_attn_scalar": Key("QUERY_SCALE_WIDTH", POSITIVE, write=_query_scale_width),
        _LOCAL_THETA: Key("LOCAL_ROPE_THETA", POSITIVE, write=_local_theta),
    }
    fixed: Mapping[str, object] = {"SCALE_EMBEDDING": True}
    # Their norms multiply by 1 + scale, as ours do.
    places = {name: dataclasses.replace(place, offset=0) for name, place in _PLACES.items()}
    heads_divide_width = True

    def is_local(self, config: Config, layer: int) -> bool:
        return layer % 2 == 0

    def write(self, decoder: Decoder) -> Values:
        config = super().write(decoder)
        config["hidden_act"] = config["hidden_activation"]  # for vLLM
        if config.get("attn_logit_softcapping"):
            # PyTorch's fused attention would leave out the cap. Transformers 4 reads the second.
            config |= dict.fromkeys(("attn_implementation", "_attn_implementation"), "eager")
        return config

    def obstacles(self, decoder: Decoder) -> Iterator[str]:
        yield from super().obstacles(decoder)
        if (width := _query_scale_width(decoder)) % 1:
            yield f"QUERY_SCALE_WIDTH: it is {width}, and no whole number"


class VaultGemma(_GemmaLike):
    model_type = "vaultgemma"
    architecture = "VaultGemmaForCausalLM"

    def windows_in_4_51(self, config: Mapping[str, object]) -> str | None:
        return None


class Gemma2(_GemmaLike):
    model_type = "gemma2"
    architecture = "Gemma2ForCausalLM"
    fixed = {**_GemmaLike.fixed, "NORM_POLICY": "primer_hybrid"}
    gguf = Gguf("GELU", "LG", scalings=(), theta=10_000, is_tied=True, scales_by_width_at=46)

    def windows_in_4_51(self, config: Mapping[str, object]) -> str | None:
        return "LG"


class Gemma3Text(_GemmaLike):
    """Its config has attn_logit_softcapping too, which its attention never applies."""

    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    defaults = {
        **_DEFAULTS,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "final_logit_softcapping": None,
        "rope_theta": 1_000_000,
        _LOCAL_THETA: 10_000,
        _PERIOD: 6,
    }
    fixed = {**Gemma2.fixed, "QK_NORM": True}
    gguf = Gguf("GELU", "LLLLLG", scales_by_width_at=62)

    def is_local(self, config: Config, layer: int) -> bool:
        return bool((layer + 1) % config.get(_PERIOD, COUNT))

    def read_rotary(self, config: Config) -> Mapping[str, object] | None:
        return rotary.read_by_layer_type(config, _LOCAL_THETA)

    def write(self, decoder: Decoder) -> Values:
        """The period is for the releases of transformers before layer_types."""
        config, pattern = super().write(decoder), decoder.values.WINDOW_PATTERN
        if re.fullmatch("L*G", pattern) or not any(decoder.windows):
            config[_PERIOD] = len(pattern) if any(decoder.windows) else 1
        elif pattern == "L":
            config[_PERIOD] = decoder.values.NUM_LAYERS + 1
        return config

    def wanted(self, names: Sequence[str], decoder: Decoder, source: str) -> list[str]:
        if any(map(_BESIDE_VISION.match, names)):
            _log.warning("Only the text model of %s is imported, without its vision.", source)
            names = [name for name in names if not _OF_VISION.match(name)]
        return super().wanted(names, decoder, source)

    def full_name(self, name: str) -> str:
        return super().full_name(_BESIDE_VISION.sub("", name))

    def windows_in_4_51(self, config: Mapping[str, object]) -> str | None:
        return "L" * (self.config(config, "the export").get(_PERIOD, COUNT) - 1) + "G"


class Gemma3(Gemma3Text):
    """A gemma3_text beside a vision model. Its own head ties the weights, and has no cap."""

    model_type = "gemma3"
    imported_as = Gemma3Text.model_type
    is_offered = False

    def config(self, values: Mapping[str, object], source: str) -> Config:
        text = Config(dict(values), source).get("text_config", OBJECT) or {}
        is_tied = values.get("tie_word_embeddings", True)
        own = {"tie_word_embeddings": is_tied, "final_logit_softcapping": None}
        return super().config({**values, **text, **own}, source)
