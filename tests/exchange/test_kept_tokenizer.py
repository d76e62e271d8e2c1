"""A job folder is read, exported and branched without its store, its tokenizer or its import."""

import json
import shutil

import ml_dtypes
import pytest
from bucket import contents
from corpora import hugging_face_tokenizer, write_json_lines
from exchanging import LLAMA, config_of, imported, random_tensors, write_model
from helpers import ON_FOUR, ONE_LAYER, invoke, invoke_json, make, run_record, train, validations

import paxml_exps as px
from paxml_exps import storage
from paxml_exps.data.store import encoders, framing
from paxml_exps.errors import InputError
from paxml_exps.formats import job_folder, kept_tokenizer
from paxml_exps.formats.record import RunRecord
from paxml_exps.lookup.entries import Catalog
from paxml_exps.lookup.stored_run import find_run, with_parents_data
from paxml_exps.params import smol
from paxml_exps.training.evaluation import codec
from paxml_exps.training.tracking import export_facts

TEXT, EOS = "ab#cde", 2  # "#" ends a turn, as a chat model's EOS does, and the store adds none
MODEL = LLAMA | {"model_type": "mistral", "sliding_window": None, "eos_token_id": [EOS, 7]}
FILES = {
    "tokenizer_config.json": json.dumps({"eos_token": "#"}),
    "chat_template.jinja": "{{ messages }}",
}
SETS = ["MAX_SEQ_LEN=8", "ICI_MESH_SHAPE=[1, 4, 1]", "PERCORE_BATCH_SIZE=2", "LEARNING_RATE=0.03"]
SETS += ["NUM_TRAIN_STEPS=60", "LR_LINEAR_WARMUP=1", "EVAL_AT_START=False", "TOKENIZER=None"]
SETS += ["EVAL_INTERVAL_STEPS=60", "LOSS_CHUNK_TOKENS=None"]


def prepare(root, tokenizer, held_out=TEXT):
    data = write_json_lines(root / "data.jsonl", [TEXT] * 200)
    validation = write_json_lines(root / "held_out.jsonl", [held_out] * 20)
    options = "--tokenizer", tokenizer, "--validation", validation, "--overwrite"
    status, said = invoke("data", "prepare", data, "--out", root / "store", *options)
    assert status == 0, said
    return root / "store"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A fine-tune on a store, of which the model and the import are gone."""
    root = tmp_path_factory.mktemp("kept")
    tensors = {
        k: (t / 4).astype(ml_dtypes.bfloat16)
        for k, t in random_tensors(LLAMA).items()
        if not set(k) & {"1", "2"}
    }
    model = write_model(root / "model", MODEL | {"num_hidden_layers": 1}, tensors)
    for name, text in FILES.items():
        (model / name).write_text(text)
    base = imported(model, root / "base", is_scanned=False)
    store = prepare(root, base / "tokenizer.json")
    train(Catalog().find(str(base), [*SETS, f"DATA={store}"]).load(), root / "job")
    shutil.rmtree(model)
    base.rename(root / "moved")
    return root / "job"


@pytest.fixture
def job(tuned, tmp_path):
    """A copy of that run, with a copy of its store."""
    job, record = shutil.copytree(tuned, tmp_path / "job"), run_record(tuned)
    store = shutil.copytree(tuned.with_name("store"), tmp_path / "store")
    record["attributes"] |= {"DATA": str(store), "TOKENIZER": str(store / "tokenizer.json")}
    (job / "run.json").write_text(json.dumps(record))
    return job


def eos_ids(job, tokenizer=None):
    run = find_run(str(job), None, None, tokenizer, (), ())
    return codec.of(
        run.without_data.load(), job_folder.read_typed(job), run.tokenizer_digest
    ).eos_ids


@pytest.mark.families
def test_a_run_whose_store_has_another_tokenizer_now_writes_and_is_exported(job, corpus, tmp_path):
    prepare(tmp_path, corpus.tokenizer)
    found = invoke_json("generate", job, "--prompt", "ab", "--temperature", 0, "--max-tokens", 4)
    assert (found["ids"], found["ended_by"]) == ([EOS], "eos")
    done = px.open_run(job).export_hf(out := tmp_path / "out")
    assert config_of(out)["dtype"] == "bfloat16" and "--dtype float32" in "".join(done.notes)
    assert (config_of(out)["model_type"], config_of(out)["eos_token_id"]) == ("mistral", [EOS, 7])
    assert (out / "chat_template.jinja").read_text() == FILES["chat_template.jinja"]
    original = hugging_face_tokenizer(tmp_path / "original.json")
    assert (out / "tokenizer.json").read_bytes() == original.read_bytes()
    with pytest.raises(InputError, match=f"another tokenizer.*{job}/tokenizer/tokenizer.json"):
        px.open_run(job).evaluate()


def test_a_text_ends_at_the_stores_eos_with_or_without_the_copy(job, tmp_path):
    shutil.move(job / "tokenizer", tmp_path / "aside")  # as an earlier release left the folder
    assert eos_ids(job) == (EOS,)
    shutil.move(tmp_path / "aside", job / "tokenizer")
    shutil.rmtree(tmp_path / "store")
    assert eos_ids(job) == eos_ids(job, hugging_face_tokenizer(tmp_path / "bare.json")) == (EOS, 7)


@pytest.mark.families
def test_a_score_on_remade_validation_text_has_another_name(job, tmp_path):
    [row], run = validations(job), px.open_run(job)
    same = run.evaluate()
    assert (same.dataset, same.eval_log_pplx) == ("store", pytest.approx(row["eval_log_pplx"]))
    prepare(tmp_path, job / "tokenizer/tokenizer.json", held_out=TEXT[::-1])
    other = run.evaluate()
    assert other.dataset.startswith("store@") and other.eval_log_pplx > same.eval_log_pplx
    assert "cannot be compared with the run's own" in "".join(other.notes)


def start(job, folder, earlier=None, **changes):
    """What a start of the job's experiment keeps in a folder."""
    entry = find_run(str(job), None, None, None, [f"{k}={v}" for k, v in changes.items()], ()).entry
    export_facts.to_record(earlier and RunRecord.of(earlier), entry.load(), storage.at(folder))
    return kept_tokenizer.find(folder)


