"""The defaults of an import that trains on chats or pairs."""

import math

import pytest
from chat_cases import chats, write_model
from chatting import prepared
from helpers import invoke, look

import paxml_exps as px
from paxml_exps.catalog.corpora import packing
from paxml_exps.errors import InputError
from paxml_exps.formats.manifest import read_manifest
from paxml_exps.lookup.continuing import continuing
from paxml_exps.sweeps.sources import Sources
from paxml_exps.sweeps.vetting import Candidate

MESH = [1, 4, 1]
SAID = "The defaults for fine-tuning on this data are LEARNING_RATE="


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    root = tmp_path_factory.mktemp("defaults")
    px.import_hf(write_model(root / "model"), root / "base", unrolled=True)
    return root / "base"


@pytest.fixture(scope="module")
def store(base):
    return prepared(base, chats(600), chats(6, seed=1))


def found(base, data, **sets):
    return px.find(base, DATA=data, **sets)


def rows_of(store):
    return packing.places_an_epoch(read_manifest(store), 256) // 256


def test_they_fit_the_store_and_are_said_without_jax(base, store):
    shown, took_jax = look("show", base, "--data", store, cwd=base)
    assert not took_jax and shown["set_by"]["LEARNING_RATE"] == "fine-tuning"
    assert (shown["seq_len"], shown["global_batch"], shown["learning_rate"]) == (256, 4, 1e-4)
    assert shown["steps"] == shown["decay_end"] == math.ceil(2 * rows_of(store) / 4)
    assert shown["warmup_steps"] == round(shown["steps"] / 20)
    assert shown["attributes"]["EVAL_INTERVAL_STEPS"] == 25
    for command in ("show", "check"):
        status, said = invoke(command, base, "--data", store)
        assert status == 0 and SAID in " ".join(said.split())
    assert list(found(base, store).check()) == []


def test_they_follow_a_budget_in_tokens(base, store):
    one = found(base, store, tokens=400 * 8192, batch_tokens=8192)
    assert (one.steps, one.warmup_steps, one.decay_end, one.global_batch) == (400, 20, 400, 32)
    assert one.budget.is_exact and one.budget.passes == 4
    assert "NUM_TRAIN_STEPS" not in one.entry.tuned


def test_the_rate_follows_the_width_the_adapters_and_the_kind_of_store(base, store):
    def rate(data, **sets):
        return found(base, data, **sets).entry.tuned["LEARNING_RATE"]

    pairs = prepared(base, [{"prompt": "Hi", "chosen": "Ho", "rejected": "No"}])
    assert [rate(store, LORA_RANK=4), rate(pairs), rate(pairs, LORA_RANK=4)] == [1e-3, 5e-6, 5e-5]
    assert rate(store, MODEL_DIMS=4096) == 2e-5


def test_text_keeps_the_imports_settings(base):
    assert not px.find(base, DATA="demo").entry.tuned and px.find(base).learning_rate == 5e-5


def test_what_is_stated_wins_and_the_rest_follows(base, store):
    assert found(base, store, LEARNING_RATE=5e-5).learning_rate == 5e-5  # the import's own value
    one = found(base, store, NUM_TRAIN_STEPS=40, LR_SCHEDULE="linear_rampup_cosine_decay")
    assert (one.steps, one.warmup_steps, one.decay_end, list(one.check())) == (40, 2, 40, [])
    one = found(base, store, NUM_TRAIN_EPOCHS=3, PERCORE_BATCH_SIZE=1)
    assert one.steps == one.decay_end == 3 * rows_of(store)
    assert found(base, store, ICI_MESH_SHAPE=[1, 2, 1]).global_batch == 4
    assert list(found(base, store, SCHEDULE_FREE=True).check()) == []


def test_the_smallest_store_and_a_mixture_pass_the_checks(base, store):
    one = found(base, tiny := prepared(base, chats(1)))
    assert (one.steps, one.attributes["EVAL_INTERVAL_STEPS"], list(one.check())) == (2, 0, [])
    mixed = found(base, [str(store), str(tiny)], DATA_WEIGHTS=[99, 1])
    assert max(each.epochs for each in mixed.corpora) == pytest.approx(2, rel=0.1)


