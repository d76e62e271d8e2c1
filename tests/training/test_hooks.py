"""Evaluations of a user's own, and when they run."""

import dataclasses

from paxml_exps.training.evaluation.hooks import Evaluation, EvaluationSchedule
from paxml_exps.training.tracking.trackers import Scores


@dataclasses.dataclass(frozen=True)
class Probe(Scores):
    size: float
    count: int


class Probing(Evaluation):
    def run(self, state, step):
        return Probe(step, state / 2, 3)


def test_each_runs_at_its_interval_at_the_end_and_at_an_early_stop():
    ran = []
    schedule = EvaluationSchedule(
        [Probing(2), Probing(3)], 7, lambda h, _, n: ran.append((h.every, n))
    )
    assert [schedule.after_step(None, step) for step in range(1, 5)] == [False, True, True, True]
    schedule.at_stop()
    schedule.after_step(None, 7)
    assert ran == [(2, 2), (3, 3), (2, 4), (3, 4), (2, 7), (3, 7)]


def test_scores_name_their_figures_after_their_class():
    scores = Probing(1).run(5, 10)
    assert scores.row() == {"step": 10, "probe_size": 2.5, "probe_count": 3}
    assert (scores.curves(), scores.describe()) == ({"Probe/size": 2.5}, "Probe size 2.5, count 3")