def test_a_run_inherits_all_that_its_parent_has_kept_also_in_a_bucket(job, bucket, monkeypatch):
    monkeypatch.setenv("PAXML_EXPS_PATIENCE_SECONDS", "0")
    bucket.set(seconds_between_writes=0)
    bucket.fail(503, "POST.*chat_template")
    with pytest.raises(storage.UnavailableError):
        start(job, bucket / "child", INITIAL_WEIGHTS=job)
    assert kept_tokenizer.find(bucket / "child") is None
    bucket.heal()
    assert start(job, bucket / "child", INITIAL_WEIGHTS=job).note.imported.model_type == "mistral"
    assert contents(bucket / "child/tokenizer") == contents(job / "tokenizer")


def test_a_resume_mends_the_copy_and_gives_an_older_run_one(job, tuned):
    before, record = contents(job / "tokenizer"), run_record(job)
    for name in ("tokenizer.json", None):
        if name:
            (job / "tokenizer" / name).write_text("damaged")
        start(job, job, record)
        assert contents(job / "tokenizer") == before
    shutil.rmtree(job / "tokenizer")
    assert start(job, job, record).note.unread == str(tuned.with_name("base"))
    record["attributes"]["INITIAL_WEIGHTS"] = str(tuned.with_name("moved"))
    start(job, job, record)
    assert contents(job / "tokenizer") == before


def test_a_users_own_folder_of_that_name_is_left_alone(job, tmp_path):
    (mine := tmp_path / "new/tokenizer").mkdir(parents=True)
    (mine / "tokenizer.json").write_text("mine")
    assert str(start(job, mine.parent).file) == f"{mine}.kept/tokenizer.json"
    assert contents(mine) == {"tokenizer.json": b"mine"}


def test_a_branch_reads_raw_data_with_its_parents_copy(job, tmp_path):
    raw = write_json_lines(tmp_path / "raw.jsonl", [TEXT])
    shutil.rmtree(tmp_path / "store")
    given = px.find("SmolTiny", BRANCH_FROM=job, DATA=raw).entry
    record = run_record(job)
    record["attributes"]["DATA"] = str(raw)
    (job / "run.json").write_text(json.dumps(record))
    for entry in (given, px.find("SmolTiny", BRANCH_FROM=job).entry):
        assert with_parents_data(entry).overrides["TOKENIZER"] == f"{job}/tokenizer/tokenizer.json"


def test_the_copy_frames_documents_as_its_run_did(job):
    kept = kept_tokenizer.find(job)
    note = json.loads((file := job / "tokenizer" / kept_tokenizer.NOTE).read_text())
    file.write_text(json.dumps(note | {"separators": {"bos_id": 5, "eos_id": 9, "adds_eos": True}}))
    found = framing.chosen(encoders.load_encoder(str(kept.file)), str(kept.file))
    assert (found.bos.added, found.eos.added) == (5, 9)
    file.write_text(json.dumps(note | {"separators": "x"}))
    assert f"{file} is damaged" in invoke("generate", job)[1]


@pytest.mark.families
def test_the_import_of_an_export_scores_the_runs_store_as_the_run_did(corpus, tmp_path):
    settings = {**ONE_LAYER, **ON_FOUR, "NUM_KV_HEADS": None, "OPTIMIZER": "adamw"}
    settings |= {"NUM_TRAIN_STEPS": 2, "EVAL_INTERVAL_STEPS": 2, "EVAL_AT_START": False}
    job = train(make(smol.SmolTiny, **settings, DATA=str(corpus.store)), tmp_path / "job")
    px.open_run(job).export_hf(tmp_path / "out")
    again = imported(tmp_path / "out", tmp_path / "again", is_scanned=False)
    score = px.open_run(again, **ON_FOUR).evaluate(data=corpus.store)
    assert score.eval_log_pplx == pytest.approx(validations(job)[-1]["eval_log_pplx"], abs=1e-5)
    entry = with_parents_data(Catalog().find(str(again), [f"DATA={corpus.store}"]))
    assert "TOKENIZER" not in [each.attribute for each in entry.examine().findings]
