"""Llama, and the base class of every family that is built like it."""

from collections.abc import Iterator, Mapping

from paxml_exps.catalog.terms.value_types import BOOL, COUNT, DEPTH, NON_NEGATIVE, POSITIVE, TEXT
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.mapping import rotary
from paxml_exps.exchange.hf.mapping.config import Config, Key
from paxml_exps.exchange.hf.mapping.family import Family, Gguf, Values
from paxml_exps.exchange.hf.mapping.places import ends, linear, norm
from paxml_exps.exchange.hf.mapping.rotary import GLOBAL, LOCAL


def sizes(vocabulary: int, layers: int, width: int, heads: int, kv_heads: int | None) -> Values:
    """Returns the defaults that all of these families have, with their usual values."""
    return {
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": None,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000,
        "tie_word_embeddings": False,
    }


class LlamaLike(Family):
    """The keys and tensors that most families share. Each has only the keys of its `defaults`.

    Attributes:
        heads_divide_width: Transformers asks for that, even if heads have a width of their own.
    """

    keys = {
        **Family.keys,
        "num_hidden_layers": Key("NUM_LAYERS", DEPTH),
        "hidden_size": Key("MODEL_DIMS", COUNT),
        "intermediate_size": Key("HIDDEN_DIMS", COUNT),
        "num_attention_heads": Key("NUM_HEADS", COUNT),
        "num_key_value_heads": Key("NUM_KV_HEADS", COUNT.or_none()),
        "head_dim": Key("DIMS_PER_HEAD", COUNT.or_none(), write=lambda model: model.head_width),
        "max_position_embeddings": Key("MAX_SEQ_LEN", COUNT),
        "rms_norm_eps": Key("LAYERNORM_EPSILON", NON_NEGATIVE),
        "hidden_act": Key("ACTIVATION_CLS", TEXT),
        "attention_bias": Key("USE_BIAS", BOOL),
        "rope_theta": Key("ROPE_THETA", POSITIVE),
        "sliding_window": Key("SLIDING_WINDOW", COUNT.or_none()),
    }
    places = {
        **ends("model.embed_tokens"),
        **norm("final_ln", "model.norm"),
        **norm("layer_norm", "input_layernorm"),
        **linear("self_attention.query", "self_attn.q_proj"),
        **linear("self_attention.key", "self_attn.k_proj"),
        **linear("self_attention.value", "self_attn.v_proj"),
        **linear("self_attention.post", "self_attn.o_proj", inputs=(1, 2)),
        **norm("self_attention.query.query_norm", "self_attn.q_norm"),
        **norm("self_attention.key.key_norm", "self_attn.k_norm"),
        **norm("ff_layer.layer_norm", "post_attention_layernorm"),
        **linear("ff_layer.ffn_layer1_gate", "mlp.gate_proj"),
        **linear("ff_layer.ffn_layer1", "mlp.up_proj"),
        **linear("ff_layer.ffn_layer2", "mlp.down_proj"),
    }
    heads_divide_width = False

    def is_local(self, config: Config, layer: int) -> bool:
        """Says whether this layer has the window, in a config without layer_types."""
        return True

    def read_rotary(self, config: Config) -> Mapping[str, object] | None:
        """Returns ROPE_SCALING, and puts the bases under the keys of transformers 4."""
        return rotary.read(config)

    def _window_pattern(self, config: Config) -> str:
        has_window, stated = config.values["sliding_window"], config.values.get("layer_types")
        layers = range(config.get("num_hidden_layers", DEPTH))
        kinds = [LOCAL if self.is_local(config, i) and has_window else GLOBAL for i in layers]
        if stated is not None and stated != kinds:
            known = (LOCAL, GLOBAL) if has_window else (GLOBAL,)
            listed = stated if isinstance(stated, list) and "layer_types" in self.defaults else []
            if len(listed) == len(layers) and all(kind in known for kind in listed):
                kinds = listed
            else:
                config.beyond.append(
                    "layer_types, which do not agree with its layers and its window"
                )
        return "".join("L" if kind == LOCAL else "G" for kind in kinds)

    def read(self, config: Config) -> Values:
        scaling = self.read_rotary(config)
        if "use_sliding_window" in self.defaults and not config.values["use_sliding_window"]:
            config.values["sliding_window"] = None
        attributes = super().read(config) | {"ROPE_SCALING": scaling}
        if "sliding_window" in self.defaults:
            attributes["WINDOW_PATTERN"] = self._window_pattern(config)
        return attributes

    def write(self, decoder: Decoder) -> Values:
        config, a = super().write(decoder), decoder.values
        if "use_sliding_window" in self.defaults:
            config["use_sliding_window"] = bool(a.SLIDING_WINDOW)
        if "layer_types" in self.defaults:
            config["layer_types"] = [LOCAL if window else GLOBAL for window in decoder.windows]
            if "use_sliding_window" not in self.defaults:
                # Transformers then makes a mask for the window even if no layer has it.
                config["sliding_window"] = a.SLIDING_WINDOW or decoder.positions
        if a.ROPE_SCALING:
            config["rope_scaling"] = rotary.written(a.ROPE_SCALING)
        return config

    def differing(self, decoder: Decoder, read_back: Decoder) -> list[str]:
        """Where one side has no window, it is enough to name the window."""
        have_windows = any(decoder.windows) and any(read_back.windows)
        names = super().differing(decoder, read_back)
        return [name for name in names if have_windows or name != "WINDOW_PATTERN"]

    def obstacles(self, decoder: Decoder) -> Iterator[str]:
        if self.heads_divide_width and decoder.values.MODEL_DIMS % decoder.heads:
            yield f"NUM_HEADS: it is {decoder.heads}, and would have to divide MODEL_DIMS"


class Llama(LlamaLike):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    defaults = {
        **sizes(32_000, 32, 4096, 32, None),
        "intermediate_size": 11_008,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "attention_bias": False,
    }
    heads_divide_width = True
    gguf = Gguf(scalings=("linear", "llama3", "yarn"))
