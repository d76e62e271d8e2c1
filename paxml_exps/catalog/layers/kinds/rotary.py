"""Rotary embeddings that leave a part of the model unturned."""

import re
from collections.abc import Hashable, Iterator, Sequence

from paxml_exps.catalog.layers.kind import Kind, Miniature, Rung, Surroundings, nearest_multiple
from paxml_exps.catalog.terms.finding import Finding, error, warning
from paxml_exps.catalog.terms.rows import row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import DEPTH, POSITIVE, Type

_PATTERN = Type(
    "a word of the letters R (rotary) and N (none), such as RRRN",
    lambda value: isinstance(value, str) and bool(re.fullmatch(f"[RN]{{1,{DEPTH.limit}}}", value)),
    is_text=True,
)


class PartialRotary(Kind):
    """Only the first dimensions of each head are turned, as Phi-3 allows."""

    FAMILY = Trait.LLAMA

    ROTARY_FRACTION: float = row(
        POSITIVE.up_to(1),
        "The share of each head that rotary embeddings turn.",
        field="attention.rotary_fraction",
        needs="USE_ROTARY_POSITION_EMB",
        default=1.0,
    )

    def pattern(self) -> Sequence[Hashable]:
        return [True] if self.USE_ROTARY_POSITION_EMB and self.ROTARY_FRACTION < 1 else []

    def _turns_pairs(self, head_width: int) -> bool:
        turned = int(head_width * self.ROTARY_FRACTION)
        return turned > 0 and turned % 2 == 0

    def _nearest(self, head_width: int) -> float:
        """The nearest fraction that turns whole pairs of a head of this width."""
        if self._turns_pairs(head_width):
            return self.ROTARY_FRACTION
        turned = nearest_multiple(head_width * self.ROTARY_FRACTION, 2)
        is_exact = int(turned / head_width * head_width) == turned
        return (turned if is_exact else turned + 0.5) / head_width

    def check(self, around: Surroundings) -> Iterator[Finding]:
        if self.pattern() and not self._turns_pairs(width := self.head_width):
            yield error(
                "ROTARY_FRACTION",
                f"ROTARY_FRACTION ({self.ROTARY_FRACTION}) is {int(width * self.ROTARY_FRACTION)} "
                f"of a head's {width} dimensions, but they turn in pairs. "
                f"Use ROTARY_FRACTION={self._nearest(width)}.",
            )

    def miniature(self, small: Miniature) -> dict[str, object]:
        return {"ROTARY_FRACTION": 0.5}

    def scaled(self, rung: Rung) -> dict[str, object]:
        return {"ROTARY_FRACTION": self._nearest(rung.head_width)}


class UnturnedLayers(Kind):
    """Some layers have no rotary embeddings, and know positions only by the causal mask."""

    FAMILY = Trait.LLAMA
    MODULE = "paxml_exps.modeling.kinds.unturned_layers"
    PER_LAYER = True
    VARIES_BY = "ROTARY_PATTERN"

    ROTARY_PATTERN: str = row(
        _PATTERN,
        "Which layers have rotary embeddings. It repeats over the layers.",
        needs="USE_ROTARY_POSITION_EMB",
        default="R",
    )

    def pattern(self) -> Sequence[Hashable]:
        if not self.USE_ROTARY_POSITION_EMB or "N" not in self.ROTARY_PATTERN[: self.NUM_LAYERS]:
            return []
        return [letter == "N" for letter in self.ROTARY_PATTERN]

    def check(self, around: Surroundings) -> Iterator[Finding]:
        if self.USE_ROTARY_POSITION_EMB and self.ROTARY_PATTERN != "R" and not self.pattern():
            yield warning(
                "ROTARY_PATTERN",
                f"ROTARY_PATTERN ({self.ROTARY_PATTERN}) has no effect: all {self.NUM_LAYERS} "
                "layers have rotary embeddings. Put an N earlier in it, or remove it.",
            )

    def miniature(self, small: Miniature) -> dict[str, object]:
        return {"ROTARY_PATTERN": "N" if all(self.variants()) else "RN"}

    @property
    def depth_unit(self) -> int:
        return len(self.ROTARY_PATTERN)
