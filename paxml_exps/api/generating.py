"""Reading what a checkpoint writes, talking to it, and scoring it with lm-evaluation-harness."""

import dataclasses
import importlib.util
import os
from collections.abc import Mapping, Sequence

from paxml_exps.api.results import Result, with_notes
from paxml_exps.api.session import prepared
from paxml_exps.catalog.overrides import Path
from paxml_exps.errors import InputError
from paxml_exps.lookup.stored_run import StoredRun
from paxml_exps.training.evaluation.sampling import Messages, Prompt, Sample, Sampling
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


def generate(
    run: StoredRun,
    prompts: Sequence[Prompt | Messages],
    sampling: Sampling,
    *,
    chat: bool = False,
    system: str | None = None,
) -> Generation:
    """Without a prompt, the model begins a document."""
    if chat:
        return _answer(run, prompts, sampling, system)
    if system is not None:
        raise InputError("--system is a message of a chat. Add --chat, or leave it out.")
    with prepared(run.entry, run.job_dir, joins_hosts=True) as warnings:
        from paxml_exps.training.evaluation import scoring

        chosen = run.without_data.load(), run.step, run.checkpoint, run.tokenizer_digest
        samples = scoring.generate(*chosen, prompts or [""], sampling)
    return Generation(**vars(samples[0]), step=run.step, samples=samples, notes=tuple(warnings))


def _opening(system: str | None) -> list[Mapping[str, object]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _messages(prompt: object) -> Messages:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if isinstance(prompt, list | tuple) and prompt and all(isinstance(m, dict) for m in prompt):
        return prompt
    raise InputError("In a chat, a prompt is a text or a list of messages. It cannot be ids.")


def _answer(
    run: StoredRun, prompts: Sequence[Prompt | Messages], sampling: Sampling, system: str | None
) -> Generation:
    """Each prompt is a conversation of its own: a user's message, or a list of messages."""
    if not (conversations := [[*_opening(system), *_messages(each)] for each in prompts]):
        raise InputError("--chat needs a message to answer. Pass it as --prompt.")
    with prepared(run.entry, run.job_dir, joins_hosts=True) as warnings:
        from paxml_exps.training.evaluation import scoring

        model = scoring.Answerer(
            run.for_chats.load(), run.step, run.checkpoint, run.tokenizer_digest
        )
        samples = model.answers([*map(model.prompter.encoded, conversations)], sampling)
    return Generation(**vars(samples[0]), step=run.step, samples=samples, notes=tuple(warnings))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answer(Result, Sample):
    """Its `prompt` is the message that it answers."""


class Chat:
    """A conversation with a checkpoint. `messages` is its history, which a caller may edit."""

    def __init__(self, run: StoredRun, sampling: Sampling, system: str | None = None) -> None:
        self.messages = _opening(system)
        self._run, self._sampling = run, sampling
        with prepared(run.entry, run.job_dir, joins_hosts=True):
            from paxml_exps.training.evaluation import scoring

            self._model = scoring.Answerer(
                run.for_chats.load(), run.step, run.checkpoint, run.tokenizer_digest
            )

    @with_notes
    def say(self, message: str) -> Answer:
        """Adds the message and its answer to the history, unless it raises."""
        asked, model = [*self.messages, *_messages(message)], self._model
        with prepared(self._run.entry, self._run.job_dir) as warnings:
            prompt, context = model.prompter.encoded(asked), model.generator.context
            if len(prompt.ids) > context:
                raise InputError(
                    f"The context is full: with this message the conversation has "
                    f"{len(prompt.ids):,} tokens, and MAX_SEQ_LEN is {context:,}. Start a new "
                    "one, or raise that with --set if the model takes more."
                )
            [sample] = model.answers([prompt], self._sampling)
            content = model.prompter.content_of(sample.text, asked)
        self.messages = [*asked, {"role": "assistant", "content": content}]
        return Answer(**vars(sample), notes=tuple(warnings))


def evaluate_tasks(
    run: StoredRun,
    tasks: Sequence[Path],
    items: int | None,
    fewshot: int | None,
    include_path: Path | None,
    *,
    chat: bool = False,
) -> TaskScores:
    folder = None if include_path is None else os.fspath(include_path)
    choice = TaskChoice([os.fspath(task) for task in tasks], items, fewshot, folder, chat)
    if importlib.util.find_spec("lm_eval") is None:
        raise InputError(
            "--tasks needs lm-evaluation-harness: pip install 'paxml_exps[harness]'. "
            "`eval --hellaswag` works without it."
        )
    # The harness reads this when it is imported. A process with JAX's threads must not fork.
    os.environ["LMEVAL_DISABLE_MULTIPROC"] = "1"
    with prepared(run.entry, run.job_dir, joins_hosts=True) as warnings:
        from paxml_exps.training.evaluation import harness

        experiment = (run.for_chats if chat else run.without_data).load()
        chosen = experiment, run.step, run.checkpoint, run.tokenizer_digest
        scores, shortened = harness.evaluate(*chosen, choice)
    return TaskScores(
        step=run.step,
        tasks=scores,
        shortened=shortened,
        harness_version=harness.VERSION,
        notes=tuple(warnings),
    )
