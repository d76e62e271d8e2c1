"""Evaluations that run during training, each at its own interval."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

from paxml_exps.training.tracking.trackers import Scores


class Evaluation(abc.ABC):
    """Runs on every host, every so many steps and after the last one."""

    def __init__(self, every: int) -> None:
        self.every = every

    def setup(self, task: Any, partitioner: Any, progress: Callable[[], None]) -> None:  # noqa: B027
        """Called once, before the first step. Long work calls `progress`, or it counts as hung."""

    @abc.abstractmethod
    def run(self, state: Any, step: int) -> Scores:
        """`state` holds the weights that validation uses."""


class EvaluationSchedule:
    def __init__(
        self,
        hooks: Sequence[Evaluation],
        last_step: int,
        run: Callable[[Evaluation, Any, int], None],
    ) -> None:
        self._hooks, self._last_step, self._run = hooks, last_step, run
        self._behind: list[tuple[Evaluation, Any, int]] = []  # not run on the newest state

    def run_all(self, state: Any, step: int) -> None:
        for hook in self._hooks:
            self._run(hook, state, step)

    def after_step(self, state: Any, step: int) -> bool:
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
