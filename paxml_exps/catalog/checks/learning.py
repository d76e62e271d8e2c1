"""Values that Pax runs, and with which a model may never learn."""

from collections.abc import Iterator

from paxml_exps.catalog.optimizers import descriptor_of
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import Finding, warning

_DEGENERATE = {
    "VOCAB_SIZE": (1, "the loss over one token is always 0", 128),
    "INPUT_DIM": (1, "the loss over one token is always 0", 128),
    "LAYERNORM_EPSILON": (0, "a norm of equal numbers is 0 / 0", 1e-6),
    "MODEL_DIMS": (1, "a norm leaves nothing of a single number", 64),
}


def _never_learns(name: str, value: object, why: str, fix: object) -> Finding:
    return warning(name, f"With {name}={value} the model may never learn: {why}. Use {name}={fix}.")


def degenerate(spec: Spec) -> Iterator[Finding]:
    if not spec.traits & {Trait.MLP, Trait.TRANSFORMER}:
        return
    get = vars(spec.values).get
    for name, (value, why, fix) in _DEGENERATE.items():
        if get(name) == value:
            yield _never_learns(name, value, why, fix)
    chosen = descriptor_of(spec.values)
    reads_epsilon = chosen.has_second_moment if chosen else spec.has(Trait.CHOSEN_SCHEDULE)
    is_ours = not spec.has(Trait.UPSTREAM)  # Pax's own classes replace 0 by a default
    if reads_epsilon and is_ours and get("ADAM_EPSILON") == 0 and not get("ADAM_EPSILON_ROOT"):
        yield _never_learns("ADAM_EPSILON", 0, "a weight without a gradient gets 0 / 0", 1e-8)
    if (cap := get("SOFTMAX_CAP_LOGITS") or 0) < 0:
        yield warning(
            "SOFTMAX_CAP_LOGITS",
            f"SOFTMAX_CAP_LOGITS ({cap}) caps the logits at {-cap}, unlike a negative "
            "ATTEN_LOGIT_CAP. For no cap, use SOFTMAX_CAP_LOGITS=None.",
        )
