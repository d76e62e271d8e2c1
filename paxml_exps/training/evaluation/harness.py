"""A checkpoint as a model of lm-evaluation-harness. Only this module imports that."""

import contextlib
import functools
import logging
from collections.abc import Callable

import lm_eval
from etils import epath
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from paxml_exps.catalog.names import did_you_mean
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats import job_folder
from paxml_exps.formats.stored_chats import DEFAULT
from paxml_exps.training.evaluation import batches, codec, likelihood, scoring, task_scores
from paxml_exps.training.evaluation.chatting import Prompter
from paxml_exps.training.evaluation.generation import Generator
from paxml_exps.training.evaluation.harness_requests import (
    PURPOSE,
    HarnessAnswers,
    Pair,
    encode_pair,
)
from paxml_exps.training.evaluation.sampling import Messages
from paxml_exps.training.starting.preflight import preflight

_log = logging.getLogger(__name__)

VERSION: str = lm_eval.__version__
_RESAMPLES = 1000  # for the standard error of a metric that is no mean

_Load = Callable[[codec.Codec], HarnessAnswers]


class _Model(TemplateLM):
    """It reads the weights at the first request, so that a mistake in a task shows before that."""

    def __init__(self, text_codec: codec.Codec, load: _Load) -> None:
        super().__init__()
        self._codec, self._load, self.is_asked = text_codec, load, False

    def _answers_with(self, text_codec: codec.Codec) -> HarnessAnswers:
        self.is_asked = True
        return self._load(text_codec)

    @functools.cached_property
    def answers(self) -> HarnessAnswers:
        return self._answers_with(self._codec)

    @property
    def eot_token_id(self) -> int:
        return self._codec.start_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return (self._codec.tokenize if add_special_tokens is False else self._codec.encode)(string)

    def _encode_pair(self, context: str, continuation: str) -> Pair:
        return encode_pair(self._codec, context, continuation)

    def _loglikelihood_tokens(
        self, requests: list[tuple[object, list[int], list[int]]], **_: object
    ) -> list[tuple[float, bool]]:
        return self.answers.likelihoods([request[1:] for request in requests])

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return self.answers.rolling_likelihoods([request.args[0] for request in requests])

    def generate_until(self, requests: list[Instance]) -> list[str]:
        asked = [(each.args[0], normalize_gen_kwargs(each.args[1])) for each in requests]
        return self.answers.generations(asked)


class _ChatModel(_Model):
    """The harness renders its requests with these members, apart from whole documents."""

    def __init__(self, text_codec: codec.Codec, load: _Load, prompter: Prompter) -> None:
        super().__init__(prompter.codec, load)
        self._text_codec, self._prompter = text_codec, prompter

    @property
    def tokenizer_name(self) -> str:
        """The harness keeps rendered requests under this name."""
        return self._prompter.template.digest

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._prompter.template.sources.get(DEFAULT)

    def apply_chat_template(
        self, chat_history: Messages, add_generation_prompt: bool = True
    ) -> str:
        return self._prompter.text(chat_history, goes_on=not add_generation_prompt)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        documents = [request.args[0] for request in requests]
        return self._answers_with(self._text_codec).rolling_likelihoods(documents)


def _names(choice: task_scores.TaskChoice, manager: TaskManager) -> list[str]:
    names = list[str]()
    for task in choice.tasks:
        if not (found := [task] if task_scores.is_file(task) else manager.match_tasks([task])):
            hint = did_you_mean(task, manager.all_tasks) or " `lm-eval ls tasks` lists them."
            raise InputError(f"The harness has no task {task!r}.{hint}")
        names += found
    return [*dict.fromkeys(names)]


def evaluate(
    experiment: Experiment,
    step: int,
    checkpoint: epath.Path,
    tokenizer: str | None,
    choice: task_scores.TaskChoice,
) -> tuple[dict[str, task_scores.TaskScore], int]:
    """Returns the scores, and the number of requests that were longer than the context."""
    preflight(experiment, reads_data=False)
    likelihood.require_scorable(experiment, PURPOSE)
    text_codec = codec.of(experiment, job_folder.read_typed(checkpoint.parent.parent), tokenizer)
    text_codec.tokenize("")  # which fails without a tokenizer
    prompter = Prompter(experiment, checkpoint.parent.parent, tokenizer) if choice.chat else None
    manager = TaskManager(include_path=choice.include_path)
    with contextlib.ExitStack() as stack:

        @functools.cache
        def run() -> scoring.Restored:
            return stack.enter_context(scoring.restored(experiment, step, checkpoint))

        def load(chosen: codec.Codec) -> HarnessAnswers:
            generator = Generator(experiment, chosen)
            return HarnessAnswers(experiment, generator, run().partitioner, run().state)

        model = _ChatModel(text_codec, load, prompter) if prompter else _Model(text_codec, load)
        try:
            results = lm_eval.simple_evaluate(
                model,
                tasks=_names(choice, manager),
                task_manager=manager,
                num_fewshot=choice.fewshot,
                limit=choice.items,
                apply_chat_template=choice.chat,
                bootstrap_iters=_RESAMPLES,
                log_samples=False,
                torch_random_seed=None,
            )
        except Exception as problem:  # a task's own code may raise anything
            if model.is_asked or isinstance(problem, ExpsError):
                raise
            raise InputError(
                f"The harness cannot load these tasks. {type(problem).__name__}: {problem}\n"
                "Check their files. A public task downloads its data from Hugging Face."
            ) from None
        if shortened := model.answers.shortened:
            _log.warning(
                "%s requests do not fit in MAX_SEQ_LEN (%d), and lost the start of their context.",
                *(f"{shortened:,}", batches.context_length(experiment)),
            )
    return task_scores.read(results), shortened
