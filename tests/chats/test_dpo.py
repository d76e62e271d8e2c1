"""What a run on pairs computes, what it keeps of its reference, and what is refused."""

import concurrent.futures
import json
import math
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
from chat_cases import chats
from chatting import prepared
from helpers import invoke, invoke_json, losses, metrics, python, train
from pair_cases import BETA, TRL_REFERENCE, pairs, write_models

import paxml_exps as px
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.formats.checkpoint_files import CheckpointFiles
from paxml_exps.lookup.entries import Catalog
from paxml_exps.reporting.reading import read_runs
from paxml_exps.sweeps.ranking import Ranking

LN_2 = pytest.approx(math.log(2), abs=1e-4)
SETS = {"MAX_SEQ_LEN": 512, "ICI_MESH_SHAPE": [1, 4, 1], "PERCORE_BATCH_SIZE": 1}
SETS |= {"LR_LINEAR_WARMUP": 1, "LR_LINEAR_DECAY_END": 20, "LEARNING_RATE": 0.003}
SETS |= {"SUMMARY_INTERVAL_STEPS": 1, "FPROP_DTYPE": "float32", "DPO_BETA": BETA}
SETS |= {"NUM_TRAIN_STEPS": 6, "EVAL_INTERVAL_STEPS": 3, "EVAL_AT_START": True}
SETS |= {"CHECKPOINT_EVERY_N_STEPS": 3, "CHECKPOINT_MAX_TO_KEEP": 1}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    root = tmp_path_factory.mktemp("dpo")
    for model in write_models(root):
        assert invoke("hf", "import", model, "--out", root / f"imported-{model.name}")[0] == 0
    return root / "imported-reference"


@pytest.fixture(scope="module")
def store(base):
    return prepared(base, pairs(12), pairs(12))


def sets(data, **more):
    values = {**SETS, "DATA": data if isinstance(data, list) else str(data), **more}
    return [f"{name}={value}" for name, value in values.items()]


def flags(data, **more):
    return [f"--set={each}" for each in sets(data, **more)]


def run(base, data, job, **more):
    return train(Catalog().find(str(base), sets(data, **more)).load(), job)


def validations(job):
    return metrics(job, "eval_dpo_loss")


def scores_in(job):
    return {file.name: file.read_bytes() for file in (job / "reference_scores").iterdir()}


@pytest.fixture(scope="module")
def whole(base, store):
    return run(base, store, base.with_name("whole"))


def test_mistakes_with_pairs_are_found_before_a_run(base, store):
    def checked(data, **more):
        status, said = invoke("check", base, *flags(data, **more))
        return status, " ".join(said.split())

    of_chats = prepared(base, chats(3), chats(3))
    status, said = checked(store)
    assert not status and "DPO" not in said
    assert "DPO_BETA (0.2) has no effect: DATA is no store of pairs" in checked(of_chats)[1]
    for data, more, words in (
        ([str(store), str(of_chats)], {}, f"which train by DPO, and {of_chats} does not"),
        (store, {"TARGET_LOG_PPLX": 0.5}, "gives no log-perplexity"),
        (store, {"Z_LOSS": 0.1, "GRADIENT_ACCUMULATION_STEPS": 2}, "by their pairs"),
    ):
        status, said = checked(data, **more)
        assert status and words in said


def test_the_default_attention_gives_way_to_dropout(base, store):
    assert not px.find(base, DATA=store, DROPOUT_PROB=0.1).check().errors


def test_megatron_would_lose_the_loss_and_is_refused(base, store):
    with pytest.raises(InputError, match="holds chats or pairs"):
        px.find(base, DATA=store).export_megatron()


def test_a_pair_with_equal_sides_is_refused(base):
    rows = [*pairs(2), {"prompt": "Hi", "chosen": "Ho", "rejected": "Ho"}]
    with pytest.raises(InputError, match=r"line 3.*are the same"):
        prepared(base, rows)
    assert px.inspect_data(prepared(base, rows, skip_refused=True)).train.documents == 2


def test_random_first_weights_are_refused(base, store, tmp_path):
    given = *flags(store, INITIAL_WEIGHTS=None), "--job-dir", tmp_path / "job"
    for command in (("run",), ("launch", "local", "--dry-run")):
        status, said = invoke(*command, base, *given)
        assert status == 2 and "would be random" in " ".join(said.split())


