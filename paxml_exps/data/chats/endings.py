"""Finding the tokens with which a template ends an answer, from a few trial conversations."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterable

from paxml_exps.data.chats.conversations import (
    ASSISTANT,
    SYSTEM,
    USER,
    ChatError,
    Conversation,
    Message,
    message_of,
    shared_start,
)
from paxml_exps.data.chats.rendering import render
from paxml_exps.errors import InputError
from paxml_exps.formats.stored_chats import Template

# Words that no template holds, so that each can be found in what it renders.
_ASKED, _ANSWERED, _AGAIN, _THOUGHT, _CALLED = (f"qzx{n}xzq" for n in range(5))
_QUESTION: Message = {"role": USER, "content": _ASKED}
_ANSWER: Message = {"role": ASSISTANT, "content": _ANSWERED}
_CALL = {"type": "function", "id": "a" * 9, "function": {"name": _CALLED, "arguments": {}}}


@dataclasses.dataclass(frozen=True)
class Endings:
    tokens: tuple[str, ...]  # the first one ends the last answer of a conversation
    stops: tuple[str, ...]  # those at which generation ends


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts at a place, as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class _Trials:
    def __init__(self, template: Template, special: Collection[str]) -> None:
        self._template, self._opening = template, list[Message]()
        self.special = any_of(text for text in special if text.strip())
        try:
            self.text(_QUESTION, _ANSWER)
        except ChatError:  # it may insist on a system message
            self._opening = [{"role": SYSTEM, "content": "Be brief."}]

    def text(self, *messages: Message, for_answer: bool = False) -> str:
        conversation = Conversation([*self._opening, *messages])
        return render(self._template, conversation, for_answer=for_answer)

    def after(self, word: str, *messages: Message) -> str:
        """What follows `word`. It is empty if the template does not take such a conversation."""
        with contextlib.suppress(ChatError):
            return self.text(*messages).partition(word)[2]
        return ""


def _require_generation_prompt(trials: _Trials, text: str) -> None:
    """Only the generation prompt tells the role's header from what the assistant writes."""
    prompt = trials.text(_QUESTION, for_answer=True)
    between = text[len(shared_start(text, prompt)) :].partition(_ANSWERED)[0]
    if between.strip() and prompt == trials.text(_QUESTION):
        raise InputError(
            f"The chat template puts {between!r} before an answer, but not when it is asked for a "
            "generation prompt, so the role's header would be trained. End the template with "
            "{% if add_generation_prompt %}, that header, and {% endif %}."
        )


def _of_plain_answers(trials: _Trials, text: str, eos: str | None) -> list[str]:
    """The token after the last answer, and that after an earlier one if it is another."""
    last = text.partition(_ANSWERED)[2]
    if not (final := trials.special.search(last)):
        raise InputError(
            f"The chat template ends an answer with {last!r}, where this tokenizer has no special "
            "token, so the model could never learn to stop. Use the model's own template, or one "
            "that writes {{ eos_token }} after each answer."
        )
    later = {**_QUESTION, "content": _AGAIN}, _ANSWER
    earlier = trials.after(_ANSWERED, _QUESTION, _ANSWER, *later).partition(_AGAIN)[0]
    if eos in trials.special.findall(shared_start(last, earlier)):
        return [str(eos)]  # other special tokens may close the answer's text before it
    # Another token counts only if it closes the user's turns too, and so is no role's header.
    other, closer = map(trials.special.search, (earlier, text.partition(_ASKED)[2]))
    is_end = other and closer and other[0] == closer[0] and not text.startswith(other[0])
    return [final[0], other[0]] if other and is_end else [final[0]]


def endings_of(template: Template, special: Collection[str]) -> Endings:
    """`special` has the tokens that the tokenizer never splits."""
    trials = _Trials(template, special)
    try:
        text = trials.text(_QUESTION, _ANSWER)
        if _ANSWERED not in text:
            raise ChatError("it leaves out the answer")
        _require_generation_prompt(trials, text)
    except ChatError as problem:
        raise InputError(
            f"The chat template cannot render one question with its answer: {problem}. Pass "
            "another as --chat-template."
        ) from None
    tokens = _of_plain_answers(trials, text, template.tokens.get("eos_token"))
    call = trials.after(_CALLED, _QUESTION, {**_ANSWER, "content": "", "tool_calls": [_CALL]})
    found = trials.special.findall(call)
    if found and not {*found} & {*tokens} and call.rstrip().endswith(found[-1]):
        tokens.append(found[-1])
    thinking = message_of({**_ANSWER, "thinking": _THOUGHT})
    within = trials.after(_THOUGHT, _QUESTION, thinking).partition(_ANSWERED)[0]
    stops = [tokens[0], *(token for token in tokens[1:] if token not in within)]
    return Endings(tuple(dict.fromkeys(tokens)), tuple(dict.fromkeys(stops)))
