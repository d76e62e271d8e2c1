"""`report`: the page about some runs, and its answer."""

import dataclasses
import os
from typing import TYPE_CHECKING

from paxml_exps import storage
from paxml_exps.api.results import Result
from paxml_exps.catalog.overrides import Path
from paxml_exps.errors import InputError
from paxml_exps.training import environment

if TYPE_CHECKING:
    from paxml_exps.reporting.study import Study


@dataclasses.dataclass(frozen=True)
class RankedRun:
    """A figure that is not known is None. The costs are those by `step`, with any parent's."""

    name: str
    state: str
    group: int | None  # Scores compare only within a group. Both count from 1.
    rank: int | None
    metric: str | None  # the key in metrics.jsonl of the figure that its group is ranked by
    score: float | None
    is_within_spread: bool | None  # whether seeds alone could make its gap to the best
    step: int
    tokens: int | None
    flops: float | None
    hours: float | None
    parent: str | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report(Result):
    """It can stand for the page's path, as in `open(report)`."""

    path: str
    answer: list[str]  # the sentences that open the page
    caveats: list[str]
    best: str | None  # None unless all runs that have a score can be compared
    differences: dict[str, dict[str, str]]  # The values are text, by setting and then by run.
    runs: list[RankedRun]  # in the order of the ranking

    def __fspath__(self) -> str:
        return self.path


def _ranked(study: "Study", name: str) -> RankedRun:
    run, groups = study.runs[name], study.ranking.groups
    found, tokens = run.outcome, run.cost("tokens")
    standing = study.ranking.standing(found)
    group = groups[number - 1] if (number := standing["group"]) else None
    return RankedRun(
        name=name,
        state=found.state,
        group=number,
        rank=None if study.forecast else standing["rank"],
        metric=group.key if group else None,
        score=group.score(found) if group else None,
        is_within_spread=standing["within_spread"],
        step=run.reported_step,
        tokens=None if tokens is None else round(tokens),
        flops=run.cost("flops"),
        hours=run.cost("hours"),
        parent=run.parent.name if run.parent else None,
    )


def report(*job_dirs: Path, out: Path = "report.html") -> Report:
    """Writes one HTML page about some runs, and returns what differs between them and which won."""
    from paxml_exps.reporting import reading, report
    from paxml_exps.reporting.study import Study

    if not job_dirs:
        raise InputError("Name at least one job folder, or the folder of a sweep.")
    environment.keep_off_metadata_server(out, *job_dirs)
    place = storage.at(out)
    if place.is_folder() or os.fspath(out).endswith("/"):
        place /= "report.html"
    study = Study.of(reading.read_runs([os.fspath(folder) for folder in job_dirs]))
    report.KIND.write(place, report.render(study).encode(errors="replace"))
    return Report(
        path=str(place),
        answer=[*study.answer()],
        caveats=[*study.caveats()],
        best=study.best.name if study.best else None,
        differences=study.settings.deciding,
        runs=[_ranked(study, name) for name in study.runs],
    )
