"""What the report's curves are drawn over, and what is marked on them."""

import json
import shutil
import tarfile

import pytest
from helpers import ROOT
from reported import LENGTH, Page, train

import paxml_exps as px
from paxml_exps.formats.record import RunState
from paxml_exps.formats.spikes import Spike, SpikeKind
from paxml_exps.reporting.thinning import Curve

STEP = 4 * LENGTH  # in tokens


def reported(tmp_path, *folders):
    found = px.report(*folders, out=tmp_path / "page.html")
    with open(found) as file:
        return {run.name: run for run in found.runs}, Page(file.read())


def rewrite(folder, change):
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | change))


def test_hours_leave_out_compiling_and_repeated_steps_and_follow_the_devices(tmp_path):
    def speed(seconds, compiling):
        return lambda step: 1e-3 if step == compiling else STEP / seconds

    job = train(tmp_path / "job", 0, 130, speed=speed(2, 1), every=1, state=RunState.PREEMPTED)
    train(job, 105, 199, speed=speed(1, 106), state=RunState.PREEMPTED)
    train(job, 199, 300, speed=speed(1, 200), batch=8)
    run = reported(tmp_path, job)[0][str(job)]
    assert run.tokens == 199 * STEP + 101 * 2 * STEP
    assert run.hours * 3600 == pytest.approx(105 * 2 + 94 * 1 + 101 * 2)


def test_a_branchs_costs_go_on_from_its_parents(tmp_path):
    trunk = train(tmp_path / "trunk", 0, 400, speed=lambda step: STEP / 3)
    limb = train(tmp_path / "limb", 100, 200, parent=trunk, speed=lambda step: STEP, batch=8)
    twig = train(tmp_path / "twig", 150, 160, parent=limb, speed=lambda step: STEP)
    runs, page = reported(tmp_path, twig, trunk)
    found, whole = runs[str(twig)], runs[str(trunk)]
    assert (found.parent, found.tokens) == (str(limb), (100 + 2 * 50 + 10) * STEP)
    assert found.hours * 3600 == pytest.approx(100 * 3 + 50 * 2 + 10)
    assert found.flops / found.tokens == pytest.approx(whole.flops / whole.tokens)
    # The limb was not named, so it is drawn only up to the twig, and is not ranked.
    assert [run["parent"] for run in page.data["runs"]] == [None, 2, 0] and str(limb) not in runs
    assert [line["steps"][-1] for line in page.data["curves"][1]["lines"]] == [400, 160, 150]


def test_a_branch_has_no_hours_if_its_parent_is_gone_or_replaced(tmp_path):
    trunk = train(tmp_path / "trunk", 0, 200)
    limb = train(tmp_path / "limb", 100, 150, parent=trunk)
    shutil.copytree(trunk, moved := tmp_path / "moved")
    rewrite(trunk, {"run_id": "another"})
    runs, page = reported(tmp_path, limb)
    assert (runs[str(limb)].hours, runs[str(limb)].tokens) == (None, 150 * STEP)
    assert any(text.startswith(f"The hours of {limb} are not known") for text in page.texts)
    assert reported(tmp_path, limb, moved)[0][str(limb)].parent == str(moved)


def test_an_earlier_releases_branch_is_joined_by_its_path(tmp_path):
    trunk = train(tmp_path / "trunk", 0, 200, batch=8)
    limb = train(tmp_path / "limb", 100, 150, parent=trunk)
    rewrite(limb, {"format_version": 2, "history": None, "first_weights": None})
    assert reported(tmp_path, limb)[0][str(limb)].tokens == 250 * STEP
    shutil.rmtree(trunk)
    assert reported(tmp_path, limb)[0][str(limb)].tokens is None


def test_a_record_without_a_batch_has_only_steps(tmp_path):
    rewrite(job := train(tmp_path / "job", 0, 20), {"input": {}})
    _, page = reported(tmp_path, job, train(tmp_path / "other", 0, 20))
    assert (page.data["x"], page.data["runs"][0]["scales"]) == ("steps", {})
    assert f"The tokens of {job} are not known: no batch size was recorded." in page.texts


def test_every_earlier_format_is_reported(tmp_path):
    names = ("job-v1", "job-v2", "job-v3", "study-v3")
    for name in names:
        with tarfile.open(ROOT / f"tests/training/fixtures/{name}.tar.gz") as archive:
            archive.extractall(tmp_path / name, filter="data")
    folders = [tmp_path / name / "job" for name in names]
    runs, _ = reported(tmp_path, *folders, tmp_path / "study-v3/sweep")
    assert [runs[str(folder)].tokens for folder in folders] == [96, 96, 96, 256]
    assert all(0 < runs[str(folder)].hours < 1 / 3600 for folder in folders)
    assert runs[str(tmp_path / "study-v3/sweep/trial-001")].parent == str(folders[-1])


def test_each_event_is_marked_once_and_where_it_happened(tmp_path):
    spikes = [
        Spike(SpikeKind.SKIP, 23, 9.0, 4.0),
        Spike(SpikeKind.ROLLBACK, 90, began=80, to_step=70, batches=40),
        Spike(SpikeKind.STOP, 100, began=95),
    ]
    counts = {"skipped": lambda step: (step >= 23) + 2 * (step >= 55)}
    job = train(tmp_path / "job", 0, 45, state=RunState.PREEMPTED, **counts)
    train(job, 40, 100, spikes=spikes, state=RunState.DIVERGED, **counts)
    _, page = reported(tmp_path, job)
    events = page.data["runs"][0]["events"]
    assert [(event["step"], event["kind"]) for event in events] == [
        *((23, "skip"), (40, "restart"), (60, "skip"), (70, "rollback"), (100, "divergence"))
    ]
    assert events[2]["text"] == "2 update(s) were skipped from step 51 to 60."
    assert {str(spike) for spike in spikes} <= set(page.texts)


def test_thinning_keeps_every_spike_and_the_mean():
    curve = Curve(64)
    for step in range(9999):
        curve.add(step, 99 if step == 4321 else 5)
    assert 32 < len(curve.stretches) <= 64
    (spiked,) = (each for each in curve.stretches if each.high == 99)
    assert abs(spiked.step - 4321) <= spiked.count / 2 and spiked.low == 5
    assert sum(each.mean * each.count for each in curve.stretches) == 9998 * 5 + 99
