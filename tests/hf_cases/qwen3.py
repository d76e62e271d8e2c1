from hf_cases._small import NEEDS_NEWER, SLIDES, YARN, small

_YARN = {**YARN, "mscale": 2, "mscale_all_dim": 1, "beta_fast": 2, "truncate": False}
CASES = {
    "qwen3": small("qwen3", rope_scaling=_YARN),
    "qwen3_moe": small(
        "qwen3_moe", **SLIDES, num_experts=6, num_experts_per_tok=3, moe_intermediate_size=12
    ),
}
IN_BFLOAT16 = {"qwen3": [], "qwen3_moe": []}
REFUSED_BY_4_51 = {"qwen3": NEEDS_NEWER}
