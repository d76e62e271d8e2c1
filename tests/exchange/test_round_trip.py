"""Import and export without PyTorch. test_with_transformers.py holds both to transformers."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from bucket import contents
from corpora import write_hellaswag
from exchanging import (
    GPT2,
    LLAMA,
    config_of,
    exported,
    imported,
    logits,
    random_tensors,
    write_model,
)
from helpers import (
    ONE_LAYER,
    command,
    invoke,
    invoke_json,
    make,
    metrics,
    run_record,
    train,
    validations,
)
from safetensors.numpy import load_file

from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.formats.record import RunRecord
from paxml_exps.lookup.entries import Catalog
from paxml_exps.params import c4, smol
from paxml_exps.training.tracking import export_facts

IDS = np.random.default_rng(1).integers(0, 200, (2, 16))


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """Saved as GPT-2 itself is: with no prefix, and with its causal masks."""
    root, masks = tmp_path_factory.mktemp("gpt2"), {"h.0.attn.bias": np.ones((1, 1, 24, 24), bool)}
    model = write_model(root / "model", GPT2, random_tensors(GPT2) | masks)
    return imported(model, root / "first place").rename(root / "job")


def test_a_gpt2_comes_back_as_it_went_in(gpt2, tmp_path):
    before = sorted(gpt2.rglob("*"))
    found = load_file(exported(gpt2, tmp_path) / "model.safetensors")
    expected = {f"transformer.{name}": tensor for name, tensor in random_tensors(GPT2).items()}
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name], tensor, rtol=0, atol=3e-7 * ("ln_" in name))
    assert (GPT2 | {"eos_token_id": 256}).items() <= config_of(tmp_path).items()
    assert (tmp_path / "tokenizer.json").read_text() == (gpt2 / "tokenizer.json").read_text()
    assert sorted(gpt2.rglob("*")) == before
    assert (config_of(tmp_path)["dtype"], config_of(tmp_path)["n_ctx"]) == ("float32", 24)
    assert not run_record(gpt2)["attributes"]["RESET_AT_DOCUMENTS"]


def test_an_import_with_an_activation_of_this_package_is_not_taken_for_other_code(tmp_path):
    config = GPT2 | {"activation_function": "gelu"}
    job = imported(write_model(tmp_path / "model", config, random_tensors(config)), tmp_path / "j")
    assert config_of(exported(job, tmp_path / "out"))["activation_function"] == "gelu"


def test_a_llama_in_bfloat16_shards_comes_back_as_it_went_in(tmp_path):
    tensors = random_tensors(LLAMA, ml_dtypes.bfloat16)
    model = write_model(tmp_path / "model", LLAMA, tensors, shards=3)
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ text }}"}))
    out = exported(imported(model, tmp_path / "job", is_scanned=False), tmp_path / "out")
    found = load_file(out / "model.safetensors")
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(found[name], tensor, strict=True)
    assert config_of(out)["dtype"] == config_of(out)["torch_dtype"] == "bfloat16"
    assert run_record(tmp_path / "job")["attributes"]["RESET_AT_DOCUMENTS"]
    expected = {**LLAMA, "rope_theta": 500.0, "tie_word_embeddings": False}
    del expected["rope_parameters"]
    assert expected.items() <= config_of(out).items()
    assert "{{ text }}" in (out / "tokenizer_config.json").read_text()


def test_import_and_export_write_to_a_bucket(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("PAXML_EXPS_PATIENCE_SECONDS", "0")
    bucket.set(seconds_between_writes=0)
    ids = {"bos_token_id": 5, "eos_token_id": [256, 7]}
    model = write_model(tmp_path / "model", GPT2 | ids, random_tensors(GPT2))
    bucket.fail(503, "POST.*job/tokenizer.json")
    with pytest.raises(storage.UnavailableError):
        imported(model, bucket / "job")
    assert "run.json" not in contents(bucket / "job")
    bucket.heal()
    job = imported(model, bucket / "job")
    assert "no empty folder" in invoke("hf", "import", model, "--out", job)[1]
    assert Catalog().find(job).spec.attributes["TOKENIZER"] == f"{job}/tokenizer.json"
    local = exported(bucket.download("job", tmp_path / "job"), tmp_path / "out")
    assert contents(exported(job, bucket / "out")) == contents(local)
    assert ids.items() <= config_of(local).items()


@pytest.mark.families
def test_a_run_from_an_import_on_a_stores_tokenizer_exports_its_special_ids(corpus, tmp_path):
    ids = {"bos_token_id": 5, "eos_token_id": [256, 7]}
    model = write_model(tmp_path / "model", GPT2 | ids, random_tensors(GPT2))
    base, store = imported(model, tmp_path / "base"), tmp_path / "store"
    chosen = "--tokenizer", base / "tokenizer.json", "--eos"
    assert invoke("data", "prepare", corpus.json, "--out", store, *chosen)[0] == 0
    sets = [f"DATA={store}", "TOKENIZER=None", "NUM_TRAIN_STEPS=1", "EVAL_INTERVAL_STEPS=0"]
    entry = Catalog().find(str(base), [*sets, "ICI_MESH_SHAPE=[1, 4, 1]", "PERCORE_BATCH_SIZE=1"])
    out = exported(train(entry.load(), tmp_path / "tuned"), tmp_path / "out", entry.load())
    assert ids.items() <= config_of(out).items()


def test_an_imports_tokenizer_takes_raw_data(gpt2, corpus):
    for data in (corpus.json, "demo"):
        assert invoke_json("check", gpt2, "--data", data)["findings"] == []


@pytest.mark.families
def test_a_chain_of_fine_tunes_keeps_its_context_and_its_stores_eos(corpus, tmp_path, caplog):
    model = write_model(tmp_path / "model", LLAMA, random_tensors(LLAMA))
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    base, store = imported(model, tmp_path / "base"), tmp_path / "store"
    eos = "--tokenizer", base / "tokenizer.json", "--eos", "--eos-token", "!"
    assert invoke("data", "prepare", corpus.json, "--out", store, *eos)[0] == 0
    sets = [f"DATA={store}", "MAX_SEQ_LEN=8", "NUM_TRAIN_STEPS=1", "EVAL_INTERVAL_STEPS=0"]
    sets += ["ICI_MESH_SHAPE=[1, 4, 1]", "PERCORE_BATCH_SIZE=1"]
    entry = Catalog().find(str(base), sets)
    tuned = train(entry.load(), tmp_path / "tuned")
    base = base.rename(tmp_path / "moved")
    entry = entry.with_assignments([f"TOKENIZER={base}/tokenizer.json"])

    def recorded(job, *sets):
        admission = entry.with_assignments(sets).load().claim(job)
        admission.release()
        return admission.facts["initial_positions"], admission.facts["eos_id"]

    assert recorded(tuned) == recorded(tmp_path / "next", f"INITIAL_WEIGHTS={tuned}") == (4096, 0)

    def export(name):
        experiment = entry.with_assignments(["DATA=demo"]).load()
        return config_of(exported(tuned, tmp_path / name, experiment))

    shutil.rmtree(store)
    config = export("out")
    assert (config["max_position_embeddings"], config["eos_token_id"]) == (4096, 0)
    assert "max_position_embeddings" not in caplog.text

    older = {key: value for key, value in run_record(tuned).items() if key != "initial_positions"}
    (tuned / "run.json").write_text(json.dumps(older))
    assert export("unknown")["max_position_embeddings"] == 8
    assert "max_position_embeddings is its MAX_SEQ_LEN, 8" in caplog.text
    relative = {"INITIAL_WEIGHTS": "moved"}
    record = RunRecord.of(older | {"working_directory": str(tmp_path)})
    assert export_facts.initial_positions(record, relative) == 4096


def test_an_imported_folder_stands_for_a_name_and_is_never_trained_in(gpt2, corpus, tmp_path):
    shown = invoke_json("show", gpt2, "--set", "MAX_SEQ_LEN=8")
    assert shown["params"] == sum(tensor.size for tensor in random_tensors(GPT2).values())
    assert (shown["seq_len"], shown["attributes"]["INITIAL_WEIGHTS"]) == (8, str(gpt2))
    assert shown["attributes"]["TOKENIZER"] == str(gpt2 / "tokenizer.json")
    assert invoke_json("check", gpt2)["findings"] == []
    store, tokenizer = tmp_path / "store", gpt2 / "tokenizer.json"
    assert invoke("data", "prepare", corpus.json, "--out", store, "--tokenizer", tokenizer)[0] == 0
    status, script = invoke(
        "launch", "slurm", gpt2, f"--data={store}", "--job-dir=/runs/a", "--dry-run"
    )
    assert (status, "INITIAL_WEIGHTS=" in script, "MODEL_DIMS=12" in script) == (0, True, True)
    with pytest.raises(InputError, match="holds imported weights"):
        make(c4.C4SpmdGpt3Tiny, **corpus.settings()).claim(gpt2)


@pytest.mark.families
def test_schedule_free_smol_is_exported_at_its_averaged_weights(corpus, tmp_path):
    settings = {
        **ONE_LAYER,
        **corpus.on_store(),
        "NUM_KV_HEADS": 1,
        "VOCAB_SIZE": 201,  # which the mesh pads
        "ICI_MESH_SHAPE": [1, 2, 2],
        "PERCORE_BATCH_SIZE": 1,
        "OPTIMIZER": "adamw",
        "SCHEDULE_FREE": True,
        "LEARNING_RATE": 0.05,
        "LR_LINEAR_WARMUP": 1,
        "NUM_TRAIN_STEPS": 4,
        "EVAL_INTERVAL_STEPS": 0,
    }
    job = train(make(smol.SmolTiny, **settings), tmp_path / "job")
    out = exported(job, tmp_path / "out")
    assert config_of(out)["model_type"] == "vaultgemma"
    found = logits(imported(out, tmp_path / "again"), IDS)
    np.testing.assert_allclose(found, logits(job, IDS), atol=1e-5)

    class AtTrainingWeights(smol.SmolTiny):
        def task(self):
            task_p = super().task()
            task_p.train.eval_use_ema_states = False
            return task_p

    assert np.abs(found - logits(job, IDS, make(AtTrainingWeights, **settings))).max() > 1e-2


@pytest.mark.slow
def test_the_commands_import_score_train_on_and_export(corpus, tmp_path):
    def run(*arguments):
        result = command(*arguments, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    small = {name: tensor / 4 for name, tensor in random_tensors(LLAMA).items()}
    write_model(tmp_path / "model", LLAMA, small)
    write_hellaswag(tmp_path / "items.jsonl", 9)
    assert "paxml-exps run base --data STORE" in run("hf", "import", "model", "--out", "base")
    run("data", "prepare", corpus.json, "--out", "store", "--tokenizer", "base/tokenizer.json")
    sets = ["MAX_SEQ_LEN=128", "SCHEDULE_FREE=True", "LEARNING_RATE=0.01"]
    sets += ["HELLASWAG_INTERVAL_STEPS=5", "HELLASWAG_FILE=items.jsonl"]
    sets = [word for each in sets for word in ("--set", each)]
    run("run", "base", "--data", "store", "--job-dir", "tuned", "--steps", 10, *sets)
    assert run_record(tmp_path / "tuned")["state"] == "finished"

    first, last = validations(tmp_path / "tuned")
    assert last["eval_log_pplx"] < first["eval_log_pplx"]
    assert run("hf", "export", "tuned", "--out", "out", "--json")["step"] == 10
    assert config_of(tmp_path / "out")["max_position_embeddings"] == 4096
    run("hf", "import", "out", "--out", "again")
    for folder, row in (("base", first), ("tuned", last), ("again", last)):
        score = run("eval", folder, "--data", "store", *sets[:2], "--json")
        assert score["eval_log_pplx"] == pytest.approx(row["eval_log_pplx"], abs=1e-5)
    score = run("eval", "again", "--hellaswag", "items.jsonl", "--json")
    row = metrics(tmp_path / "tuned", "hellaswag_acc")[-1]
    assert (score["items"], score["acc_norm"]) == (9, row["hellaswag_acc_norm"])