@pytest.mark.families
def test_after_a_rollback_other_pairs_have_their_reference_too(base, store, tmp_path):
    with pytest.raises(ExpsError, match="went back 1 time"):
        run(base, store, tmp_path, LEARNING_RATE=1e30, MAX_ROLLBACKS=1)
    assert losses(tmp_path)[0] == LN_2
    assert [row["step"] for row in validations(tmp_path)].count(0) == 1


@pytest.mark.families
def test_it_starts_at_ln_2_and_raises_margin_and_accuracy(whole):
    rows, (first, *_, last) = metrics(whole, "dpo_loss"), validations(whole)
    assert rows[0]["loss"] == rows[0]["dpo_loss"] == LN_2 and first["eval_dpo_loss"] == LN_2
    assert rows[-1]["dpo_margin"] > 0.5 and rows[-1]["dpo_accuracy"] > 0.9
    assert last["eval_dpo_margin"] > 0.5 and last["eval_dpo_accuracy"] > 0.9
    assert last["eval_pairs"] == 12 and not metrics(whole, "eval_log_pplx")


@pytest.mark.families
def test_the_figures_are_trls_on_weights_that_differ_from_the_reference(base, whole, tmp_path):
    """A checkpoint of the other model, made to name the run's reference, stands for a later one."""
    job = Path(shutil.copytree(whole, tmp_path / "job"))
    (other,) = CheckpointFiles(base.with_name("imported-policy")).steps().values()
    checkpoint = Path(CheckpointFiles(job).steps()[6])
    reference = json.loads((checkpoint / "note.json").read_text())["reference"]
    shutil.rmtree(checkpoint)
    note = shutil.copytree(other, checkpoint) / "note.json"
    note.write_text(json.dumps(json.loads(note.read_text()) | {"reference": reference}))
    found, theirs = invoke_json("eval", job), json.loads(TRL_REFERENCE.read_text())
    assert abs(theirs["loss"] - math.log(2)) > 0.05
    assert {name: found[f"eval_dpo_{name}"] for name in theirs} == pytest.approx(theirs, abs=1e-4)


@pytest.mark.families
def test_passes_devices_and_kernels_weigh_each_pair_alike(base, store, whole, tmp_path):
    layout = {"ICI_MESH_SHAPE": [1, 1, 4], "PERCORE_BATCH_SIZE": 0.25, "EVAL_INTERVAL_STEPS": 0}
    layout |= {"GRADIENT_ACCUMULATION_STEPS": 4, "LOSS_CHUNK_TOKENS": 96, "ATTENTION": "flash"}
    job = run(base, store, tmp_path, **layout, EVAL_AT_START=False)
    for key in ("loss", "dpo_margin", "grad_norm"):
        found, wanted = ([row[key] for row in metrics(each, key)] for each in (job, whole))
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.families
def test_a_resume_is_exact_even_if_the_scores_are_damaged(base, store, whole, tmp_path):
    job = run(base, store, tmp_path, NUM_TRAIN_STEPS=3)
    before = scores_in(job)
    for name, content in before.items():
        (job / "reference_scores" / name).write_bytes(content[:-4] + bytes(4))
    run(base, store, job)
    assert (losses(job), validations(job)) == (losses(whole), validations(whole))
    assert scores_in(job) == before and [*CheckpointFiles(job).steps()] == [0, 6]


@pytest.mark.families
def test_scores_never_outlive_their_data_or_weights(base, store, whole, tmp_path):
    """trl 3985. The same path holds the same answers in turn, with their sides exchanged."""
    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in pairs(12)]
    margin = validations(whole)[-1]["eval_dpo_margin"]
    shutil.move(store, aside := tmp_path / "aside")
    try:
        shutil.move(prepared(base, swapped, swapped), store)
        assert px.open_run(whole).evaluate_pairs().eval_dpo_margin == pytest.approx(-margin, 1e-4)
    finally:
        shutil.rmtree(store)
        shutil.move(aside, store)
    shutil.copytree(whole / "reference_scores", tmp_path / "next" / "reference_scores")
    job = run(base, store, tmp_path / "next", INITIAL_WEIGHTS=whole, NUM_TRAIN_STEPS=1)
    assert losses(job) == [LN_2]
    runs = read_runs([str(whole), str(job)])
    assert "reference of DPO" in Ranking.of([each.outcome for each in runs]).why_apart


