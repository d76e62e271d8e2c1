"""Following the parts of a conversation through a template, by a mark in each of them.

A mark is an invented word. The template carries it to wherever it puts that part, so the mark's
place in the text is the part's. Nothing is searched for that the conversation itself could hold.
"""

import dataclasses
import enum
import itertools
import re
from collections.abc import Sequence

from paxml_exps.data.chats.conversations import (
    ASSISTANT,
    SYSTEM,
    THINKING_KEYS,
    Conversation,
    Message,
)
from paxml_exps.data.chats.rendering import render
from paxml_exps.formats.stored_chats import Template

THINK, END_THINK = "<think>", "</think>"
_FIRST_WORD = re.compile(r"(?:^|\s)\w+")


class Part(enum.Enum):
    PROMPT = "the content"
    SPOKEN = "the text"
    CALL = "a tool call"
    OTHER = "thinking, or a value that quotes an end token"


@dataclasses.dataclass(frozen=True)
class Mark:
    message: int
    part: Part
    number: int


@dataclasses.dataclass(frozen=True)
class Rendered:
    text: str  # without the marks
    places: dict[Mark, int]  # where each first stood. A part that was left out has none


class Marked:
    """A copy of a conversation with marks in it."""

    def __init__(
        self, template: Template, conversation: Conversation, text: str, ends: re.Pattern[str]
    ) -> None:
        """`text` is what the conversation renders to, and `ends` matches the end tokens."""
        self._template, self._conversation, self._ends = template, conversation, ends
        self._word = next(w for n in itertools.count() if (w := f"Zq{n}j") not in text)
        self.marks: list[Mark] = []
        self._messages = [*itertools.starmap(self._message, enumerate(conversation.messages))]

    def _insert(self, text: str, at: int, message: int, part: Part) -> str:
        self.marks.append(mark := Mark(message, part, len(self.marks)))
        return f"{text[:at]}{self._word}{mark.number}{self._word}{text[at:]}"

    def _at_end(self, text: str, message: int, part: Part) -> str:
        """The mark goes before the trailing white space, so that a template trims as usual."""
        return self._insert(text, len(text.rstrip()), message, part) if text.strip() else text

    def _value(self, value: object, key: str, message: int) -> object:
        """Marks any part of an answer so that no end token that it quotes follows its last mark."""
        if isinstance(value, dict):
            is_call = key in ("tool_calls", "function")
            return {
                self._value(name, "", message): (
                    self._at_end(each, message, Part.CALL)
                    if is_call and name == "name" and isinstance(each, str)
                    else self._value(each, name if is_call else "", message)
                )
                for name, each in value.items()
            }
        if isinstance(value, list):
            return [self._value(each, key, message) for each in value]
        if not isinstance(value, str):
            return value
        if key == "content":
            thought, tag, spoken = value.rpartition(END_THINK)
            if thought.replace(THINK, "").strip():
                thought = self._at_end(thought, message, Part.OTHER)
            return thought + tag + self._at_end(spoken, message, Part.SPOKEN)
        is_marked = key in THINKING_KEYS or self._ends.search(value)
        return self._at_end(value, message, Part.OTHER) if is_marked else value

    def _message(self, at: int, message: Message) -> Message:
        if message["role"] == ASSISTANT:
            return {key: self._value(value, key, at) for key, value in message.items()}
        if not isinstance(content := message["content"], str):
            return message
        # Templates look for tags at either end of a prompt, and for switches such as /no_think.
        if word := _FIRST_WORD.search(content):
            return {**message, "content": self._insert(content, word.end(), at, Part.PROMPT)}
        is_switch = message["role"] == SYSTEM and content.lstrip().startswith("/")
        return (
            message if is_switch else {**message, "content": self._at_end(content, at, Part.PROMPT)}
        )

    def render(self, count: int, *, for_answer: bool = False) -> Rendered:
        """Renders the first `count` messages."""
        messages = self._messages[:count]
        text = render(self._template, self._conversation, messages, for_answer=for_answer)
        pieces: Sequence[str] = re.split(rf"{self._word}(\d+){self._word}", text)
        places: dict[Mark, int] = {}
        ends = itertools.accumulate(map(len, pieces[::2]))
        for number, place in zip(pieces[1::2], ends, strict=False):
            places.setdefault(self.marks[int(number)], place)
        return Rendered("".join(pieces[::2]), places)
