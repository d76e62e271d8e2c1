"""Which arrays a run leaves out of its checkpoints, because its base holds them as they are."""

import dataclasses
from collections.abc import Collection, Sequence

import jax
from paxml import learners, tasks_lib
from praxis import pytypes

from paxml_exps import storage
from paxml_exps.formats import bases
from paxml_exps.formats.checkpoint_files import Base, note_in, step_of
from paxml_exps.modeling.optimizers import schedule_free
from paxml_exps.training.checkpoints import carrying
from paxml_exps.training.checkpoints.saving import LeftToBase


def frozen_arrays(variables: pytypes.NestedHParams, every: Sequence[learners.Learner]) -> set[str]:
    """The paths of the arrays that Pax's step hands on as they were."""
    mask = tasks_lib.get_excluded_var_mask_for_grad_or_opt(
        variables, every[0], mask_all_non_trainable=False
    )
    paths = zip(carrying.arrays_of(variables), jax.tree.leaves(mask), strict=True)
    return {path for path, is_frozen in paths if is_frozen}


def left_to_base(
    source: storage.Address,
    unchanged: Collection[str],
    job_dir: storage.Address,
    *,
    averaged: bool = False,
) -> LeftToBase | None:
    """`unchanged` has the paths of the frozen arrays that the run has taken whole from `source`.

    A source that has a base of its own passes that on, so no checkpoint ever needs more than one
    other. A source without checksums cannot be known by content, so nothing is left to it.
    """
    if not ((note := note_in(source)) and note.arrays):
        return None
    place, unchanged = bases.find(source) or source, [f"mdl_vars.{p}" for p in sorted(unchanged)]
    if base := note.base:
        there = {name: name for name in unchanged if name in base.arrays}
        names = {name: base.arrays[name] for name in there}
    else:
        averages = schedule_free.averages_among(note.arrays) if averaged else {}
        names = there = {n: averages.get(n, n) for n in unchanged if n in note.arrays}
        base = Base(note.weights, step_of(storage.at(source).name), "", None, {})
    way = bases.way_to(place, job_dir)
    base = dataclasses.replace(base, path=str(place), relative_path=way, arrays=names)
    return LeftToBase(base, {n: note.arrays[own] for n, own in there.items()}) if names else None
