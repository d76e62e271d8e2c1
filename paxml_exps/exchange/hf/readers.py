"""The config.json of an export, with what the programs that read it need.

Transformers 4.57 and 5 compute every model that can be exported. This module knows where
transformers 4.51, llama.cpp and vLLM read other keys, or ignore some.
"""

import itertools
import logging
from collections.abc import Iterator
from typing import Any

from paxml_exps.catalog.terms.rope import ORIGINAL
from paxml_exps.exchange.hf import hf_config
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.families import GEMMA2, GEMMA3_TEXT, GPT2, VAULTGEMMA

_log = logging.getLogger(__name__)

# Transformers 4.51 looks torch_dtype up in PyTorch, and fails with this name in its message.
# Later releases take dtype in its place.
NEEDS_NEWER = "this_model_needs_transformers_4_57_or_later"
# llama.cpp's pattern of windows for each Gemma, and the layers of the 27B model that it knows.
_GEMMAS_OF_LLAMA_CPP = {GEMMA2: ("LG", 46), GEMMA3_TEXT: ("LLLLLG", 62)}


def _has_windows_at(decoder: Decoder, pattern: str) -> bool:
    kinds = zip(decoder.windows, itertools.cycle(pattern))
    return not decoder.window or all(bool(window) == (kind == "L") for window, kind in kinds)


def _is_untruncated(decoder: Decoder) -> bool:
    return (decoder.rope_scaling or {}).get("truncate") is False


def _yarns_context(decoder: Decoder) -> float | None:
    """Transformers 4.51 ignores YaRN's factor, and takes it to be this over the original one."""
    scaling = decoder.rope_scaling or {}
    return scaling["factor"] * scaling[ORIGINAL] if scaling.get("rope_type") == "yarn" else None


def _beyond_transformers_4_51(decoder: Decoder, config: dict[str, Any]) -> Iterator[str]:
    """It has no layer_types. A Gemma's windows follow a rule, and any other's are in each layer."""
    pattern = "LG" if config["model_type"] == GEMMA2 else "L"
    if config["model_type"] == GEMMA3_TEXT:
        pattern = "L" * (config.get("sliding_window_pattern", 6) - 1) + "G"
    if config["model_type"] != VAULTGEMMA and not _has_windows_at(decoder, pattern):
        yield "WINDOW_PATTERN"
    context = _yarns_context(decoder)
    if _is_untruncated(decoder) or (context and context != config["max_position_embeddings"]):
        yield "ROPE_SCALING"


def _beyond_llama_cpp(decoder: Decoder, kind: str) -> Iterator[str]:
    """What its converter drops without a word. It refuses a vaultgemma, which it does not know."""
    if kind == VAULTGEMMA:
        return
    pattern, largest = _GEMMAS_OF_LLAMA_CPP.get(kind, ("G", None))
    scaling = (decoder.rope_scaling or {}).get("rope_type")
    heads = decoder.width // decoder.heads if decoder.layers == largest else decoder.head_width
    is_masked = (decoder.window or 0) < decoder.positions
    is_a_llama = not (largest or decoder.has_qk_norm or kind == "qwen2")
    differs = {
        "ACTIVATION_CLS": decoder.activation != ("GELU" if largest or kind == GPT2 else "SiLU"),
        "SLIDING_WINDOW": is_masked and not _has_windows_at(decoder, pattern),
        "QUERY_SCALE_WIDTH": (decoder.query_scale_width or decoder.head_width) != heads,
        "ROPE_THETA": kind == GEMMA2 and decoder.rope_theta != 10_000,
        "ROPE_SCALING": _is_untruncated(decoder)
        or (scaling and kind == GEMMA2)
        or (scaling == "llama3" and not is_a_llama),
        "SEPARATE_EMBEDDING": kind == GEMMA2 and not decoder.is_tied,
        "NORMALIZE_ROUTING": decoder.experts and not decoder.normalizes_routing,
    }
    yield from (name for name, is_other in differs.items() if is_other)


def config_for(decoder: Decoder, kind: str, dtype: str) -> dict[str, Any]:
    """All of an export's config.json but its special ids."""
    config = hf_config.write(decoder, kind) | {"dtype": dtype, "torch_dtype": dtype}
    if kind == GPT2:
        config["n_ctx"] = decoder.positions  # for llama.cpp
    if "hidden_activation" in config:
        config["hidden_act"] = config["hidden_activation"]  # for vLLM
    if decoder.attention_cap:
        # PyTorch's fused attention would leave out the cap. Transformers 4 reads the second key.
        config |= dict.fromkeys(("attn_implementation", "_attn_implementation"), "eager")
    if (context := _yarns_context(decoder)) and context > decoder.positions:
        config["max_position_embeddings"] = round(context)
    if beyond := " and ".join(_beyond_transformers_4_51(decoder, config)):
        config["torch_dtype"] = NEEDS_NEWER
        _log.warning(
            "This export needs transformers 4.57 or later. Release 4.51 cannot express its %s, "
            "and will refuse it.",
            beyond,
        )
    if beyond := ", ".join(_beyond_llama_cpp(decoder, kind)):
        _log.warning(
            "llama.cpp's %s has no place for this model's %s, so a GGUF file of it would compute "
            "something else.",
            *(kind, beyond),
        )
    return config
