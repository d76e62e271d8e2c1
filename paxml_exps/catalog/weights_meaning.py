"""The attributes that change what a checkpoint's arrays mean, though its weights still fit."""

from collections.abc import Mapping

from paxml_exps.catalog.attributes import ATTRIBUTES, Fact, names_with
from paxml_exps.catalog.optimizers import readers_of

# Every other attribute of the model counts, so a new one is not overlooked.
NAMES = tuple(
    name
    for name, row in ATTRIBUTES.items()
    if row.group == "Model" and not row.facts & {Fact.SHAPES, Fact.SAME_SCORES}
)
UNSTATED = "its family's own"


def _in_effect(name: str, attributes: Mapping[str, object]) -> object:
    row = ATTRIBUTES[name]
    value = attributes.get(name, row.default if row.is_optional else UNSTATED)
    if name in ("ATTEN_LOGIT_CAP", "SOFTMAX_CAP_LOGITS") and isinstance(value, int | float | None):
        return max(value or 0, 0) if name == "ATTEN_LOGIT_CAP" else abs(value or 0)
    return "SiLU" if (name, value) == ("ACTIVATION_CLS", "Swish") else value


def _is_of_absent_weights(name: str, before: Mapping[str, object]) -> bool:
    """Whether it is about a part that was not there, and whose weights will be new or refused."""
    switches = ATTRIBUTES[name].needs
    is_of_weights = all(Fact.SHAPES in ATTRIBUTES[switch].facts for switch in switches)
    return bool(switches) and is_of_weights and not any(map(before.get, switches))


def differences(
    before: Mapping[str, object], now: Mapping[str, object], *, is_same_class: bool
) -> dict[str, list[object]]:
    """Both values of each. In one class, an attribute that only one release knows is the same."""
    is_rotary = all(each.get("USE_ROTARY_POSITION_EMB") for each in (before, now))
    return {
        name: [before.get(name, UNSTATED), now.get(name, UNSTATED)]
        for name in NAMES
        if _in_effect(name, before) != _in_effect(name, now)
        and (not is_same_class or (name in before and name in now))
        and (is_rotary or name != "ROPE_THETA")
        and not _is_of_absent_weights(name, before)
    }


def state_changes(
    before: Mapping[str, object], now: Mapping[str, object]
) -> dict[str, list[object]]:
    """Both values of each attribute that keeps one run from taking the other's optimizer state."""
    values = {
        name: [before.get(name), now.get(name)]
        for name in names_with(Fact.OPTIMIZER_STATE)
        if not (readers := readers_of(name)) or now.get("OPTIMIZER") in readers
    }
    return {name: [a, b] for name, (a, b) in values.items() if (a or None) != (b or None)}
