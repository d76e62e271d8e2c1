"""What Llama's attention adds to Praxis's: stretched rotary embeddings, windows and a scale."""

import dataclasses
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from paxml_exps.catalog.layers.kind import Kind, Miniature, Rung, Surroundings
from paxml_exps.catalog.layers.parts import Layer
from paxml_exps.catalog.terms import rope
from paxml_exps.catalog.terms.finding import Finding, warning
from paxml_exps.catalog.terms.rows import row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import POSITIVE, SIZE, Type

_LONGEST_PATTERN = 1024
_PATTERN = Type(
    "a word of the letters L (local) and G (global), such as LLLLLG",
    lambda value: (
        isinstance(value, str) and bool(re.fullmatch(f"[LG]{{1,{_LONGEST_PATTERN}}}", value))
    ),
    is_text=True,
)


class GroupedAttention(Kind):
    FAMILY = Trait.LLAMA
    VARIES_BY = "WINDOW_PATTERN"

    ROPE_SCALING: dict[str, Any] | None = row(
        Type(rope.DESCRIPTION, rope.is_scaling).or_none(),
        "Stretches them for longer sequences, with transformers' keys.",
        field="attention.rope_scaling",
        needs="USE_ROTARY_POSITION_EMB",
    )
    SLIDING_WINDOW: int | None = row(
        SIZE.or_none(),
        "Tokens that a token sees in a local layer, itself among them.",
        field="attention.window",
    )
    WINDOW_PATTERN: str = row(
        _PATTERN,
        "Which layers are local. It repeats over the layers.",
        field="stack.window_pattern",
        needs="SLIDING_WINDOW",
        default="L",
        wiring="windows.add_pattern",
    )
    LOCAL_ROPE_THETA: float | None = row(
        POSITIVE.or_none(),
        "The base in local layers, which are then not stretched.",
        field="attention.local_rope_theta",
        needs="SLIDING_WINDOW",
    )
    QUERY_SCALE_WIDTH: float | None = row(
        POSITIVE.or_none(),
        "Logits are divided by its root. None: a head's width.",
        field="attention.query_scale_width",
    )

    def pattern(self) -> Sequence[Hashable]:
        return self.WINDOW_PATTERN if self.SLIDING_WINDOW else "G"

    @property
    def needs_own_stack(self) -> bool:
        return bool(self.SLIDING_WINDOW) and self.WINDOW_PATTERN != "L"

    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        if variant == "G":
            return layer
        local = dataclasses.replace(layer.attention, window=self.SLIDING_WINDOW)
        return dataclasses.replace(layer, attention=local)

    def check(self, around: Surroundings) -> Iterator[Finding]:
        if self.SLIDING_WINDOW and "L" not in self.variants():
            yield warning(
                "SLIDING_WINDOW",
                f"SLIDING_WINDOW has no effect: WINDOW_PATTERN ({self.WINDOW_PATTERN}) makes none "
                f"of the {self.NUM_LAYERS} layers local. Put an L in it.",
            )

    def miniature(self, small: Miniature) -> dict[str, object]:
        """It keeps both kinds of layer, and has a window that cuts."""
        if not self.SLIDING_WINDOW:
            return {}
        is_mixed = len(set(self.variants())) > 1 and not small.is_pipelined
        return {
            "SLIDING_WINDOW": min(self.SLIDING_WINDOW, small.seq_len // 4),
            "WINDOW_PATTERN": "LG" if is_mixed else self.WINDOW_PATTERN[0],
        }

    def scaled(self, rung: Rung) -> dict[str, object]:
        width = (self.QUERY_SCALE_WIDTH or 0) * rung.head_width / self.head_width
        return {"QUERY_SCALE_WIDTH": width}

    @property
    def depth_unit(self) -> int:
        return len(self.pattern())
