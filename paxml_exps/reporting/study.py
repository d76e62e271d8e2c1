"""The question that some runs ask, and its answer: what differs between them, and which won."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Sequence

from paxml_exps.reporting import costs
from paxml_exps.reporting.reading import ReportedRun
from paxml_exps.reporting.settings import ABSENT, Settings
from paxml_exps.sweeps import seeds
from paxml_exps.sweeps.law import Verdict, verdict_on
from paxml_exps.sweeps.outcomes import Outcome
from paxml_exps.sweeps.ranking import Group, Ranking

_MOST_NAMED = 5  # in one sentence
_OF_A_RUNG = ("NUM_LAYERS", "MODEL_DIMS")


def listed(names: Sequence[str], most: int = _MOST_NAMED) -> str:
    """Writes "a, b and c", or "a, b and 7 more"."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _said_of_score(group: Group, score: float, adjective: str = "") -> str:
    if group.by_bytes:
        return f"{'a mean of ' * bool(adjective)}{score:.4f} {group.title}"
    return f"a {adjective}{group.title} of {score:.4f}"


@dataclasses.dataclass(frozen=True)
class Study:
    runs: dict[str, ReportedRun]  # by name, and in the order of the ranking
    ranking: Ranking
    settings: Settings
    forecast: Verdict | None  # Only a ladder has one, and its rungs are no rivals.

    @classmethod
    def of(cls, runs: Sequence[ReportedRun]) -> "Study":
        ranking, by_name = Ranking.of([run.outcome for run in runs]), {r.name: r for r in runs}
        runs = [by_name[each.name] for each in ranking.in_order]
        sweep = runs[0].sweep if all(run.sweep is runs[0].sweep for run in runs) else None
        full_flops = sweep.full_flops if sweep else None
        forecast = verdict_on(ranking.in_order, full_flops) if full_flops else None
        settings = Settings.of(runs, on_same_text=[g.by_bytes for g in ranking.groups] == [True])
        return cls({run.name: run for run in runs}, ranking, settings, forecast)

    @property
    def varied(self) -> list[str]:
        """Returns the attributes that the study is about."""
        if self.forecast:
            return [name for name in _OF_A_RUNG if name in self.settings.deciding]
        return self.settings.varied

    @functools.cached_property
    def unnamed_parents(self) -> list[ReportedRun]:
        found = dict.fromkeys(each for run in self.runs.values() for each in run.lineage)
        return [run for run in found if self.runs.get(run.name) is not run]

    @functools.cached_property
    def folder(self) -> str:
        """Returns the folder that many runs share, with its last slash, to shorten their names."""
        # `commonpath` would take a slash from gs://.
        start = os.path.commonprefix([name.rstrip("/") for name in self.runs])  # noqa: RUF071
        return start[: start.rfind("/") + 1] if len(self.runs) > 1 else ""

    def short_name(self, run: ReportedRun) -> str:
        return run.name.removeprefix(self.folder)

    def end(self, run: ReportedRun) -> float:
        """Returns the last step to draw. A parent that was not named ends at its last branch."""
        if run not in self.unnamed_parents:
            return math.inf
        family = (*self.runs.values(), *self.unnamed_parents)
        return max(each.first_step for each in family if each.parent is run)

    @property
    def best(self) -> Outcome | None:
        groups = self.ranking.groups
        return self.winner_of(groups[0]) if len(groups) == 1 else None

    def winner_of(self, group: Group) -> Outcome | None:
        """Returns None if the group's runs have no rivals but their own seeds."""
        has_rivals = len(group.settings) > 1 or len(self.ranking.rivals(group)) > len(group)
        return group[0] if has_rivals and not self.forecast else None

    def values_of(self, run: str, names: Sequence[str]) -> str:
        """Writes those settings as that run has them."""
        values = {name: self.settings.deciding[name].get(run, ABSENT) for name in names}
        return listed(
            [f"{n}{'=' if n.isupper() else ' '}{v}" for n, v in values.items() if v != ABSENT]
        )

    def _count_values(self, name: str, group: Group) -> int:
        return len({self.settings.deciding[name][run.name] for run in self.ranking.rivals(group)})

    def _said_of_one(self, run: ReportedRun) -> Iterator[str]:
        found, step = run.outcome, run.record.step
        said = f"{run.name} is at step {step:,} ({found.state.replace('_', ' ')})"
        spent = [
            f"{costs.written(cost, scale.at(step))} {unit}"
            for cost, unit in ((costs.TOKENS, "tokens"), (costs.HOURS, "of training"))
            if step and (scale := run.scales.get(cost))
        ]
        yield f"{said}{', after ' * bool(spent)}{listed(spent)}."
        for group in self.ranking.groups:
            said = (
                f"At step {found.scored_step:,} it has {_said_of_score(group, group.score(found))}"
            )
            bits = found.bits_per_byte
            yield f"{said}, or {bits:.4f} bits per byte." if bits else f"{said}."

    def _said_of_group(self, number: int, group: Group) -> Iterator[str]:
        is_apart = len(self.ranking.groups) > 1
        if best := self.winner_of(group):
            setting = group.setting_of(best)
            who, adjective = best.name, ""
            if (count := len(setting.runs)) > 1:
                who, adjective = f"the setting of {best.name}, over {count} runs", "mean "
            names = [name for name in self.varied if self._count_values(name, group) > 1]
            names = [name for name in names if count == 1 or not seeds.is_seed(name)]
            values = self.values_of(best.name, names)
            yield (
                f"The best {f'of group {number} ' * is_apart}is {who}, with "
                f"{_said_of_score(group, setting.mean, adjective)}{values and ': '}{values}."
            )
        if group.verdict:
            yield f"Group {number}: " * (is_apart and not best) + group.verdict

    def answer(self) -> Iterator[str]:
        """Yields the sentences that open the report."""
        if len(self.runs) == 1 and not self.forecast:
            yield from self._said_of_one(*self.runs.values())
            return
        differing = listed([*self.settings.deciding]) or "nothing that is known to change a result"
        if len(self.runs) > 1:
            yield f"The {len(self.runs)} runs differ in {differing}."
        if self.forecast and (found := self.forecast.forecast):
            yield f"The forecast for the full experiment is {found}."
            yield f"The fit is {found.law}. {self.forecast.held_out or ''}".strip()
        elif self.forecast:
            yield str(self.forecast.problem)
        elif said := [
            sentence
            for number, group in enumerate(self.ranking.groups, 1)
            for sentence in self._said_of_group(number, group)
        ]:
            yield from said
        else:
            yield "None of them has won, since no two have a score to compare."

    def caveats(self) -> Iterator[str]:
        runs = self.runs.values()
        sweeps = {id(run.sweep): run.sweep for run in runs if run.sweep}.values()
        yield from (caveat for sweep in sweeps for caveat in sweep.caveats())
        if count := sum(len(s.trials) for s in sweeps) - sum(bool(run.sweep) for run in runs):
            yield f"{count} more trial(s) have not started."
        if self.forecast:
            yield from self.forecast.caveats
        elif len(runs) > 1:
            yield from self.ranking.caveats()
            for group in self.ranking.groups:
                # Of two values that were not swept, the better is at an edge in any case.
                fewest = 2 if all(run.sweep for run in runs) else 3
                names = [name for name in self.varied if self._count_values(name, group) >= fewest]
                yield from map(str, self.ranking.edges(group, names))

    def gaps(self, cost: str) -> Iterator[str]:
        """Says which runs lack that cost, and why."""
        why_not: dict[str, list[str]] = {}
        for run in self.runs.values():
            if cost not in run.scales:
                why_not.setdefault(_why_unknown(run, cost), []).append(run.name)
        for why, names in why_not.items():
            yield f"The {costs.NAMES[cost]} of {listed(names, 3)} are not known: {why}."


def _why_unknown(run: ReportedRun, cost: str) -> str:
    if not run.own_scales[costs.TOKENS]:
        return "no batch size was recorded"
    if not run.own_scales[cost]:
        return "no speed was recorded" if cost == costs.HOURS else "the model has no count of them"
    if run.parent:
        return "they go on from a parent's, which are not known"
    return "they go on from a run that was not found. If you have its folder, name that too"
