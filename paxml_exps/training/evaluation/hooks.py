"""Evaluations that run during training, each at its own interval."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from paxml_exps.training.tracking.trackers import Scores

if TYPE_CHECKING:
    from paxml import partitioning, tasks_lib
    from paxml.train_states import TrainState


class Evaluation(abc.ABC):
    """Runs on every host, every so many steps and after the last one."""

    def __init__(self, every: int) -> None:
        self.every = every

    def setup(  # noqa: B027
        self,
        task: tasks_lib.SingleTask,
        partitioner: partitioning.Partitioner,
        progress: Callable[[], None],
    ) -> None:
        """This runs once, before the first step.

        Long work must call `progress`, or the run counts as hung.
        """

    @abc.abstractmethod
    def run(self, state: TrainState, step: int) -> Scores:
        """`state` holds the weights that validation uses."""


class EvaluationSchedule:
    def __init__(
        self,
        hooks: Sequence[Evaluation],
        last_step: int,
        run: Callable[[Evaluation, TrainState, int], None],
    ) -> None:
        self._hooks, self._last_step, self._run = hooks, last_step, run
        self._behind: list[tuple[Evaluation, TrainState, int]] = []  # not run on the newest state

    def run_all(self, state: TrainState, step: int) -> None:
        for hook in self._hooks:
            self._run(hook, state, step)

    def after_step(self, state: TrainState, step: int) -> bool:
        """Returns whether any was due."""
        self._behind = []
        for hook in self._hooks:
            if step >= self._last_step or step % hook.every == 0:
                self._run(hook, state, step)
            else:
                self._behind.append((hook, state, step))
        return len(self._behind) < len(self._hooks)

    def at_stop(self) -> None:
        """Pax asks whether to stop after a step's validation, and before the last checkpoint."""
        while self._behind:
            self._run(*self._behind.pop(0))
