"""The recipes that an experiment can be built on."""

import enum


class Trait(str, enum.Enum):
    """A recipe that an experiment is built on, which says how its attributes are read."""

    MLP = "mlp"
    TRANSFORMER = "transformer"
    SPMD = "spmd"
    PIPELINE = "pipeline"
    GPT3 = "gpt3"
    LLAMA = "llama"
    MLPERF = "mlperf"
    MLPERF_LLAMA = "mlperf_llama"
    CHOSEN_SCHEDULE = "chosen_schedule"
    C4 = "c4"
    SYNTHETIC = "synthetic"
    OWN_INPUT = "own_input"  # overrides datasets(), and may or may not use the mixin's
    FIXED_ADAM = "fixed_adam"  # Pax's own lm_cloud classes, whose clip and decay are constants
    UPSTREAM = "upstream"  # built on Pax's own experiment classes
    PROTECTED = "protected"  # has our hooks under plain paxml.main
    CUSTOM = "custom"  # has code that formulas know nothing of
