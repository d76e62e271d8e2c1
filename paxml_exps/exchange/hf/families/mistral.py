"""Mistral, whose layers may all have a window, and Mixtral, which adds experts."""

from paxml_exps.exchange.hf.families.llama import Llama, LlamaLike, sizes
from paxml_exps.exchange.hf.mapping import experts


class Mistral(LlamaLike):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    defaults = {
        **sizes(32_000, 32, 4096, 32, 8),
        "intermediate_size": 14_336,
        "hidden_act": "silu",
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    }
    gguf = Llama.gguf


class Mixtral(Mistral):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    defaults = {
        **Mistral.defaults,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1_000_000,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.001,
    }
    keys = {**Mistral.keys, **experts.KEYS}
    aliases = {"num_experts": "num_local_experts"}
    places = {**Mistral.places, **experts.apart("block_sparse_moe", gate="w1", up="w3", down="w2")}
    other_places = experts.TOGETHER
