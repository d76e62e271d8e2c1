"""Holding a model against a checkpoint before it runs. The answer is cached."""

import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from paxml_exps import notes, storage
from paxml_exps.catalog.attributes import source_of_weights
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.shape import shape_of
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.finding import Finding, error
from paxml_exps.errors import InputError
from paxml_exps.formats import imported
from paxml_exps.lookup import memo
from paxml_exps.lookup.entries import Entry
from paxml_exps.stack.state import require_pax

if TYPE_CHECKING:
    from etils import epath


def misfits(entry: Entry, checkpoint: "epath.Path", *, carries: bool = False) -> list[str]:
    """Answers as `fit.misfits` does. Only the answer that all is well is cached."""
    from paxml_exps.formats.checkpoint_files import METADATA_FILE

    try:
        require_pax()
    except InputError as reason:
        notes.note(f"The weights in {checkpoint} were not held against the model. {reason}")
        return []
    described = (storage.at(checkpoint) / METADATA_FILE).read_if_present() or b""
    question = ["misfits", entry.key, carries, described.decode(errors="replace")]
    if entry.key and memo.recall(question):
        return []
    with entry.inspected() as experiment:
        from paxml_exps.lookup import modules
        from paxml_exps.training.checkpoints import fit

        lines = fit.misfits(experiment, checkpoint, carries=carries)
        if entry.key and not lines:
            memo.remember(question, True, modules.sources())
    return lines


def _is_here(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


def _checkpoint_in(path: str) -> "tuple[int, epath.Path] | None":
    """Returns None if there is none, which the findings about paths say."""
    from paxml_exps.formats.checkpoint_files import find_checkpoint

    try:
        return find_checkpoint(path)
    except InputError:
        return None


def initial_weights_findings(entry: Entry, examined: CheckedExperiment) -> Iterator[Finding]:
    """Says what a run would refuse. That takes Pax, so it is only for unusual models."""
    spec = examined.spec
    path = spec.attributes.get("INITIAL_WEIGHTS")
    if not (path and _is_here(path)):
        return
    from paxml_exps.provenance.new_weights import NewWeights  # which is slow to import

    if not (
        spec.has_own_code or spec.attributes.get("PARAMETRIZATION") or NewWeights.of(spec).named
    ):
        return
    from paxml_exps.provenance import makeup
    from paxml_exps.training.conditions import weights

    if not (found := _checkpoint_in(path)):
        return
    try:
        fits = functools.partial(misfits, entry)
        weights.require_weights(spec, makeup.of_spec(spec), found, fits)
    except InputError as problem:
        yield error("INITIAL_WEIGHTS", str(problem))


def adapters_findings(spec: Spec) -> Iterator[Finding]:
    """Says if the first weights are those of a run on this machine whose adapters do not fit."""
    path = spec.attributes.get("INITIAL_WEIGHTS")
    if not (path and _is_here(path)) or imported.read(path):
        return
    from paxml_exps.provenance import makeup
    from paxml_exps.training.conditions import base

    if not (found := _checkpoint_in(path)):
        return
    step, checkpoint = found
    try:
        base.require_same_adapters(spec, makeup.of_weights(step, checkpoint), checkpoint)
    except InputError as problem:
        yield error("INITIAL_WEIGHTS", str(problem))


def frozen_weights_findings(spec: Spec) -> Iterator[Finding]:
    """Says what a run would refuse of first weights on this machine, if it freezes some of them."""
    path = source_of_weights(spec.attributes)
    if not (path and _is_here(path) and spec.has(Trait.TRANSFORMER)):
        return
    if (shape := shape_of(spec)).trained_params == shape.params:
        return
    from paxml_exps.training.conditions import base, end_tokens

    if not (found := _checkpoint_in(path)):
        return
    _, checkpoint = found
    try:
        base.require_found(checkpoint)
        end_tokens.require_learnable(spec, checkpoint)
    except InputError as problem:
        yield error(None, str(problem))
