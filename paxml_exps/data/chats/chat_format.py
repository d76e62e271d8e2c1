"""A template with its tokenizer: from conversations to ids, for training and for generating."""

import bisect
import dataclasses
import json
from collections.abc import Iterator, Sequence

import numpy as np

from paxml_exps.data.chats import answers, endings, rendering
from paxml_exps.data.chats.answers import Transcript
from paxml_exps.data.chats.conversations import ChatError, Conversation
from paxml_exps.data.store import encoders
from paxml_exps.errors import InputError
from paxml_exps.formats.stored_chats import TRAINED, Template


def special_tokens(encoder: encoders.Encoder) -> dict[str, int]:
    """The ids of the texts that the tokenizer keeps whole, wherever they stand."""
    if not isinstance(encoder, encoders.HuggingFace):
        raise InputError(
            "Chats need the model's tokenizer.json, since a SentencePiece model does not find "
            "special tokens in a text. `paxml-exps hf export` writes one, as does save_pretrained."
        )
    added = json.loads(encoder.content).get("added_tokens") or ()
    return {token["content"]: token["id"] for token in added}


@dataclasses.dataclass(frozen=True)
class Draft:
    """A conversation that is ready for the tokenizer.

    Tokenizers do not all say where their tokens lie in the text. But an end token is never split
    or merged, so the Nth in the text is the Nth among the ids. To find an answer's first token, we
    also tokenize its lead: the text from the end token before it up to its start.
    """

    transcript: Transcript
    end_places: list[int]  # of every end token in the text

    def ends_before(self, place: int) -> int:
        return bisect.bisect_left(self.end_places, place)

    @property
    def texts(self) -> list[str]:
        """The whole text, and then the lead of each answer."""
        text, origins = self.transcript.text, [0, *self.end_places]
        starts = (answer.start for answer in self.transcript.answers)
        return [text, *(text[origins[self.ends_before(start)] : start] for start in starts)]


class ChatFormat:
    def __init__(self, template: Template, encoder: encoders.Encoder) -> None:
        """Raises InputError for a template whose answers cannot be told apart, or have no end."""
        self.template, self._encoder = template, encoder
        special = special_tokens(encoder)
        found = endings.endings_of(template, special)
        self.end_ids = {text: special[text] for text in found.tokens}
        self.stop_ids = tuple(special[text] for text in found.stops)
        self._ends = endings.any_of(found.tokens)
        self._bos_id = special.get(template.tokens.get("bos_token", ""))

    def encode(self, texts: Sequence[str], threads: int = 1) -> Iterator[np.ndarray]:
        """The template writes BOS itself, so the tokenizer adds nothing."""
        encoded = self._encoder.encode([text.encode(errors="replace") for text in texts], threads)
        return (np.asarray(ids, np.int32) for ids in encoded)

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """What the model is given to write the conversation's next answer."""
        text = rendering.render(self.template, conversation, for_answer=True)
        return next(self.encode([text])).tolist()

    def draft(self, conversation: Conversation) -> Draft:
        transcript = answers.transcript_of(self.template, conversation, self._ends)
        return Draft(transcript, [found.start() for found in self._ends.finditer(transcript.text)])

    def _lead_tokens(self, lead: np.ndarray, ids: np.ndarray) -> int:
        """How many of the `ids` hold nothing but the lead. The next may share its white space."""
        differ = np.flatnonzero(lead[: len(ids)] != ids[: len(lead)])
        if not len(differ):
            return len(lead)
        count, text = int(differ[0]), self._encoder.decode(lead)
        while count < len(ids) and text.startswith(self._encoder.decode(ids[: count + 1])):
            count += 1
        if text[len(self._encoder.decode(ids[:count])) :].strip():
            raise ChatError(
                f"the token {self._encoder.decode(ids[count : count + 1])!r} joins the end of a "
                "prompt to the start of its answer. Put a space or a newline between them"
            )
        return count

    def flagged(self, draft: Draft, encoded: Sequence[np.ndarray]) -> np.ndarray:
        """Takes the ids of the draft's texts. Gives those of the whole, with TRAINED set."""
        ids, *leads = encoded
        ends = np.flatnonzero(np.logical_or.reduce([ids == n for n in self.end_ids.values()]))
        if len(ends) != len(draft.end_places):
            raise ChatError(f"the tokenizer does not keep {' and '.join(self.end_ids)} whole in it")
        if ids[:2].tolist() == [self._bos_id] * 2:
            raise ChatError("it would begin with BOS twice. Remove one from its text or template")
        tokens, origins = ids.copy(), [0, *ends.tolist()]
        for answer, lead in zip(draft.transcript.answers, leads, strict=True):
            origin = origins[draft.ends_before(answer.start)]
            last = origins[draft.ends_before(answer.end_token_start) + 1]
            if not 0 < (first := origin + self._lead_tokens(lead, ids[origin:])) <= last:
                raise ChatError("an answer has no prompt before it, or no token of its own")
            tokens[first : last + 1] |= TRAINED
        return tokens
