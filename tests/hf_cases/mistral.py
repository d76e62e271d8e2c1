from hf_cases._small import small

CASES = {
    "mistral": small("mistral", sliding_window=5),
    "mixtral": small("mixtral", num_local_experts=4, sliding_window=7),
}
RUNS = {"mistral": [(True, "flash")], "mixtral": [(True, "plain")]}
IN_BFLOAT16 = {"mistral": [], "mixtral": []}
