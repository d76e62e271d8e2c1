"""Which runs can be ranked together, in what order, and what a reader must be told of that."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypedDict, TypeGuard, overload

from paxml_exps.catalog.spec import STEPS
from paxml_exps.provenance.comparison import Kind, changed_attributes, differences
from paxml_exps.sweeps import seeds
from paxml_exps.sweeps.measures import Measure, comparable
from paxml_exps.sweeps.outcomes import ENDED, PENDING, STOPPED_EARLY, Outcome
from paxml_exps.sweeps.seeds import Gap, Setting
from paxml_exps.training.tracking.trackers import RunState

_NEAR_THE_EDGE = 0.05  # of the span that was tried, for values that were drawn at random
_MANY_VALUES = 12  # which no one types
_TITLES = {
    "eval_log_pplx": "validation loss",
    "eval_bits_per_byte": "bits per byte",
    "eval_dpo_loss": "validation DPO loss",
}
_UNKNOWN = Measure("", "")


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
    if len(values) < 2 or not is_number(best) or best == 0 or seeds.is_seed(name):
        return None
    scale = math.log if is_spread_by_factors(values) else float
    place = (scale(best) - scale(values[0])) / (scale(values[-1]) - scale(values[0]))
    if min(place, 1 - place) > _NEAR_THE_EDGE * (len(values) > _MANY_VALUES):
        return None
    return Edge(name, best, "low" if place < 0.5 else "high")


def _measures(runs: Sequence[Outcome]) -> list[Measure]:
    return list(dict.fromkeys(each.measure or _UNKNOWN for each in runs))


def _is_stopped(setting: Setting) -> bool:
    return setting.runs[0].state == STOPPED_EARLY


class Group(Sequence[Outcome]):
    """Runs whose scores can be compared, in the order of their settings' means.

    Trials that a halving stopped follow those that went on.
    """

    def __init__(self, runs: Sequence[Outcome]) -> None:
        pairs = itertools.combinations(_measures(runs), 2)
        self.by_bytes = any(one.has_other_tokenizer(other) for one, other in pairs)
        of_losses = "eval_dpo_loss" if runs[0].is_of_pairs else "eval_log_pplx"
        self.key = "eval_bits_per_byte" if self.by_bytes else of_losses  # in metrics.jsonl
        self.title = _TITLES[self.key]
        repeats = seeds.repeats_among(sorted(runs, key=self.score))
        self.settings = sorted(
            (Setting(each, [*map(self.score, each)]) for each in repeats),
            key=lambda s: (-s.runs[0].step if _is_stopped(s) else -math.inf, s.mean),
        )
        self._runs = [run for setting in self.settings for run in setting.runs]
        self._ranks = {run.name: n for n, s in enumerate(self.settings, 1) for run in s.runs}

    def __len__(self) -> int:
        return len(self._runs)

    @overload
    def __getitem__(self, index: int) -> Outcome: ...

    @overload
    def __getitem__(self, index: slice) -> list[Outcome]: ...

    def __getitem__(self, index: int | slice) -> Outcome | list[Outcome]:
        return self._runs[index]

    def score(self, run: Outcome) -> float:
        found = run.bits_per_byte if self.by_bytes else run.loss
        return math.inf if found is None else found

    def rank(self, run: Outcome) -> int:
        """Counts from 1. The runs of one setting share their rank."""
        return self._ranks[run.name]

    def setting_of(self, run: Outcome) -> Setting:
        return self.settings[self.rank(run) - 1]

    def gap(self, setting: Setting) -> Gap | None:
        """Returns None for the best setting, and for one that a halving stopped."""
        if setting is self.settings[0] or _is_stopped(setting):
            return None
        rivals = [each for each in self.settings if not _is_stopped(each)]
        return seeds.gap_between(self.settings[0], setting, rivals)

    @property
    def verdict(self) -> str | None:
        """Says whether the best setting's lead is more than another seed would make."""
        best, *others = self.settings
        if not others and len(best.runs) > 1:
            return (
                f"The {len(best.runs)} runs differ only in their seed, so none is the best. Their "
                f"mean {self.title} is {best.mean:.4f}, with a standard deviation of "
                f"{best.spread or 0:.2g}."
            )
        if not (gaps := [(each, gap) for each in others if (gap := self.gap(each))]):
            return None
        tied = [(each, gap) for each, gap in gaps if gap.is_within_spread]
        rival, gap = (tied or gaps)[0]
        leader = best.name
        if len(best.runs) > 1:
            leader = f"The mean of {best.name} and {len(best.runs) - 1} more seed(s)"
        if not gap.difference:
            return f"{leader} has the same {self.title} as {rival.name}."
        lead = f"{leader} leads {rival.name} by {gap.difference:.2g} in {self.title}."
        if gap.margin is None:
            return (
                f"{lead} The spread of seeds is unknown, so that may be chance. To learn it, "
                "repeat a run with another RANDOM_SEED and TRAINING_SEED."
            )
        margin = f"which allows up to {gap.margin:.2g} at {seeds.CONFIDENCE:.0%} confidence"
        if not tied:
            return f"{lead} That is beyond the spread of seeds, {margin}."
        more = f" So is its lead over {len(tied) - 1} more setting(s)." * (len(tied) > 1)
        return f"{lead} That is within the spread of seeds, {margin}.{more}"


