"""Rules about which weights a model has, which of them train, and where they come from."""

from collections.abc import Iterator

from paxml_exps.catalog.attributes import source_of_weights
from paxml_exps.catalog.corpora import chats
from paxml_exps.catalog.layers import table
from paxml_exps.catalog.shape import shape_of
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import Finding, warning


def of_kinds(spec: Spec) -> Iterator[Finding]:
    """The weights of a class with code of its own are known only once it has been built."""
    if spec.has(Trait.TRANSFORMER) and (spec.built or not spec.has_own_code):
        shape = shape_of(spec)
        for kind in shape.kinds:
            yield from kind.check_weights(shape.weights)


def needing_base(spec: Spec) -> str | None:
    """The attribute by which the model only adds to its first weights, if any."""
    kinds = table.chosen_by(spec.values, spec.traits) if spec.has(Trait.TRANSFORMER) else ()
    return next((kind.NEEDS_BASE for kind in kinds if kind.NEEDS_BASE), None)


def base(spec: Spec) -> Iterator[Finding]:
    """A new run refuses this. A plan needs no weights, and a resumed run knows its own."""
    if (name := needing_base(spec)) and not source_of_weights(spec.attributes):
        yield warning(
            name,
            f"With {name}, a run adapts weights that stay frozen, and here they would be random. "
            "Set INITIAL_WEIGHTS to a trained model, or run the folder that `hf import` made.",
        )
    elif not source_of_weights(spec.attributes) and chats.has_pairs(spec):
        yield warning(
            "DATA",
            "DATA holds pairs, and DPO's reference is the run's first weights, which here would be "
            "random. Set INITIAL_WEIGHTS to a tuned model, or run the folder of `hf import`.",
        )
