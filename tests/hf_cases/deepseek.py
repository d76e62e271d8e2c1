from hf_cases._small import NEEDS_NEWER, YARN, small


def _deepseek(**keys):
    sizes = {"num_key_value_heads": 4, "kv_lora_rank": 12, "q_lora_rank": 10, "v_head_dim": 6}
    sizes |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "first_k_dense_replace": 1}
    sizes |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 8}
    config = small("deepseek_v3", **sizes | keys)
    del config["head_dim"]
    return config


CASES = {
    "deepseek_v3": _deepseek(
        num_hidden_layers=3,
        n_group=4,
        topk_group=2,
        rope_scaling={**YARN, "mscale": 0.5, "mscale_all_dim": 2.0},
    ),
    # The norms of the latents keep their own epsilon, which this large one shows.
    "moonlight": _deepseek(
        q_lora_rank=None,
        v_head_dim=16,
        n_group=1,
        topk_group=1,
        n_shared_experts=2,
        rms_norm_eps=0.01,
        rope_interleave=False,
        attention_bias=True,
        norm_topk_prob=False,
    ),
    "deepseek_v3 dense": _deepseek(first_k_dense_replace=3, attention_bias=True),
}
REFUSED_BY_4_51 = {"moonlight": NEEDS_NEWER}
RUNS = {"deepseek_v3": [(True, "flash")]}
IN_BFLOAT16 = {"deepseek_v3": []}
GAINS = {r"q_a_proj|kv_a_proj": 256, r"[qv]_a_layernorm|correction_bias": 1}
LIFTED = {"deepseek_v3": "e_score_correction_bias"}
NOT_PARAMETERS = "e_score_correction_bias"
