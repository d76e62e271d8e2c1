"""Finding the answers in the text of a conversation, with a proof for each row.

An answer is what the model would write: it begins where the generation prompt of the earlier
messages ends, and it ends with an end token. Templates rewrite earlier turns, so the texts of a
growing conversation need not begin alike. We compare them only from the nearest mark on. Each
comparison must hold exactly, or the row is refused.
"""

import dataclasses
import json
import re
from collections.abc import Iterator

from paxml_exps.data.chats.conversations import SYSTEM, ChatError, Conversation, shared_start
from paxml_exps.data.chats.marking import END_THINK, THINK, Mark, Marked, Part, Rendered
from paxml_exps.data.chats.rendering import render, source_for
from paxml_exps.formats.stored_chats import Template

# A generation prompt may open the thinking, or skip it, although a finished turn shows none.
_OPENED_THINKING = re.compile(rf"({THINK}\s*{END_THINK}|{THINK}|{END_THINK})\s*$")
_QUOTED = 40  # characters


@dataclasses.dataclass(frozen=True)
class Answer:
    start: int
    end_token: str
    end_token_start: int


@dataclasses.dataclass(frozen=True)
class Transcript:
    text: str
    answers: list[Answer]
    notes: set[str]  # what the template does to the row that its user may not expect


def _name(conversation: Conversation, at: int) -> str:
    return f"message {at + 1} ({conversation.messages[at]['role']})"


def _unstable(what: str, expected: str, found: str) -> ChatError:
    same = len(shared_start(expected, found))
    shown = slice(max(same - _QUOTED // 2, 0), same + _QUOTED)
    return ChatError(
        f"the template writes {what} as {expected[shown]!r}, but as {found[shown]!r} in the whole "
        "conversation, so the trained tokens cannot be proved. Use another --chat-template"
    )


def _last_shared(marks: list[Mark], one: Rendered, other: Rendered) -> Mark | None:
    shared = (mark for mark in marks if mark in one.places and mark in other.places)
    return max(shared, key=one.places.__getitem__, default=None)


class _Proof:
    def __init__(
        self, template: Template, conversation: Conversation, ends: re.Pattern[str]
    ) -> None:
        self._conversation, self._ends = conversation, ends
        self.text, self.notes = render(template, conversation), set[str]()
        self._marked = Marked(template, conversation, self.text, ends)
        self._whole = self._marked.render(len(conversation.messages))
        if self._whole.text != self.text:
            raise _unstable("the same turns with a word added", self._whole.text, self.text)

    def require_prompts(self) -> None:
        for mark in self._marked.marks:
            if mark.part is Part.PROMPT and mark not in self._whole.places:
                if self._conversation.messages[mark.message]["role"] != SYSTEM:
                    raise self._left_out(mark)
                self.notes.add("leaves out a system message")

    def _left_out(self, mark: Mark) -> ChatError:
        return ChatError(
            f"the template leaves out {mark.part.value} of "
            f"{_name(self._conversation, mark.message)}. Remove that from the row, or use a "
            "--chat-template that writes it"
        )

    def _start(self, at: int) -> int:
        if not at:
            raise ChatError("it begins with an answer. Put a prompt before that")
        prompt = self._marked.render(at, for_answer=True)
        anchor = _last_shared(self._marked.marks, prompt, self._whole)
        there, here = (prompt.places[anchor], self._whole.places[anchor]) if anchor else (0, 0)
        tails = [tail := prompt.text[there:]]
        if opened := _OPENED_THINKING.search(tail):
            tails += [tail.rstrip(), tail[: opened.start()]]
        for each in tails:
            if self.text.startswith(each, here):
                return here + len(each)
        raise _unstable(f"the prompt for {_name(self._conversation, at)}", tail, self.text[here:])

    def _end(self, at: int, own: list[Mark]) -> re.Match[str]:
        is_last, name = at + 1 == len(self._conversation.messages), _name(self._conversation, at)
        as_last = self._whole if is_last else self._marked.render(at + 1)
        # Beside a call, text may count as thinking, which later turns can hide.
        has_calls = any(mark.part is Part.CALL for mark in own)
        for mark in own:
            needs = as_last if mark.part is Part.SPOKEN and has_calls else self._whole
            if mark.part is not Part.OTHER and mark not in needs.places:
                raise self._left_out(mark)
        if (anchor := _last_shared(own, self._whole, as_last)) is None:
            raise ChatError(f'{name} is empty. Remove it, or give it the "weight" 0')
        there, here = as_last.places[anchor], self._whole.places[anchor]
        theirs, ours = self._ends.search(as_last.text, there), self._ends.search(self.text, here)
        if not (theirs and ours):
            raise ChatError(f"the template puts no end token after {name}. Use one that does")
        if (rest := as_last.text[there : theirs.start()]) != self.text[here : ours.start()]:
            raise _unstable(f"the end of {name}", rest + theirs[0], self.text[here : ours.end()])
        return ours

    def _require_whole(self, at: int, own: list[Mark], written: str) -> None:
        """`written` must hold all that the answer says. A template may hide its thinking."""
        message = self._conversation.messages[at]
        thought, _, spoken = str(message.get("content", "")).rpartition(END_THINK)
        before, tag, thought = thought.partition(THINK) if THINK in thought else ("", "", thought)
        hidden = [thought, str(message.get("reasoning_content", ""))]
        if any(mark.part is Part.SPOKEN and mark not in self._whole.places for mark in own):
            hidden, spoken = [*hidden, spoken], ""
        if any(text.strip() not in written for text in (before, spoken)):
            raise ChatError(
                f"the template cuts or changes the text of {_name(self._conversation, at)}"
                + f", which has text before {tag}" * bool(before.strip())
            )
        if any(text.strip() not in written for text in hidden):
            self.notes.add("leaves out an answer's thinking, which is then not trained")
        if any(json.dumps(text, ensure_ascii=False) in written for text in _arguments(message)):
            self.notes.add("quotes a call's arguments, since they are a string and not an object")

    def answer(self, at: int) -> Answer:
        own = [mark for mark in self._marked.marks if mark.message == at]
        start, end = self._start(at), self._end(at, own)
        for mark, place in self._whole.places.items():
            if (start < place <= end.start()) != (mark.message == at):
                names = (_name(self._conversation, each) for each in (mark.message, at))
                raise ChatError("the template puts {} out of its place, by {}".format(*names))
        self._require_whole(at, own, self.text[start : end.start()])
        return Answer(start, end[0], end.start())


def _arguments(message: dict[str, object]) -> Iterator[str]:
    """Those of the message's tool calls that are given as a string."""
    for call in calls if isinstance(calls := message.get("tool_calls"), list) else ():
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(text := function.get("arguments"), str):
            yield text


def transcript_of(
    template: Template, conversation: Conversation, ends: re.Pattern[str]
) -> Transcript:
    """`ends` matches the template's end tokens. Raises ChatError where the proof fails."""
    proof = _Proof(template, conversation, ends)
    answers = [*map(proof.answer, conversation.answers)]
    proof.require_prompts()
    for message in conversation.messages:
        if quoted := ends.search(str(message.get("content", ""))):
            proof.notes.add(f"lets the text {quoted[0]} within a message become that end token")
    if conversation.tools and "tools" not in source_for(template, conversation):
        proof.notes.add('ignores "tools"')
    return Transcript(proof.text, answers, proof.notes)
