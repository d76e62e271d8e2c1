"""Where muP and CompleteP are not worked out, and what they need where they are."""

from collections.abc import Iterator

from paxml_exps.catalog.layers import table
from paxml_exps.catalog.optimizers import descriptor_of, optimizer_of
from paxml_exps.catalog.parametrization import COMPLETEP, Parametrization
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import Finding, either, error, warning

_OPTIMIZERS = ("adamw", "muon")


def obstacle(spec: Spec) -> str | None:
    """Completes "It is not worked out for ...", or is None where the rules are known."""
    a = Parametrization(spec.values)
    if spec.has(Trait.UPSTREAM) or not spec.traits & {Trait.GPT3, Trait.LLAMA}:
        return "models that are not built on the recipe Gpt3 or Llama"
    if spec.has(Trait.MLPERF_LLAMA):
        return "MLPerf's benchmark, whose rules fix the first weights and the optimizer"
    for name in ("USE_FP8", "RELATIVE_BIAS"):
        if getattr(a, name):
            return name
    if a.NORM_POLICY == "post_skip":
        return "NORM_POLICY='post_skip'"
    for kind in table.chosen_by(spec.values, spec.traits):
        if type(kind).__name__ not in table.PARAMETRIZED:
            stated = (n for n, row in kind.rows().items() if getattr(kind, n) != row.default)
            return next(stated, type(kind).__name__)
    if optimizer_of(spec.values) not in _OPTIMIZERS:
        label = optimizer.label if (optimizer := descriptor_of(spec.values)) else "Pax's Adam"
        return f"{label} (OPTIMIZER has to be {either(_OPTIMIZERS)})"
    return None


def findings(spec: Spec) -> Iterator[Finding]:
    if not (kind := spec.attributes.get("PARAMETRIZATION")):
        return
    if reason := obstacle(spec):
        yield error(
            "PARAMETRIZATION",
            f"PARAMETRIZATION is not worked out for {reason}. Change that, or use "
            "PARAMETRIZATION=None.",
        )
        return
    a = Parametrization(spec.values)
    if missing := {n: v for n, v in a.based_here(kind).items() if v and not getattr(a, n)}:
        here = " and ".join(f"{name}={value}" for name, value in missing.items())
        yield error(
            "PARAMETRIZATION",
            f"PARAMETRIZATION needs the size of the model on which the rate is tuned. If that is "
            f"this model, set {here}.",
        )
    if a.BASE_NUM_LAYERS and kind != COMPLETEP:
        yield warning(
            "BASE_NUM_LAYERS",
            f"BASE_NUM_LAYERS ({a.BASE_NUM_LAYERS}) has no effect: muP covers only the width. Use "
            f"PARAMETRIZATION={COMPLETEP}, or remove it.",
        )
