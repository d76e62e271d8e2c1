"""What weights were trained as, where only Pax's dump of their config tells."""

import contextlib
import logging

from etils import epath
from praxis import base_hyperparams

from paxml_exps import storage
from paxml_exps.catalog import weights_meaning
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats import job_folder
from paxml_exps.formats.record import Makeup
from paxml_exps.provenance.comparison import Difference, Kind, changed_attributes, code_of
from paxml_exps.provenance.makeup import TASK

_log = logging.getLogger(__name__)

_CONFIG_FILE = "model_params.txt"  # Pax writes it at each start
_FIELDS = (
    *("epsilon", "min_timescale", "max_timescale", "use_rotary_position_emb", "scale_sqrt_depth"),
    *("atten_logit_cap", "soft_cap_logits", "activation_tpl.cls", "norm_policy", "packed_input"),
    *("direct_scale", "internal_enable_query_scale", "scale_logits_by_head_dims", "model_type"),
)


def _fields(config_text: str) -> dict[str, str]:
    pairs = (line.partition(" : ") for line in config_text.splitlines())
    return {
        path: value
        for path, _, value in pairs
        if path.startswith("model.") and path.endswith(tuple(f".{name}" for name in _FIELDS))
    }


def _meant(value: str) -> object:
    with contextlib.suppress(ValueError):
        return max(float(value.replace("NoneType", "0")), 0)
    return value.rpartition("/")[2]  # a class, wherever a release keeps it


def _is_of_last_start(before: Makeup, folder: epath.Path) -> bool:
    last = (job_folder.read_typed(folder) or before).attributes
    return not weights_meaning.differences(before.attributes, last, is_same_class=True)


def differences(
    experiment: Experiment, checkpoint: epath.Path, before: Makeup | None
) -> list[Difference]:
    """Compares the experiment with Pax's dump of the config that the weights were trained with.

    This serves runs of stock Pax, and users' classes whose code was not recorded.
    """
    folder = checkpoint.parent.parent
    if before and (TASK in code_of(before) or not _is_of_last_start(before, folder)):
        return []
    text = (storage.at(folder) / _CONFIG_FILE).read_if_present() or b""
    theirs = _fields(text.decode(errors="replace"))
    if before is None:
        names = [name for name in weights_meaning.NAMES if hasattr(experiment, name)]
        _log.warning(
            "No run.json records the attributes of the weights in %s. Their shapes fit, %sbut "
            "these were not compared: %s. Make sure that they are as the weights were trained.",
            checkpoint,
            f"and {_CONFIG_FILE} was read, " if theirs else "",
            ", ".join(names) or "the settings that leave the shapes alone",
        )
    ours = _fields(base_hyperparams.nested_struct_to_text(experiment.task())) if theirs else {}
    return [
        Difference(Kind.CODE, path, there, here, is_of_the_model=True)
        for path, (there, here) in changed_attributes(theirs, ours).items()
        if _meant(there) != _meant(here)
    ]
