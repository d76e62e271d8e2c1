"""Rules about the data."""

import os
from collections.abc import Iterator

from paxml_exps.catalog import inputs
from paxml_exps.catalog.checks.finding import Finding, error
from paxml_exps.catalog.spec import Spec, Trait


def _chosen(spec: Spec) -> inputs.Inputs | None:
    return inputs.chosen_inputs(spec.values, spec.overrides) if spec.reads_data else None


def from_environment(spec: Spec) -> dict[str, str]:
    """The attributes that a variable takes the place of, with its value."""
    found = {name: os.environ.get(variable) for name, variable in inputs.VARIABLES.items()}
    return {
        name: value
        for name, value in found.items()
        if value and spec.has(Trait.C4) and name not in spec.overrides
    }


def store_tokenizer(spec: Spec) -> Iterator[Finding]:
    if (chosen := _chosen(spec)) and (said := inputs.other_than_the_stores(chosen)):
        yield error("TOKENIZER", said)


def lacking_a_store(spec: Spec) -> inputs.Inputs | None:
    """The inputs, if they are a tokenizer.json and raw data. An absent path may be a store."""
    if not all(isinstance(spec.attributes.get(name), str | None) for name in inputs.VARIABLES):
        return None  # `settings.types` reports that
    chosen = _chosen(spec)
    if not (chosen and chosen.data and chosen.tokenizer.endswith(".json")):
        return None
    is_here = chosen.data == inputs.DEMO or os.path.exists(chosen.data)
    return chosen if is_here and not inputs.store_of(chosen.data) else None
