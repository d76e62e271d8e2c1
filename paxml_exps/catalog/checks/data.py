"""Rules about the data."""

import os
import shlex
from collections.abc import Iterator

from paxml_exps.catalog import inputs
from paxml_exps.catalog.checks import model
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import Finding, error, errors_in, waste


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


def _is_raw(data: str | None) -> bool:
    """A path that cannot be seen from here may be a store."""
    if not data or inputs.store_of(data) or inputs.problem_in_bucket(data):
        return False
    return data == inputs.DEMO or "://" in data or os.path.exists(data)


def _for_raw_data(chosen: inputs.Inputs) -> Iterator[Finding]:
    published = inputs.PUBLISHED.get(name := chosen.tokenizer)
    if name == inputs.NOT_GIVEN:
        yield error("TOKENIZER", inputs.NEEDS_ITS_OWN)
    elif published and published.needs_login:
        yield waste(
            "TOKENIZER",
            f"Raw data gets the tokenizer of {name}, whose download needs `hf auth login`. A "
            "launcher does not leave that to other machines: pass a copy as --tokenizer, or a "
            f"store from `paxml-exps data prepare {shlex.quote(chosen.data or '')} --out STORE "
            f"--tokenizer {name}` as --data.",
        )


def _for_a_store(spec: Spec, chosen: inputs.Inputs) -> Iterator[Finding]:
    """Whoever names a tokenizer, or changes the vocabulary, means to use another one."""
    name, stored = spec.values.DEFAULT_TOKENIZER or "", inputs.stored_tokenizer(chosen.data)
    if not (stored and name in inputs.PUBLISHED) or inputs.may_be_published(stored, name):
        return
    is_named = spec.values.TOKENIZER or "TOKENIZER" in from_environment(spec)
    if not is_named and inputs.PUBLISHED[name].is_about(chosen.vocab_size or 0):
        yield waste(
            "DATA",
            f"The token store {chosen.data} was made with {stored.name} ({stored.pieces:,} "
            f"pieces), which is not this model's tokenizer, so a launcher refuses it. Prepare the "
            f"data with --tokenizer {name}. If you mean to use another, set "
            "DEFAULT_TOKENIZER=None.",
        )


def tokenizer(spec: Spec) -> Iterator[Finding]:
    """Whether it is the model's own, and whether it suits the vocabulary."""
    found, sizes = list[Finding](), list(model.vocabulary(spec))
    if chosen := _chosen(spec):
        found += _for_raw_data(chosen) if _is_raw(chosen.data) else _for_a_store(spec, chosen)
    yield from found
    yield from errors_in(sizes) if found else sizes  # no advice to fit a model to the wrong one


def store_tokenizer(spec: Spec) -> Iterator[Finding]:
    if (chosen := _chosen(spec)) and (said := inputs.other_than_the_stores(chosen)):
        yield error("TOKENIZER", said)


def lacking_a_store(spec: Spec) -> inputs.Inputs | None:
    """The inputs, if they are raw data on this machine, and a tokenizer that needs a store."""
    if not all(isinstance(spec.attributes.get(name), str | None) for name in inputs.VARIABLES):
        return None  # `settings.types` reports that
    chosen = _chosen(spec)
    if not (
        chosen and (chosen.tokenizer.endswith(".json") or chosen.tokenizer in inputs.PUBLISHED)
    ):
        return None
    return chosen if "://" not in (chosen.data or "") and _is_raw(chosen.data) else None
