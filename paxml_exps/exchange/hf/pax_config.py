"""Between a Decoder and an experiment.

The real config is read, not the attributes, since a user's code may have changed it. Then the
Decoder is built again on our recipes, and any field in which the two differ is refused.
"""

import re
from collections.abc import Iterator

import fiddle as fdl
from praxis import base_hyperparams, layers, pax_fiddle

from paxml_exps.catalog.attributes import ATTRIBUTES, Fact
from paxml_exps.catalog.describe import plain
from paxml_exps.catalog.spec import Trait
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import hf_config
from paxml_exps.exchange.hf.decoder import STATED, Decoder
from paxml_exps.exchange.hf.families import FAMILIES
from paxml_exps.exchange.hf.mapping.family import EXACT_GELU, Values
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.modeling import precise
from paxml_exps.modeling.stacking.mixed import Scans
from paxml_exps.params import c4, smol
from paxml_exps.recipes import configs
from paxml_exps.recipes.variants import variant
from paxml_exps.training.configs.built_attributes import model_attributes
from paxml_exps.training.configs.config_parts import is_a

# Fields that change where, how precisely or how it trains, but not what the trained model computes.
_NO_MATTER = re.compile(
    r"(^|\.)(name|\w*mesh\w*|\w*split_dims_mapping|shard_kv_weights|\w*dtype|reductions_in_fp32"
    r"|\w*_init|explicit_fan_in_fan_out_axes|skip_lp_regularization|\w*dropout\w*|\w*droppath\w*"
    r"|label_smoothing\w*|z_loss_weight|entropy_loss_weight|remat|checkpoint_policy|lookup_style"
    r"|chunk_tokens|chunk_size|kernel|packed_input|decoder_tpl|return_predictions|count_tokens"
    r"|apply_eval_sample_weights|report_strict_acc|moe_layer_tpl|balance_weight|model_layers|dpo_beta"
    r"|combine_qkv|num_kv_heads|num_layers|dim_per_head)(\.|$)"  # these show in the weights
)
_SAME_AS = {
    "paxml_exps.recipes.mlperf_reference/ResidualProjection": "AttentionProjection",
    "paxml_exps.recipes.mlperf_reference/ResidualFeedForward": "FeedForward",
    "paxml_exps.modeling.attention/FlashLm": "TransformerLm",
    "paxml_exps.modeling.attention/FlashAttention": "DotProductAttention",
    "paxml_exps.modeling.grouped_attention/GroupedAttention": "DotProductAttention",
    "paxml_exps.modeling.grouped_attention/GroupedFlashAttention": "DotProductAttention",
    "paxml_exps.modeling.losses.dpo/DpoLanguageModel": "LanguageModel",
    "paxml_exps.modeling.offload/NamedInputTransformer": "Transformer",
    "paxml_exps.modeling.offload/NamedProjectionEinsum": "EinsumOp",
    "paxml_exps.modeling.softmax/ChunkedSoftmax": "FullSoftmax",
    "paxml_exps.modeling.softmax/ChunkedSharedSoftmax": "SharedEmbeddingSoftmax",
    **{f"{precise.__name__}/{b.__name__}": a.__name__ for a, b in precise.IN_PLACE_OF.items()},
}
_NAMED_BY = {
    "atten_logit_cap": "ATTEN_LOGIT_CAP",
    "soft_cap_logits": "SOFTMAX_CAP_LOGITS",
    "use_rotary_position_emb": "USE_ROTARY_POSITION_EMB",
    "lm_tpl.position_emb_tpl": "TRAINABLE_POSITION_EMB",
    "relative_bias_tpl": "RELATIVE_BIAS",
    "dconv_qkv": "ENABLE_DCONV",
    "norm_policy": "NORM_POLICY",
    "use_gated_activation": "USE_GATED_ACTIVATION",
    "activation_tpl": "ACTIVATION_CLS",
    "einsum_tpl": "USE_FP8",
    "scale_sqrt_depth": "embeddings scaled by the root of the width",
    "feed_forward_tpl.has_bias": "a bias on the logits",
    "per_dim_scale": "a learned scale on the queries",
}
_ACTIVATIONS = {name for family in FAMILIES.values() for name in family.activations.values()}
_NO_MATHS = {Fact.SAME_SCORES, Fact.FREE, Fact.ARRANGEMENT}


def recipe_for(decoder: Decoder) -> type:
    """Returns the experiment that the Decoder's attributes are overrides of."""
    return smol.SmolTiny if decoder.is_llama else c4.C4SpmdGpt3Tiny


def _activation(config: pax_fiddle.Config) -> str | None:
    if config.cls is layers.GELU and not config.approximate:
        return EXACT_GELU
    name = plain(config.cls).replace("Swish", "SiLU")
    return name if name in _ACTIVATIONS else None


def _cap(value: float | None) -> float | None:
    return value if value and value > 0 else None


def _require_praxis_stack(stack: pax_fiddle.Config) -> None:
    """A class of the user's may run its layers in any way."""
    inner = {
        layers.PipelinedTransformer: "pipeline_stage",
        layers.StackedTransformerRepeated: "block",
        Scans: "block",
    }
    if stack.cls in inner:
        _require_praxis_stack(getattr(stack, inner[stack.cls]))
    elif not is_a(stack, layers.StackedTransformer):
        raise AttributeError(f"{stack.cls.__name__} runs them")


def _changes_the_maths(name: str) -> bool:
    row = ATTRIBUTES.get(name)
    return row is not None and row.is_optional and not row.facts & _NO_MATHS


