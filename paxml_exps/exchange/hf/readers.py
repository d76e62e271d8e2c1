"""The config.json of an export, with what the programs that read it need.

Transformers 4.57 and 5 compute every model that can be exported. Transformers 4.51 and llama.cpp
ignore some keys, and each family says what they compute instead.
"""

import itertools
import logging
from collections.abc import Iterator

from paxml_exps.catalog.terms.rope import ORIGINAL
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.families import FAMILIES
from paxml_exps.exchange.hf.mapping.family import Family, Gguf, Values

_log = logging.getLogger(__name__)

# Transformers 4.51 looks torch_dtype up in PyTorch, and fails with this name in its message.
# Later releases take dtype in its place.
NEEDS_NEWER = "this_model_needs_transformers_4_57_or_later"


def _has_windows_at(decoder: Decoder, pattern: str) -> bool:
    kinds = zip(decoder.windows, itertools.cycle(pattern))
    return not any(decoder.windows) or all(bool(window) == (k == "L") for window, k in kinds)


def _is_untruncated(decoder: Decoder) -> bool:
    return (decoder.values.ROPE_SCALING or {}).get("truncate") is False


def _yarns_context(decoder: Decoder) -> float | None:
    """Transformers 4.51 ignores YaRN's factor, and takes it to be this over the original one."""
    scaling = decoder.values.ROPE_SCALING or {}
    return scaling["factor"] * scaling[ORIGINAL] if scaling.get("rope_type") == "yarn" else None


def _beyond_transformers_4_51(decoder: Decoder, family: Family, config: Values) -> Iterator[str]:
    if (pattern := family.windows_in_4_51(config)) is None:
        return
    if not _has_windows_at(decoder, pattern):
        yield "WINDOW_PATTERN"
    context = _yarns_context(decoder)
    if _is_untruncated(decoder) or (context and context != config["max_position_embeddings"]):
        yield "ROPE_SCALING"
    yield from family.beyond_4_51(decoder)


def _beyond_llama_cpp(decoder: Decoder, gguf: Gguf) -> Iterator[str]:
    """Yields the attributes that its converter drops without a word."""
    a = decoder.values
    scaling = (a.ROPE_SCALING or {}).get("rope_type")
    is_by_width = gguf.scales_by_width_at == a.NUM_LAYERS
    query_width = a.MODEL_DIMS // decoder.heads if is_by_width else decoder.head_width
    is_masked = (a.SLIDING_WINDOW or 0) < decoder.positions
    differs = {
        "ACTIVATION_CLS": gguf.activation != a.ACTIVATION_CLS,
        "SLIDING_WINDOW": is_masked and not _has_windows_at(decoder, gguf.windows),
        "QUERY_SCALE_WIDTH": (a.QUERY_SCALE_WIDTH or decoder.head_width) != query_width,
        "ROPE_THETA": gguf.theta not in (None, a.ROPE_THETA),
        "ROPE_SCALING": _is_untruncated(decoder) or scaling not in (None, *gguf.scalings),
        "SEPARATE_EMBEDDING": gguf.is_tied and a.SEPARATE_EMBEDDING,
        "NORMALIZE_ROUTING": not a.NORMALIZE_ROUTING,
    }
    yield from (name for name, is_other in differs.items() if is_other)


def config_for(decoder: Decoder, kind: str, dtype: str) -> Values:
    """Returns all of an export's config.json but its special ids."""
    family = FAMILIES[kind]
    config = family.write(decoder) | {"dtype": dtype, "torch_dtype": dtype}
    if (context := _yarns_context(decoder)) and context > decoder.positions:
        config["max_position_embeddings"] = round(context)
    if beyond := " and ".join(_beyond_transformers_4_51(decoder, family, config)):
        config["torch_dtype"] = NEEDS_NEWER
        _log.warning(
            "This export needs transformers 4.57 or later. Release 4.51 cannot express its %s, "
            "and will refuse it.",
            beyond,
        )
    if family.gguf and (beyond := ", ".join(_beyond_llama_cpp(decoder, family.gguf))):
        _log.warning(
            "llama.cpp's %s has no place for this model's %s, so a GGUF file of it would compute "
            "something else.",
            *(kind, beyond),
        )
    return config
