"""`average`: its numbers, its refusals, and what other commands make of its folder."""

import dataclasses
import json
import shutil
import sys
import tarfile

import jax
import numpy as np
import pytest
from corpora import hugging_face_tokenizer
from exchanging import LLAMA, imported, random_tensors, write_model
from helpers import ON_FOUR, ONE_LAYER, ROOT, invoke, invoke_json, run_record, validations
from jobs import largest_file
from safetensors.numpy import load_file

import paxml_exps as px
from paxml_exps import storage
from paxml_exps.exchange.averaging import choosing, mean
from paxml_exps.exchange.hf.adapters.merging import Merged
from paxml_exps.formats.checkpoint_files import CheckpointRecord, find_checkpoint, note_in
from paxml_exps.training.checkpoints import piecewise

families = pytest.mark.families
TENSORS = random_tensors(LLAMA)


def moved(seed, kept=1.0):
    rng = np.random.default_rng(seed)
    return {k: kept * t + 0.3 * rng.normal(size=t.shape).astype("f4") for k, t in TENSORS.items()}


def model_in(folder, tensors, config=LLAMA, **options):
    model = write_model(folder.with_suffix(".hf"), config, tensors)
    (model / "chat_template.jinja").write_text("{{ messages }}")
    return imported(model, folder, **options)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return [model_in(root / f"m{n}", moved(n), is_scanned=n < 3) for n in (1, 2, 3)]


def edited(job, folder, **attributes):
    record = run_record(shutil.copytree(job, folder))
    record["attributes"] |= attributes
    (folder / "run.json").write_text(json.dumps(record))
    return folder


@pytest.fixture
def notes_only(tmp_path):
    """A run's checkpoints, of which that of step 35 was saved by time."""
    for step in (0, 10, 20, 30, 35):
        note = CheckpointRecord(step, f"sum {step}", "", {})
        folder = storage.at(tmp_path / f"job/checkpoints/checkpoint_{step:08}")
        (folder / "note.json").write(dataclasses.replace(note, is_timed=step == 35).to_bytes())
    return tmp_path / "job"


def test_the_last_ones_leave_out_the_first_and_those_saved_by_time(notes_only):
    assert [path[-2:] for path in choosing.checkpoints([str(notes_only)], 2)] == ["20", "30"]
    first = str(notes_only / "checkpoints/checkpoint_00000000")
    assert [path[-2:] for path in choosing.checkpoints([first, str(notes_only)], None)] == [
        "00",
        "35",
    ]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("job", "at least two"),
        ("job --last 4", "has 3 checkpoint(s) beside its first"),
        ("job job/checkpoints/checkpoint_00000035", "is named twice"),
        ("job copy", "has the same weights as"),
        ("job absent", "absent does not exist"),
        ("job --last 2 --out job", "job exists"),
    ],
)
def test_a_bad_choice_is_refused(notes_only, monkeypatch, words, said):
    monkeypatch.chdir(shutil.copytree(notes_only, notes_only.with_name("copy")).parent)
    status, text = invoke("average", "--out", "mean", *words.split())
    assert status == 2 and said in text


def test_equal_weights_stay_exact_and_whole_numbers_come_from_the_last(caplog):
    frozen = np.random.default_rng(0).normal(size=(5, 7)).astype("f4")
    found = mean.Mean([type("Source", (), {"checkpoint": name}) for name in "abc"])
    found._weights = [{"w": frozen, "count": np.int32(n), "s": np.float16(n)} for n in (1, 2, 4)]

    def of(name, shape, dtype):
        return found.of([name], jax.ShapeDtypeStruct(shape, dtype))[0]

    assert np.array_equal(of("w", (5, 7), np.float32), frozen)
    assert of("s", (), np.float16) == pytest.approx(7 / 3, abs=1e-6)
    assert of("count", (), np.int32) == 4
    found.finish()
    assert "these are as in c: count" in caplog.text


