"""Which trials a sweep has, and which it refuses, before anything trains."""

import math
import statistics

import pytest
from helpers import invoke, invoke_json, look

import paxml_exps as px
from paxml_exps.params import c4

TINY, BIG = "C4SpmdGpt3Tiny", "C4Spmd1BAdam4Replicas"


def points(*flags, name=TINY):
    return [run["overrides"] for run in invoke_json("sweep", name, "--dry-run", *flags)["runs"]]


def test_a_grid_has_each_combination_once_and_keeps_lists_whole():
    meshes = "--over=ICI_MESH_SHAPE=[1,2,1],{'data': 1, 'mdl': 2}"
    assert points("--over=LEARNING_RATE=1e-3,0.001,1", meshes) == [
        {"LEARNING_RATE": rate, "ICI_MESH_SHAPE": mesh}
        for rate in (0.001, 1)
        for mesh in ([1, 2, 1], {"data": 1, "mdl": 2})
    ]


def test_ranges_are_drawn_on_their_own_scale_and_more_trials_begin_alike():
    over = ("LEARNING_RATE=1e-5..1e-1:log", "WEIGHT_DECAY=0..0.2", "NUM_LAYERS=1..3")
    flags = [f"--over={each}" for each in over]
    many = points(*flags, "--trials=100")
    rates, decays, layers = zip(*(point.values() for point in many), strict=True)
    assert min(rates) >= 1e-5 and max(rates) <= 0.1 and max(decays) <= 0.2
    assert statistics.mean(map(math.log10, rates)) == pytest.approx(-3, abs=0.4)
    assert statistics.mean(decays) == pytest.approx(0.1, abs=0.02)
    assert set(layers) == {1, 2, 3}
    assert points(*flags, "--trials=3") == many[:3] != points(*flags, "--trials=3", "--seed=1")


def test_draws_do_not_repeat():
    assert len(points("--over=NUM_LAYERS=1..3", "--trials=9")) == 3
    assert len({str(p) for p in points("--over=NUM_LAYERS=1,2,3,4,5", "--trials=4")}) == 4


def test_trials_that_would_be_the_same_run_are_left_out():
    found = points("--over=OPTIMIZER=adamw,muon", "--over=MUON_BETA=0.9,0.95")
    assert [point["OPTIMIZER"] for point in found] == ["adamw", "muon", "muon"]


def test_a_class_declares_its_sweep():
    class Declared(c4.C4SpmdGpt3Tiny):
        SWEEP = {"NUM_LAYERS": [1, 2], "LEARNING_RATE": "1e-4..1e-2:log"}

    assert px.find(Declared).check().errors == []
    drawn = px.find(Declared).sweep(trials=3, dry_run=True).runs
    assert [list(each.overrides) for each in drawn] == [["NUM_LAYERS", "LEARNING_RATE"]] * 3
    fixed = px.find(Declared, LEARNING_RATE=0.1).sweep(dry_run=True).runs
    assert [each.overrides for each in fixed] == [{"NUM_LAYERS": 1}, {"NUM_LAYERS": 2}]


TWO = "--over=NUM_LAYERS=1,2"
FLAT = "--set=LR_SCHEDULE=linear_rampup_flat", "--set=LR_LINEAR_WARMUP=2"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ((), "nothing to sweep"),
        (("--over=NUM_LAYERS",), "KEY=V1,V2"),
        (("--over=NUM_LAYER=1,2",), "NUM_LAYERS"),
        (("--over=NUM_LAYERS=1,,2",), "whole number"),
        ((TWO, "--over=NUM_LAYERS=3"), "twice"),
        ((TWO, "--set=NUM_LAYERS=3"), "both swept and set"),
        (("--over=LEARNING_RATE=0.1..1",), "--trials"),
        (("--over=LEARNING_RATE=1..0.1", "--trials=2"), "must rise"),
        (("--over=WEIGHT_DECAY=0..1:log", "--trials=2"), "starts above 0"),
        (("--over=USE_BIAS=0..1", "--trials=2"), "no range"),
        ((TWO, "--trials=0"), "from 1 to"),
        (("--over=NUM_HEADS=2,4,7",), "1 of the 3 trials would fail"),
        (("--over=MUON_BETA=0.8,0.9",), "Every trial would ignore"),
        (("--over=GRADIENT_ACCUMULATION_STEPS=1,2", "--batch-tokens=4Ki"), "BATCH_TOKENS takes"),
        (("--over=TRAIN_TOKENS=2M,4M", "--steps=9", *FLAT), "would ignore its TRAIN_TOKENS"),
        (("--over=JOB_DIR=a,b",), "cannot be swept"),
        ((TWO, "--set=EVAL_INTERVAL_STEPS=0"), "ranked by validation"),
        ((TWO, "--halve-at=300"), "halve before"),
        ((TWO, "--halve-at=20,10"), "rising steps"),
        ((TWO, "--price=2"), "--target"),
        ((TWO, "--target=v5e-1", "--price=nan"), "above 0"),
        ((TWO, "--target=v4-8"), "ICI_MESH_SHAPE"),
        ((TWO, "--at-once=2"), "--launch"),
        ((TWO, "--launch=local --fresh"), "--fresh is for the sweep"),
        ((TWO, "--launch=tpu --target v5e-1 --zone z"), "leave it billing"),
        ((TWO, "--launch=local --processes 2"), "do not go into 2"),
    ],
)
def test_a_mistake_in_any_trial_starts_none(tmp_path, flags, said):
    status, text = invoke("sweep", TINY, "--data=demo", f"--job-dir={tmp_path / 'new'}", *flags)
    assert (status, said in text, list(tmp_path.iterdir())) == (2, True, []), text


def test_the_price_is_that_of_the_trials_plans(tmp_path):
    flags = ("--target=v4-8", "--price=2.5")
    plans = [
        invoke_json("plan", BIG, *flags, "--set=NUM_TRAIN_STEPS=1000", f"--set=NUM_LAYERS={layers}")
        for layers in (4, 8)
    ]
    assert plans[0]["cost"] == 2.5 * plans[0]["chip_hours"]
    assert f"{plans[0]['cost']:.2f}" != f"{plans[1]['cost']:.2f}"
    words = ("sweep", BIG, *flags, "--steps=1000", "--over=NUM_LAYERS=4,8", "--dry-run")
    whole, took_jax = look(*words, cwd=tmp_path)
    assert whole["cost"] == pytest.approx(sum(plan["cost"] for plan in plans)) and not took_jax
    halved = invoke_json(*words, "--halve-at=250")
    assert halved["cost"] == pytest.approx(plans[0]["cost"] / 4 + plans[1]["cost"])


def test_plan_and_its_search_print_the_cost():
    for more in ((), ("--search",)):
        words = ("plan", BIG, "--target=v4-8", "--price=3", *more)
        assert f"cost {invoke_json(*words)['cost']:,.2f}" in invoke(*words)[1]
    assert px.find(BIG).plan("v4-8").cost is None
