"""What a run reports, and the interface of whatever listens."""

import dataclasses
import enum


class RunState(str, enum.Enum):
    RUNNING = "running"
    FINISHED = "finished"
    TARGET_REACHED = "target_reached"
    PREEMPTED = "preempted"
    DIVERGED = "diverged"
    FAILED = "failed"


@dataclasses.dataclass(frozen=True)
class Summary:
    """Update number `step`, counted from 1: the loss of its batch, and the rate it applied."""

    step: int
    loss: float
    learning_rate: float
    tokens_per_second: float
    grad_norm: float | None = None  # before clipping
    skipped_updates: int | None = None  # in the whole run so far


@dataclasses.dataclass(frozen=True)
class Validation:
    """A pass over a validation set, after `step` updates."""

    step: int
    eval_log_pplx: float
    eval_tokens: int
    dataset: str
    complete: bool = True  # False if EVAL_STEPS or EVAL_TIMEOUT_SECONDS cut it short


@dataclasses.dataclass(frozen=True)
class HellaSwag:
    """The shares of the items whose right ending has the lowest summed and mean loss."""

    step: int
    items: int
    acc: float
    acc_norm: float
    shortened: int = 0  # items longer than the model's window, scored with less of their context

    def row(self) -> dict[str, float]:
        """With names that stand apart from a run's other figures."""
        return {k if k == "step" else f"hellaswag_{k}": v for k, v in vars(self).items()}


class Tracker:
    """Override what you need. Calls come in order, though not all from one thread."""

    def start(self, step: int, total: int) -> None:
        """Training begins from `step`, which is above 0 after a resume."""

    def step(self, step: int, loss: float, tokens_per_second: float) -> None:
        """Every step, as the devices finish it."""

    def summary(self, summary: Summary) -> None:
        """Every SUMMARY_INTERVAL_STEPS, and the last step."""

    def validation(self, validation: Validation) -> None:
        pass

    def hellaswag(self, score: HellaSwag) -> None:
        """Every HELLASWAG_INTERVAL_STEPS, and the last step."""

    def notice(self, step: int, text: str) -> None:
        """A warning that belongs in the run's record: a damaged checkpoint, a slow host."""

    def finish(self, state: RunState, step: int) -> None:
        pass
