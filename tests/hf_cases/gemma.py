from hf_cases._small import small

_GEMMA = {
    "sliding_window": 5,
    "query_pre_attn_scalar": 12,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 3.0,
}
_GEMMA3 = small(
    "gemma3_text",
    **_GEMMA,
    num_hidden_layers=4,
    sliding_window_pattern=3,
    rope_scaling={"rope_type": "linear", "factor": 8.0},
    rope_local_base_freq=50.0,
)
_VISION = {
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
}
CASES = {
    "vaultgemma": small("vaultgemma", **_GEMMA),
    "gemma2": small("gemma2", **_GEMMA, num_hidden_layers=4),
    "gemma3_text": _GEMMA3,
    "gemma3": {
        "model_type": "gemma3",
        "text_config": _GEMMA3,
        "vision_config": _VISION,
        "mm_tokens_per_image": 1,
    },
}
RUNS = {
    "vaultgemma": [(False, "flash")],
    "gemma2": [(False, "plain"), (True, "flash")],
    "gemma3": [(True, "flash")],
}
IN_BFLOAT16 = {
    "vaultgemma": ["ATTENTION=flash"],
    "gemma2": ["LOSS_CHUNK_TOKENS=None"],
    "gemma3_text": [],
}
GAINS = {r"post_attention_layernorm": 1}  # a Gemma's comes after attention, and feeds no matrix
NOT_PARAMETERS = r"^(vision|multi)"
REFUSED_BY_4_51 = {"vaultgemma": "vaultgemma"}
