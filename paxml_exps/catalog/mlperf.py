"""MLPerf's rules for GPT-3 and Llama 3.1 8B, by global batch (mlcommons/training_policies)."""

import math

BATCHES = (1536, 2048, 3072, 4096, 8192)
TARGET_LOG_PPLX = 2.69
MIN_RATIO = 0.1


def learning_rate(batch: int) -> float:
    return 2e-5 if batch <= 3584 else 3e-5


def warmup_steps(batch: int) -> int:
    return math.ceil(265 * 1536 / batch)


def decay_end(batch: int) -> int:
    return math.ceil(108_600 * 1536 / batch)


def eval_interval(batch: int) -> int:
    return math.ceil(24_576 / batch)


def start_step(batch: int) -> int:
    """The benchmark starts from a given checkpoint, 4,000 batches of 1,536 into the schedule."""
    return math.ceil(4000 * 1536 / batch)


# Llama 3.1 8B, in round 6.1. Its batch, rate and warm-up are free.
LLAMA_STEPS = 1_200_000
LLAMA_EVAL_SEQUENCES = 1024
LLAMA_SEQUENCES_TO_TARGET = 400_000  # above the reference's mean at each of its batches
LLAMA_INIT_STDDEV = 0.02
LLAMA_DOCUMENTS = range(256 * 356_317, 256 * 356_318 + 1)  # in C4's shards 768 to 1,023
LLAMA_RULES = {
    "MLPERF_REFERENCE": True,
    "MAX_SEQ_LEN": 8192,
    "OPTIMIZER": "adamw",
    "ADAM_BETA1": 0.9,
    "ADAM_BETA2": 0.95,
    "ADAM_EPSILON": 1e-5,
    "WEIGHT_DECAY": 0.1,
    "CLIP_GRADIENT_NORM_TO_VALUE": 1.0,
    "LR_SCHEDULE": "linear_rampup_cosine_decay",
    "LR_COS_DECAY_END": LLAMA_STEPS,
    "LR_COS_MIN_RATIO": MIN_RATIO,
    "NUM_TRAIN_STEPS": LLAMA_STEPS,
    "TARGET_LOG_PPLX": 3.3,
    "SPIKE_RECOVERY": False,
    **dict.fromkeys(
        ("SCHEDULE_FREE", "NESTEROV", "NORMALIZE_GRADIENTS", "RESET_AT_DOCUMENTS"), False
    ),
    **dict.fromkeys(("DROPOUT_PROB", "Z_LOSS", "ADAM_EPSILON_ROOT"), 0.0),
    **dict.fromkeys(
        ("INITIAL_CHECKPOINT", "INITIAL_WEIGHTS", "BRANCH_FROM", "EVAL_TIMEOUT_SECONDS")
    ),
    "NUM_TRAIN_EPOCHS": None,
}


def llama_eval_interval(batch: int) -> int:
    return math.ceil(12_288 / batch)
