from hf_cases._small import small

_PHI3 = small("phi3", pad_token_id=None, eos_token_id=None, rope_theta=50.0)
CASES = {
    "phi3": _PHI3 | {"partial_rotary_factor": 0.75, "sliding_window": 5},
}
RUNS = {"phi3": [(False, "plain"), (True, "flash")]}
IN_BFLOAT16 = {"phi3": []}
GAINS = {r"qkv_proj": 256, r"gate_up_proj": 1 / 32}
