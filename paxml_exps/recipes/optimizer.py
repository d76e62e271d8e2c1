"""Adam and its learning-rate schedule."""

import dataclasses
from typing import Any

from praxis import optimizers, pax_fiddle

from paxml_exps.catalog.mesh import global_batch
from paxml_exps.catalog.schedule import Schedule, chosen_schedule, default_schedule
from paxml_exps.training.config_facts import SCHEDULES


def _or_default(value: float | None, default: float) -> float:
    return default if value is None else value  # 0 is a value


def _set_adam(experiment: Any, task_p: Any, schedule: Schedule, **settings: float) -> Any:
    shape = dataclasses.asdict(schedule)
    kind, rate = shape.pop("kind"), shape.pop("learning_rate")
    task_p.train.learner.loss_name = "total_loss"
    task_p.train.learner.optimizer = pax_fiddle.Config(
        optimizers.Adam,
        learning_rate=rate,
        lr_schedule=pax_fiddle.Config(SCHEDULES[kind], **shape),
        weight_decay=_or_default(experiment.WEIGHT_DECAY, 0.0),
        clip_gradient_norm_to_value=_or_default(experiment.CLIP_GRADIENT_NORM_TO_VALUE, 5.0),
        **settings,
    )
    return task_p


def set_default_adam(experiment: Any, task_p: Any) -> Any:
    """Adam with betas 0.9 and 0.99, 4,000 steps of warm-up, and exponential decay to DECAY_END."""
    return _set_adam(experiment, task_p, default_schedule(experiment), beta1=0.9, beta2=0.99)


def set_adam_and_learning_rate_schedule(cls: Any, task_p: Any) -> Any:
    """Adam from the ADAM_* attributes of the experiment `cls`, on its LR_SCHEDULE.

    A rate, warm-up or decay that is None follows MLPerf's rule for the declared global batch.
    """
    batch = global_batch(cls) if hasattr(cls, "PERCORE_BATCH_SIZE") else None
    return _set_adam(
        cls,
        task_p,
        chosen_schedule(cls, batch),
        beta1=_or_default(cls.ADAM_BETA1, 0.9),
        beta2=_or_default(cls.ADAM_BETA2, 0.999),
        epsilon=_or_default(cls.ADAM_EPSILON, 1e-6),
        epsilon_root=_or_default(cls.ADAM_EPSILON_ROOT, 0.0),
        clip_threshold=_or_default(cls.ADAM_CLIP_THRESHOLD, 1.0),
    )
