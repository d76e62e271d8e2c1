"""Rotary embeddings that leave a part of the model unturned."""

from collections.abc import Hashable, Iterator, Sequence

from paxml_exps.catalog.layers.kind import Kind, Miniature, Rung, Surroundings, nearest_multiple
from paxml_exps.catalog.terms.finding import Finding, error
from paxml_exps.catalog.terms.rows import row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import POSITIVE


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
