"""The attributes that change what weights compute, though the weights still fit."""

from collections.abc import Mapping
from typing import Any

from paxml_exps.catalog.attributes import ATTRIBUTES

# Any other attribute of the model counts, so a new one is not overlooked.
_SEEN_IN_SHAPES = (
    *("NUM_LAYERS", "MODEL_DIMS", "HIDDEN_DIMS", "NUM_HEADS", "NUM_KV_HEADS", "DIMS_PER_HEAD"),
    *("VOCAB_SIZE", "USE_GATED_ACTIVATION", "USE_BIAS", "COMBINE_QKV", "SEPARATE_EMBEDDING"),
    *("TRAINABLE_POSITION_EMB", "TRAINABLE_PE_MAX_SEQ_LEN", "RELATIVE_BIAS", "REL_POS_EMB_DIM"),
    *("ENABLE_DCONV", "NUM_LAYER", "INPUT_DIM", "HIDDEN_DIM", "OUTPUT_DIM"),
)
_SAME_SCORES = ("EMBEDDING_LOOKUP_STYLE", "DROPOUT_PROB", "INPUT_DROPOUT_PROB")
NAMES = tuple(
    name
    for name, row in ATTRIBUTES.items()
    if row.group == "Model" and name not in (*_SEEN_IN_SHAPES, *_SAME_SCORES)
)
UNSTATED = "its family's own"


def _in_effect(name: str, attributes: Mapping[str, Any]) -> Any:
    value = attributes.get(name, UNSTATED)
    if name in ("ATTEN_LOGIT_CAP", "SOFTMAX_CAP_LOGITS") and isinstance(value, int | float | None):
        return max(value or 0, 0) if name == "ATTEN_LOGIT_CAP" else abs(value or 0)
    return "SiLU" if (name, value) == ("ACTIVATION_CLS", "Swish") else value


def differences(
    before: Mapping[str, Any], now: Mapping[str, Any], *, is_same_class: bool
) -> dict[str, list[Any]]:
    """Both values of each. In one class, an attribute that only one release knows is the same."""
    is_rotary = all(each.get("USE_ROTARY_POSITION_EMB") for each in (before, now))
    return {
        name: [before.get(name, UNSTATED), now.get(name, UNSTATED)]
        for name in NAMES
        if _in_effect(name, before) != _in_effect(name, now)
        and (not is_same_class or (name in before and name in now))
        and (is_rotary or name != "ROPE_THETA")
    }


def attributes_at(record: Mapping[str, Any], step: int) -> dict[str, Any]:
    """Those under which a run reached a step. Its record holds those of its last start."""
    attributes = dict(record.get("attributes", {}))
    for start in reversed(record.get("starts", [])):
        if start["step"] < step:
            break
        attributes.update({name: was for name, (was, _) in start.get("changed", {}).items()})
    return attributes
