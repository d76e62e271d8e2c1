from hf_cases._small import SLIDES, YARN, small

_SMOLLM3 = small("smollm3", pad_token_id=None, bos_token_id=None, eos_token_id=None)
CASES = {
    "smollm3": _SMOLLM3 | {"num_hidden_layers": 4, "no_rope_layer_interval": 2},
    "smollm3 with windows": {
        **_SMOLLM3,
        **SLIDES,
        "num_hidden_layers": 3,
        "no_rope_layers": [0, 1, 1, 0],
        "rope_theta": 20.0,
        "rope_scaling": YARN,
    },
}
RUNS = {"smollm3": [(True, "flash")]}
IN_BFLOAT16 = {"smollm3": []}
REFUSED_BY_4_51 = dict.fromkeys(CASES, "smollm3")
