"""The learning-rate schedule that an experiment's attributes describe."""

import dataclasses
import math
from typing import Any

from paxml_exps.catalog import mlperf
from paxml_exps.catalog.attributes import COSINE, EXPONENTIAL
from paxml_exps.errors import InputError

DEFAULT_WARMUP = 4000


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Linear warm-up, a plateau, then decay to `min_ratio` of the peak."""

    kind: str
    learning_rate: float
    warmup_steps: int
    decay_start: int
    decay_end: int
    min_ratio: float
    max: float

    @property
    def peak(self) -> float:
        return self.learning_rate * self.max

    def rate(self, step: int) -> float:
        """The rate of the update that follows `step` earlier ones."""
        if step < self.warmup_steps:
            return self.peak * step / self.warmup_steps
        span = max(self.decay_end - self.decay_start, 1)
        done = min(max(step - self.decay_start, 0) / span, 1)
        if self.kind == EXPONENTIAL:
            return self.peak * self.min_ratio**done
        left = (1 + math.cos(math.pi * done)) / 2
        return self.peak * (self.min_ratio + (1 - self.min_ratio) * left)


def default_schedule(experiment: Any) -> Schedule:
    """The schedule of the experiments that have no LR_SCHEDULE."""
    rate, end = experiment.LEARNING_RATE, getattr(experiment, "DECAY_END", 300_000)
    return Schedule(EXPONENTIAL, rate, DEFAULT_WARMUP, DEFAULT_WARMUP + 1, end, 0.1, 1.0)


def chosen_schedule(experiment: Any, batch: int | None) -> Schedule:
    """The schedule that LR_SCHEDULE names, with MLPerf's figures for those left None."""

    def setting(name: str, rule: Any) -> Any:
        if (value := getattr(experiment, name)) is not None:
            return value
        if not batch:
            raise InputError(
                f"{name} is None, so it follows from the global batch, which needs a mesh and "
                f"PERCORE_BATCH_SIZE. Set those, or give {name} a value."
            )
        return rule(batch)

    rate = setting("LEARNING_RATE", mlperf.learning_rate)
    if experiment.LR_SCHEDULE == EXPONENTIAL:
        parts = ("WARMUP", "DECAY_START", "DECAY_END", "MIN_RATIO", "MAX")
        return Schedule(EXPONENTIAL, rate, *(getattr(experiment, f"LR_LRED_{p}") for p in parts))
    if experiment.LR_SCHEDULE != COSINE:
        raise InputError(
            f"LR_SCHEDULE is {experiment.LR_SCHEDULE!r}. Use {EXPONENTIAL!r} or {COSINE!r}."
        )
    warmup = setting("LR_COS_WARMUP", mlperf.warmup_steps)
    start = experiment.LR_COS_DECAY_START
    return Schedule(
        COSINE,
        rate,
        warmup_steps=warmup,
        decay_start=warmup + 1 if start is None else start,
        decay_end=setting("LR_COS_DECAY_END", mlperf.decay_end),
        min_ratio=experiment.LR_COS_MIN_RATIO,
        max=experiment.LR_COS_MAX,
    )
