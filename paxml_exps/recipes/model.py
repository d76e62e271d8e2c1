"""The steps from attributes to a task config, which every family of models shares."""

import abc

from praxis import pax_fiddle

from paxml_exps.catalog.attributes import EXPONENTIAL, rows_in
from paxml_exps.catalog.spec import Trait
from paxml_exps.modeling.accumulation import AccumulatedGradient
from paxml_exps.recipes import optimizer
from paxml_exps.recipes.early_stopping import set_early_stopping
from paxml_exps.training.configs import config_parts
from paxml_exps.training.experiment import Experiment


class Model(Experiment):
    """Builds the task in steps that a subclass can replace one by one."""

    _read_if_set = {"WARMUP_END", "DECAY_END"}

    LEARNING_RATE: float | None = 1e-3
    WEIGHT_DECAY = 1e-3
    CLIP_GRADIENT_NORM_TO_VALUE = 5.0

    NUM_TRAIN_STEPS = 10_000_000
    NUM_TRAIN_EPOCHS: float | None = None
    GRADIENT_ACCUMULATION_STEPS = 1
    RANDOM_SEED = 1234
    TARGET_LOG_PPLX: float | None = None
    EVAL_INTERVAL_STEPS = 100
    SUMMARY_INTERVAL_STEPS = 100
    CHECKPOINT_EVERY_N_STEPS = 5000
    CHECKPOINT_MAX_TO_KEEP = 10
    LOG_INTERVAL_STEPS: int | None = None
    PROFILER_CAPTURE_STEP: int | None = None
    PROFILER_NUM_STEPS = 2
    PROFILER_MIN_DURATION_SEC = 1

    @abc.abstractmethod
    def architecture(self) -> pax_fiddle.Config:
        """A task config whose model and sharding are complete."""

    def configure_optimizer(self, task_p: pax_fiddle.Config) -> None:
        optimizer.set_default_adam(self, task_p)
        optimizer.set_chosen_optimizer(self, task_p)

    def _accumulate(self, task_p: pax_fiddle.Config) -> None:
        learner, gradient = task_p.train.learner, pax_fiddle.Config(AccumulatedGradient)
        gradient.set(passes=self.GRADIENT_ACCUMULATION_STEPS, loss_name=learner.loss_name)
        learner.stochastic_gradient = gradient
        task_p.train.eval_skip_train = True  # which would take all the passes at once

    def task(self) -> pax_fiddle.Config:
        task_p = self.architecture()
        self.configure_optimizer(task_p)
        config_parts.write({"train": task_p.train}, rows_in("train"), self)
        task_p.train.num_train_steps = self._epoch_steps or self.NUM_TRAIN_STEPS
        if self.GRADIENT_ACCUMULATION_STEPS > 1:
            self._accumulate(task_p)
        self.fit_task_to_data(task_p)
        return set_early_stopping(task_p, self.TARGET_LOG_PPLX)


class ScheduledAdam(Model):
    """Adam and its schedule, with an attribute for each of their settings."""

    _traits = {Trait.CHOSEN_SCHEDULE}
    _read_if_set: set[str] = set()

    LEARNING_RATE: float | None = 1e-3
    ADAM_BETA1 = 0.9
    ADAM_BETA2 = 0.99
    ADAM_EPSILON = 1e-6
    ADAM_EPSILON_ROOT = 0.0
    ADAM_CLIP_THRESHOLD = 1.0

    LR_SCHEDULE = EXPONENTIAL
    LR_LRED_WARMUP = 4000
    LR_LRED_DECAY_START = LR_LRED_WARMUP + 1
    LR_LRED_DECAY_END = 300_000
    LR_LRED_MIN_RATIO = 0.1
    LR_LRED_MAX = 1.0
    LR_COS_WARMUP: int | None = 4000
    LR_COS_DECAY_START: int | None = 4001
    LR_COS_DECAY_END: int | None = 300_000
    LR_COS_MIN_RATIO = 0.1
    LR_COS_MAX = 1.0
    LR_LINEAR_WARMUP = 4000
    LR_LINEAR_DECAY_START: int | None = None
    LR_LINEAR_DECAY_END = 300_000
    LR_LINEAR_MIN_RATIO = 0.1
    LR_LINEAR_MAX = 1.0

    def configure_optimizer(self, task_p: pax_fiddle.Config) -> None:
        optimizer.set_adam_and_learning_rate_schedule(self, task_p)
        optimizer.set_chosen_optimizer(self, task_p)
