"""Putting messages to a model through the chat template that it was trained with."""

import contextlib
import dataclasses
from collections.abc import Iterator

from paxml_exps import storage
from paxml_exps.data import input_tokenizer
from paxml_exps.data.chats import rendering
from paxml_exps.data.chats.chat_format import ChatFormat
from paxml_exps.data.chats.conversations import ASSISTANT, ChatError, Conversation, message_of
from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats import job_folder
from paxml_exps.formats.chat_template import Settings
from paxml_exps.training.evaluation import codec
from paxml_exps.training.evaluation.generation import Encoded
from paxml_exps.training.evaluation.sampling import Messages

_MARK = "\U0010fffd"  # a character for private use, which shows where a template puts a content


@contextlib.contextmanager
def _in_a_sentence() -> Iterator[None]:
    try:
        yield
    except ChatError as problem:
        raise InputError(f"The conversation cannot be put to the model: {problem}.") from None


class Prompter:
    """A run's template and end tokens. The template writes any BOS, so `codec` adds none."""

    def __init__(
        self, experiment: Experiment, job_dir: storage.Address, digest: str | None
    ) -> None:
        plain = codec.of(experiment, job_folder.read_typed(job_dir), digest)
        file = input_tokenizer.tokenizer_file(experiment)
        template = file and (
            Settings.of_job(job_dir).template() or Settings.beside(file).template()
        )
        if not (file and template):
            raise InputError(
                f"The model in {job_dir} has no chat template. Use `generate` without --chat, or "
                "first train it on a store of chats."
            )
        vocabulary = experiment.task().model.lm_tpl.vocab_size
        chats = ChatFormat(template, input_tokenizer.checked_encoder(file, vocabulary, digest))
        ends = tuple(dict.fromkeys((*chats.stop_ids, *plain.eos_ids)))
        self.template = template
        self.codec = dataclasses.replace(plain, bos_id=None, eos_ids=ends)

    def text(self, messages: Messages, *, goes_on: bool = False) -> str:
        """Ends where the answer begins, or with `goes_on` inside the last message."""
        with _in_a_sentence():
            *earlier, last = (message_of(message) for message in messages)
            if goes_on:
                last["content"] = f"{last.get('content', '')}{_MARK}"
            whole = Conversation([*earlier, last])
            text = rendering.render(self.template, whole, for_answer=not goes_on)
            if goes_on and _MARK not in text:
                raise ChatError("the template drops its last message")
        return text.rpartition(_MARK)[0] if goes_on else text

    def encoded(self, messages: Messages) -> Encoded:
        """Its `text` is the last message, and its `ids` are the whole prompt."""
        ids = self.codec.tokenize(self.text(messages))
        return Encoded(str(message_of(messages[-1]).get("content", "")), ids)

    def content_of(self, answer: str, messages: Messages) -> str:
        """Leaves out what the template writes before a content, and any thinking before that.

        The next turn's prompt would have it twice otherwise.
        """
        begun = [*messages, {"role": ASSISTANT, "content": ""}]
        lead = self.text(begun, goes_on=True).removeprefix(self.text(messages))
        return answer.rpartition(lead)[2] if lead.strip() else answer
