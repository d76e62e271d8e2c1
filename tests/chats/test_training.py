"""What `check` refuses of a store of chats, and what a run on one computes and keeps."""

import json
import math

import numpy as np
import pytest
from chat_cases import (
    REFERENCES,
    assistant,
    chats,
    source_of,
    user,
    write_model,
    write_tokenizer,
)
from chatting import prepared
from helpers import invoke, invoke_json, look, losses, train, validations

import paxml_exps as px
from paxml_exps.catalog.corpora import packing
from paxml_exps.errors import InputError
from paxml_exps.formats.chat_template import Settings
from paxml_exps.formats.manifest import read_manifest
from paxml_exps.lookup.entries import Catalog

SUMS, COUNTS = np.array(json.loads(REFERENCES.read_text())["losses"]).T
SETS = {"MAX_SEQ_LEN": 256, "ICI_MESH_SHAPE": [1, 4, 1], "PERCORE_BATCH_SIZE": 1}
SETS |= {"LR_LINEAR_WARMUP": 1, "SUMMARY_INTERVAL_STEPS": 1, "FPROP_DTYPE": "float32"}
TURN = [user("Hi"), assistant("Ho")]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    root = tmp_path_factory.mktemp("chats")
    assert invoke("hf", "import", write_model(root / "model"), "--out", root / "base")[0] == 0
    return root / "base"


@pytest.fixture(scope="module")
def store(base):
    return prepared(base, chats(12), chats(12))


def sets(data, **more):
    values = {**SETS, "DATA": data if isinstance(data, list) else str(data), **more}
    return [f"{name}={value}" for name, value in values.items()]


def flags(data, **more):
    return [f"--set={each}" for each in sets(data, **more)]


def refusal(base, data, **more):
    status, said = invoke("check", base, *flags(data, **{"EVAL_INTERVAL_STEPS": 0, **more}))
    return " ".join(said.split()) if status else ""


def test_check_counts_the_steps_of_epochs_without_jax(base, store):
    rows = packing.places_an_epoch(read_manifest(store), 256) // 256
    arguments = "show", base, *flags(store, NUM_TRAIN_EPOCHS=1.1)
    shown, took_jax = look(*arguments, cwd=base)
    assert (shown["steps"], took_jax) == (math.ceil(1.1 * rows / 4), False)
    assert not refusal(base, store)


def test_no_answer_is_cut(base, store, tmp_path):
    """trl 3927. A run and a launcher refuse it as `check` does."""
    said = "2 of 12 examples in"
    assert said in refusal(base, store, MAX_SEQ_LEN=80)
    short = flags(store, MAX_SEQ_LEN=80, EVAL_INTERVAL_STEPS=0)
    for command in (("run",), ("launch", "local", "--dry-run")):
        status, output = invoke(*command, base, *short, "--job-dir", tmp_path / "job")
        assert status == 2 and said in output and "--max-length 80" in output
    assert not refusal(base, prepared(base, chats(12), max_length=80), MAX_SEQ_LEN=80)


def test_a_store_that_trains_nothing_is_refused(base):
    """marin 7237. `data prepare` writes no such store."""
    file = prepared(base, chats(2)) / "manifest.json"
    record = json.loads(file.read_text())
    record["chats"]["train"]["trained_tokens"] = 0
    file.write_text(json.dumps(record))
    assert "so the loss would be 0" in refusal(base, file.parent)


def test_another_template_or_tokenizer_is_refused(base, store, tmp_path):
    other = prepared(write_tokenizer(tmp_path / "model", "llama"), chats(2))
    assert "another chat template than the model's own" in refusal(base, other)
    assert "another chat template" in refusal(base, other, TOKENIZER=None)
    assert not refusal(base, other, NEW_CHAT_TEMPLATE=True)
    assert "different chat templates" in refusal(base, [str(store), str(other)])
    file = write_tokenizer(tmp_path / "model") / "tokenizer.json"
    file.write_text(file.read_text().replace("<|call|>", "<|ring|>"))
    assert f"not with {base}" in refusal(base, prepared(file.parent, chats(2)))


