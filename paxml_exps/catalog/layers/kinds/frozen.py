"""Weights that do not train. They have no gradients and no optimizer state."""

import collections
import dataclasses
import fnmatch
import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypedDict, cast

from paxml_exps.catalog.layers import patterns
from paxml_exps.catalog.layers.kind import Kind, Miniature, Surroundings
from paxml_exps.catalog.layers.kinds import lora
from paxml_exps.catalog.layers.parts import Addition, Layer
from paxml_exps.catalog.layers.patterns import Pattern
from paxml_exps.catalog.layers.weights import Weight
from paxml_exps.catalog.terms.finding import Finding, error
from paxml_exps.catalog.terms.rows import Fact, row

_ATTRIBUTES = ("FROZEN_WEIGHTS", "TRAINED_WEIGHTS")


class Measured(TypedDict):
    """The real model's weights, each as its name and its layer. The ends have None for a layer."""

    trained: list[tuple[str, int | None]]
    frozen: list[tuple[str, int | None]]


@dataclasses.dataclass(frozen=True)
class Freezing(Addition):
    """Its patterns all hold in the layer that has it.

    Attributes:
        trained: Nothing else trains. None: all that is not frozen does.
        names: The whole names of further weights that are frozen.
    """

    frozen: tuple[Pattern, ...] = ()
    trained: tuple[Pattern, ...] | None = None
    names: frozenset[str] = frozenset()

    def trains(self, name: str) -> bool:
        is_chosen = self.trained is None or patterns.any_matches(self.trained, name)
        return is_chosen and not (name in self.names or patterns.any_matches(self.frozen, name))

    def applied(self, weights: Iterable[Weight]) -> list[Weight]:
        return [w if self.trains(w.name) else dataclasses.replace(w, trains=False) for w in weights]

    def changed(self, layer: Layer, weights: list[Weight]) -> list[Weight]:
        return self.applied(weights)


def _in_layer(chosen: Iterable[Pattern], layer: int | None) -> tuple[Pattern, ...]:
    return tuple(p._replace(layers=None) for p in chosen if p.layers is None or layer in p.layers)


