"""The rungs of a ladder, and the fit of their losses."""

import types

import numpy as np
import pytest
from helpers import invoke

import paxml_exps as px
from paxml_exps.sweeps.law import Law, NoFitError, forecast, verdict_on
from paxml_exps.sweeps.outcomes import Outcome

LAW, FULL = Law(floor=1.7, scale=900, exponent=0.15), 2e21
BUDGETS = np.geomspace(1e17, 1e20, 7)
PASSED = types.SimpleNamespace(passed=True)  # in place of a coordinate check, which takes long


def noisy(random, noise, budgets=BUDGETS):
    return [(flops, LAW.loss(flops) + random.normal(0, noise)) for flops in budgets]


def test_the_fit_recovers_a_known_law_and_its_interval_covers_a_new_run():
    random, noise, rounds = np.random.default_rng(0), 0.01, 300
    found = [forecast(noisy(random, noise), FULL) for _ in range(rounds)]
    exponents, floors = zip(*((f.law.exponent, f.law.floor) for f in found), strict=True)
    runs = LAW.loss(FULL) + random.normal(0, noise, rounds)
    covered = np.mean([f.low <= run <= f.high for f, run in zip(found, runs, strict=True)])
    width = np.median([f.high - f.low for f in found])
    print(f"{np.median(exponents)=:.4f} {np.median(floors)=:.4f} {covered=:.3f} {width=:.3f}")
    assert np.median(exponents) == pytest.approx(LAW.exponent, rel=0.02)
    assert np.median(floors) == pytest.approx(LAW.floor, rel=0.02)
    assert 0.91 < covered < 0.99  # 0.95, within three standard errors
    assert width < 0.2


@pytest.mark.parametrize(
    ("points", "said"),
    [
        ([(1e10, 4), (1e11, 3), (1e12, 2.5), (1e12, 2.4)], "there are 3"),
        ([(1e10, 4), (2e10, 3.8), (3e10, 3.7), (4e10, 3.6)], "only 4 times"),
        ([(1e10, 4), (1e11, 3), (1e12, 2.5), (1e13, 2.6)], "does not fall"),
        ([(1e10, 4), (1e11, 3), (1e12, 3.9), (1e13, 2.9)], "too far from any one law"),
    ],
)
def test_points_that_cannot_support_a_fit_get_none(points, said):
    with pytest.raises(NoFitError, match=said):
        forecast(points, 1e14)


def test_a_largest_rung_off_the_law_and_a_diverged_one_are_named():
    points = noisy(np.random.default_rng(1), 0.001)
    points[-1] = points[-1][0], points[-1][1] - 0.05
    one_token = types.SimpleNamespace(tokens_at=lambda step: 1)
    rungs = [
        Outcome("", "finished", loss=loss, scored_step=1, record=one_token, flops_per_token=flops)
        for flops, loss in points
    ]
    verdict = verdict_on([*rungs, Outcome("trial-008", "diverged")], FULL)
    assert verdict.held_out.is_missed
    assert "trial-008 is left out" in verdict.caveats[0] and "missed" in verdict.caveats[1]


@pytest.mark.parametrize(
    "name", ["Llama31_8B", "Mixtral8x7B", "Smol125M", "C4SpmdPipelineGpt3SmallAdam8Replicas"]
)
def test_rungs_are_the_experiment_in_small(name, monkeypatch):
    monkeypatch.setattr("paxml_exps.api.sweeping.carrying.coordinates", lambda _: PASSED)
    full = px.find(name)
    ladder = full.ladder(dry_run=True)
    shares = [run.flops / ladder.full_flops for run in ladder.runs]
    assert len(shares) >= 5 and shares == sorted(shares) and 0.02 < shares[-1] < 0.075
    for run in ladder.runs:
        rung = px.find(name, **run.overrides)
        assert (rung.global_batch, rung.learning_rate) == (full.global_batch, full.learning_rate)
        ratios = [
            (each.tokens / each.active_params, each.decay_end / each.steps) for each in (rung, full)
        ]
        assert ratios[0] == pytest.approx(ratios[1], rel=0.01)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("LmCloudSpmd2B",), "LR_SCHEDULE"),
        (("SmolTiny", "--largest=0.01"), "A fit needs 4"),
        (("Smol125M", "--rungs=3"), "from 4 to"),
        (("Smol125M", "--largest=2"), "shares"),
        (("Smol125M", "--set=INITIAL_WEIGHTS=a"), "random weights"),
    ],
)
def test_a_ladder_that_cannot_be_is_refused(words, said):
    status, text = invoke("ladder", *words, "--dry-run")
    assert (status, said in text) == (2, True), text
