"""Runs with adapters: their checkpoints, their base, and the end token that they must learn."""

import json
import re
import shutil
import tarfile

import numpy as np
import pytest
from chat_cases import PIECES, SPECIAL, assistant, user, write_model
from chatting import prepared
from helpers import ON_FOUR, ONE_LAYER, ROOT, command, invoke, losses, make, train, validations
from jobs import Jobs, history, wait_for
from safetensors.numpy import load_file, save_file

import paxml_exps as px
from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.formats import bases, job_folder
from paxml_exps.formats.checkpoint_files import find_checkpoint, note_in
from paxml_exps.inspection.measure import measure_built
from paxml_exps.params import lm_cloud, smol
from paxml_exps.training.checkpoints.arrays import ArrayReader, UnreadableError
from paxml_exps.training.checkpoints.layouts import CheckpointLayout
from paxml_exps.training.checkpoints.restoring import StoredCheckpoint

pytestmark = pytest.mark.families

SETS = {"MAX_SEQ_LEN": 64, "ICI_MESH_SHAPE": [1, 4, 1], "PERCORE_BATCH_SIZE": 1, "LORA_RANK": 4}
SETS |= {"LR_LINEAR_WARMUP": 1, "SUMMARY_INTERVAL_STEPS": 1, "FPROP_DTYPE": "float32"}
SETS |= {"LEARNING_RATE": 0.05, "EVAL_AT_START": True}
ROWS = [{"messages": [user(word), assistant("ok")]} for word in "abcdefgh"]
END, UNSEEN = (PIECES - len(SPECIAL) + SPECIAL.index(each) for each in ("<|im_end|>", "<|call|>"))


def contents(folder):
    return {
        path: path.read_bytes() for path in (folder / "checkpoints").rglob("*") if path.is_file()
    }