@pytest.mark.families
def test_a_branch_keeps_its_parents_reference(base, store, whole, tmp_path):
    more = {"INITIAL_WEIGHTS": None, "BRANCH_FROM": whole, "NUM_TRAIN_STEPS": 7}
    job = run(base, store, tmp_path, **more)
    assert scores_in(job) == scores_in(whole) and losses(job)[0] < 0.6
    other = prepared(base, pairs(3), pairs(3))
    assert px.open_run(job).evaluate_pairs(data=other).eval_dpo_margin > 0.1


@pytest.mark.families
def test_adapters_that_are_trained_already_belong_to_the_reference(base, store, tmp_path):
    more = {"LORA_RANK": 2, "LEARNING_RATE": 0.02, "NUM_TRAIN_STEPS": 3, "FPROP_DTYPE": "bfloat16"}
    more |= {"EVAL_INTERVAL_STEPS": 0, "EVAL_AT_START": False}
    first = run(base, store, tmp_path / "first", **more)
    second = run(base, store, tmp_path / "second", **more, INITIAL_WEIGHTS=first)
    for job in (first, second):
        assert losses(job)[0] == pytest.approx(math.log(2), abs=0.01) and losses(job)[2] < 0.6


@pytest.mark.families
def test_nothing_shows_its_loss_as_a_language_models(base, store, whole, tmp_path):
    last, status = validations(whole)[-1], invoke_json("status", whole)
    assert not status["eval_log_pplx"]
    assert status["eval_dpo"][store.name]["margin"] == last["eval_dpo_margin"]
    assert f"DPO loss {last['eval_dpo_loss']:.4f}" in invoke("status", whole)[1]
    page = Path(px.report(whole, out=tmp_path)).read_text()
    assert f"{last['eval_dpo_loss']:.4f} (DPO)" in page and "Validation margin" in page
    status, said = invoke("eval", base, *flags(store))
    assert status == 2 and "reference of a DPO run" in " ".join(said.split())


@pytest.mark.families
def test_it_is_exported_as_any_run_is(whole, tmp_path):
    (run := px.open_run(whole)).export_hf(tmp_path / "model")
    px.import_hf(tmp_path / "model", tmp_path / "again")
    again = px.open_run(tmp_path / "again").weights()
    for name, weight in run.weights().items():
        np.testing.assert_allclose(again[name], weight, atol=1e-6)


@pytest.mark.slow
def test_experts_add_their_balance_and_dropout_spares_the_reference(base, store, tmp_path):
    more = {"INITIAL_WEIGHTS": None, "NUM_EXPERTS": 4, "EXPERTS_PER_TOKEN": 2, "DROPOUT_PROB": 0.1}
    more |= {"GRADIENT_ACCUMULATION_STEPS": 2, "NUM_TRAIN_STEPS": 3}
    entry = Catalog().find(str(base), sets(store, **more))
    job = train(entry.load(requires_base=lambda _: False), tmp_path)
    first, last = validations(job)
    assert first["eval_dpo_loss"] == LN_2 and last["eval_dpo_margin"] > 0
    assert all(row["loss"] > row["dpo_loss"] for row in metrics(job, "balance_loss"))


@pytest.mark.slow
def test_one_host_resumes_what_two_began_under_plain_paxml_main(base, store, whole, tmp_path):
    (tmp_path / "own.py").write_text(
        "from paxml import experiment_registry\n"
        "from paxml_exps.lookup.entries import Catalog\n"
        f"found = Catalog().find({str(base)!r}, {sets(store, NUM_TRAIN_STEPS=3)!r}).load()\n"
        "@experiment_registry.register\n"
        "class Own(type(found)): pass\n"
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    main = "-m", "paxml.main", "--exp=own.Own", "--job_log_dir=job"
    two = "--multiprocess_gpu", f"--server_addr={address}", "--num_hosts=2", "--host_idx"
    options = {"cwd": tmp_path, "devices": 2, "JAX_COORDINATOR_BIND_ADDRESS": address}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for host in pool.map(lambda index: python(*main, *two, index, **options), range(2)):
            assert host.returncode == 0, host.stderr[-3000:]
    job = run(base, store, tmp_path / "job")
    np.testing.assert_allclose(losses(job), losses(whole), atol=1e-4)


@pytest.mark.slow
def test_smoke_trains_on_pairs_from_random_weights(base, store):
    found = invoke_json("smoke", base, "--data", store, "--set=MAX_SEQ_LEN=512")
    assert found["passed"] and found["first_loss"] == pytest.approx(math.log(2), abs=0.01)
