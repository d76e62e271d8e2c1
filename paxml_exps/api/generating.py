"""Reading what a checkpoint writes, and scoring it with lm-evaluation-harness."""

import dataclasses
import importlib.util
import os
from collections.abc import Sequence

from paxml_exps.api.results import Result
from paxml_exps.api.session import prepared
from paxml_exps.catalog.overrides import Path
from paxml_exps.errors import InputError
from paxml_exps.lookup.stored_run import StoredRun
from paxml_exps.training.evaluation.sampling import Prompt, Sample, Sampling
from paxml_exps.training.evaluation.task_scores import TaskChoice, TaskScore


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generation(Result, Sample):
    """Its own fields are for the first prompt, and `samples` has those of every prompt."""

    step: int
    samples: list[Sample]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskScores(Result):
    step: int
    tasks: dict[str, TaskScore]  # with their groups
    shortened: int  # requests that lost some of their context to MAX_SEQ_LEN
    harness_version: str

    def to_json(self) -> dict[str, object]:
        return super().to_json() | {"tasks": {k: vars(task) for k, task in self.tasks.items()}}


def generate(run: StoredRun, prompts: Sequence[Prompt], sampling: Sampling) -> Generation:
    """Without a prompt, the model begins a document."""
    with prepared(run.entry, run.job_dir, joins_hosts=True) as warnings:
        from paxml_exps.training.evaluation import scoring

        chosen = run.without_data.load(), run.step, run.checkpoint, run.tokenizer_digest
        samples = scoring.generate(*chosen, prompts or [""], sampling)
    return Generation(**vars(samples[0]), step=run.step, samples=samples, notes=tuple(warnings))


def evaluate_tasks(
    run: StoredRun,
    tasks: Sequence[Path],
    items: int | None,
    fewshot: int | None,
    include_path: Path | None,
) -> TaskScores:
    folder = None if include_path is None else os.fspath(include_path)
    choice = TaskChoice([os.fspath(task) for task in tasks], items, fewshot, folder)
    if importlib.util.find_spec("lm_eval") is None:
        raise InputError(
            "--tasks needs lm-evaluation-harness: pip install 'paxml_exps[harness]'. "
            "`eval --hellaswag` works without it."
        )
    # The harness reads this when it is imported. A process with JAX's threads must not fork.
    os.environ["LMEVAL_DISABLE_MULTIPROC"] = "1"
    with prepared(run.entry, run.job_dir, joins_hosts=True) as warnings:
        from paxml_exps.training.evaluation import harness

        chosen = run.without_data.load(), run.step, run.checkpoint, run.tokenizer_digest
        scores, shortened = harness.evaluate(*chosen, choice)
    return TaskScores(
        step=run.step,
        tasks=scores,
        shortened=shortened,
        harness_version=harness.VERSION,
        notes=tuple(warnings),
    )
