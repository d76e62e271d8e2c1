"""Weights & Biases, on a thread of its own so that it can neither stop nor stall the training."""

from __future__ import annotations

import logging
import os
import queue
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from etils import epath

from paxml_exps.cache import folder_for
from paxml_exps.catalog.spec import Spec
from paxml_exps.training.tracking.trackers import (
    PairValidation,
    RunState,
    Scores,
    Summary,
    Tracker,
    Validation,
    figures_of,
)

if TYPE_CHECKING:
    from wandb import Run

_log = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 60


class WandbTracker(Tracker):
    """`run_id` is that of run.json, so a resumed run is the same run there too."""

    def __init__(self, job_dir: epath.Path, spec: Spec, run_id: str) -> None:
        self._job_dir, self._spec, self._run_id = job_dir, spec, run_id
        self._calls: queue.SimpleQueue[Callable[[Run], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="W&B", daemon=True)

    def _open(self) -> Run:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        a, job_dir = self._spec.values, self._job_dir
        run = wandb.init(
            entity=a.WANDB_ENTITY,
            project=a.WANDB_PROJECT,
            mode=a.WANDB_MODE,
            id=self._run_id,
            resume="allow",
            name=f"{self._spec.name} {self._job_dir.name}",
            dir=str(folder_for("wandb", job_dir) if "://" in str(job_dir) else job_dir),
            settings=wandb.Settings(console="off", silent=True, login_timeout=1),
        )
        if run.disabled:
            raise RuntimeError("there is no API key; run `wandb login`")
        run.config.update(self._spec.attributes, allow_val_change=True)
        # W&B drops rows whose own step goes back, as it does after a crash.
        run.define_metric("*", step_metric="step")
        return run

    def _serve(self) -> None:
        try:
            run = self._open()
            while call := self._calls.get():
                call(run)
        except BaseException as problem:  # its client also calls sys.exit
            is_absent = isinstance(problem, ModuleNotFoundError)
            _log.warning(
                "Weights & Biases failed, and training goes on without it: %s",
                "it is not installed. Run `pip install wandb`." if is_absent else problem,
            )

    def _send(self, call: Callable[[Run], None] | None) -> None:
        if self._thread.is_alive():
            self._calls.put(call)

    def start(self, step: int, total: int) -> None:
        if step < total:
            self._thread.start()

    def summary(self, summary: Summary) -> None:
        self._send(lambda run: run.log(summary.row()))

    def validation(self, validation: Validation | PairValidation) -> None:
        row = {f"{validation.dataset}/{k}": v for k, v in figures_of(validation).items()}
        self._send(lambda run: run.log({"step": validation.step, **row}))

    def evaluated(self, scores: Scores) -> None:
        if isinstance(scores, PairValidation):
            self.validation(scores)
        else:
            self._send(lambda run: run.log(scores.row()))

    def finish(self, state: RunState, step: int) -> None:
        def close(run: Run) -> None:
            run.summary["state"] = state.value
            if state is RunState.PREEMPTED:
                run.mark_preempting()
            run.finish(0 if state in (RunState.FINISHED, RunState.TARGET_REACHED) else 1)

        self._send(close)
        self._send(None)
        if self._thread.is_alive():
            self._thread.join(_SECONDS_TO_FINISH)
        if self._thread.is_alive():
            _log.warning("Weights & Biases does not answer. `wandb sync` can send the rest.")
