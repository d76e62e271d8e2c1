"""Training a miniature with Pax's trainer, and judging the result."""

import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import Any

import fiddle as fdl
import jax
from etils import epath
from fiddle import history
from praxis import optimizers, pax_fiddle, schedules

from paxml_exps.catalog import figures, miniature
from paxml_exps.catalog.corpora import chats, supply
from paxml_exps.catalog.spec import Spec
from paxml_exps.data.c4_input import C4Input
from paxml_exps.data.store_input import StoreInput
from paxml_exps.errors import ExpsError, LeakError
from paxml_exps.inspection import leaks
from paxml_exps.training import trainer
from paxml_exps.training.configs.config_facts import SCHEDULES
from paxml_exps.training.environment import with_roomy_stack
from paxml_exps.training.experiment import Experiment
from paxml_exps.training.preferences.gaps import Pairs
from paxml_exps.training.tracking.trackers import Summary, Tracker, Validation

_VALIDATION_WINDOWS = 256
_MOST_EPOCHS = 2  # up to which the validation loss is expected to fall
_ROWS_OF_PAIRS = 8  # it sees them again and again, since a miniature learns no real preference
_LEAST_FALL = 0.01  # weight decay alone moves a loss by less


@dataclasses.dataclass(frozen=True)
class SmokeResult:
    measure: str  # "validation loss", or "training loss" without validation or on a few chats
    first_loss: float
    last_loss: float
    devices: int
    independent_of: list[str]
    declared: list[str] | None
    unchecked: str | None


class _Results(Tracker):
    def __init__(self) -> None:
        self.losses: dict[int, float] = {}
        self.scores: dict[int, float] = {}

    def summary(self, summary: Summary) -> None:
        self.losses[summary.step] = summary.loss

    def validation(self, validation: Validation) -> None:
        self.scores.setdefault(validation.step, validation.eval_log_pplx)


def _speed_up(task_p: pax_fiddle.Config, steps: int) -> pax_fiddle.Config:
    """Shortens the run on its config, so that this also holds where no attribute sets it."""
    optimizer_p = task_p.train.learner.optimizer
    is_sgd = fdl.get_callable(optimizer_p) in (optimizers.Sgd, optimizers.ShardedSgd)
    optimizer_p.learning_rate = miniature.SGD_RATE if is_sgd else miniature.LEARNING_RATE
    if fdl.get_callable(optimizer_p.lr_schedule) in SCHEDULES.values():
        warmup, end = miniature.WARMUP, 2 * miniature.STEPS
        optimizer_p.lr_schedule.set(
            warmup_steps=warmup, decay_start=warmup + 1, decay_end=end, max=1.0
        )
    else:
        optimizer_p.lr_schedule = pax_fiddle.Config(schedules.Constant, value=1.0)
    task_p.train.set(
        num_train_steps=steps,
        summary_interval_steps=1,
        save_interval_steps=miniature.STEPS,
        eval_interval_steps=task_p.train.eval_interval_steps and miniature.STEPS,
        eval_skip_train=True,  # a compilation less
    )
    return task_p


def _train(load: Callable[..., Experiment], job_dir: str, steps: int) -> _Results:
    results = _Results()

    def task(self: Any) -> pax_fiddle.Config:
        return _speed_up(super(type(self), self).task(), steps)

    def datasets(self: Any) -> list[pax_fiddle.Config]:
        configs = super(type(self), self).datasets()
        for input_p in configs:
            if issubclass(input_p.cls, C4Input | StoreInput) and not input_p.is_training:
                input_p.max_windows = _VALIDATION_WINDOWS
            elif Pairs.read_by(input_p):
                input_p.max_windows = _ROWS_OF_PAIRS
        return configs

    def trackers(self: Any, folder: epath.Path) -> list[Tracker]:
        return [*super(type(self), self).trackers(folder), results]

    answers = {"validates_before": lambda *_: True, "requires_base": lambda _: False}
    experiment = load(task=task, datasets=datasets, trackers=trackers, **answers)
    experiment.validate()
    trainer.train(experiment, job_dir)
    return results


def _repeats_its_chats(spec: Spec) -> bool:
    """Tells whether the miniature could learn a store of chats by heart."""
    if not chats.stores_of(spec):
        return False
    short = dataclasses.replace(figures.derive(spec), steps=miniature.STEPS)
    return any(each.epochs > _MOST_EPOCHS for each in supply.supplies(spec, short))


def _fall(results: _Results, verdict: leaks.Verdict, *, is_by_heart: bool) -> SmokeResult:
    """A model that learns its data by heart may get worse at other data, and still be sound."""
    if results.scores and not is_by_heart:
        measure, first, last = "validation loss", results.scores[0], results.scores[miniature.STEPS]
    else:
        losses = list(results.losses.values())
        measure, first, last = "training loss", losses[0], statistics.mean(losses[-4:])
    if not last < first - _LEAST_FALL * abs(first):
        raise ExpsError(
            f"The {measure} went from {first:.4f} to {last:.4f} in {miniature.STEPS} steps: the "
            "model does not learn. Look at its loss, its labels and which weights get gradients."
        )
    checked = [*verdict.independent_of], [*verdict.declared] or None, verdict.unchecked
    return SmokeResult(measure, first, last, jax.device_count(), *checked)


@with_roomy_stack
def smoke(load: Callable[..., Experiment], job_dir: str) -> SmokeResult:
    """Looks for leaks, trains, saves, restores and trains on. `load(**methods)` makes the class."""
    history.set_tracking(enabled=False)  # of the line that set each field of a config
    trainer.prepare()
    if (verdict := leaks.check(load)).leak:
        raise LeakError(verdict.leak)
    # The second run compiles the same programs as the first.
    jax.config.update("jax_compilation_cache_dir", f"{job_dir}/compiled")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    steps = miniature.STEPS
    trained = _train(load, job_dir, steps)
    if len(trained.losses) < steps:
        raise ExpsError(f"Its early stopping ended the run after {len(trained.losses)} step(s).")
    result = _fall(trained, verdict, is_by_heart=_repeats_its_chats(load().spec()))
    resumed = _train(load, job_dir, steps + 1)
    if list(resumed.losses) != [steps + 1]:
        raise ExpsError(f"The checkpoint of step {steps} was not restored.")
    if trained.scores and not math.isclose(
        resumed.scores[steps], trained.scores[steps], rel_tol=1e-5
    ):
        raise ExpsError(
            f"The validation loss was {trained.scores[steps]:.6f} before the checkpoint and "
            f"{resumed.scores[steps]:.6f} after restoring it. Some state is not saved, or "
            "validation is random."
        )
    return result
