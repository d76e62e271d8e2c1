"""How text is to be generated, and what comes of it. This module imports no JAX."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Literal

from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.terms.value_types import COUNT, NON_NEGATIVE, POSITIVE, WHOLE
from paxml_exps.errors import InputError
from paxml_exps.training.tracking.trackers import Scores

Prompt = str | Sequence[int]  # ids are taken as they are, with no BOS added
Messages = Sequence[Mapping[str, object]]  # of a conversation, each with its role and content

_ANSWER_TOKENS = 512
_TYPES = {
    "max_tokens": COUNT,
    "temperature": NON_NEGATIVE,
    "top_k": COUNT.or_none(),
    "top_p": POSITIVE.up_to(1).or_none(),
    "seed": WHOLE.up_to(2**31 - 1),
}


@dataclasses.dataclass(frozen=True)
class Sampling:
    max_tokens: int = ATTRIBUTES["SAMPLE_MAX_TOKENS"].default
    temperature: float = ATTRIBUTES["SAMPLE_TEMPERATURE"].default  # 0: greedy
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    stop: tuple[str, ...] = ()  # the text ends before the first of these

    @classmethod
    def tokens(cls, given: int | None, *, chat: bool) -> int:
        """Returns `max_tokens`, whose default in a chat leaves room for a whole answer."""
        return (_ANSWER_TOKENS if chat else cls.max_tokens) if given is None else given

    def __post_init__(self) -> None:
        for name, type_ in _TYPES.items():
            value = getattr(self, name)
            if refusal := type_.refusal(name, value, repr(value)):
                raise InputError(refusal)
        if not all(isinstance(text, str) and text for text in self.stop):
            raise InputError("Each stop must be text that is not empty.")


@dataclasses.dataclass(frozen=True)
class Sample:
    prompt: str
    text: str  # what follows the prompt, without EOS or a stop
    ids: list[int]  # the new tokens, with the one that ended the text
    ended_by: Literal["eos", "stop", "max_tokens", "context"]


@dataclasses.dataclass(frozen=True)
class Samples(Scores):
    samples: list[Sample]

    def row(self) -> dict[str, object]:
        texts = [{"prompt": each.prompt, "text": each.text} for each in self.samples]
        return {"step": self.step, "samples": texts}

    def describe(self) -> str:
        """Quotes the texts, so that each sample takes one line."""
        quoted = (
            " -> ".join(json.dumps(text, ensure_ascii=False) for text in (each.prompt, each.text))
            for each in self.samples
        )
        return "\n  ".join(["samples", *quoted])