def test_an_end_token_that_could_never_be_learned_is_refused(base, store, tmp_path):
    model = write_tokenizer(tmp_path / "model", "olmo")
    unanswered = prepared(model, [{"messages": [*TURN, user("Bye")]}])
    assert "no answer ends with <|endoftext|>" in refusal(base, unanswered, NEW_CHAT_TEMPLATE=True)
    assert "<|im_end|> has the id 264" in refusal(base, store, VOCAB_SIZE=260)


def test_a_model_that_ignores_segments_is_refused(base, store):
    unpacked = {"PACKED_INPUT": False, "RESET_AT_DOCUMENTS": False}
    assert "would see each other" in refusal(base, store, **unpacked)


@pytest.mark.families
def test_the_loss_is_transformers_packed_and_one_by_one(base, store):
    """trl 1230. In rows of 128 tokens, the chats have other neighbours, or none."""

    def scored(data, length):
        found = invoke_json("eval", base, *flags(data, MAX_SEQ_LEN=length))
        return pytest.approx(found["eval_log_pplx"], abs=1e-4), found["eval_tokens"]

    for length in (256, 128):
        assert scored(store, length) == (SUMS.sum() / COUNTS.sum(), COUNTS.sum())
    for at in (0, 1):
        alone = prepared(base, rows := chats(12)[at : at + 1], rows)
        assert scored(alone, 128) == (SUMS[at] / COUNTS[at], COUNTS[at])


@pytest.mark.families
def test_passes_and_devices_weigh_each_trained_token_alike(base, store, tmp_path):
    """transformers 34191. A batch is one epoch here, whose rows train unlike numbers of tokens."""
    assert packing.places_an_epoch(read_manifest(store), 192) == 4 * 192
    more = {"NUM_TRAIN_EPOCHS": 3, "EVAL_INTERVAL_STEPS": 0, "RESET_AT_DOCUMENTS": False}
    more |= {"MAX_SEQ_LEN": 192}
    passes = {
        "ICI_MESH_SHAPE": [1, 1, 4],
        "PERCORE_BATCH_SIZE": 0.25,
        "GRADIENT_ACCUMULATION_STEPS": 4,
    }
    found = [
        losses(
            train(Catalog().find(str(base), sets(store, **more, **layout)).load(), tmp_path / name)
        )
        for name, layout in (("devices", {}), ("passes", passes))
    ]
    assert len(found[0]) == 3 and found[0][0] == pytest.approx(SUMS.sum() / COUNTS.sum(), abs=1e-4)
    assert found[0][2] < found[0][0]
    np.testing.assert_allclose(*found, atol=1e-4)


@pytest.mark.families
def test_a_run_resumes_exactly_and_keeps_its_template_for_the_export(base, tmp_path):
    (file := tmp_path / "other.jinja").write_text(source_of("gemma3"))
    store = prepared(base, chats(30), chats(5, seed=1), chat_template=file)

    def run(name, steps):
        more = {"NUM_TRAIN_STEPS": steps, "EVAL_INTERVAL_STEPS": 2, "LR_LINEAR_DECAY_END": 4}
        entry = Catalog().find(str(base), sets(store, **more, NEW_CHAT_TEMPLATE=True))
        return train(entry.load(), tmp_path / name)

    run("resumed", 2)
    whole, job = run("whole", 4), run("resumed", 4)
    assert losses(job) == losses(whole) and len(losses(job)) == 4
    stored = read_manifest(store).chats
    assert validations(job)[-1]["eval_tokens"] == stored.validation.trained_tokens
    out = tmp_path / "export"
    assert invoke("hf", "export", job, "--out", out)[0] == 0
    for settings in (Settings.of_job(job), Settings.beside(out / "tokenizer.json")):
        assert settings.template().digest == stored.template_sha256
        assert (
            json.loads(settings.files["generation_config.json"])["eos_token_id"] == stored.stop_ids
        )
    assert json.loads((out / "tokenizer_config.json").read_text())["add_bos_token"]
    # A run that goes on from this one has the new template as its model's own.
    assert not refusal(base, prepared(job, chats(2)), INITIAL_WEIGHTS=str(job))
    with pytest.raises(InputError, match="another chat template"):
        px.find(str(base), **SETS, INITIAL_WEIGHTS=str(job)).run(
            tmp_path / "next", data=prepared(base, chats(2), chats(2))
        )
