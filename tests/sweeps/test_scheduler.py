"""What a sweep trains, stops and resumes. A stand-in writes the job folders, with known losses."""

import json
import math
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest
from helpers import invoke, invoke_json
from sweeping import write_run

import paxml_exps as px
from paxml_exps import storage
from paxml_exps.api import training
from paxml_exps.api.sweeping import here
from paxml_exps.formats import job_folder
from paxml_exps.storage.lock import FolderLock

TINY = "C4SpmdGpt3Tiny"
RATES = [0.0001, 0.001, 0.003, 0.01, 0.1, 10]


class Trainer:
    """The best rate is 0.004, and one above 1 diverges. `before` is called ahead of each leg."""

    def __init__(self):
        self.legs, self.before = [], lambda rate: None

    def __call__(self, entry, job_dir, trackers):
        attributes = entry.spec.attributes
        rate, first = attributes["LEARNING_RATE"], job_folder.read_record(job_dir).get("step", 0)
        self.before(rate)
        self.legs.append((rate, first, attributes["NUM_TRAIN_STEPS"]))
        miss = math.nan if rate > 1 else math.log10(rate / 0.004) ** 2
        validation = f"with {attributes['MAX_SEQ_LEN']}"
        write_run(job_dir, lambda step: 3 + miss + 1 / step, entry.spec, first, data=validation)
        if rate > 1:
            raise px.ExpsError("The loss is nan.")


@pytest.fixture
def trainer(monkeypatch):
    monkeypatch.setattr(here, "_preflight", lambda scheduler: None)
    monkeypatch.setattr("gc.collect", lambda: None)  # which is slow once Pax is imported
    monkeypatch.setattr(training, "train", stand_in := Trainer())
    return stand_in


def sweep(folder, rates=RATES, steps=40, **options):
    over = {"LEARNING_RATE": rates, **options.pop("over", {})}
    return px.find(TINY).sweep(folder, over=over, data="demo", steps=steps, **options)


def states(found):
    return [(run.overrides["LEARNING_RATE"], run.state, run.step) for run in found.runs]


def test_a_diverged_trial_is_a_result_and_nothing_trains_twice(tmp_path, trainer):
    found = sweep(tmp_path)
    assert [rate for rate, *_ in states(found)] == [0.003, 0.01, 0.001, 0.1, 0.0001, 10]
    last = found.runs[-1]
    assert (last.state, last.eval_log_pplx, last.rank, last.error) == ("diverged", None, None, None)
    assert found.best.job_dir == str(tmp_path / "trial-003") and found.edges == []
    assert px.open_run(found.best.job_dir).metrics[-1]["eval_log_pplx"] == found.best.eval_log_pplx
    assert sweep(tmp_path) == found and len(trainer.legs) == 6


def test_an_edge_is_named_and_the_sweep_is_widened_in_place(tmp_path, trainer):
    narrow = sweep(tmp_path, [0.01, 0.1])
    assert [(edge.attribute, edge.side) for edge in narrow.edges] == [("LEARNING_RATE", "low")]
    assert any("low edge" in note for note in narrow.notes)
    assert sweep(tmp_path, [0.0001, 0.01, 0.1]).edges == []
    assert [rate for rate, *_ in trainer.legs] == [0.01, 0.1, 0.0001]


def test_a_shell_reads_the_best_trials_flags_back(tmp_path, trainer):
    over = "--over=SAMPLE_PROMPTS=Once upon a time", "--set=SAMPLE_INTERVAL_STEPS=9"
    status, said = invoke("sweep", TINY, *over, "--data=demo", "--steps=9", "--job-dir", tmp_path)
    flags = said.partition("trial-001: ")[2].partition("\n")[0]
    assert (status, shlex.split(flags)) == (0, ["--set", "SAMPLE_PROMPTS=Once upon a time"]), said


HALVED = [
    (0.003, "finished", 40),
    (0.01, "finished", 40),
    (0.001, "stopped_early", 20),
    (0.1, "stopped_early", 10),
    (0.0001, "stopped_early", 10),
    (10, "diverged", 1),
]


def test_halving_stops_the_worse_half_and_leaving_it_out_takes_them_on(tmp_path, trainer):
    assert states(sweep(tmp_path, halve_at=[10, 20])) == HALVED
    assert trainer.legs[6:] == [
        *((rate, 10, 20) for rate in (0.001, 0.003, 0.01)),
        *((rate, 20, 40) for rate in (0.003, 0.01)),
    ]
    assert [state for _, state, _ in states(sweep(tmp_path))] == ["finished"] * 5 + ["diverged"]


@pytest.mark.parametrize("legs", [0, 3, 6, 7, 10])
def test_a_sweep_that_was_cut_off_decides_the_same(tmp_path, trainer, legs):
    def die(rate):
        if len(trainer.legs) == legs:
            raise SystemExit

    trainer.before = die
    with pytest.raises(SystemExit):
        sweep(tmp_path, halve_at=[10, 20])
    trainer.before = lambda rate: None
    assert states(sweep(tmp_path, halve_at=[10, 20])) == HALVED and len(trainer.legs) == 11


def test_a_signal_that_a_trial_swallows_still_stops_the_sweep(tmp_path, trainer):
    def signalled(rate):
        before = signal.signal(signal.SIGTERM, lambda *_: None)
        os.kill(os.getpid(), signal.SIGTERM)
        signal.signal(signal.SIGTERM, before)

    trainer.before = signalled
    with pytest.raises(px.StoppedError, match="same command"):
        sweep(tmp_path)
    assert len(trainer.legs) == 1