class Standing(TypedDict):
    """All four are None for a run without a score."""

    group: int | None
    rank: int | None
    mean: float | None
    within_spread: bool | None


@dataclasses.dataclass(frozen=True)
class Ranking:
    groups: list[Group]  # the largest first
    unranked: list[Outcome]  # those without a loss

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> "Ranking":
        """Losses compare on the same tokens, and bits per byte on the same text."""
        scored = [each for each in outcomes if each.loss is not None]
        groups = [
            Group([each for each in scored if (each.measure or _UNKNOWN) in alike])
            for alike in comparable(_measures(scored), by_bytes=True)
        ]
        unranked = [each for each in outcomes if each.loss is None]
        return cls(sorted(groups, key=len, reverse=True), unranked)

    @property
    def in_order(self) -> list[Outcome]:
        return [*(each for group in self.groups for each in group), *self.unranked]

    def standing(self, run: Outcome) -> Standing:
        for number, group in enumerate(self.groups, 1):
            if any(each is run for each in group):
                gap = group.gap(setting := group.setting_of(run))
                is_tied = gap.is_within_spread if gap else None
                return Standing(
                    group=number, rank=group.rank(run), mean=setting.mean, within_spread=is_tied
                )
        return Standing(group=None, rank=None, mean=None, within_spread=None)

    def rivals(self, group: Sequence[Outcome]) -> list[Outcome]:
        """Returns the group with the runs that diverged, whose values were tried and lost."""
        lost = (each for each in self.unranked if each.state == RunState.DIVERGED)
        measures = (None, *_measures(group))
        return [*group, *(each for each in lost if each.measure in measures)]

    def edges(self, group: Sequence[Outcome], swept: Sequence[str]) -> list[Edge]:
        tried = [each.attributes for each in self.rivals(group)]
        found = (_edge(name, tried[0].get(name), [a.get(name) for a in tried]) for name in swept)
        return [edge for edge in found if edge]

    @property
    def why_apart(self) -> str | None:
        pairs = [
            pair
            for groups in itertools.combinations(self.groups, 2)
            for pair in itertools.product(*map(_measures, groups))
        ]
        if not (apart := dict.fromkeys(words for a, b in pairs for words in a.unlike(b))):
            return None
        said = (
            f"These losses cannot all be compared, since the runs differ in the "
            f"{' and the '.join(apart)}. They are ranked in {len(self.groups)} separate groups."
        )
        texts = [(a.text, b.text) for a, b in pairs if a.has_other_tokenizer(b)]
        if any(None in both for both in texts):
            return f"{said} Bits per byte cannot stand in, since not every run recorded them."
        if any(one != other for one, other in texts):
            return (
                f"{said} Bits per byte cannot stand in, since their tokens spell different texts. "
                "That is so even on the same files if a tokenizer drops or rewrites characters."
            )
        return said

    def _of_diverged_seeds(self) -> Iterator[str]:
        for lost in (each for each in self.unranked if each.state == RunState.DIVERGED):
            ranked = (each for group in self.groups for each in group)
            if twin := next((o for o in ranked if seeds.differ_only_in_seed(lost, o)), None):
                yield (
                    f"{lost.name} diverged, and differs from {twin.name} only in its seed. So "
                    "that setting is less safe than its rank shows."
                )

    def _unseen_differences(self) -> Iterator[str]:
        """Yields what differs in content, although the runs name the same files or class."""
        for group in self.groups:
            records = [each.record for each in group if each.record]
            for first, other in itertools.pairwise(records):
                changed = changed_attributes(first.attributes, other.attributes)
                for each in differences(first, other):
                    if each.kind is Kind.DATA and first.input.tokenizer != other.input.tokenizer:
                        continue  # the same text has other ids
                    is_of_content = each.kind in (Kind.DATA, Kind.FIRST_WEIGHTS)
                    is_of_code = each.kind is Kind.CODE and not changed.keys() - {STEPS}
                    if is_of_code or (is_of_content and not changed.keys() & {*each.attributes}):
                        yield each.subject.partition("'")[0]

    def caveats(self) -> Iterator[str]:
        if unseen := " and ".join(dict.fromkeys(self._unseen_differences())):
            yield f"Beside their settings, the runs differ in {unseen}."
        if self.why_apart:
            yield self.why_apart
        if any(group.by_bytes for group in self.groups):
            yield "Runs with different tokenizers on the same text are ranked by bits per byte."
        yield from self._of_diverged_seeds()
        if spiked := [o.name for o in self.in_order if o.record and o.record.rollbacks]:
            yield (
                f"{', '.join(spiked)} went back to a checkpoint after a spike in the loss, so the "
                "learning rate may be too high there."
            )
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
