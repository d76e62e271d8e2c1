"""Trials through a launcher. The real one checks them, and a script stands in for their start."""

import json
import sys

import pytest
from helpers import ROOT

import paxml_exps as px
from paxml_exps import notes
from paxml_exps.api.sweeping import launched
from paxml_exps.api.sweeping.launched import TrialLauncher
from paxml_exps.launch import tpu

SCRIPT = f"""
import ast, json, math, pickle, sys
sys.path.insert(0, {str(ROOT / "tests")!r})
from sweeping import write_run

launcher, request = pickle.load(sys.stdin.buffer)
with open("commands", "a") as file:
    print(json.dumps([type(launcher).__name__, launcher.gpus_per_node, launcher.sbatch]), file=file)
sets = [text.split("=", 1) for text in request.sets]
settings, folder = {{name: ast.literal_eval(text) for name, text in sets}}, request.job_dir
if (rate := settings["LEARNING_RATE"]) in (2, 75):
    print("Error: No quota.")
    sys.exit(rate)
if rate == 3:  # it is only queued
    sys.exit()
write_run(folder, lambda step: math.nan if rate == 1 else rate, **settings)
sys.exit(rate == 1)
"""


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    real = TrialLauncher.train

    def train(self, stages):
        with monkeypatch.context() as patch:
            patch.setattr(launched, "CHILD", [sys.executable, "-c", SCRIPT])
            yield from real(self, stages)

    monkeypatch.setattr(TrialLauncher, "train", train)
    monkeypatch.chdir(tmp_path)
    return lambda *rates, **options: px.find("C4SpmdGpt3Tiny").sweep(
        "sweep",
        over={"LEARNING_RATE": rates},
        data="demo",
        launch="slurm --gpus-per-node 0",
        **options,
    )


def test_a_launcher_waits_for_each_trial_and_its_failures_are_told_apart(sweep, tmp_path):
    found = sweep(0.1, 1, 2, at_once=2)
    assert [(run.state, run.error) for run in found.runs] == [
        ("finished", None),
        ("diverged", None),
        ("failed", "Error: No quota."),
    ]
    words = json.loads((tmp_path / "commands").read_text().splitlines()[0])
    assert words == ["Slurm", 0, ["--wait"]]


def test_a_halving_waits_for_a_trial_that_was_only_submitted(sweep):
    found = sweep(0.1, 3, halve_at=[10])
    assert [run.state for run in found.runs] == ["paused", "pending"] and not found.is_complete
    assert any("still under way" in note for note in found.notes)


def test_a_trial_that_is_stopped_stops_the_sweep(sweep, tmp_path):
    with pytest.raises(px.StoppedError, match="trial-001"):
        sweep(75, 0.1)
    assert len((tmp_path / "commands").read_text().splitlines()) == 1


def test_trials_are_launched_on_the_target_that_they_are_priced_for(tmp_path):
    with pytest.raises(px.InputError, match="priced for v4-8, and launched on v5p-8"):
        px.find("Smol125M").sweep(
            tmp_path,
            over={"WEIGHT_DECAY": [0, 1]},
            target="v4-8",
            launch="gke --target=v5p-8 --image=i",
        )


def test_a_resumed_sweep_names_the_tpus_that_may_still_be_billed():
    with notes.withheld() as noted:
        TrialLauncher.of("tpu --target v4-8 --delete-after", 1).note_unwatched(
            ["gs://b/sweep/trial-001"]
        )
        TrialLauncher.of("tpu --target v4-8 --delete-after", 1).note_unwatched([])
    [said] = noted
    assert tpu.default_name("gs://b/sweep/trial-001") in said
