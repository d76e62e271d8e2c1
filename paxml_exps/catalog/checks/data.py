"""Rules about the data."""

from collections.abc import Iterator

from paxml_exps.catalog import inputs
from paxml_exps.catalog.checks.finding import Finding, error
from paxml_exps.catalog.spec import Spec, Trait


def store_tokenizer(spec: Spec) -> Iterator[Finding]:
    if not spec.has(Trait.C4) or spec.has(Trait.OWN_INPUT) or spec.values.TRAIN_MIXTURE:
        return
    if said := inputs.other_than_the_stores(inputs.chosen_inputs(spec.values, spec.overrides)):
        yield error("TOKENIZER", said)
