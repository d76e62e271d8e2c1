"""A run as the terminal shows it."""

import datetime
import logging
import os
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from paxml_exps.training.tracking.trackers import RunState, Scores, Summary, Tracker, Validation

_SECONDS_BETWEEN_LINES = 10  # where there is no terminal to draw a bar in


class Display(Tracker, logging.Handler):
    """The progress bar, with validations and our own log messages above it.

    It keeps the terminal as it is when it is made, so it still reaches it while Pax's log is
    captured. Log messages reach it within a `with`.
    """

    def __init__(self, *, quiet: bool = False) -> None:
        logging.Handler.__init__(self)
        self._own = [os.fdopen(os.dup(number), "w") for number in (1, 2)]
        self._out, self._err = (
            Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)
            for file in self._own
        )
        self._bar = Progress(
            TextColumn("{task.completed:.0f}/{task.total:.0f}"),
            BarColumn(),
            TextColumn("{task.description}"),
            console=self._out,
            disable=not self._out.is_terminal,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._first: tuple[int, float] | None = None  # a step, and when it ended
        self._printed_at = self._margin_at = -float(_SECONDS_BETWEEN_LINES)
        self.quiet = quiet  # leaves standard output to JSON
        self.outcome: tuple[RunState, int] | None = None

    def __enter__(self) -> "Display":
        logging.getLogger("paxml_exps").addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("paxml_exps").removeHandler(self)
        for file in self._own:
            file.close()

    def say(self, text: str) -> None:
        (self._err if self.quiet else self._out).print(text)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self._err.print(f"Warning: {record.getMessage()}")
        else:
            self.say(record.getMessage())

    def start(self, step: int, total: int) -> None:
        self._total, self._first = total, None
        for earlier in self._bar.task_ids:  # of a sweep's trial before
            self._bar.remove_task(earlier)
        if step and step >= total:
            self.say(f"The run is already at its end, step {step:,}. There is nothing to train.")
        elif self._bar.disable:
            self.say("Compiling")
        self._task = self._bar.add_task("compiling", total=total, completed=step)
        self._bar.start()

    def step(self, step: int, loss: float, tokens_per_second: float) -> None:
        now = time.monotonic()
        first_step, first_time = self._first = self._first or (step, now)
        text = f"loss {loss:.4f}  {tokens_per_second:,.0f} tokens/s"
        if step > first_step:
            seconds = (now - first_time) / (step - first_step) * (self._total - step)
            text += f"  {datetime.timedelta(seconds=round(seconds))} left"
        self._bar.update(self._task, completed=step, description=text)
        is_due = now - self._printed_at >= _SECONDS_BETWEEN_LINES or step == self._total
        if self._bar.disable and is_due:
            self._printed_at = now
            self.say(f"step {step}/{self._total}  {text}")

    def went_back(self, step: int) -> None:
        self._first = None

    def summary(self, summary: Summary) -> None:
        now = time.monotonic()
        is_due = now - self._margin_at >= _SECONDS_BETWEEN_LINES or summary.step == self._total
        if summary.dpo_margin is not None and is_due:
            self._margin_at = now
            self.say(
                f"step {summary.step}: DPO loss {summary.dpo_loss:.4f}, margin "
                f"{summary.dpo_margin:.4f}, accuracy {summary.dpo_accuracy:.3f}"
            )

    def validation(self, validation: Validation) -> None:
        self.say(f"step {validation.step}: {validation.describe()}")

    def evaluated(self, scores: Scores) -> None:
        self.say(f"step {scores.step}: {scores.describe()}")

    def finish(self, state: RunState, step: int) -> None:
        self.outcome = (state, step)
        if not self._bar.disable:
            self._bar.stop()
