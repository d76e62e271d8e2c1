"""Qwen2, whose queries, keys and values have biases, and what Qwen3 shares with it."""

from paxml_exps.catalog.terms.value_types import Type
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.families.llama import LlamaLike, sizes
from paxml_exps.exchange.hf.mapping.config import Config
from paxml_exps.exchange.hf.mapping.family import Gguf, Values

_INTEGER = Type("a whole number", lambda value: type(value) is int)


class QwenLike(LlamaLike):
    defaults = {
        **sizes(151_936, 32, 4096, 32, 32),
        "intermediate_size": 22_016,
        "hidden_act": "silu",
        "max_position_embeddings": 32_768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "layer_types": None,
    }
    gguf = Gguf()

    def is_local(self, config: Config, layer: int) -> bool:
        return layer >= config.get("max_window_layers", _INTEGER)

    def write(self, decoder: Decoder) -> Values:
        config = super().write(decoder)
        if any(decoder.windows):  # for the releases of transformers before layer_types
            config["max_window_layers"] = decoder.values.WINDOW_PATTERN.index("L")
        return config


class Qwen2(QwenLike):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"
    fixed = {"USE_BIAS": True, "USE_OUTPUT_BIAS": False}
    sheds = ("USE_OUTPUT_BIAS",)  # release 0.3.0 gave its imports that bias
    lacks = {"self_attention.post.b": "a bias after attention"}
