"""MLPerf's rules for GPT-3, as functions of the global batch (mlcommons/training_policies)."""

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
