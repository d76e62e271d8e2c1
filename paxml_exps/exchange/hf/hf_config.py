"""Between a Decoder and transformers' config.json."""

from collections.abc import Iterator
from typing import Any

from paxml_exps.catalog.attributes.value_types import (
    BOOL,
    COUNT,
    NON_NEGATIVE,
    POSITIVE,
    TEXT,
    Type,
)
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf.decoder import ACTIVATIONS, Decoder

GPT2, LLAMA, MISTRAL, QWEN2, VAULTGEMMA = "gpt2", "llama", "mistral", "qwen2", "vaultgemma"
_CLASSES = {
    GPT2: "GPT2LMHeadModel",
    LLAMA: "LlamaForCausalLM",
    VAULTGEMMA: "VaultGemmaForCausalLM",
}
_LLAMA_DEFAULTS = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
    "tie_word_embeddings": False,
    "attention_bias": False,
}
# What transformers takes for a key that config.json leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    GPT2: {
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "n_positions": 1024,
        "tie_word_embeddings": True,
    },
    LLAMA: {**_LLAMA_DEFAULTS, "max_position_embeddings": 2048},
    MISTRAL: {**_LLAMA_DEFAULTS, "num_key_value_heads": 8, "sliding_window": 4096},
    QWEN2: {**_LLAMA_DEFAULTS, "num_key_value_heads": 32, "sliding_window": 4096},
    VAULTGEMMA: {
        **_LLAMA_DEFAULTS,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
}
# Keys that change the model in a way that the recipes lack, with the value that does not.
_ONLY = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "pruned_heads": {},
    "quantization_config": None,
    "auto_map": None,
}


class _Config:
    def __init__(self, values: dict[str, Any], source: str) -> None:
        self.kind, self._source = values["model_type"], source
        self.values = {**_DEFAULTS[self.kind], **values}

    def get(self, key: str, type_: Type) -> Any:
        if not type_.accepts(value := self.values.get(key)):
            raise InputError(
                f"In config.json of {self._source}, {key} must be {type_.description}, "
                f"not {value!r}. Mend it, or save the model again."
            )
        return value

    @property
    def activation_key(self) -> str:
        keys = {GPT2: "activation_function", VAULTGEMMA: "hidden_activation"}
        return keys.get(self.kind, "hidden_act")

    @property
    def rope(self) -> dict[str, Any]:
        """Transformers 4 has rope_scaling beside rope_theta, and 5 has both in rope_parameters."""
        found = self.values.get("rope_scaling") or self.values.get("rope_parameters") or {}
        return found if isinstance(found, dict) else {"rope_type": found}


def _gpt2(config: _Config, **shared: Any) -> Decoder:
    width, heads = config.get("n_embd", COUNT), config.get("n_head", COUNT)
    return Decoder(
        layers=config.get("n_layer", COUNT),
        width=width,
        hidden=config.get("n_inner", COUNT.or_none()) or 4 * width,
        heads=heads,
        kv_heads=heads,
        positions=config.get("n_positions", COUNT),
        epsilon=config.get("layer_norm_epsilon", NON_NEGATIVE),
        attention_bias=True,
        **shared,
    )


def _llama(config: _Config, **shared: Any) -> Decoder:
    config.values["rope_theta"] = config.rope.get("rope_theta", config.values["rope_theta"])
    if config.kind == VAULTGEMMA:
        shared.update(
            scales_embedding=True,
            attention_cap=config.get("attn_logit_softcapping", POSITIVE.or_none()),
            logit_cap=config.get("final_logit_softcapping", POSITIVE.or_none()),
        )
    heads = config.get("num_attention_heads", COUNT)
    return Decoder(
        layers=config.get("num_hidden_layers", COUNT),
        width=config.get("hidden_size", COUNT),
        hidden=config.get("intermediate_size", COUNT),
        heads=heads,
        kv_heads=config.get("num_key_value_heads", COUNT.or_none()) or heads,
        positions=config.get("max_position_embeddings", COUNT),
        epsilon=config.get("rms_norm_eps", NON_NEGATIVE),
        attention_bias=config.kind == QWEN2 or bool(config.get("attention_bias", BOOL)),
        rope_theta=config.get("rope_theta", POSITIVE),
        **shared,
    )