def _spelled(experiment: Experiment, task_p: pax_fiddle.Config) -> Values:
    """Returns the attributes of the real config, and the class's where the config has no field."""
    stated = {
        name: value
        for name, value in experiment.spec().attributes.items()
        if _changes_the_maths(name)
        and (ATTRIBUTES[name].group == "Model" or Fact.SHAPES in ATTRIBUTES[name].facts)
    }
    return stated | model_attributes(task_p)


def _read(task_p: pax_fiddle.Config, spelled: Values, positions: int) -> Decoder:
    """Returns the nearest model that one of our two recipes builds."""
    _require_praxis_stack(task_p.model.lm_tpl.stacked_transformer_tpl)
    layer = configs.transformer_layer(task_p)
    recipe = Trait.LLAMA if is_a(layer.ln_tpl, layers.RmsNorm) else Trait.GPT3
    found = {
        **dict.fromkeys(("MAX_SEQ_LEN", "TRAINABLE_PE_MAX_SEQ_LEN"), positions),
        **{n: v for n, v in spelled.items() if n in STATED[recipe] or _changes_the_maths(n)},
        "ACTIVATION_CLS": _activation(layer.tr_fflayer_tpl.activation_tpl) or "GELU",
    }
    decoder, block = Decoder.of(recipe, found), configs.layer_stack(task_p).num_layers
    if any(window != decoder.windows[i % block] for i, window in enumerate(decoder.windows)):
        raise AttributeError("its blocks of layers cut the pattern of windows short")
    if not decoder.is_llama:
        if decoder.head_width != decoder.values.MODEL_DIMS // decoder.heads:
            raise AttributeError("dim_per_head is not the width over the number of heads")
        if spelled.get("NUM_KV_HEADS") not in (None, decoder.heads):
            raise AttributeError("num_kv_heads is set, and GPT-2 has a key for every head")
        return decoder.changed({"DIMS_PER_HEAD": None})
    return decoder


def _rebuilt(decoder: Decoder, spelled: Values) -> pax_fiddle.Config:
    """Builds it on our recipe, with the experiment's own spelling where a model has several."""
    recipe = recipe_for(decoder)
    own = {n: v for n, v in spelled.items() if _changes_the_maths(n) and hasattr(recipe, n)}
    own["ATTENTION"] = spelled["ATTENTION"]  # a kind of layer may have a class for each
    return variant(recipe, {**decoder.attributes, **own})().architecture()


def _fields(task_p: pax_fiddle.Config) -> dict[str, str]:
    """Returns what decides the logits, by its path in a config whose layers are unrolled."""
    task_p = fdl.deepcopy_with(task_p)
    lm, layer = task_p.model.lm_tpl, configs.transformer_layer(task_p)
    lm.stacked_transformer_tpl = configs.layer_stack(task_p)
    lm.softmax_tpl.soft_cap_logits = abs(float(lm.softmax_tpl.soft_cap_logits or 0))
    attention, block = layer.tr_atten_tpl, layer.tr_fflayer_tpl
    attention.atten_logit_cap = float(_cap(attention.atten_logit_cap) or 0)
    block.activation_tpl = _activation(block.activation_tpl) or plain(block.activation_tpl.cls)
    fields = {}
    for line in base_hyperparams.nested_struct_to_text(task_p.model).splitlines():
        path, _, value = line.partition(" : ")
        if not _NO_MATTER.search(path):
            cls = value.removeprefix("type/")
            value = cls.rpartition("/")[2] if cls.startswith("praxis.") else _SAME_AS.get(cls, cls)
            fields[path.removesuffix(".cls")] = "None" if value == "NoneType" else value
    return fields


def _differences(ours: dict[str, str], target: dict[str, str]) -> Iterator[str]:
    """Yields one line for a part of another class, and none for that part's fields."""
    paths = [p for p in sorted({*ours, *target}) if ours.get(p, "None") != target.get(p, "None")]
    said = set()
    for path in paths:
        if any(path.startswith(f"{other}.") for other in paths):
            continue
        short = ".".join(path.split(".")[-2:])
        name = next((name for part, name in _NAMED_BY.items() if part in short), short)
        if name not in said:
            said.add(name)
            here, there = ours.get(path, "absent"), target.get(path, "absent")
            yield f"  {name}: {path.rpartition('.')[2]} is {here}, and would have to be {there}"


def decoder_of(experiment: Experiment, positions: int) -> Decoder:
    """Raises InputError with all that transformers cannot express.

    `positions` is the context of a model that has no table of them.
    """
    name, task_p = type(experiment).__name__, experiment.task()
    if not is_a(task_p.model, layers.LanguageModel) or not hasattr(
        task_p.model.lm_tpl, "stacked_transformer_tpl"
    ):
        raise InputError(f"{name} is no transformer language model, so it cannot be exported.")
    try:
        spelled = _spelled(experiment, task_p)
        decoder, ours = _read(task_p, spelled, positions), _fields(task_p)
    except AttributeError as problem:
        raise InputError(
            f"{name} cannot be exported: its layers are not GPT-2's or Llama's ({problem})."
        ) from None
    kind, lines = (
        hf_config.kind_for(decoder),
        _differences(ours, _fields(_rebuilt(decoder, spelled))),
    )
    if said := [*lines, *(f"  {line}" for line in hf_config.obstacles(decoder, kind))]:
        head = f"{name} cannot be exported. Transformers' {kind} cannot express:"
        tail = "To export a model, train it on the recipe Gpt3 or Llama without these."
        raise InputError("\n".join([head, *said, tail]))
    return decoder
