"""The optimizer and its learning-rate schedule."""

import dataclasses
import pkgutil

from praxis import optimizers, pax_fiddle

from paxml_exps.catalog.attributes import Attributes, rows_in
from paxml_exps.catalog.mesh import global_batch
from paxml_exps.catalog.optimizers import (
    OPTIMIZERS,
    optimizer_of,
)
from paxml_exps.catalog.schedule import Schedule, chosen_schedule, default_schedule
from paxml_exps.errors import InputError
from paxml_exps.training.configs import config_parts
from paxml_exps.training.configs.config_facts import SCHEDULES


def _or_default(value: float | None, default: float) -> float:
    return default if value is None else value  # 0 is a value


def _set_adam(
    experiment: Attributes, task_p: pax_fiddle.Config, schedule: Schedule, **settings: float
) -> pax_fiddle.Config:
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


def set_default_adam(experiment: Attributes, task_p: pax_fiddle.Config) -> pax_fiddle.Config:
    """Adam with betas 0.9 and 0.99, 4,000 steps of warm-up, and exponential decay to DECAY_END."""
    return _set_adam(experiment, task_p, default_schedule(experiment), beta1=0.9, beta2=0.99)


def set_adam_and_learning_rate_schedule(
    cls: Attributes, task_p: pax_fiddle.Config
) -> pax_fiddle.Config:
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


def _rule(a: Attributes, name: str) -> pax_fiddle.Config:
    if (optimizer := OPTIMIZERS.get(name)) is None:
        raise InputError(f"OPTIMIZER is {name!r}. Use one of {', '.join(OPTIMIZERS)}.")
    cls = pkgutil.resolve_name(f"paxml_exps.modeling.optimizers.{optimizer.implementation}")
    config = pax_fiddle.Config(cls, **optimizer.fixed)
    own = {key: row for key, row in rows_in("rule").items() if optimizer.reads(key)}
    config_parts.write({"rule": config}, own, a)
    return config


def set_chosen_optimizer(experiment: Attributes, task_p: pax_fiddle.Config) -> pax_fiddle.Config:
    """Puts OPTIMIZER in place of the task's, with the same rate, schedule and clipping."""
    if not (name := optimizer_of(experiment)):
        return task_p
    a, learner = experiment, task_p.train.learner
    learner.vectorize_on_repeat_prefix = False
    learner.optimizer = _rule(a, name).set(
        learning_rate=learner.optimizer.learning_rate,
        lr_schedule=learner.optimizer.lr_schedule,
        clip_gradient_norm_to_value=learner.optimizer.clip_gradient_norm_to_value,
        weight_decay=_or_default(a.WEIGHT_DECAY, 0.0),
        beta1=_or_default(a.ADAM_BETA1, 0.9),
        beta2=_or_default(a.ADAM_BETA2, 0.999),
        epsilon=_or_default(a.ADAM_EPSILON, 1e-6),
        epsilon_root=_or_default(getattr(learner.optimizer, "epsilon_root", None), 0.0),
        nesterov=bool(a.NESTEROV),
        normalize_gradients=bool(a.NORMALIZE_GRADIENTS),
    )
    if a.SCHEDULE_FREE:
        learner.optimizer.set(schedule_free=True, ema_decay=a.SCHEDULE_FREE_BETA)
        task_p.train.set(eval_use_ema_states=True, decode_use_ema_states=True)
    return task_p
