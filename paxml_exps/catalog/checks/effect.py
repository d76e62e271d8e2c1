"""Attributes that the user set, and that change nothing."""

from collections.abc import Iterator
from typing import Any

from paxml_exps.catalog.attributes import ATTRIBUTES, COSINE
from paxml_exps.catalog.checks.finding import Finding, warning
from paxml_exps.catalog.spec import Spec, Trait

_ONLY_WITH = {
    "TRAINABLE_PE_MAX_SEQ_LEN": "TRAINABLE_POSITION_EMB",
    "PROFILER_NUM_STEPS": "PROFILER_CAPTURE_STEP",
    "PROFILER_MIN_DURATION_SEC": "PROFILER_CAPTURE_STEP",
    "EVAL_AT_START": "EVAL_INTERVAL_STEPS",
    "PERCORE_EVAL_BATCH_SIZE": "EVAL_INTERVAL_STEPS",
    "EVAL_STEPS": "EVAL_INTERVAL_STEPS",
    "EVAL_TIMEOUT_SECONDS": "EVAL_INTERVAL_STEPS",
    "EVAL_LOG_INTERVAL_STEPS": "EVAL_INTERVAL_STEPS",
    "HELLASWAG_FILE": "HELLASWAG_INTERVAL_STEPS",
    "WANDB_ENTITY": "WANDB_PROJECT",
    "WANDB_MODE": "WANDB_PROJECT",
    "TRAIN_SPLIT": "TRAIN_MIXTURE",
    "EVAL_SPLIT": "EVAL_MIXTURE",
    "DCN_MESH_SHAPE": "ICI_MESH_SHAPE",
    "TRAINING_OPTIMIZED_SHARDING": "ICI_MESH_SHAPE",
}
_ZERO_MEANS_DEFAULT = (
    *("ADAM_BETA1", "ADAM_BETA2", "ADAM_EPSILON", "ADAM_CLIP_THRESHOLD"),
    "CLIP_GRADIENT_NORM_TO_VALUE",
)


def _ignored_upstream(spec: Spec, name: str) -> bool:
    """Whether Pax's own classes declare this attribute and then ignore it."""
    get, gpt3 = spec.attributes.get, spec.has(Trait.GPT3)
    return {
        "EMBEDDING_LOOKUP_STYLE": not gpt3,
        "USE_BIAS": gpt3,
        "SOFTMAX_CAP_LOGITS": gpt3,
        "CHECKPOINT_POLICY": not (get("USE_REPEATED_LAYER") or spec.has(Trait.PIPELINE)),
        "DECAY_END": spec.has(Trait.CHOSEN_SCHEDULE) or spec.has(Trait.FIXED_ADAM),
        "CLIP_GRADIENT_NORM_TO_VALUE": spec.has(Trait.FIXED_ADAM),
        "PACKED_INPUT": spec.has(Trait.PIPELINE) and not spec.has(Trait.CHOSEN_SCHEDULE),
        "USE_FP8": spec.has(Trait.PIPELINE),
    }.get(name, False)


def _is_off(name: str, value: Any) -> bool:
    return value is None if name == "PROFILER_CAPTURE_STEP" else not value


def _why_idle(spec: Spec, name: str) -> str | None:
    values = spec.attributes
    if not spec.settings[name].declared:
        if ATTRIBUTES[name].group == "Pipeline":
            return "this experiment has no pipeline. Put Pipelined first among its bases"
        return "none of this experiment's base classes reads it. Remove it"
    if spec.has(Trait.UPSTREAM) and _ignored_upstream(spec, name):
        return "Pax's own classes ignore it. Build on paxml_exps.params instead"
    takes_default = name in _ZERO_MEANS_DEFAULT and values[name] == 0
    if takes_default and spec.has(Trait.UPSTREAM) and spec.has(Trait.CHOSEN_SCHEDULE):
        return "Pax's own classes replace 0 by a default. Build on paxml_exps.params instead"
    if name in ("DATA", "TOKENIZER") and not spec.has(Trait.C4):
        return "another of this experiment's base classes brings the data. Remove it"
    if name.startswith(("LR_COS_", "LR_LRED_")):
        used = "LR_COS_" if values["LR_SCHEDULE"] == COSINE else "LR_LRED_"
        if not name.startswith(used):
            return f"LR_SCHEDULE is {values['LR_SCHEDULE']}. Set {used}{name.split('_', 2)[2]}"
    if name == "EVAL_AT_START" and values.get("HELLASWAG_INTERVAL_STEPS"):
        return None
    switch = _ONLY_WITH.get(name)
    if switch in values and _is_off(switch, values[switch]):
        return f"{switch} is {values[switch]}. Set that too, or remove {name}"
    if name == "TRAINING_OPTIMIZED_SHARDING" and spec.has(Trait.MLP):
        return "it concerns transformers. Remove it"
    if name in ("DATA", "TOKENIZER") and values["TRAIN_MIXTURE"] and values["EVAL_MIXTURE"]:
        return "TRAIN_MIXTURE and EVAL_MIXTURE bring their own. Remove it"
    return None


def idle(spec: Spec) -> Iterator[Finding]:
    for name, setting in spec.settings.items():
        judged = setting.by_user and not setting.read_by_user and name in ATTRIBUTES
        if judged and (why := _why_idle(spec, name)):
            yield warning(name, f"{name} ({setting.value}) has no effect: {why}.")
