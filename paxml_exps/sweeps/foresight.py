"""Which trials a sweep will be able to compare, told before any of them trains."""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence

from paxml_exps import storage
from paxml_exps.catalog import inputs, mesh
from paxml_exps.catalog.attributes import SOURCES_OF_WEIGHTS
from paxml_exps.catalog.corpora import chats
from paxml_exps.catalog.spec import Spec
from paxml_exps.errors import ExpsError
from paxml_exps.formats import manifest
from paxml_exps.sweeps.measures import Measure, comparable
from paxml_exps.sweeps.vetting import Candidate


def _first_set(spec: Spec) -> str | None:
    """Returns the corpus on which the trial is ranked, unless that is a task of the user's own."""
    if not spec.reads_data or spec.values.EVAL_MIXTURE:
        return None
    corpora = inputs.chosen_corpora(spec.values, spec.overrides)
    return corpora.get(spec.values.TARGET_CORPUS or "") or next(iter(corpora.values()), None)


def _tokenizer(spec: Spec) -> str:
    if not spec.reads_data:
        return repr(spec.attributes.get("VOCAB_SIZE"))
    chosen = inputs.chosen_inputs(spec.values, spec.overrides)
    if stored := inputs.stored_tokenizer(chosen.data):
        return stored.sha256
    with contextlib.suppress(ExpsError):  # the file may be only where the trial runs
        if chosen.tokenizer not in inputs.PIECES and storage.at(chosen.tokenizer).stat():
            return manifest.sha256_of(chosen.tokenizer)
    return chosen.tokenizer


def expected_measure(trial: Candidate) -> Measure:
    """Knows stores and tokenizers by their content, and raw files only by their path."""
    spec, figures = trial.checked.spec, trial.checked.require_figures()
    get, corpus = spec.attributes.get, _first_set(spec)
    store, part = inputs.whole_store(corpus), 0
    named = repr([corpus, get("EVAL_MIXTURE"), get("EVAL_SPLIT")])
    if (batches := get("EVAL_STEPS") or 0) > 0:
        rows = get("PERCORE_BATCH_SIZE") and mesh.global_batch(spec.values, training=False)
        part = batches * (rows or figures.global_batch or 1) * ((figures.seq_len or 2) - 1)
    if store and not store.chats and part >= sum(s.length for s in store.validation.shards):
        part = 0  # the set ends before the limit
    dpo = repr([*map(get, ("DPO_BETA", *SOURCES_OF_WEIGHTS))]) * chats.has_pairs(spec)
    return Measure(_tokenizer(spec), store.validation.digest if store else named, part, dpo)


def _with_text(measure: Measure, trial: Candidate) -> Measure:
    """Reads the validation set if it is a store of plain text, all of which will be scored."""
    from paxml_exps.data.store import reading, spelling

    store = inputs.whole_store(corpus := _first_set(trial.checked.spec))
    if not (corpus and store) or store.chats or measure.part:
        return measure
    return dataclasses.replace(measure, text=spelling.text_of(reading.TokenStore(corpus)))


def why_apart(trials: Sequence[Candidate]) -> str | None:
    """Says why no one ranking will hold them all, or may not."""
    examples = {expected_measure(each): each for each in trials}
    measures = list(examples)
    if len({each.tokenizer for each in measures}) > 1:
        measures = [*itertools.starmap(_with_text, examples.items())]
    groups = comparable(measures, by_bytes=True)
    pairs = [*itertools.combinations((group[0] for group in groups), 2)]
    if not (apart := dict.fromkeys(words for a, b in pairs for words in a.unlike(b))):
        return None
    said = (
        f"The trials differ in the {' and the '.join(apart)}, so they will be ranked and halved in "
        f"{len(groups)} separate groups, and none will be the best of all."
    )
    if any(a.has_other_tokenizer(b) and None in (a.text, b.text) for a, b in pairs):
        said += (
            " Only tokenizers that prove to spell the scored text alike share a group, by bits per "
            "byte. T5's and MLPerf's seldom do, since they rewrite some characters."
        )
    return said