@families
def test_scanned_and_unrolled_imports_give_their_mean_through_a_bucket(
    models, bucket, tmp_path, monkeypatch
):
    bucket.set(seconds_between_writes=0)
    monkeypatch.setattr(piecewise, "SLAB_BYTES", 0)  # so that the stacks lie on disk
    given = [bucket.upload(models[0], "first"), *models[1:]]
    done = px.average(*map(str, given), out=str(bucket / "mean"))
    parts = done.record["averaged"]["checkpoints"]
    sums = [note_in(find_checkpoint(str(each))[1]).weights for each in models]
    assert [part["checksum"] for part in parts] == sums and done.attributes["USE_REPEATED_LAYER"]
    done.export_hf(tmp_path / "out")
    assert (tmp_path / "out/chat_template.jinja").read_text() == "{{ messages }}"
    for name, tensor in load_file(tmp_path / "out/model.safetensors").items():
        wanted = np.mean([moved(n)[name] for n in (1, 2, 3)], axis=0, dtype=np.float64)
        np.testing.assert_allclose(tensor, wanted, atol=1e-6)


@families
def test_other_models_and_damage_are_refused_by_cause_and_leave_nothing(models, tmp_path):
    def refusal(other):
        with pytest.raises(px.InputError) as problem:
            px.average(other, models[0], out=tmp_path / "mean")
        assert not list(tmp_path.glob("*mean*"))
        return str(problem.value)

    fewer = {name: tensor for name, tensor in moved(4).items() if ".2." not in name}
    shallow = model_in(tmp_path / "shallow", fewer, LLAMA | {"num_hidden_layers": 2})
    assert "NUM_LAYERS: 2 there, 3 here" in refusal(shallow)
    assert "ROPE_THETA: 9.0 there" in refusal(edited(models[1], tmp_path / "a", ROPE_THETA=9.0))
    assert "unrelated" in refusal(model_in(tmp_path / "stranger", moved(5, kept=0)))
    tokenizer = hugging_face_tokenizer(tmp_path / "other.json", normalizer={"type": "Lowercase"})
    assert "the tokenizer" in refusal(model_in(tmp_path / "b", moved(6), tokenizer=str(tokenizer)))
    file = largest_file(damaged := edited(models[1], tmp_path / "damaged"))
    file.write_bytes(bytes(file.stat().st_size))
    assert f"Cannot read {damaged}" in refusal(damaged)


@families
def test_adapters_are_merged_before_the_mean(tmp_path):
    with tarfile.open(ROOT / "tests/training/fixtures/lora-v3.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    base, tuned = (px.open_run(tmp_path / name).weights() for name in ("base", "job"))
    done = px.average(tmp_path / "base", tmp_path / "job", out=tmp_path / "mean")
    shutil.rmtree(tmp_path / "base")
    found, merged = done.weights(), Merged(tuned, 1.0)
    assert found.keys() == base.keys() and done.attributes["LORA_RANK"] is None
    assert any((found[name] != base[name]).any() for name in base)
    for name, weight in found.items():
        np.testing.assert_allclose(weight, (base[name] + merged[name]) / 2, rtol=1e-6, atol=1e-9)


@families
@pytest.mark.skipif(sys.version_info < (3, 11), reason="SCHEDULE_FREE needs Python 3.11")
def test_a_runs_average_is_of_the_validated_weights_and_stands_alone(corpus, tmp_path):
    settings = {**ONE_LAYER, **ON_FOUR, **corpus.on_store(), "NUM_KV_HEADS": 1}
    settings |= {"OPTIMIZER": "adamw", "SCHEDULE_FREE": True, "LR_LINEAR_WARMUP": 1}
    settings |= {"CHECKPOINT_EVERY_N_STEPS": 2, "CHECKPOINT_MAX_TO_KEEP": 2, "VOCAB_SIZE": 201}
    run = px.find("SmolTiny", **settings, EVAL_INTERVAL_STEPS=0).run(tmp_path / "job", steps=6)
    before = [run.weights(step) for step in (4, 6)]
    px.average(run.job_dir, last=2, out=tmp_path / "elsewhere")
    shutil.rmtree(run.job_dir)
    done = px.open_run(folder := (tmp_path / "elsewhere").rename(tmp_path / "mean"))
    for name, weight in done.weights().items():
        np.testing.assert_allclose(weight, (before[0][name] + before[1][name]) / 2, atol=1e-7)
    assert done.generate("the", max_tokens=2).samples
    assert invoke_json("show", folder)["params"] == done.record["averaged"]["params"]
    assert "holds averaged weights" in invoke("status", folder)[1]

    further = px.find(str(folder), EVAL_INTERVAL_STEPS=9)
    further.run(tmp_path / "further", data=corpus.store, steps=1)
    at_start = validations(tmp_path / "further")[0]["eval_log_pplx"]
    assert done.evaluate().eval_log_pplx == pytest.approx(at_start, abs=1e-5)
