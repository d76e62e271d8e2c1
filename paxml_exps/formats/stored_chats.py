"""What a token store of chats holds beyond one of text."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence

# Each token takes four bytes: its id, and these flags above it.
TRAINED = 1 << 30  # the loss counts the prediction of this token
REJECTED = 1 << 29  # it belongs to the rejected side of a pair, which follows the chosen side
ID_BITS = REJECTED - 1
TOKEN_BYTES = 4
DEFAULT, TOOL_USE = "default", "tool_use"  # the names of templates that transformers knows

# A batch of pairs has two more fields, of [rows, length]. This one is k for the tokens of the
# chosen side of a row's kth pair, -k for those of its rejected side, and 0 for any others.
PAIR_SIDES = "pair_sides"
# At place k, this one has the reference's gap for that pair. It holds a float32's bits as an
# int32, since Pax rounds the floats of a batch to bfloat16.
REFERENCE_GAPS = "reference_gaps"


@dataclasses.dataclass(frozen=True)
class Template:
    sources: dict[str, str]  # in Jinja, by name. Most models have only DEFAULT
    tokens: dict[str, str]  # the variables that name special tokens, such as bos_token

    def printed_tokens(self) -> dict[str, str]:
        sources = self.sources.values()
        return {k: text for k, text in self.tokens.items() if any(k in each for each in sources)}

    @property
    def digest(self) -> str:
        facts = json.dumps([self.sources, self.printed_tokens()], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()

    def renders_as(self, other: "Template") -> bool:
        """Whether both have the same text, and agree on each token that both print."""
        ours, theirs = (
            {name: source.removesuffix("\n") for name, source in each.sources.items()}
            for each in (self, other)
        )
        printed = self.printed_tokens().items()
        return ours == theirs and all(other.tokens.get(k, text) == text for k, text in printed)


@dataclasses.dataclass(frozen=True)
class EndToken:
    id: int
    text: str
    stops: bool  # whether generation ends at it. One that also ends the thinking does not
    trained: int  # the answers of the training split that end with it


@dataclasses.dataclass(frozen=True)
class Examples:
    """The examples of one split. An example is a conversation, or both sides of a pair."""

    trained_tokens: int
    lengths: dict[int, int]  # how many examples have each number of tokens

    @property
    def longest(self) -> int:
        return max(self.lengths, default=0)


@dataclasses.dataclass(frozen=True)
class StoredChats:
    are_pairs: bool
    template: Template
    template_sha256: str
    end_tokens: tuple[EndToken, ...]  # the first one ends the last answer of a conversation
    train: Examples
    validation: Examples
    max_length: int | None  # longer examples were left out
    # The template frames a conversation. These say how the tokenizer frames a plain text.
    bos_before_texts: bool
    eos_after_texts: bool

    @property
    def stop_ids(self) -> list[int]:
        return [token.id for token in self.end_tokens if token.stops]

    def split(self, name: str) -> Examples:
        return {"train": self.train, "validation": self.validation}[name]

    def too_long(self, size: int, splits: Sequence[str], store: object) -> str | None:
        """Words the refusal of examples that do not fit into a row of `size` tokens, if any."""
        lengths = [each for name in splits for each in self.split(name).lengths.items()]
        if not (count := sum(count for tokens, count in lengths if tokens > size)):
            return None
        longest, total = max(lengths)[0], sum(count for _, count in lengths)
        return (
            f"{count:,} of {total:,} examples in {store} have more than MAX_SEQ_LEN={size} tokens"
            f"{', counting both sides of a pair' * self.are_pairs}, and none is ever cut. The "
            f"longest has {longest:,}. Use MAX_SEQ_LEN={-(-longest // 128) * 128}, or leave them "
            f"out with `paxml-exps data prepare --max-length {size}`."
        )
