"""Qwen3, which normalizes queries and keys, with and without experts."""

from paxml_exps.catalog.terms.value_types import COUNT
from paxml_exps.exchange.hf.families.llama import sizes
from paxml_exps.exchange.hf.families.qwen2 import QwenLike
from paxml_exps.exchange.hf.mapping import experts
from paxml_exps.exchange.hf.mapping.config import Config, Key


class Qwen3(QwenLike):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    defaults = {**QwenLike.defaults, "head_dim": 128, "attention_bias": False}
    fixed = {"QK_NORM": True}


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    defaults = {
        **sizes(151_936, 24, 2048, 32, 4),
        "hidden_act": "silu",
        "max_position_embeddings": 32_768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "attention_bias": False,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "router_aux_loss_coef": 0.001,
    }
    keys = {**Qwen3.keys, **experts.KEYS, "moe_intermediate_size": Key("HIDDEN_DIMS", COUNT)}
    aliases = {"num_local_experts": "num_experts"}
    places = {**Qwen3.places, **experts.apart()}
    other_places = experts.TOGETHER

    def is_local(self, config: Config, layer: int) -> bool:
        return True
