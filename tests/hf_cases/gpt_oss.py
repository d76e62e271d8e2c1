from hf_cases._small import YARN, small

_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3, "sliding_window": 5}
_YARN = {**YARN, "beta_fast": 2.0, "truncate": False}  # on this base, truncating moves both ends
CASES = {
    "gpt_oss": small("gpt_oss", **_EXPERTS, num_hidden_layers=4, rope_theta=10, rope_scaling=_YARN),
    "gpt_oss unscaled": small(
        "gpt_oss",
        **_EXPERTS,
        rope_scaling={"rope_type": "default"},
        layer_types=["full_attention", "sliding_attention"],
        attention_bias=False,
        tie_word_embeddings=True,
        hidden_act="gelu",
    ),
}
RUNS = {"gpt_oss": [(False, "plain"), (True, "flash")]}
IN_BFLOAT16 = {"gpt_oss": []}
GAINS = {r"router\.weight": 1 / 32, "gate_up_proj_bias": 1 / 4}
REFUSED_BY_4_51 = dict.fromkeys(CASES, "gpt_oss")
