"""Schedules that Praxis lacks, with the fields of its own ramp-up schedules."""

import jax
from jax import numpy as jnp
from praxis import schedules


class LinearRampupLinearDecay(schedules.BaseSchedule):
    """Rises from 0 to `max`, stays there, and falls in a straight line to `min_ratio` of it."""

    warmup_steps: int = 0
    decay_start: int = 0
    decay_end: int = 0
    min_ratio: float = 1.0
    max: float = 1.0

    def value_at(self, step: jax.Array) -> jax.Array:
        step = jnp.asarray(step, jnp.float32)
        risen = jnp.minimum(step / self.warmup_steps, 1) if self.warmup_steps else 1
        done = jnp.clip((step - self.decay_start) / max(self.decay_end - self.decay_start, 1), 0, 1)
        return self.max * risen * (1 - done * (1 - self.min_ratio))


class LinearRampupFlat(LinearRampupLinearDecay):
    """The same with no decay: `min_ratio` stays 1."""
