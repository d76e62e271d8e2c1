"""Patterns that choose weights by their names.

A pattern matches any run of a name's dotted parts, and `*` stands for any text within one part. So
`query`, `self_attention` and `ffn_*.linear.w` all match something in a Llama's layer. A pattern
that starts with a number, or with a range such as `0-11`, holds only in those layers.
"""

import fnmatch
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from paxml_exps.catalog.names import did_you_mean
from paxml_exps.catalog.terms.finding import Finding, error
from paxml_exps.catalog.terms.value_types import Type

COMBINED = "combined_qkv"  # under COMBINE_QKV, the real model's name for these three
PROJECTIONS = ("query", "key", "value")

Given = str | Sequence[str] | None  # the value of an attribute

_FORM = re.compile(r"(?=.)(\d{1,4}(-\d{1,4})?(\.(?=.)|$))?((?!\d)[\w*]+(\.[\w*]+)*)?", re.ASCII)
_MOST_STARS = 4  # more could make a match take very long


def _is_pattern(value: object) -> bool:
    if not isinstance(value, str):
        return False
    return bool(_FORM.fullmatch(value)) and value.count("*") <= _MOST_STARS


PATTERNS = Type(
    "a part of a weight's name, such as query or ff_layer.*, or a list of them",
    lambda value: all(map(_is_pattern, value if isinstance(value, list) and value else [value])),
    is_text=True,
)


class Pattern(NamedTuple):
    text: str
    layers: range | None  # None: every layer, and the weights that belong to none
    parts: tuple[str, ...]

    @classmethod
    def of(cls, text: str) -> "Pattern":
        first, *rest = text.split(".")
        if not first[:1].isdigit():
            return cls(text, None, (first, *rest))
        low, _, high = first.partition("-")
        return cls(text, range(int(low), int(high or low) + 1), tuple(rest or "*"))

    def regex(self, separator: str, *, is_combined: bool = False) -> str:
        """It matches a whole name within a layer, whose parts have this separator."""
        between, inside = re.escape(separator), f"[^{separator}]*"

        def part(text: str) -> str:
            own = text.replace("*", inside)
            is_shared = is_combined and fnmatch.filter(PROJECTIONS, text)
            return f"({own}|{COMBINED})" if is_shared else own

        return f"(.*{between})?{between.join(map(part, self.parts))}({between}.*)?"

    def matches(self, name: str, layer: int | None) -> bool:
        return (self.layers is None or layer in self.layers) and _matches(self, name)


@functools.lru_cache(maxsize=4096)
def _matches(pattern: Pattern, name: str) -> bool:
    return bool(re.fullmatch(pattern.regex("."), name))


def listed(given: Given) -> tuple[Pattern, ...]:
    return tuple(map(Pattern.of, [given] if isinstance(given, str) else given or ()))


def any_matches(patterns: Iterable[Pattern], name: str, layer: int | None = None) -> bool:
    return any(pattern.matches(name, layer) for pattern in patterns)


def unmatched(
    attribute: str, given: Given, names: Collection[tuple[str, int | None]], what: str
) -> Iterator[Finding]:
    """An error for each pattern that matches none of these names, each with its layer."""
    for pattern in listed(given):
        if not any(pattern.matches(*each) for each in names):
            parts = sorted({part for name, _ in names for part in name.split(".")})
            hint = did_you_mean(pattern.parts[0], parts) if pattern.parts[0] not in parts else ""
            yield error(
                attribute,
                f"{attribute} has {pattern.text}, which matches no {what}.{hint} The parts of "
                f"their names are {', '.join(parts)}.",
            )


def is_projection(name: str) -> bool:
    """Whether COMBINE_QKV puts this weight in one array with two others."""
    *_, holder, last = ["", *name.split(".")]
    return holder in PROJECTIONS and not last.endswith("scale")


def apart(name: str) -> list[str]:
    """The names that a shape has for the weights in a real array of this name."""
    return [name.replace(COMBINED, each) for each in PROJECTIONS] if COMBINED in name else [name]
