"""Matrices that are too large for the chosen optimizer to precondition."""

from collections.abc import Iterator

from paxml_exps.catalog.optimizers import descriptor_of, optimizer_of
from paxml_exps.catalog.shape import shape_of
from paxml_exps.catalog.spec import Spec
from paxml_exps.catalog.terms.finding import Finding, warning


def coverage(spec: Spec) -> Iterator[Finding]:
    """Embeddings are usually meant to be over the limit, so alone they are no finding."""
    a = spec.values
    if (optimizer := descriptor_of(a)) is None or (rule := optimizer.limit) is None:
        return
    shape, name = shape_of(spec), rule.attribute
    longest = {w: max(rule.sides(a, w.sides), default=0) for w in shape.trained_matrices}
    limit = getattr(a, name)
    needed = max((side for matrix, side in longest.items() if matrix.layers), default=0)
    if needed <= limit:
        return
    within = sum(matrix.count for matrix, side in longest.items() if side <= limit)
    share = within / sum(matrix.count for matrix in longest)
    yield warning(
        name,
        f"OPTIMIZER={optimizer_of(a)} fully preconditions {share:.0%} of the "
        f"weights: matrices with a side over {name} ({limit}) {rule.fate}. "
        f"{name}={needed} covers every layer, for more memory.",
    )