def _slides(config: _Config, decoder: Decoder) -> bool:
    if config.kind in (GPT2, LLAMA):
        return False
    window, kinds = config.get("sliding_window", COUNT.or_none()), config.values.get("layer_types")
    if config.kind == QWEN2 and not config.values.get("use_sliding_window"):
        return False
    is_all_full = config.kind != MISTRAL and kinds == ["full_attention"] * decoder.layers
    return not is_all_full and window is not None and window < decoder.positions


def _beyond_the_recipes(config: _Config, decoder: Decoder) -> Iterator[str]:
    values = config.values
    for key, plain in _ONLY.items():
        if (value := config.rope.get(key, values.get(key))) not in (None, plain):
            yield key if isinstance(value, dict) else f"{key} = {value!r}"
    if (activation := values[config.activation_key]) not in ACTIVATIONS:
        yield f"{config.activation_key} = {activation!r}"
    if (kind := config.rope.get("rope_type", config.rope.get("type"))) not in (None, "default"):
        yield f"rope_scaling, or rope_parameters, of the type {kind!r}"
    for key in ("head_dim", "query_pre_attn_scalar"):
        if values.get(key) not in (None, decoder.head_width):
            yield f"{key} = {values[key]!r}, which is not the width over the number of heads"
    if _slides(config, decoder):
        yield f"sliding_window = {values['sliding_window']}"


def read(values: Any, source: str) -> Decoder:
    """Raises InputError with each key that the recipes cannot express."""
    kind = values.get("model_type") if isinstance(values, dict) else None
    if not isinstance(kind, str) or kind not in _DEFAULTS:
        raise InputError(
            f"{source} has the model_type {kind!r}. `hf import` takes {', '.join(_DEFAULTS)}."
        )
    config = _Config(values, source)
    decoder = (_gpt2 if kind == GPT2 else _llama)(
        config,
        vocabulary=config.get("vocab_size", COUNT),
        activation=ACTIVATIONS.get(config.get(config.activation_key, TEXT), ""),
        is_tied=bool(config.get("tie_word_embeddings", BOOL)),
    )
    if lines := [f"  {line}" for line in _beyond_the_recipes(config, decoder)]:
        head = f"{source} cannot be imported. The recipes cannot express this of its config.json:"
        raise InputError("\n".join([head, *lines, "Without it, the model would be another one."]))
    return decoder


def kind_for(decoder: Decoder) -> str:
    """Llama, which most tools read, unless there are caps. VaultGemma is a Llama with both."""
    if not decoder.is_llama:
        return GPT2
    return VAULTGEMMA if decoder.attention_cap or decoder.logit_cap else LLAMA


def write(decoder: Decoder) -> dict[str, Any]:
    """With the keys of transformers 4, which 5 reads too. The caller adds the special tokens."""
    kind = kind_for(decoder)
    activation = next(name for name, ours in ACTIVATIONS.items() if ours == decoder.activation)
    config = {
        "model_type": kind,
        "architectures": [_CLASSES[kind]],
        "vocab_size": decoder.vocabulary,
        "tie_word_embeddings": decoder.is_tied,
        "torch_dtype": "float32",
    }
    if decoder.rope_theta is None:
        return config | {
            "n_layer": decoder.layers,
            "n_embd": decoder.width,
            "n_inner": decoder.hidden,
            "n_head": decoder.heads,
            "n_positions": decoder.positions,
            "layer_norm_epsilon": float(decoder.epsilon),
            "activation_function": activation,
            **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
        }
    config |= {
        "num_hidden_layers": decoder.layers,
        "hidden_size": decoder.width,
        "intermediate_size": decoder.hidden,
        "num_attention_heads": decoder.heads,
        "num_key_value_heads": decoder.kv_heads,
        "head_dim": decoder.head_width,
        "max_position_embeddings": decoder.positions,
        "rms_norm_eps": float(decoder.epsilon),
        "rope_theta": float(decoder.rope_theta),
        "attention_bias": decoder.attention_bias,
    }
    if kind == LLAMA:
        return config | {"hidden_act": activation}
    return config | {
        "hidden_activation": activation,
        "query_pre_attn_scalar": decoder.head_width,
        "layer_types": ["full_attention"] * decoder.layers,
        "sliding_window": decoder.positions,
        "attn_logit_softcapping": decoder.attention_cap and float(decoder.attention_cap),
        "final_logit_softcapping": decoder.logit_cap and float(decoder.logit_cap),
        "attn_implementation": "eager",  # PyTorch's fused attention would leave out the cap
    }
