"""Matrices that are too large for the chosen optimizer to precondition."""

from collections.abc import Iterator
from typing import Any

from paxml_exps.catalog import shape
from paxml_exps.catalog.checks.finding import Finding, warning
from paxml_exps.catalog.optimizers import kron_sides, optimizer_of
from paxml_exps.catalog.spec import Spec

_SHAMPOO = ("SHAMPOO_MAX_SIZE", "take RMSProp's step")
_LIMITS = {
    "shampoo": _SHAMPOO,
    "caspr": _SHAMPOO,
    "kron": ("KRON_MAX_TRIANGULAR_SIZE", "get only a diagonal factor for that side"),
}


def _longest(a: Any, sides: shape.Sides) -> int:
    """Of the sides that the optimizer's limit decides on."""
    return max(kron_sides(a, sides) if optimizer_of(a) == "kron" else sides, default=0)


def coverage(spec: Spec) -> Iterator[Finding]:
    """Embeddings are usually meant to be over the limit, so alone they are no finding."""
    a = spec.values
    if (chosen := optimizer_of(a)) not in _LIMITS:
        return
    name, fate = _LIMITS[chosen]
    limit, needed = getattr(a, name), max(_longest(a, m) for m in shape.layer_matrices(a))
    if needed <= limit:
        return
    matrices = shape.matrices(a)
    within = shape.weights_in(m for m in matrices if _longest(a, m) <= limit)
    yield warning(
        name,
        f"OPTIMIZER={chosen} fully preconditions {within / shape.weights_in(matrices):.0%} of the "
        f"weights: matrices with a side over {name} ({limit}) {fate}. "
        f"{name}={needed} covers every layer, for more memory.",
    )
