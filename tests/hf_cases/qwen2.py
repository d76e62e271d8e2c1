from hf_cases._small import NEEDS_NEWER, SLIDES, small

CASES = {"qwen2": small("qwen2", **SLIDES, max_window_layers=1)}
RUNS = {"qwen2": [(False, "flash")]}
IN_BFLOAT16 = {"qwen2": []}
REFUSED_BY_4_51 = {"qwen2": NEEDS_NEWER}