@pytest.fixture
def stored(tmp_path):
    """A base and a run on it, as they were written in another place."""
    with tarfile.open(ROOT / "tests/training/fixtures/lora-v3.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_a_stored_run_holds_only_adapters_and_resumes_where_its_base_has_moved(stored):
    expected, job = json.loads((stored / "expected.json").read_text()), stored / "job"
    state = storage.at(checkpoint := find_checkpoint(str(job))[1]) / "state"
    reader, listed = ArrayReader(state, CheckpointLayout.OCDBT), note_in(checkpoint).arrays
    for name in (name for name in listed if ".lm." in name and "_lora_" not in name):
        assert name.startswith("mdl_vars")  # so it has no optimizer state
        with pytest.raises(UnreadableError, match="it has no array"):
            reader.open(name)
    assert bases.find(checkpoint).parent.parent.name == "base"  # which was moved along with it

    moved = (stored / "base").rename(stored / "moved")
    settings = expected["settings"] | {"INITIAL_WEIGHTS": str(moved)}
    train(make(lm_cloud.LmCloudSpmdTest, **settings), job)
    assert losses(job) == pytest.approx(expected["losses"], rel=1e-5)
    newest = find_checkpoint(str(job))[1]
    assert note_in(newest).base.path == str(find_checkpoint(str(moved))[1])
    pins = [json.loads(pin.read_text()) for pin in (moved / "pins").iterdir()]
    assert {"until": None, "holder": str(job)} in pins


def test_a_base_that_is_gone_or_another_is_refused_with_what_to_do(stored):
    job, said = stored / "job", f"write its new path into {stored}/job/base.txt"
    checkpoint = find_checkpoint(str(job))[1]
    (stored / "base").rename(stored / "moved")
    settings = json.loads((stored / "expected.json").read_text())["settings"]
    sets = [
        f"--set={name}={value}" for name, value in settings.items() if name != "INITIAL_WEIGHTS"
    ]
    launch = "launch", "local", "LmCloudSpmdTest", *sets, "--dry-run", "--job-dir"
    for arguments in (("eval", job), (*launch, job), (*launch, stored / "b", "--from", job)):
        status, output = invoke(*arguments)
        assert status == 2 and "it is no longer there" in output and said in output, output

    note = next(shutil.copytree(stored / "moved", stored / "base").glob("checkpoints/*1/note.json"))
    note.write_text(json.dumps(json.loads(note.read_text()) | {"weights": "0" * 16}))
    with pytest.raises(InputError, match="holds other weights"):
        StoredCheckpoint(checkpoint)
    for text in (f" {stored}/moved\r\n", "../moved/checkpoints/checkpoint_00000001"):
        (job / "base.txt").write_text(text)
        assert bases.find(checkpoint).parent.parent.name == "moved"
    for content in (b"", b"\xff\x00", b"http://example", b"../job"):
        (job / "base.txt").write_bytes(content)
        with pytest.raises(InputError, match="needs the weights that they were trained on"):
            bases.find(checkpoint)


def test_a_base_is_found_where_fresh_has_moved_it(stored):
    (stored / "base.old-1").mkdir()
    aside = job_folder.move_aside(stored / "base")
    assert bases.find(find_checkpoint(str(stored / "job"))[1]).parent.parent == aside


@pytest.mark.parametrize("rank", [None, 7])
def test_first_weights_whose_adapters_would_be_lost_are_refused_by_check(stored, rank):
    settings = json.loads((stored / "expected.json").read_text())["settings"]
    settings |= {"INITIAL_WEIGHTS": str(stored / "job"), "LORA_RANK": rank}
    (found,) = px.find("LmCloudSpmdTest", **settings).check().errors
    assert "set LORA_RANK=" in found.message and "first merge them" in found.message


def test_a_damaged_base_is_named_and_costs_the_run_no_checkpoint(stored):
    for file in stored.glob("base/checkpoints/*1/state/**/d/*"):
        file.write_bytes(file.read_bytes()[:40])
    before = contents(stored / "job")
    settings = json.loads((stored / "expected.json").read_text())["settings"]
    with pytest.raises(InputError, match=r"The base \S+checkpoint_00000001 is damaged"):
        train(
            make(lm_cloud.LmCloudSpmdTest, **settings | {"INITIAL_WEIGHTS": None}), stored / "job"
        )
    assert contents(stored / "job") == before


def test_adapters_on_random_weights_are_refused(corpus, tmp_path):
    settings = ONE_LAYER | ON_FOUR | corpus.on_store() | {"LORA_RANK": 2}
    with pytest.raises(InputError, match="here they would be random"):
        train(make(smol.SmolTiny, **settings), tmp_path / "job")
    flags = "--set=LORA_RANK=2", "--data", "demo", "--dry-run", "--job-dir", tmp_path / "job"
    status, said = invoke("launch", "local", "SmolTiny", *flags)
    assert status == 2 and "here they would be random" in said


def test_weights_that_task_freezes_have_no_gradients_or_state_in_a_plan():
    class Tuned(smol.SmolTiny):
        def task(self):
            task_p = super().task()
            task_p.train.learner.bprop_variable_inclusion = ".*/self_attention/.*"
            return task_p

    tuned, stated = px.find(Tuned), px.find("SmolTiny", TRAINED_WEIGHTS="self_attention")
    assert tuned.trainable_params == stated.trainable_params < tuned.params
    whole, real, by_formula = (
        each.plan("v6e-1").hbm_parts for each in (px.find("SmolTiny"), tuned, stated)
    )
    assert real == by_formula and real["optimizer"] < whole["optimizer"] / 2
    assert real["weights"] == whole["weights"]
    with pytest.raises(InputError, match="Name those that train in TRAINED_WEIGHTS"):
        measure_built(make(Tuned, LORA_RANK=2))


def imported(root, *, has_seen_the_end):
    file = write_model(root / "model") / "model.safetensors"
    tensors = load_file(file)
    if not has_seen_the_end:
        tensors["lm_head.weight"][END] = 1.001 * tensors["lm_head.weight"][UNSEEN]
    save_file(tensors, file, {"format": "pt"})
    px.import_hf(root / "model", root / "base")
    return root / "base", prepared(root / "base", ROWS, ROWS)


def test_a_base_that_could_never_stop_is_refused_with_a_fix_that_works(tmp_path):
    """Qwen3 1064."""
    base, store = imported(tmp_path, has_seen_the_end=False)
    flags = [f"--set={name}={value}" for name, value in SETS.items()] + ["--data", store]
    for command_ in (("check",), ("run", "--job-dir", tmp_path / "job")):
        status, said = invoke(*command_, base, *flags)
        assert status and "trained on the end token <|im_end|>" in " ".join(said.split())
    (fix,) = re.findall(r'--set "(.*?)"', said)
    assert fix == "TRAINED_WEIGHTS=['softmax', 'embedding_lookup']"
    assert (
        invoke("run", base, *flags, "--set", fix, "--steps=40", "--job-dir", tmp_path / "job")[0]
        == 0
    )
    assert validations(tmp_path / "job")[-1]["eval_log_pplx"] < 0.05  # a twin would leave ln 2 / 3


def test_an_import_is_tuned_read_and_branched_from(tmp_path):
    base, store = imported(tmp_path, has_seen_the_end=True)
    before, given = contents(base), SETS | {"DATA": str(store), "SCHEDULE_FREE": True}
    run = px.find(str(base), **given).run(tmp_path / "job", steps=6)
    first, *_, last = (row["eval_log_pplx"] for row in validations(tmp_path / "job"))
    plain = px.open_run(base, **SETS | {"LORA_RANK": None}).evaluate(data=store)
    assert plain.eval_log_pplx == pytest.approx(first, rel=1e-6) and last < 0.9 * first
    assert run.evaluate().eval_log_pplx == pytest.approx(last, rel=1e-6)
    assert run.generate("a", max_tokens=3, temperature=0).step == 6

    layout = {"CHECKPOINT_OCDBT": False, "INITIAL_WEIGHTS": str(tmp_path / "job")}
    again = px.find(str(base), **given | layout).run(tmp_path / "again", steps=1)
    assert validations(tmp_path / "again")[0]["eval_log_pplx"] == pytest.approx(last, rel=1e-6)
    branch = px.find(str(base), **given | {"INITIAL_WEIGHTS": None})
    branch.run(tmp_path / "branch", steps=7, branch_from=tmp_path / "job")
    shutil.rmtree(tmp_path / "job")
    assert bases.find(find_checkpoint(str(tmp_path / "branch"))[1]).parent.parent == base
    tuned = again.weights()
    for name, weight in px.open_run(base).weights().items():
        np.testing.assert_array_equal(tuned[name], weight)
    assert contents(base) == before


@pytest.mark.slow
def test_smoke_takes_adapters_without_first_weights(tmp_path):
    result = command("smoke", "SmolTiny", "--set", "LORA_RANK=16", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "would be random" not in result.stdout + result.stderr


@pytest.mark.faults
def test_a_killed_run_resumes_bit_for_bit_and_its_base_is_unchanged(tmp_path, corpus):
    with Jobs(tmp_path, **corpus.on_store()) as jobs:
        jobs.start("base", "--steps=4").ends_with(0)
        base = tmp_path / "base/checkpoints/checkpoint_00000004"
        before = {
            path: held for path, held in contents(tmp_path / "base").items() if base in path.parents
        }
        tuned = "--set=LORA_RANK=2", "--set=LORA_ALPHA=8"
        jobs.start("whole", *tuned, f"--set=INITIAL_WEIGHTS={base}").ends_with(0)
        host = jobs.start("job", *tuned, f"--set=INITIAL_WEIGHTS={base}", HOLD_AT=11)
        with jobs.held(host):
            wait_for((tmp_path / "job/checkpoints/checkpoint_00000008").exists, [host])
            host.kill()
        jobs.start("base", "--set=CHECKPOINT_MAX_TO_KEEP=1").ends_with(0)  # which prunes
        assert "Resuming from the checkpoint of step 8" in jobs.start("job", *tuned).ends_with(0)
    assert history(tmp_path / "job") == history(tmp_path / "whole")
    notes = [note_in(find_checkpoint(str(tmp_path / name))[1]) for name in ("job", "whole")]
    assert notes[0].base.weights == note_in(base).weights and notes[0].arrays == notes[1].arrays
    assert contents(tmp_path / "base").items() >= before.items()
    assert px.open_run(tmp_path / "base").checkpoints == [0, 4, 16]  # Pax keeps the first
