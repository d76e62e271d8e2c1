"""gpt-oss, which has sinks, a window in every other layer, and experts with biases."""

import dataclasses
from collections.abc import Mapping

from paxml_exps.catalog.terms.rope import ORIGINAL
from paxml_exps.catalog.terms.value_types import NON_NEGATIVE, POSITIVE
from paxml_exps.exchange.hf.decoder import Decoder
from paxml_exps.exchange.hf.families.llama import LlamaLike, sizes
from paxml_exps.exchange.hf.mapping import experts
from paxml_exps.exchange.hf.mapping.config import Config, Key
from paxml_exps.exchange.hf.mapping.family import Values
from paxml_exps.exchange.hf.mapping.places import Place, Places

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    ORIGINAL: 4096,
}
_LIMIT, _GAIN = 7.0, 1.702
_BALANCE, _MOST_BALANCE = "router_aux_loss_coef", 0.1


def _of_experts(ours: str, theirs: str, part: int | None = None) -> Places:
    """The matrices and biases of all experts. Two parts of a tensor alternate column by column."""
    name, shares = f"mlp.experts.{theirs}", part is not None
    bias = Place(f"{name}_bias", stacks_experts=True, part=part or 0, interleaves=shares)
    matrix = dataclasses.replace(bias, tensor=name, inputs=(0,), has_inputs_first=True)
    return {f"ff_layer.experts_{ours}": matrix, f"ff_layer.experts_{ours}_bias": bias}


class GptOss(LlamaLike):
    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"
    defaults = {
        **sizes(201_088, 36, 2880, 64, 8),
        "intermediate_size": 2880,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "attention_bias": True,
        "sliding_window": 128,
        "layer_types": None,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        _BALANCE: 0.001,
        "swiglu_limit": _LIMIT,
        "swiglu_alpha": _GAIN,
    }
    keys = {
        **LlamaLike.keys,
        **experts.KEYS,
        # Transformers 4 has both numbers built in, so an export may have no others.
        "swiglu_limit": Key("GATE_LIMIT", POSITIVE, write=lambda _: _LIMIT),
        "swiglu_alpha": Key("GATE_GAIN", POSITIVE, write=lambda _: _GAIN),
    }
    aliases = {"num_experts": "num_local_experts"}
    # Transformers never reads its hidden_act.
    fixed = {"ACTIVATION_CLS": "SiLU", "ATTENTION_SINKS": True, "EXPERT_BIAS": True}
    places = {
        **LlamaLike.places,
        "self_attention.sinks": Place("self_attn.sinks"),
        "ff_layer.router": Place("mlp.router.weight", (0,)),
        "ff_layer.router_bias": Place("mlp.router.bias"),
        **_of_experts("gate", "gate_up_proj", part=0),
        **_of_experts("up", "gate_up_proj", part=1),
        **_of_experts("down", "down_proj"),
    }

    def is_local(self, config: Config, layer: int) -> bool:
        return layer % 2 == 0

    def read_rotary(self, config: Config) -> Mapping[str, object] | None:
        values = config.values
        if values.get("rope_parameters") is None and not values.get("rope_scaling"):
            if "rope_scaling" in values:
                config.beyond.append(
                    "an empty rope_scaling, which is YaRN to transformers 5 and no scaling to 4. "
                    'Leave it out for YaRN, or write {"rope_type": "default"}'
                )
            values["rope_parameters"] = _YARN
        return super().read_rotary(config)

    def read(self, config: Config) -> Values:
        """The published models state a balancing weight of 0.9, which would swamp a fine-tune's
        own loss. Transformers applies it only with output_router_logits, which they have off.
        """
        is_applied = config.values.get("output_router_logits")
        if config.get(_BALANCE, NON_NEGATIVE) > _MOST_BALANCE and not is_applied:
            config.values[_BALANCE] = self.defaults[_BALANCE]
        return super().read(config)

    def write(self, decoder: Decoder) -> Values:
        config = super().write(decoder)
        config.setdefault("rope_scaling", {"rope_type": "default"})  # without one, it has YaRN
        return config

    def windows_in_4_51(self, config: Mapping[str, object]) -> None:
        return None
