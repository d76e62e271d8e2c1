"""What a sweep and a ladder return."""

import dataclasses

from paxml_exps.api.results import Result
from paxml_exps.api.reviewing.coordinates import Coordinates
from paxml_exps.sweeps import law
from paxml_exps.sweeps.outcomes import ENDED, STOPPED_EARLY
from paxml_exps.sweeps.ranking import Edge


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial(Result):
    overrides: dict[str, object]  # those that are its own
    state: str
    eval_log_pplx: float | None
    eval_dpo_loss: float | None  # in its place, for a trial on pairs
    eval_bits_per_byte: float | None
    job_dir: str | None
    rank: int | None  # from 1, within its group. Trials that differ only in their seed share it
    group: int | None  # from 1. Scores can be compared only within one
    mean: float | None  # of the figure that it is ranked by, over the trials that share its rank
    within_spread: bool | None  # whether chance may explain the best one's lead. None if unknown
    step: int
    steps: int  # these four are of the whole trial, however far it has come
    params: int
    tokens: int | None
    flops: float | None
    chip_hours: float | None
    error: str | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trials(Result):
    name: str
    job_dir: str | None
    runs: list[Trial]
    chip_hours: float | None
    cost: float | None

    @property
    def is_complete(self) -> bool:
        return all(each.state in (*ENDED, STOPPED_EARLY) for each in self.runs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep(Trials):
    """Its `runs` come best first."""

    edges: list[Edge]  # where the best lies at the end of the values that were tried
    verdicts: list[str]  # for each group, how the best one's lead compares with the spread of seeds

    @property
    def best(self) -> Trial | None:
        """There is none if no trial has a loss, or if their scores cannot all be compared."""
        return self.runs[0] if {each.group for each in self.runs} - {None} == {1} else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ladder(Trials):
    """Its `runs` come smallest first. Without a `forecast`, `problem` says why."""

    full_flops: float
    coordinates: Coordinates | None  # the check that the rungs passed, if they are parametrized
    forecast: law.Forecast | None
    held_out: law.HeldOut | None
    problem: str | None
