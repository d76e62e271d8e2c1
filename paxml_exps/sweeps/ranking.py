"""Ranking runs by their validation loss, and what a reader of that ranking must be told."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeGuard

from paxml_exps.catalog.spec import STEPS
from paxml_exps.provenance.comparison import Kind, changed_attributes, differences
from paxml_exps.sweeps.outcomes import ENDED, PENDING, STOPPED_EARLY, Measure, Outcome
from paxml_exps.training.tracking.trackers import RunState

_NEAR_THE_EDGE = 0.05  # of the span that was tried, for values that were drawn at random
_MANY_VALUES = 12  # which no one types
_APART = {
    "tokenizer": "tokenizer",
    "data": "validation data",
    "part": "part of the validation set that was scored",
    "dpo": "use, beta or reference of DPO",
}


@dataclasses.dataclass(frozen=True)
class Edge:
    attribute: str
    value: float
    side: str  # "low" or "high"

    def __str__(self) -> str:
        return (
            f"The best {self.attribute}, {self.value:g}, lies at the {self.side} edge of the "
            f"values that were tried. A {self.side}er one may be better still."
        )


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def is_spread_by_factors(values: Sequence[float]) -> bool:
    """Tells whether a logarithmic axis suits them."""
    return min(values) > 0 and max(values) >= 8 * min(values)


def _edge(name: str, best: object, tried: Sequence[object]) -> Edge | None:
    values = sorted(set(filter(is_number, tried)))
    if len(values) < 2 or not is_number(best) or best == 0 or name.endswith("_SEED"):
        return None
    scale = math.log if is_spread_by_factors(values) else float
    place = (scale(best) - scale(values[0])) / (scale(values[-1]) - scale(values[0]))
    if min(place, 1 - place) > _NEAR_THE_EDGE * (len(values) > _MANY_VALUES):
        return None
    return Edge(name, best, "low" if place < 0.5 else "high")


@dataclasses.dataclass(frozen=True)
class Ranking:
    groups: list[list[Outcome]]  # each of losses that can be compared, best first
    unranked: list[Outcome]  # those without a loss

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> "Ranking":
        """The largest group comes first. Trials that were stopped follow those that went on."""
        groups: dict[Measure | None, list[Outcome]] = {}
        for each in outcomes:
            if each.loss is not None:
                groups.setdefault(each.measure, []).append(each)
        for group in groups.values():
            group.sort(key=lambda o: (-o.step if o.state == STOPPED_EARLY else -math.inf, o.loss))
        unranked = [each for each in outcomes if each.loss is None]
        return cls(sorted(groups.values(), key=len, reverse=True), unranked)

    @property
    def in_order(self) -> list[Outcome]:
        return [*(each for group in self.groups for each in group), *self.unranked]

    def rivals(self, group: Sequence[Outcome]) -> list[Outcome]:
        """Returns the group with the runs that diverged, whose values were tried and lost."""
        lost = (each for each in self.unranked if each.state == RunState.DIVERGED)
        return [*group, *(each for each in lost if each.measure in (None, group[0].measure))]

    def edges(self, group: Sequence[Outcome], swept: Sequence[str]) -> list[Edge]:
        tried = [each.attributes for each in self.rivals(group)]
        found = (_edge(name, tried[0].get(name), [a.get(name) for a in tried]) for name in swept)
        return [edge for edge in found if edge]

    @property
    def why_apart(self) -> str | None:
        apart = [
            words
            for field, words in _APART.items()
            if len({getattr(group[0].measure, field) for group in self.groups}) > 1
        ]
        if not apart:
            return None
        return (
            f"These losses cannot all be compared, since the runs differ in the "
            f"{' and the '.join(apart)}. They are ranked in {len(self.groups)} separate groups."
        )

    def _unseen_differences(self) -> Iterator[str]:
        """Yields what differs in content, although the runs name the same files or class."""
        for group in self.groups:
            records = [each.record for each in group if each.record]
            for first, other in itertools.pairwise(records):
                changed = changed_attributes(first.attributes, other.attributes)
                for each in differences(first, other):
                    is_of_content = each.kind in (Kind.DATA, Kind.FIRST_WEIGHTS)
                    is_of_code = each.kind is Kind.CODE and not changed.keys() - {STEPS}
                    if is_of_code or (is_of_content and not changed.keys() & {*each.attributes}):
                        yield each.subject.partition("'")[0]

    def caveats(self) -> Iterator[str]:
        if unseen := " and ".join(dict.fromkeys(self._unseen_differences())):
            yield f"Beside their settings, the runs differ in {unseen}."
        if self.why_apart:
            yield self.why_apart
        settled = (*ENDED, STOPPED_EARLY)
        if unended := sum(each.state not in settled for each in self.in_order):
            yield f"{unended} of the runs have not reached their end, so the ranking may change."
        if unscored := sum(o.state not in (PENDING, RunState.DIVERGED) for o in self.unranked):
            yield f"{unscored} of the runs have no validation loss, and are not ranked."
        ended = [[each for each in group if each.state in ENDED] for group in self.groups]
        if any(len({each.tokens or each.step for each in group}) > 1 for group in ended):
            yield "The runs trained on different numbers of tokens, which favours the longer ones."
        if any(each.state == RunState.TARGET_REACHED for each in self.in_order):
            yield "Runs that reached TARGET_LOG_PPLX stopped there. Compare those by their steps."
        if any(len({str(o.attributes.get("MAX_SEQ_LEN")) for o in g}) > 1 for g in self.groups):
            yield "The runs differ in MAX_SEQ_LEN, so some were validated with a longer context."
