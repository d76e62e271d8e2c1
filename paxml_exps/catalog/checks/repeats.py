"""Rules about how often a run reads its data."""

import dataclasses
import itertools
import os
from collections.abc import Iterator

from paxml_exps.catalog import inputs, mlperf
from paxml_exps.catalog.corpora import supply
from paxml_exps.catalog.figures import Figures
from paxml_exps.catalog.spec import STEPS, Spec, Trait
from paxml_exps.catalog.starting import first_step
from paxml_exps.catalog.terms.finding import Finding, warning, waste

_TOY_TOKENS = 10_000_000  # a run of no more is a trial of the machinery, and costs little
_IDS_A_BYTE = 4  # at most, of raw files. Packed text has about one, and plain text a quarter
_DEMO_IDS = 2**20  # at most
_MOST_FILES = 2000  # that are looked at


def _last_step(spec: Spec, figures: Figures) -> int:
    """Pax's own experiments have no real end, and MLPerf's Llama stops at its target."""
    if spec.has(Trait.MLPERF_LLAMA) and spec.values.TARGET_LOG_PPLX and figures.global_batch:
        return min(figures.steps, mlperf.LLAMA_SEQUENCES_TO_TARGET // figures.global_batch)
    is_stated = STEPS in spec.stated or (STEPS in spec.settings and spec.settings[STEPS].by_user)
    if is_stated or not figures.schedule or figures.schedule.decay_end <= 0:
        return figures.steps
    return min(figures.steps, int(figures.schedule.decay_end))


def _ids_at_most(path: str) -> int:
    """It is 0 where that cannot be told at a glance."""
    if store := inputs.whole_store(path):
        return supply.training_ids(store)
    if path == inputs.DEMO:
        return _DEMO_IDS
    if "://" in path or inputs.store_of(path):
        return 0
    below = (
        os.path.join(folder, name)
        for folder, folders, files in os.walk(path, followlinks=True)
        for name in (*folders, *files)
    )
    if len(paths := [path, *itertools.islice(below, _MOST_FILES)]) > _MOST_FILES:
        return 0
    return _IDS_A_BYTE * sum(map(os.path.getsize, filter(os.path.isfile, paths)))


def _beyond(most: float, spec: Spec, figures: Figures) -> Iterator[tuple[str, str, str]]:
    """For each corpus that is read more often: an attribute to change, how often, and a remedy."""
    remedy = "Give it more data, or fewer steps."
    for each in (found := supply.supplies(spec, figures)):
        often = f"{each.name} {each.epochs:,.1f} times over"
        if each.epochs > most and len(found) == 1:
            yield "DATA", often, remedy
        elif each.epochs > most:
            share = f"{each.share * most / each.epochs:.2%}, not {each.share:.2%}"
            yield "DATA_WEIGHTS", often, f"For {most:g} times, its share would have to be {share}."
    if found:
        return
    corpora = inputs.chosen_corpora(spec.values, spec.overrides)
    sizes = [_ids_at_most(path) for path in corpora.values()]
    if sizes and all(sizes) and (first := first_step(spec)) is not None:
        tokens = dataclasses.replace(figures, steps=figures.steps - first).tokens or 0
        if (epochs := tokens / sum(sizes)) > most:
            yield "DATA", f"{' and '.join(corpora)} at least {int(epochs):,} times over", remedy


def heavy(spec: Spec, figures: Figures) -> Iterator[Finding]:
    """Repeats beyond MAX_EPOCHS. A run whose length is NUM_TRAIN_EPOCHS means its repeats.

    A toy run is told of them only in a mixture, where a weight hides them, and is never stopped.
    """
    if not spec.reads_data or spec.epochs or (most := spec.values.MAX_EPOCHS) is None:
        return
    meant = dataclasses.replace(figures, steps=_last_step(spec, figures))
    is_toy = (meant.tokens or 0) <= _TOY_TOKENS
    if is_toy and not spec.is_mixture:
        return
    when = f" by step {meant.steps:,}" * (meant.steps < figures.steps)
    for name, often, remedy in _beyond(most, spec, meant):
        said = f"The run reads {often}{when}, so the model may learn it by heart. {remedy}"
        if is_toy:
            yield warning(name, said)
        else:
            refusal = f"A launcher refuses more than MAX_EPOCHS={most:g}"
            yield waste(name, f"{said} {refusal}: raise that, or set it to None, if you mean it.")
