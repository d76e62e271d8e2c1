"""Layers that the user wrote. Their figures are measured in the real model, and not declared."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypedDict, cast

from paxml_exps.catalog.layers.kind import Kind, Miniature, Rung, Surroundings
from paxml_exps.catalog.layers.parts import Addition, Costs, Layer, Portion
from paxml_exps.catalog.layers.weights import Weight
from paxml_exps.catalog.terms.axes import Role
from paxml_exps.catalog.terms.finding import Finding, error
from paxml_exps.catalog.terms.rows import Fact, row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import Type, class_among

SLOTS = ("attention", "feed_forward", "norms")


class Choice(TypedDict, total=False):
    """What OWN_LAYERS says of one slot. A class by itself stands for a Choice with only `cls`."""

    cls: object
    layers: Sequence[int]  # by default, all
    fields: Mapping[str, object]


class MeasuredWeight(TypedDict):
    name: str
    dimensions: list[tuple[int, str | None]]  # with the names of roles
    is_matrix: bool
    is_timed: bool  # every token is multiplied by it
    trains: bool


class Measured(TypedDict):
    """How some layers differ from those that the recipe would have built in their place."""

    layers: list[int]
    added: list[MeasuredWeight]
    dropped: list[str]
    flops: int  # more for each token, forward and backward
    kept: int  # more numbers for each token that the backward pass reads


def _as_choice(value: object) -> Choice:
    return cast(Choice, value) if isinstance(value, Mapping) else Choice(cls=value)


def _is_choice(choice: Choice) -> bool:
    numbers = choice.get("layers", [0])
    return (
        choice.keys() <= Choice.__annotations__.keys()
        and class_among().accepts(choice.get("cls"))
        and isinstance(choice.get("fields", {}), dict)
        and isinstance(numbers, list)
        and {type(number) for number in numbers} == {int}
    )


def _with_classes(value: object, change: Callable[[object], object]) -> object:
    def changed(choice: object) -> object:
        if not isinstance(choice, Mapping):
            return change(choice)
        return {key: change(item) if key == "cls" else item for key, item in choice.items()}

    return {k: changed(v) for k, v in value.items()} if isinstance(value, Mapping) else value


_CHOICES = Type(
    "a dict from attention, feed_forward or norms to a layer's class, or to a dict such as "
    "{'cls': MyLayer, 'layers': [0, -1], 'fields': {'size': 4}}",
    lambda value: (
        isinstance(value, dict)
        and bool(value)
        and all(slot in SLOTS and _is_choice(_as_choice(each)) for slot, each in value.items())
    ),
    with_classes=_with_classes,
)


def _weight(found: MeasuredWeight) -> Weight:
    return Weight(
        found["name"],
        tuple((size, Role[role] if role else None) for size, role in found["dimensions"]),
        is_matrix=found["is_matrix"],
        result="own" if found["is_timed"] else None,
        trains=found["trains"],
        is_parameter=found["trains"],
    )


@dataclasses.dataclass(frozen=True)
class Changes(Addition):
    """Attributes:
    other_flops: A token's FLOPs that the change in matrices does not account for.
    other_kept: The same for the numbers that its backward pass reads.
    """

    added: tuple[Weight, ...]
    dropped: frozenset[str]
    other_flops: int
    other_kept: int

    @classmethod
    def of(cls, measured: Measured, layer: Layer) -> "Changes":
        added, dropped = tuple(map(_weight, measured["added"])), frozenset(measured["dropped"])
        signed = [(1, w) for w in added] + [(-1, w) for w in layer.weights if w.name in dropped]
        matrices = [(sign, w) for sign, w in signed if w.is_matrix]
        flops = sum(sign * (4 + 2 * w.trains) * w.active for sign, w in matrices)
        results = sum(sign * w.sides[1] * w.chosen for sign, w in matrices if w.result)
        return cls(added, dropped, measured["flops"] - flops, max(measured["kept"] - results, 0))

    def changed(self, layer: Layer, weights: list[Weight]) -> list[Weight]:
        return [*(weight for weight in weights if weight.name not in self.dropped), *self.added]

    def flops(self, layer: Layer, seq_len: int) -> int:
        return self.other_flops

    def costs(self, layer: Layer, portion: Portion) -> Costs:
        count = portion.tokens * self.other_kept // portion.tensor
        return Costs({"traced": count}, passes=(count, count))


class OwnLayers(Kind):
    """It is also chosen where `task()` puts a user's class in, once that has been measured."""

    FAMILY = Trait.SPMD
    MODULE = "paxml_exps.modeling.kinds.own_layers"
    PER_LAYER = True
    VARIES_BY = "OWN_LAYERS"

    OWN_LAYERS: Mapping[str, object] | None = row(
        _CHOICES.or_none(), "Your classes in the place of parts of the layers.", Fact.SHAPES
    )

    @property
    def choices(self) -> dict[str, Choice]:
        given = self.OWN_LAYERS or {}
        return {slot: _as_choice(given[slot]) for slot in SLOTS if slot in given}

    @property
    def _groups(self) -> list[Measured]:
        return cast(list[Measured], self.measured or [])

    def _numbers(self, choice: Choice) -> list[int]:
        depth = self.NUM_LAYERS
        return sorted({number % depth for number in choice.get("layers", range(depth))})

    def pattern(self) -> Sequence[Hashable]:
        """A variant names the slots that are filled, or else counts the measured groups from 1."""
        if self._groups:
            places = {n: at for at, group in enumerate(self._groups, 1) for n in group["layers"]}
            return [places.get(number) for number in range(self.NUM_LAYERS)]
        filled = {slot: self._numbers(choice) for slot, choice in self.choices.items()}
        numbers = range(self.NUM_LAYERS if filled else 0)
        return [tuple(slot for slot in filled if number in filled[slot]) for number in numbers]

    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        if not isinstance(variant, int):
            return layer
        return layer.adding(Changes.of(self._groups[variant - 1], layer))

    def check(self, around: Surroundings) -> Iterator[Finding]:
        depth = self.NUM_LAYERS
        for slot, choice in self.choices.items():
            if beyond := [n for n in choice.get("layers", ()) if not -depth <= n < depth]:
                yield error(
                    "OWN_LAYERS",
                    f"OWN_LAYERS puts the {slot} in layer {beyond[0]}, but NUM_LAYERS is {depth}. "
                    f"Use numbers from 0 to {depth - 1}, or -1 for the last.",
                )

    def _renumbered(self, numbers: Callable[[list[int]], list[int] | None]) -> dict[str, object]:
        """Gives each choice that lists its layers other ones. None stands for all layers."""
        if not any("layers" in choice for choice in self.choices.values()):
            return {}
        changed = {}
        for slot, choice in self.choices.items():
            changed[slot] = new = choice.copy()
            if new.pop("layers", None) and (chosen := numbers(self._numbers(choice))):
                new["layers"] = chosen
        return {"OWN_LAYERS": changed}

    def miniature(self, small: Miniature) -> dict[str, object]:
        """The first or the last layer has the class. A pipeline's stages must be alike."""
        return self._renumbered(lambda old: None if small.is_pipelined else [-bool(old[0])])

    def scaled(self, rung: Rung) -> dict[str, object]:
        """The same share of the layers has the class, at about the same heights."""

        def spread(old: list[int]) -> list[int]:
            share = rung.depth / self.NUM_LAYERS
            count = max(round(len(old) * share), 1)
            chosen = (old[(2 * each + 1) * len(old) // (2 * count)] for each in range(count))
            return sorted({int((number + 0.5) * share) for number in chosen})

        return self._renumbered(spread)
