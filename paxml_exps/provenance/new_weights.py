"""Which weights a run takes from INITIAL_WEIGHTS, and which of them start afresh."""

import collections
import dataclasses
import fnmatch
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from paxml_exps.catalog.layers import table
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.errors import InputError
from paxml_exps.provenance.refusals import listed

_MOST_PATTERNS = 12


class Place(NamedTuple):
    """One weight, whichever array holds it."""

    name: str  # within its layer, or below `lm` if it belongs to none
    layer: int | None

    def __str__(self) -> str:
        return self.name if self.layer is None else f"{self.layer}.{self.name}"

    def matches(self, *patterns: str) -> bool:
        """A pattern without a layer's number stands for all layers."""
        return any(fnmatch.fnmatchcase(n, p) for p in patterns for n in (self.name, str(self)))


class Form(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


Forms = Mapping[Place, Form]


def differing(places: Iterable[Place], stored: Forms, needed: Forms) -> list[str]:
    """A weight that differs in the same way in several layers takes one line."""
    layers = collections.defaultdict[tuple[str, str], list[int]](list)
    for place in places:
        said = f"{stored.get(place, 'absent')} there, {needed.get(place, 'absent')} here"
        layers[place.name, said] += [] if place.layer is None else [place.layer]
    lines = []
    for (name, said), numbers in sorted(layers.items()):
        where = f"layer {numbers[0]}" if len(numbers) == 1 else f"{len(numbers)} layers"
        lines.append(f"{name} in {where}: {said}" if numbers else f"{name}: {said}")
    return lines


def _as_patterns(places: Iterable[Place], kept: Iterable[Place]) -> list[str]:
    """Names that match these weights, and none of those that are kept."""
    shared = {place.name for place in kept}
    return sorted({str(place) if place.name in shared else place.name for place in places})


@dataclasses.dataclass(frozen=True)
class NewWeights:
    """Attributes:
    named: The user's patterns.
    of_kinds: The patterns that kinds of layer declare. They yield to a stored weight.
    """

    named: tuple[str, ...] = ()
    of_kinds: tuple[str, ...] = ()

    @classmethod
    def of(cls, spec: Spec) -> "NewWeights":
        named = getattr(spec.values, "NEW_WEIGHTS", None) or ()
        kinds = table.chosen_by(spec.values, spec.traits) if spec.has(Trait.TRANSFORMER) else ()
        return cls(
            (named,) if isinstance(named, str) else tuple(named),
            tuple(pattern for kind in kinds for pattern in kind.new_weights()),
        )

    def taken(self, stored: Forms, needed: Forms) -> set[Place]:
        """The weights that come from the checkpoint."""
        return {p for p in needed if stored.get(p) == needed[p] and not p.matches(*self.named)}

    def require_complete(self, stored: Forms, needed: Forms, head: str) -> None:
        """Refuses a weight that would start afresh, or be dropped, without having been named."""
        fitting = {place for place in needed if stored.get(place) == needed[place]}
        others = {*stored, *needed} - fitting
        unnamed = [
            place
            for place in others
            if not place.matches(*self.named, *(() if place in stored else self.of_kinds))
        ]
        for pattern in self.named:
            if not any(place.matches(pattern) for place in (*stored, *needed)):
                hint = _as_patterns(unnamed, fitting) or sorted({place.name for place in needed})
                raise InputError(
                    f"NEW_WEIGHTS has {pattern!r}, which matches no weight. "
                    f"{'These differ' if unnamed else 'The model has'}: {', '.join(hint)}."
                )
            lost = [p for p in fitting if p.matches(pattern) and pattern not in (p.name, str(p))]
            if lost:
                names = listed(_as_patterns(lost, fitting - set(lost)))
                raise InputError(
                    f"NEW_WEIGHTS has {pattern!r}, which would discard stored weights that fit:\n"
                    f"{names}\nNarrow the pattern. To start such a weight afresh, name it in full."
                )
        if not unnamed:
            return
        advice = "Use the attributes that it was trained with."
        if not any(place in stored and place in needed for place in unnamed) or self.named:
            patterns = [*self.named, *_as_patterns(unnamed, fitting)]
            shown = str(patterns) if len(patterns) <= _MOST_PATTERNS else "a list of patterns"
            advice += f" If only the others should be loaded, set NEW_WEIGHTS to {shown}."
        raise InputError(f"{head}:\n{listed(differing(unnamed, stored, needed))}\n{advice}")
