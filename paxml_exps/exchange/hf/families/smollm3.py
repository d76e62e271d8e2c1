"""SmolLM3, a Llama in which some layers have no rotary embeddings."""

from collections.abc import Mapping

from paxml_exps.catalog.layers.kinds.rotary import UnturnedLayers
from paxml_exps.catalog.terms.value_types import BOOL, COUNT, DEPTH, Type
from paxml_exps.exchange.hf.decoder import Decoder, shortest_pattern
from paxml_exps.exchange.hf.families.llama import LlamaLike, sizes
from paxml_exps.exchange.hf.mapping.config import Config
from paxml_exps.exchange.hf.mapping.family import Values


def _are_turned(config: Config) -> list[bool]:
    """Despite its name, no_rope_layers has a 1 for each layer that has rotary embeddings."""
    depth = config.get("num_hidden_layers", DEPTH)
    flags = Type(
        f"a list with a 0 or 1 for each of the {depth} layers",
        lambda it: isinstance(it, list) and len(it) >= depth and all(map(BOOL.accepts, it)),
    )
    if stated := config.get("no_rope_layers", flags.or_none()):
        return [bool(flag) for flag in stated[:depth]]
    interval = config.get("no_rope_layer_interval", COUNT)
    return [bool((layer + 1) % interval) for layer in range(depth)]


def _flags(decoder: Decoder) -> list[int]:
    pattern = UnturnedLayers(decoder.values).ROTARY_PATTERN
    return [int(pattern[i % len(pattern)] == "R") for i in range(decoder.values.NUM_LAYERS)]


class SmolLm3(LlamaLike):
    model_type = "smollm3"
    architecture = "SmolLM3ForCausalLM"
    defaults = {
        **sizes(128_256, 36, 2048, 16, 4),
        "intermediate_size": 11_008,
        "hidden_act": "silu",
        "max_position_embeddings": 32_768,
        "rope_theta": 2_000_000,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
    }

    def is_local(self, config: Config, layer: int) -> bool:
        return not _are_turned(config)[layer]

    def read(self, config: Config) -> Values:
        letters = "".join("R" if is_turned else "N" for is_turned in _are_turned(config))
        return super().read(config) | {"ROTARY_PATTERN": shortest_pattern(letters)}

    def write(self, decoder: Decoder) -> Values:
        return super().write(decoder) | {"no_rope_layers": _flags(decoder)}

    def differing(self, decoder: Decoder, read_back: Decoder) -> list[str]:
        """The config lists every layer, so a pattern comes back at most in a shorter spelling."""
        return [name for name in super().differing(decoder, read_back) if name != "ROTARY_PATTERN"]

    def windows_in_4_51(self, config: Mapping[str, object]) -> str | None:
        return None
