from hf_cases._small import YARN, small

_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
CASES = {
    "llama": small("llama", attention_bias=True, tie_word_embeddings=True),
    "llama linear": small("llama", rope_scaling={"type": "linear", "factor": 3.0}),
    "llama llama3": small(
        "llama", rope_theta=100.0, rope_scaling={"rope_type": "llama3", "factor": 8.0, **_LLAMA3}
    ),
    "llama yarn": small("llama", rope_theta=20.0, rope_scaling=YARN),
}
RUNS = {"llama llama3": [(True, "plain")]}
IN_BFLOAT16 = {"llama": ["ATTENTION=flash"]}