def test_a_failed_trial_holds_up_the_halving_until_it_is_tried_again(tmp_path, trainer):
    def fail(rate):
        if rate == 0.003:
            raise px.ExpsError("Out of memory.")

    trainer.before = fail
    words = ("sweep", TINY, "--data=demo", "--steps=40", f"--job-dir={tmp_path}", "--halve-at=10")
    words += ("--over=LEARNING_RATE=0.003,0.1",)
    status, said = invoke(*words)
    assert (status, "trial-001: Out of memory." in said) == (1, True)
    assert trainer.legs == [(0.1, 0, 10)]
    trainer.before = lambda rate: None
    assert [run["state"] for run in invoke_json(*words)["runs"]] == ["finished", "stopped_early"]
    assert "trial-001: --set LEARNING_RATE=0.003\n" in invoke(*words)[1]


def test_losses_on_other_data_are_neither_ranked_nor_halved_together(tmp_path, trainer):
    found = sweep(tmp_path, [0.1, 0.01], over={"MAX_SEQ_LEN": [64, 128]}, halve_at=[10])
    assert [(run.group, run.rank, run.state) for run in found.runs] == [
        (group, *rest) for group in (1, 2) for rest in ((1, "finished"), (2, "stopped_early"))
    ]
    assert found.best is None and any("differ in the validation data" in n for n in found.notes)


def test_a_folder_that_holds_anything_else_is_refused(tmp_path, trainer):
    sweep(tmp_path, [0.01, 0.1], halve_at=[10])
    before = (tmp_path / "sweep.json").read_text()
    for options, said in [
        ({"steps": 50}, "NUM_TRAIN_STEPS: 40 there, 50 here"),
        ({"halve_at": [20]}, "--halve-at"),
    ]:
        with pytest.raises(px.InputError, match=said):
            sweep(tmp_path, **options)
    with pytest.raises(px.InputError, match="no sweep"):
        sweep(tmp_path / "trial-001")
    lock = FolderLock(tmp_path)
    with pytest.raises(px.InputError, match="Another sweep"):
        sweep(tmp_path)
    lock.release()
    assert (tmp_path / "sweep.json").read_text() == before


def test_a_sweep_lives_in_a_bucket(bucket, trainer, tmp_path):
    found = sweep(bucket / "sweep", [0.01, 0.1], halve_at=[10])
    assert found.best.job_dir == bucket / "sweep/trial-001"
    assert sweep(bucket / "sweep", [0.01, 0.1], dry_run=True).runs == found.runs
    assert set(storage.at(bucket / "sweep").children()) == {"sweep.json", "trial-001", "trial-002"}
    assert "stopped early" in Path(px.report(bucket / "sweep", out=tmp_path)).read_text()


@pytest.fixture
def version_1(tmp_path):
    return shutil.copytree(Path(__file__).parent / "fixtures/version_1", tmp_path / "sweep")


def test_a_sweep_of_format_1_goes_on(version_1, trainer):
    assert states(sweep(version_1, [0.01, 0.1, 0.003], halve_at=[10])) == [
        (0.003, "finished", 40),
        (0.01, "finished", 40),
        (0.1, "stopped_early", 10),
    ]
    assert trainer.legs == [(0.003, 0, 10), (0.003, 10, 40)]


@pytest.mark.parametrize(
    ("content", "said"), [({"format_version": 3}, "Upgrade it"), ([], "damaged"), ({}, "damaged")]
)
def test_a_record_that_cannot_be_read_is_named(version_1, content, said):
    (version_1 / "sweep.json").write_text(json.dumps(content))
    with pytest.raises(px.InputError, match=said):
        sweep(version_1)


def test_a_ladder_forecasts_from_its_rungs_and_so_does_its_report(tmp_path, trainer, monkeypatch):
    def law(entry):
        whole = entry.examine().figures
        return 2 + 300 * (whole.flops_per_token * whole.tokens) ** -0.2

    def train(entry, job_dir, trackers):
        noise = 0.002 * math.sin(entry.spec.attributes["MODEL_DIMS"])
        write_run(job_dir, lambda step: law(entry) + noise, entry.spec)

    monkeypatch.setattr(training, "train", train)
    full = px.find(TINY, MODEL_DIMS=512, NUM_HEADS=32, NUM_LAYERS=8, VOCAB_SIZE=1024, DATA="demo")
    found = full.ladder(tmp_path / "ladder", steps=3000)
    forecast, truth = found.forecast, law(full.entry.with_options(steps=3000))
    assert forecast.low < truth < forecast.high < forecast.low + 0.1
    assert found.held_out.measured == found.runs[-1].eval_log_pplx
    page = Path(px.report(tmp_path / "ladder", out=tmp_path)).read_text()
    assert str(forecast) in page and "The best is" not in page
    with pytest.raises(px.InputError, match="NUM_TRAIN_STEPS: 3000 there, 30000 here"):
        full.ladder(tmp_path / "ladder", steps=30_000)


def test_trials_that_no_halving_compares_are_priced_whole():
    over = {"PERCORE_BATCH_SIZE": [8, 16]}
    one = px.find("Smol125M", EVAL_STEPS=10)
    found = one.sweep(over=over, halve_at=[1000], target="v4-8", dry_run=True)
    assert found.chip_hours == pytest.approx(sum(run.chip_hours for run in found.runs))
