"""Attributes that the user set, and that change nothing."""

from collections.abc import Iterator

from paxml_exps.catalog import inputs
from paxml_exps.catalog.attributes import ATTRIBUTES, FLAT, Fact
from paxml_exps.catalog.corpora import chats
from paxml_exps.catalog.mesh import accumulation_steps
from paxml_exps.catalog.optimizers import (
    descriptor_of,
    optimizer_of,
    readers_of,
)
from paxml_exps.catalog.schedule import PREFIXES, is_schedule_free
from paxml_exps.catalog.spec import STEPS, Spec, Trait
from paxml_exps.catalog.terms.finding import Finding, warning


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


def _is_off(name: str, value: object) -> bool:
    return value is None if name == "PROFILER_CAPTURE_STEP" else not value


def _idle_in_data(spec: Spec, name: str) -> str | None:
    a = spec.values
    if name in ("DATA_WEIGHTS", "TARGET_CORPUS") and not spec.is_mixture and spec.attributes[name]:
        return "DATA is not a mixture. Give --data for each corpus, or remove it"
    if name == "RESET_AT_DOCUMENTS" and not spec.reads_data:
        return "this experiment does not train on DATA. Pack the documents in its own input"
    if name == "DPO_BETA" and not (chats.has_pairs(spec) or chats.out_of_reach(spec)):
        return 'DATA is no store of pairs. Prepare rows with "chosen" and "rejected", or remove it'
    if name not in (*inputs.VARIABLES, "DEFAULT_TOKENIZER"):
        return None
    if not spec.has(Trait.C4):
        return "another of this experiment's base classes brings the data. Remove it"
    if a.TRAIN_MIXTURE and a.EVAL_MIXTURE:
        return "TRAIN_MIXTURE and EVAL_MIXTURE bring their own. Remove it"
    if name == "DEFAULT_TOKENIZER" and a.DEFAULT_TOKENIZER:
        chosen = inputs.chosen_inputs(a, spec.overrides).tokenizer
        if chosen != a.DEFAULT_TOKENIZER:
            return f"TOKENIZER or the data names another, {chosen}. Remove it"
    return None


def _idle_in_schedule(spec: Spec, name: str) -> str | None:
    kind, part = spec.attributes.get("LR_SCHEDULE"), name
    if name.startswith(tuple(PREFIXES.values())):
        used, part = PREFIXES.get(kind or "", "LR_LRED"), name.split("_", 2)[2]
        if not name.startswith(used):
            return f"LR_SCHEDULE is {kind}. Set {used}_{part}"
    if part in ("DECAY_START", "DECAY_END", "MIN_RATIO"):
        if is_schedule_free(spec.values):
            return "under SCHEDULE_FREE the rate stays flat after the warm-up. Remove it"
        if kind == FLAT:
            return f"LR_SCHEDULE is {kind}. Remove it"
    return None


def _idle_in_optimizer(spec: Spec, name: str) -> str | None:
    chosen = optimizer_of(spec.values)
    if (readers := readers_of(name)) and chosen not in readers:
        return f"OPTIMIZER is {chosen}. Set OPTIMIZER={readers[0]}, or remove {name}"
    is_stacked = spec.attributes.get("USE_REPEATED_LAYER") or spec.has(Trait.PIPELINE)
    if name == "REPEAT_PREFIX_SEP" and (chosen or not is_stacked):
        return "it names the state of Pax's Adam for scanned or pipelined layers. Remove it"
    is_fixed = name.startswith("ADAM_") and not spec.has(Trait.CHOSEN_SCHEDULE)
    if not chosen and (is_fixed or name in ("NESTEROV", "NORMALIZE_GRADIENTS")):
        return "this experiment has Pax's Adam, which does not read it. Set OPTIMIZER=adamw"
    if chosen and name == "ADAM_CLIP_THRESHOLD":
        return f"only Pax's Adam has it, and OPTIMIZER is {chosen}. Remove it"
    is_of_second_moment = name in ("ADAM_BETA2", "ADAM_EPSILON", "ADAM_EPSILON_ROOT")
    if is_of_second_moment and (one := descriptor_of(spec.values)) and not one.has_second_moment:
        return f"{one.label} keeps no second moment. Remove it"
    if is_schedule_free(spec.values) and name in ("ADAM_BETA1", "NESTEROV"):
        return "SCHEDULE_FREE replaces momentum. Remove it; its own is SCHEDULE_FREE_BETA"
    clips = name == "CLIP_GRADIENT_NORM_TO_VALUE" and spec.attributes[name]
    if chosen and clips and spec.attributes.get("NORMALIZE_GRADIENTS"):
        return "NORMALIZE_GRADIENTS undoes it. Set that to False"
    return None


def _idle_offload(spec: Spec, name: str) -> str | None:
    if name != "OFFLOAD_ACTIVATIONS" or not spec.attributes[name]:
        return None
    if spec.has(Trait.PIPELINE):
        return "a pipeline keeps its activations on the devices. Remove it"
    if spec.attributes.get("CHECKPOINT_POLICY") == "SAVE_EVERYTHING":
        return "SAVE_EVERYTHING keeps all on the devices. Set CHECKPOINT_POLICY=SAVE_NOTHING"
    return None


def _why_idle(spec: Spec, name: str) -> str | None:
    values = spec.attributes
    if not spec.settings[name].declared:
        if ATTRIBUTES[name].group == "Pipeline":
            return "this experiment has no pipeline. Put Pipelined first among its bases"
        return "none of this experiment's base classes reads it. Remove it"
    if spec.has(Trait.UPSTREAM) and _ignored_upstream(spec, name):
        return "Pax's own classes ignore it. Build on paxml_exps.params instead"
    takes_default = Fact.ZERO_IS_DEFAULT_UPSTREAM in ATTRIBUTES[name].facts and values[name] == 0
    if takes_default and spec.has(Trait.UPSTREAM) and spec.has(Trait.CHOSEN_SCHEDULE):
        return "Pax's own classes replace 0 by a default. Build on paxml_exps.params instead"
    for rule in (_idle_in_data, _idle_in_schedule, _idle_in_optimizer, _idle_offload):
        if why := rule(spec, name):
            return why
    switches = [switch for switch in ATTRIBUTES[name].needs if switch in values]
    if switches and all(_is_off(switch, values[switch]) for switch in switches):
        return f"{switches[0]} is {values[switches[0]]}. Set that too, or remove {name}"
    if Fact.OF_ACCUMULATION in ATTRIBUTES[name].facts and accumulation_steps(spec.values) == 1:
        return "GRADIENT_ACCUMULATION_STEPS is 1. Remove it"
    if name == "TRAINING_OPTIMIZED_SHARDING" and spec.has(Trait.MLP):
        return "it concerns transformers. Remove it"
    if name == "NUM_TRAIN_EPOCHS" and values[name] and {name, STEPS} <= set(spec.overrides):
        return f"{STEPS}, or --steps, sets the run's length. Give only one of them"
    return None


def idle(spec: Spec) -> Iterator[Finding]:
    for name, setting in spec.settings.items():
        judged = setting.by_user and not setting.read_by_user and name in ATTRIBUTES
        if judged and (why := _why_idle(spec, name)):
            yield warning(name, f"{name} ({setting.value}) has no effect: {why}.")
