"""What a validation loss was measured on, and so which scores can be compared."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable

from paxml_exps.formats.metrics_file import Row
from paxml_exps.formats.record import Makeup

_TOKENIZER, _DATA = "tokenizer", "validation data"
_WORDS = {
    "tokenizer": _TOKENIZER,
    "vocabulary": _TOKENIZER,
    "data": _DATA,
    "contents": _DATA,
    "part": "part of the validation set that was scored",
    "dpo": "use, beta or reference of DPO",
}


@dataclasses.dataclass(frozen=True)
class Measure:
    tokenizer: str
    data: str
    part: int = 0  # the tokens or pairs scored, where they are not the whole set
    dpo: str = ""  # on pairs, what else decides that loss: DPO_BETA and the reference
    # Not every input and release records these digests. One that is None differs from no other.
    vocabulary: str | None = None  # of a SeqIO task of the user's own
    contents: str | None = None  # of raw files, whose `data` does not cover every byte
    text: str | None = None  # of what the tokens spell, whatever their tokenizer

    @classmethod
    def of(cls, made_of: Makeup, row: Row) -> "Measure":
        """Tells a measure by its digests, or by its attributes where the input has none."""
        get, name = made_of.attributes.get, row.get("dataset", "")

        def of_the_set(digests: dict[str, str]) -> str | None:
            return digests.get(name) or next(iter(digests.values()), None)

        first, part = made_of.first_weights, row.get("eval_tokens", row.get("eval_pairs"))
        reference = first and (first.checksum or str(first)), bool(get("BRANCH_FROM"))
        named = repr([name, *map(get, ("DATA", "EVAL_MIXTURE", "EVAL_SPLIT"))])
        return cls(
            tokenizer=made_of.input.tokenizer or repr([get("TOKENIZER"), get("VOCAB_SIZE")]),
            data=of_the_set(made_of.validation) or named,
            part=0 if row.get("complete", True) else part or 0,
            dpo=repr([get("DPO_BETA"), *reference]) if "eval_dpo_loss" in row else "",
            vocabulary=made_of.input.vocabulary,
            contents=of_the_set(made_of.validation_contents),
            text=row.get("eval_text"),
        )

    def _differs_in(self, other: "Measure", field: str) -> bool:
        both = getattr(self, field), getattr(other, field)
        return None not in both and both[0] != both[1]

    def unlike(self, other: "Measure") -> list[str]:
        """Names what keeps the two losses from being compared, which may be nothing."""
        found = [words for field, words in _WORDS.items() if self._differs_in(other, field)]
        if not found and self._differs_in(other, "text"):
            return [_DATA]
        return list(dict.fromkeys(found))

    def has_other_tokenizer(self, other: "Measure") -> bool:
        return _TOKENIZER in self.unlike(other)

    def compares_by_bytes(self, other: "Measure") -> bool:
        """Tells whether two tokenizers are known to have spelled the same text.

        Where one tokenizer reads both sets, their own digests are the stricter test.
        """
        return self.text is not None and self.text == other.text and self.has_other_tokenizer(other)


def _joined(
    parts: Iterable[list[Measure]], fit: Callable[[Measure, Measure], bool]
) -> list[list[Measure]]:
    """Adds each part to the first one whose measures all `fit` its own."""
    found: list[list[Measure]] = []
    for part in parts:
        for earlier in found:
            if all(itertools.starmap(fit, itertools.product(earlier, part))):
                earlier += part
                break
        else:
            found.append(part)
    return found


def comparable(measures: Iterable[Measure], *, by_bytes: bool = False) -> list[list[Measure]]:
    """Divides them into sets whose losses compare, or with `by_bytes` their bits per byte."""
    by_loss = _joined(([each] for each in dict.fromkeys(measures)), lambda a, b: not a.unlike(b))
    return _joined(by_loss, Measure.compares_by_bytes) if by_bytes else by_loss
