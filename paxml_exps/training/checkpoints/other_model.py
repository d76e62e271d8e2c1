"""Warning of weights that fit an experiment, but were trained to compute something else."""

import contextlib
import copy
import logging
from collections.abc import Mapping
from typing import Any

from praxis import base_hyperparams

from paxml_exps import storage
from paxml_exps.catalog import weights_meaning
from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.spec import Trait
from paxml_exps.errors import InputError
from paxml_exps.storage import job_folder

_log = logging.getLogger(__name__)

_CONFIG_FILE = "model_params.txt"  # Pax writes it at each start
_FIELDS = (
    *("epsilon", "min_timescale", "max_timescale", "use_rotary_position_emb", "scale_sqrt_depth"),
    *("atten_logit_cap", "soft_cap_logits", "activation_tpl.cls", "norm_policy", "packed_input"),
    *("direct_scale", "internal_enable_query_scale", "scale_logits_by_head_dims", "model_type"),
)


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


def _fields(config_text: str) -> dict[str, str]:
    pairs = (line.partition(" : ") for line in config_text.splitlines())
    return {
        path: value
        for path, _, value in pairs
        if path.startswith("model.") and path.endswith(tuple(f".{name}" for name in _FIELDS))
    }


def _config_differences(experiment: Any, folder: Any) -> dict[str, list[Any]] | None:
    """For what code builds, where attributes do not tell. None without Pax's own record."""
    text = (storage.at(folder) / _CONFIG_FILE).read_if_present() or b""
    if not (before := _fields(text.decode(errors="replace"))):
        return None
    now = _fields(base_hyperparams.nested_struct_to_text(experiment.task()))

    def meant(value: str) -> object:
        with contextlib.suppress(ValueError):
            return max(float(value.replace("NoneType", "0")), 0)
        return value

    changed = job_folder.changed_attributes(before, now)
    return {path: [a, b] for path, (a, b) in changed.items() if meant(a) != meant(b)}


def warn(experiment: Any, checkpoint: Any) -> None:
    """For a checkpoint whose weights have the experiment's shapes."""
    spec, folder = experiment.spec(), checkpoint.parent.parent
    try:
        record = job_folder.read_record(folder)
    except InputError:  # the weights are of use without their record
        record = {}
    before = weights_meaning.attributes_at(record, int(checkpoint.name.rpartition("_")[2]))
    found = _differences(experiment, before, record["experiment"]) if record else {}
    # Code may build another model from the same attributes, on either side.
    is_plain = record.get("experiment") == spec.path and not spec.has(Trait.CUSTOM)
    is_last_start = not weights_meaning.differences(
        before, record.get("attributes", {}), is_same_class=True
    )
    in_config: dict[str, list[Any]] | None = {} if found or is_plain else None
    if in_config is None and is_last_start:
        in_config = _config_differences(experiment, folder)
    if found := found or in_config or {}:
        _log.warning(
            "The weights in %s were trained as another model, so they compute something else "
            "here. Unless you mean that, use their values:\n%s",
            checkpoint,
            "\n".join(f"  {name}: {a} there, {b} here" for name, (a, b) in found.items()),
        )
    if not record:
        names = [name for name in weights_meaning.NAMES if name in spec.attributes]
        _log.warning(
            "No run.json records the attributes of the weights in %s. Their shapes fit, %sbut "
            "these were not compared: %s. Make sure that they are as the weights were trained.",
            checkpoint,
            "" if in_config is None else f"and {_CONFIG_FILE} was read, ",
            ", ".join(names) or "the settings that leave the shapes alone",
        )
    elif in_config is None and spec.has(Trait.CUSTOM):
        _log.warning(
            "Only the attributes of %s were compared with those of the weights in %s, and not "
            "what its own code builds.",
            *(spec.name, checkpoint),
        )
