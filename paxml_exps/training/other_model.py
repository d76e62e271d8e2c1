"""Warning of weights that fit an experiment, but were trained to compute something else."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

from praxis import base_hyperparams

from paxml_exps.catalog import weights_meaning
from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.spec import Trait
from paxml_exps.errors import InputError
from paxml_exps.training import job_folder

_log = logging.getLogger(__name__)


def _reaches_model(experiment: Any, name: str, value: Any) -> bool:
    """Whether an attribute of the user's own, at this value, builds another model config."""
    other = copy.copy(experiment)
    try:
        setattr(other, name, value)
        here, there = (
            base_hyperparams.nested_struct_to_text(each.task().model)
            for each in (experiment, other)
        )
    except Exception:  # a property, or a plain value where the user's code needs an object
        return True
    return here != there


def _differences(experiment: Any, before: Mapping[str, Any], path: str) -> dict[str, list[Any]]:
    spec = experiment.spec()
    found = weights_meaning.differences(before, spec.attributes, is_same_class=path == spec.path)
    for name, (was, now) in job_folder.changed_attributes(before, spec.attributes).items():
        if name not in ATTRIBUTES and _reaches_model(experiment, name, was):
            found[name] = [was, now]
    return found


def warn(experiment: Any, checkpoint: Any) -> None:
    """For a checkpoint whose weights have the experiment's shapes."""
    spec, step = experiment.spec(), int(checkpoint.name.rpartition("_")[2])
    try:
        record = job_folder.read_record(checkpoint.parent.parent)
    except InputError:  # the weights are of use without their record
        record = {}
    if not record:
        names = [name for name in weights_meaning.NAMES if name in spec.attributes]
        _log.warning(
            "No run.json says what model the weights in %s belong to. Their shapes fit, but these "
            "were not compared: %s. Make sure that they are as the weights were trained.",
            checkpoint,
            ", ".join(names) or "the settings that leave the shapes alone",
        )
        return
    before = weights_meaning.attributes_at(record, step)
    if found := _differences(experiment, before, record["experiment"]):
        _log.warning(
            "The weights in %s were trained as another model, so they compute something else "
            "here. Unless you mean that, use their values:\n%s",
            checkpoint,
            "\n".join(f"  {name}: {a} there, {b} here" for name, (a, b) in found.items()),
        )
    if spec.has(Trait.CUSTOM) and record["experiment"] != spec.path:
        _log.warning(
            "The weights in %s are of %s. Only its attributes were compared with those of %s, "
            "and not what that class's own code builds.",
            *(checkpoint, record["experiment"], spec.name),
        )
