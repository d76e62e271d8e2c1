"""The learning-rate schedule that an experiment's attributes describe."""

import dataclasses
import math
from collections.abc import Callable
from typing import cast

from paxml_exps.catalog import mlperf
from paxml_exps.catalog.attributes import COSINE, EXPONENTIAL, FLAT, LINEAR, Attributes
from paxml_exps.errors import InputError

UNSET_POINTS = {"WARMUP_END": 4000, "DECAY_END": 300_000}  # where there is no LR_SCHEDULE
PREFIXES = {EXPONENTIAL: "LR_LRED", COSINE: "LR_COS", LINEAR: "LR_LINEAR", FLAT: "LR_LINEAR"}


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
        left = (1 + math.cos(math.pi * done)) / 2 if self.kind == COSINE else 1 - done
        return self.peak * (self.min_ratio + (1 - self.min_ratio) * left)

    def stretched(
        self,
        warmup_steps: float | None = None,
        decay_start: float | None = None,
        decay_end: float | None = None,
    ) -> "Schedule":
        """Multiplies each point by its factor, and keeps them in order. One without any stays."""
        warmup, start, end = map(int, (self.warmup_steps, self.decay_start, self.decay_end))
        if warmup_steps is not None:
            warmup = math.ceil(round(warmup * warmup_steps, 9))
            warmup = min(warmup, start) if decay_start is None else warmup
        if decay_start is not None:
            start = max(round(start * decay_start), warmup + 1)
        if decay_end is not None:
            end = max(round(end * decay_end), start + 1)
        return dataclasses.replace(self, warmup_steps=warmup, decay_start=start, decay_end=end)


def chooses_optimizer(experiment: Attributes) -> bool:
    """Only our transformers can choose. Another class may mean something else by these names."""
    return hasattr(experiment, "SCHEDULE_FREE_BETA")


def is_schedule_free(experiment: Attributes) -> bool:
    return chooses_optimizer(experiment) and bool(experiment.SCHEDULE_FREE)


def _as_run(experiment: Attributes, schedule: Schedule) -> Schedule:
    """Schedule-free keeps the warm-up of any schedule, and drops its decay."""
    if schedule.kind != FLAT and not is_schedule_free(experiment):
        return schedule
    warmup = schedule.warmup_steps
    return Schedule(FLAT, schedule.learning_rate, warmup, warmup, warmup, 1.0, schedule.max)


def default_schedule(experiment: Attributes) -> Schedule:
    """The schedule of the experiments that have no LR_SCHEDULE."""
    rate = cast(float, experiment.LEARNING_RATE)
    warmup, end = (getattr(experiment, name, step) for name, step in UNSET_POINTS.items())
    return _as_run(experiment, Schedule(EXPONENTIAL, rate, warmup, warmup + 1, end, 0.1, 1.0))


def chosen_schedule(experiment: Attributes, batch: int | None) -> Schedule:
    """The schedule that LR_SCHEDULE names, with MLPerf's figures for those left None."""

    def setting(name: str, rule: Callable[[int], float]) -> float:
        if (value := getattr(experiment, name)) is not None:
            return value
        if not batch:
            raise InputError(
                f"{name} is None, so it follows from the global batch, which needs a mesh and "
                f"PERCORE_BATCH_SIZE. Set those, or give {name} a value."
            )
        return rule(batch)

    rate, kind = setting("LEARNING_RATE", mlperf.learning_rate), experiment.LR_SCHEDULE
    if kind not in PREFIXES:
        raise InputError(f"LR_SCHEDULE is {kind!r}. Use {' or '.join(map(repr, PREFIXES))}.")
    parts = ("WARMUP", "DECAY_START", "DECAY_END", "MIN_RATIO", "MAX")
    warmup, start, end, *ratios = (getattr(experiment, f"{PREFIXES[kind]}_{p}") for p in parts)
    if kind == COSINE:
        warmup = setting("LR_COS_WARMUP", mlperf.warmup_steps)
        end = setting("LR_COS_DECAY_END", mlperf.decay_end)
    if start is None:
        start = warmup + (kind == COSINE)
    return _as_run(experiment, Schedule(kind, rate, warmup, start, end, *ratios))
