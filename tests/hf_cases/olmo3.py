from hf_cases._small import YARN, small

_OLMO3 = small("olmo3", sliding_window=5, eos_token_id=None)
_BASE = {"rope_type": "default", "rope_theta": 50.0}
CASES = {
    "olmo3": _OLMO3 | {"num_hidden_layers": 4, "rope_scaling": YARN | {"attention_factor": 1.3}},
    "olmo3 with a base and biases": {
        **_OLMO3,
        "attention_bias": True,
        "layer_types": ["full_attention", "sliding_attention"],
        "rope_parameters": {"full_attention": dict(_BASE), "sliding_attention": dict(_BASE)},
    },
}
RUNS = {"olmo3": [(True, "flash")]}
IN_BFLOAT16 = {"olmo3": []}
# No norm comes before a matrix here, so none has a gain to make up for.
GAINS = {r"layernorm|_proj": 1}
REFUSED_BY_4_51 = dict.fromkeys(CASES, "olmo3")
