"""The kinds of ROPE_SCALING, and the keys that each takes."""

import math

ORIGINAL = "original_max_position_embeddings"
# By rope_type: the keys that it needs, and those that it may have.
KEYS = {
    "linear": ({"factor"}, set()),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor", ORIGINAL}, set()),
    "yarn": ({"factor", ORIGINAL}, {"attention_factor", "beta_fast", "beta_slow", "truncate"}),
}
DESCRIPTION = "a dict with a rope_type and its numbers above 0: " + "; ".join(
    f"{kind} has {', '.join(sorted(needed))}"
    + f", and may have {', '.join(sorted(more))}" * bool(more)
    for kind, (needed, more) in KEYS.items()
)


def is_scaling(value: object) -> bool:
    if not isinstance(value, dict) or str(value.get("rope_type")) not in KEYS:
        return False
    numbers = {key: each for key, each in value.items() if key != "rope_type"}
    needed, more = KEYS[value["rope_type"]]
    return (
        needed <= numbers.keys() <= needed | more
        and isinstance(numbers.pop("truncate", True), bool)
        and all(type(n) in (int, float) and 0 < n < math.inf for n in numbers.values())
        and numbers.get("low_freq_factor", 0) < numbers.get("high_freq_factor", 1)
    )
