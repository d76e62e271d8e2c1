"""Freezes weights through Pax's learner, and finds those that a real learner leaves alone."""

from collections.abc import Iterable

import jax
from paxml import tasks_lib
from praxis import base_hyperparams, pax_fiddle, pytypes

from paxml_exps.catalog.layers import patterns
from paxml_exps.catalog.layers.kinds.frozen import Frozen, Measured
from paxml_exps.errors import InputError
from paxml_exps.modeling.kinds import Parts
from paxml_exps.modeling.stacking.numbering import held_by


def _regex(chosen: Iterable[patterns.Pattern], is_combined: bool) -> str:
    """It matches the paths of those weights in any collection, as Pax writes them."""

    def one(pattern: patterns.Pattern) -> str:
        place = r"(transformer/(.*/)?x_layers_\d+/|(?!transformer/))"
        if pattern.layers is not None:
            place = f"transformer/x_layers_({'|'.join(map(str, pattern.layers))})/"
        return place + pattern.regex("/", is_combined=is_combined)

    return f"[^/]+/lm/({'|'.join(map(one, chosen))})"


def edit_task(task_p: pax_fiddle.Config, kind: Frozen) -> None:
    is_combined = bool(kind.COMBINE_QKV)
    excluded = [_regex(kind.frozen, is_combined)] if kind.frozen else []
    if kind.trained:
        excluded.append(f"(?!{_regex(kind.trained, is_combined)}$).*")
    if excluded:
        task_p.train.learner.bprop_variable_exclusion = excluded
        task_p.train.variable_norm_summary = False  # which would read all weights at every step


def _freezes(learner: pax_fiddle.Config) -> bool:
    return bool(learner.bprop_variable_exclusion or learner.bprop_variable_inclusion)


def read_back(parts: Parts) -> dict[str, object]:
    """A learner's expressions do not give the patterns back, so `measure` goes by their effect."""
    return {} if _freezes(parts["train"].learner) else dict.fromkeys(Frozen.rows())


def measure(
    task_p: pax_fiddle.Config, variables: pytypes.NestedHParams, kind: Frozen
) -> Measured | None:
    learner = task_p.train.learner
    if learner.bprop_variable_exclusion and learner.bprop_variable_inclusion:
        raise InputError(
            "task() sets bprop_variable_inclusion, and weights are frozen by exclusion too. Pax "
            "takes only one of them. Name those that train in TRAINED_WEIGHTS instead."
        )
    if not (_freezes(learner) or kind.trained):
        return None
    mask = tasks_lib.get_excluded_var_mask_for_grad(
        variables, base_hyperparams.instantiate(learner, name="learner")
    )
    found = Measured(trained=[], frozen=[])
    for held, is_frozen in zip(held_by(variables), jax.tree.leaves(mask), strict=True):
        names = patterns.apart(held.name)
        each = [(name, layer) for name in names for layer in held.layers or [None]]
        found["frozen" if is_frozen else "trained"] += each
    return found
