"""The model that benchmarks/run.py times."""

from paxml.experiment_registry import register

from paxml_exps.params import c4


@register
class Bench(c4.C4SpmdGpt3Tiny):
    """GPT-3 at 16M parameters, with a summary every step and no validation."""

    NUM_LAYERS = 4
    MODEL_DIMS = 256
    HIDDEN_DIMS = MODEL_DIMS * 4
    MAX_SEQ_LEN = 256
    EVAL_INTERVAL_STEPS = 0
    TARGET_LOG_PPLX = None