class Frozen(Kind):
    """Every model has it, since a class's own code can freeze weights without any attribute."""

    MODULE = "paxml_exps.modeling.kinds.frozen"
    VARIES_BY = "FROZEN_WEIGHTS"

    FROZEN_WEIGHTS: str | list[str] | None = row(
        patterns.PATTERNS.or_none(),
        "These weights do not train.",
        Fact.SAME_SCORES,
        Fact.OPTIMIZER_STATE,
    )
    TRAINED_WEIGHTS: str | list[str] | None = row(
        patterns.PATTERNS.or_none(),
        "Only these train, and any adapters. None: all, or adapters alone.",
        Fact.SAME_SCORES,
        Fact.OPTIMIZER_STATE,
    )

    @functools.cached_property
    def frozen(self) -> tuple[Pattern, ...]:
        return patterns.listed(self.FROZEN_WEIGHTS)

    @functools.cached_property
    def trained(self) -> tuple[Pattern, ...] | None:
        adapters = lora.ADAPTERS if lora.Lora(self.experiment).LORA_RANK else ()
        return (*patterns.listed(self.TRAINED_WEIGHTS), *patterns.listed(adapters)) or None

    @functools.cached_property
    def _really_frozen(self) -> dict[int | None, list[str]]:
        found = collections.defaultdict[int | None, list[str]](list)
        for name, layer in cast(Measured, self.measured)["frozen"]:
            found[layer].append(name)
        return found

    def _asked(self, layer: int | None) -> Freezing:
        trained = self.trained and _in_layer(self.trained, layer)
        return Freezing(_in_layer(self.frozen, layer), trained)

    def _freezing(self, layer: int | None) -> Freezing | None:
        if self.measured:
            return Freezing(names=frozenset(self._really_frozen[layer]))
        return self._asked(layer) if self.frozen or self.trained else None

    def _numbered(self) -> Iterator[str]:
        """The attributes that tell layers apart."""
        for name in _ATTRIBUTES:
            if any(each.layers is not None for each in patterns.listed(getattr(self, name))):
                yield name

    def pattern(self) -> Sequence[Hashable]:
        varies = self.measured or any(self._numbered())
        return [self._freezing(layer) for layer in range(self.NUM_LAYERS if varies else 1)]

    def placed_in(self, layer: Layer, variant: Hashable) -> Layer:
        return layer.adding(cast(Freezing, variant))

    def changed_ends(self, weights: list[Weight]) -> list[Weight]:
        return freezing.applied(weights) if (freezing := self._freezing(None)) else weights

    def check(self, around: Surroundings) -> Iterator[Finding]:
        for name in self._numbered() if self.USE_REPEATED_LAYER or around.is_pipelined else ():
            yield error(
                name,
                f"{name} names layers by their numbers, but a scan or a pipeline keeps all layers "
                "in one array. Use USE_REPEATED_LAYER=False and no pipeline, or no numbers.",
            )
        if self.USE_FP8 and (self.frozen or self.trained or self.measured):
            yield error(
                "USE_FP8",
                "USE_FP8 carries its scales in the gradients, which frozen layers do not have. "
                "Use USE_FP8=False.",
            )

    def check_weights(self, weights: Sequence[Weight]) -> Iterator[Finding]:
        if not (self.frozen or self.trained or self.measured):
            return
        names = [(w.name, layer) for w in weights for layer in w.layers or [None]]
        trains = any(weight.trains for weight in weights)
        if real := cast(Measured | None, self.measured):  # which has the weights of users' code too
            names, trains = real["trained"] + real["frozen"], bool(real["trained"])
        found = [
            finding
            for name in _ATTRIBUTES
            for finding in patterns.unmatched(name, getattr(self, name), names, "weight")
        ]
        yield from found
        yield from self._left_random(names)
        subject = "FROZEN_WEIGHTS" if self.frozen else "TRAINED_WEIGHTS"
        if not (found or trains) and (self.frozen or not self.trained):
            yield error(subject, "Every weight is frozen, so nothing would train. Freeze fewer.")
        if self.COMBINE_QKV and self._parts_projections(names):
            yield error(
                subject,
                "Under COMBINE_QKV, one array has the queries, keys and values. Put query, key and "
                f"value in {subject}, or none of them.",
            )

    def _left_random(self, names: Iterable[tuple[str, int | None]]) -> Iterator[Finding]:
        """A weight that starts afresh is frozen only if FROZEN_WEIGHTS itself says so."""
        given = getattr(self.experiment, "NEW_WEIGHTS", None) or ()
        new = [given] if isinstance(given, str) else given
        for name, layer in names if new else ():
            is_new = any(fnmatch.filter([name, f"{layer}.{name}"], each) for each in new)
            is_meant = patterns.any_matches(self.frozen, name, layer)
            if is_new and not (is_meant or self._asked(layer).trains(name)):
                yield error(
                    "TRAINED_WEIGHTS",
                    f"NEW_WEIGHTS starts {name} afresh, and it would stay random, since it is "
                    "frozen. Add it to TRAINED_WEIGHTS, or to FROZEN_WEIGHTS if that is meant.",
                )
                return

    def _parts_projections(self, names: Iterable[tuple[str, int | None]]) -> bool:
        """Whether the attributes freeze only some of a layer's query, key and value."""
        together = collections.defaultdict[tuple[str, int | None], set[bool]](set)
        for name, layer in names:
            if patterns.is_projection(name):
                together[name.rpartition(".")[2], layer].add(self._asked(layer).trains(name))
        return any(len(each) > 1 for each in together.values())

    def how_to_train(self, names: Sequence[str]) -> str:
        if self.trained is None or any(patterns.any_matches(self.frozen, n) for n in names):
            return f"Let {' and '.join(names)} train: leave them out of FROZEN_WEIGHTS."
        wanted = [*(each.text for each in patterns.listed(self.TRAINED_WEIGHTS)), *names]
        return f'Train them too, with --set "TRAINED_WEIGHTS={wanted}".'

    def miniature(self, small: Miniature) -> dict[str, object]:
        """The first of its two layers stands for all that are named by number."""

        def in_first(pattern: Pattern) -> str:
            return pattern.text if pattern.layers is None else ".".join(("0", *pattern.parts))

        return {
            name: list(map(in_first, patterns.listed(getattr(self, name))))
            for name in self._numbered()
        }