def test_a_launcher_states_them_and_a_sweeps_pause_leaves_them(base, store, tmp_path):
    one = found(base, store, LEARNING_RATE=5e-5)
    words = (
        "launch",
        "local",
        "--processes=1",
        base,
        "--data",
        store,
        "--job-dir",
        tmp_path,
        "--dry-run",
    )
    for script in (
        invoke(*words, "--set=LEARNING_RATE=5e-5")[1],
        one.launch(px.Local(processes=1), tmp_path, dry_run=True).script,
    ):
        assert script.rpartition("LEARNING_RATE=")[2].startswith(("5e-5", "5e-05"))
        assert f"LR_LINEAR_DECAY_END={one.steps}" in script
    for entry in (one.entry, found(base, store, NUM_TRAIN_STEPS=100).entry):
        paused = Candidate.of(entry, {}, Sources(None, None)).until(3).with_options()
        assert paused.overrides == entry.overrides | {"NUM_TRAIN_STEPS": 3}


def test_steps_get_no_false_note_about_the_decay(base, store):
    assert "stays" not in " ".join(found(base, store, NUM_TRAIN_STEPS=40).notes)


def test_a_slice_gets_bfloat16_and_its_mesh_unless_they_are_stated(base, store):
    def said(*words):
        status, text = invoke(words[0], base, "--data", store, "--target", "v5e-8", *words[1:])
        assert status == 0, text
        return " ".join(text.split())

    for words in (("check",), ("plan",), ("sweep", "--over=LORA_RANK=2,4", "--dry-run")):
        assert "FPROP_DTYPE=bfloat16, ICI_MESH_SHAPE={'data': 8}, MAX" in said(*words)
    own = said("plan", "--slices=2", "--set=FPROP_DTYPE=float32", "--set=ICI_MESH_SHAPE=[2,4,1]")
    assert "WEIGHT_DECAY=0.0, DCN_MESH_SHAPE={'replica': 2}, MAX" in own


def test_each_launcher_gets_the_type_that_is_quick_on_its_devices(base, store):
    tpu = px.Tpu(target="v5e-8", zone="us-east5-a", mount=[str(base.parent)])
    script = found(base, store).launch(tpu, base.with_name("job"), dry_run=True).script
    assert "bfloat16" in script
    entry, gke = found(base, store).entry, px.Gke(target="v5e-8", image="mine")
    for launcher, wanted in ((gke, "bfloat16"), (px.Slurm(), "bfloat16"), (px.Local(), "float32")):
        assert launcher.placed(entry).with_values({"LORA_RANK": 2}).tuned["FPROP_DTYPE"] == wanted


def test_a_launcher_says_when_the_store_is_out_of_its_sight(base):
    mounts = [str(base.parent), "/mnt/not-here"]
    tpu = px.Tpu(target="v5e-1", zone="us-east5-a", mount=mounts)
    with pytest.raises(InputError, match="let this machine read it too"):
        found(base, "/mnt/not-here/store").launch(tpu, base.with_name("job"), dry_run=True)


@pytest.mark.families
def test_a_resume_keeps_them(base, store, tmp_path):
    words = "run", base, "--data", store, "--job-dir", tmp_path, f"--set=ICI_MESH_SHAPE={MESH}"
    for steps in (2, 3):
        status, said = invoke(*words, "--steps", steps)
        assert status == 0 and "LR_LINEAR_DECAY_END=2," in " ".join(said.split()), said
    run = px.open_run(tmp_path)
    assert run.step == 3
    assert run.evaluate().eval_tokens == read_manifest(store).chats.validation.trained_tokens

    # So does a branch that leaves the data to its parent, and each trial of a sweep of branches.
    branch = px.find(base, INITIAL_WEIGHTS=None, BRANCH_FROM=tmp_path, NUM_TRAIN_STEPS=9)
    trial = continuing(branch.entry, None).with_values({"LEARNING_RATE": 1e-5})
    assert trial.tuned["LR_LINEAR_DECAY_END"] == 2 and trial.tuned["ATTENTION"] == "flash"


@pytest.mark.families
def test_each_trial_of_a_sweep_gets_its_own_and_is_reported(base, tmp_path):
    small = prepared(base, chats(6), chats(6, seed=1))
    for _ in range(2):  # the second time, it finds the same trials done
        swept = px.find(base, ICI_MESH_SHAPE=MESH).sweep(
            tmp_path / "sweep", over={"LORA_RANK": [None, 2]}, data=small
        )
    runs = [px.open_run(each.job_dir) for each in swept.runs]
    rates = {run.attributes["LORA_RANK"]: run.attributes["LEARNING_RATE"] for run in runs}
    assert rates == {None: 1e-4, 2: 1e-3} and all(run.state == "finished" for run in runs)
    px.report(*(run.job_dir for run in runs), out=tmp_path / "report.html")
    assert "LORA_RANK" in (tmp_path / "report.html").read_text()


@pytest.mark.families
def test_a_miniature_that_learns_a_few_chats_by_heart_passes(base):
    result = px.find(base).smoke(data=prepared(base, chats(6), chats(6, seed=1)))
    assert result.passed, result.error
