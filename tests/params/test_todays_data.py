"""Today's models get their own tokenizer, and keep documents apart."""

import json
from pathlib import Path

import numpy as np
import pytest
from corpora import hugging_face_tokenizer
from helpers import SPECS, TINY, invoke, invoke_json, make
from mixing import make_store
from praxis.base_hyperparams import instantiate

from paxml_exps.catalog import inputs
from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.data.c4_input import C4Input
from paxml_exps.errors import InputError
from paxml_exps.params import today

TOKENIZERS = {
    "SmolLM3": "HuggingFaceTB/SmolLM3-3B-Base",
    "Llama": "meta-llama/Llama-3.1-8B",
    "Qwen3": "Qwen/Qwen3-8B-Base",
    "GptOss": "openai/gpt-oss-20b",
    "Gemma3": "google/gemma-3-1b-pt",
    "Mixtral": "mistralai/Mixtral-8x7B-v0.1",
}
NAMES = [name for name, spec in SPECS.items() if ".today." in spec.path]
SMALL = {"MAX_SEQ_LEN": 64, "ICI_MESH_SHAPE": {"data": 4}, "PERCORE_BATCH_SIZE": 1}


def findings(*arguments):
    return invoke_json("check", *arguments, "--set=MAX_EPOCHS=None")["findings"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub's cache, empty. The tests run offline, so nothing can be downloaded into it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def put_in_cache(hub, model):
    """A tokenizer of bytes that asks for token 256 before each document, as if downloaded."""
    home, commit = hub / f"models--{model.replace('/', '--')}", "0" * 40
    (folder := home / "snapshots" / commit).mkdir(parents=True)
    (home / "refs").mkdir()
    (home / "refs/main").write_text(commit)
    hugging_face_tokenizer(folder / "tokenizer.json")
    settings = {"add_bos_token": True, "bos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def first_batch(experiment):
    experiment.prepare_data()
    return instantiate(experiment.train_datasets()[0]).get_next()


@pytest.mark.parametrize("name", NAMES)
def test_raw_files_get_the_models_own_tokenizer(name, corpus):
    own = next(model for family, model in TOKENIZERS.items() if family in name)
    spec = SPECS[name].overridden({"DATA": str(corpus.json)})
    assert inputs.chosen_inputs(spec.values, spec.overrides).tokenizer == own
    status, said = invoke("check", name, "--data", corpus.json)
    assert status == 0 and own in said and "VOCAB_SIZE" not in said
    assert ("MLPerf" not in name) == spec.values.RESET_AT_DOCUMENTS


def test_a_launcher_does_not_leave_a_login_to_other_machines(corpus):
    [finding] = findings("Llama31_8B", "--data", corpus.json)
    assert finding["stops_launch"] and "hf auth login" in finding["message"]
    assert findings("Qwen3_8B", "--data", corpus.json) == []


def test_each_document_has_a_segment_of_its_own(hub, tmp_path):
    put_in_cache(hub, TOKENIZERS["Llama"])
    make_store(tmp_path, "web")
    batch = first_batch(make(today.Llama31_8B, **SMALL, DATA=str(tmp_path / "raw/web")))
    begins = batch.ids[:, 1:] == 256
    assert begins.sum() > 8
    np.testing.assert_array_equal(np.diff(batch.segment_ids), begins)
    np.testing.assert_array_equal(batch.segment_pos[:, 1:] == 0, begins)


def test_a_tokenizer_that_cannot_be_had_is_named_with_the_way_to_get_it(hub, corpus):
    with pytest.raises(InputError, match=r"hf auth login.*hf download google/gemma-3-1b-pt"):
        make(today.Gemma3_1B, DATA=str(corpus.json)).prepare_data()


def test_without_data_it_asks_for_data():
    with pytest.raises(InputError, match="No data is given"):
        first_batch(make(today.Qwen3_600M, **SMALL))


def test_a_store_of_another_tokenizer_stops_a_launch_unless_it_is_meant(corpus):
    given = ("Qwen3_8B", "--data", corpus.store)
    [finding] = findings(*given)
    assert finding["stops_launch"] and f"--tokenizer {TOKENIZERS['Qwen3']}" in finding["message"]
    assert findings(*given, "--set=VOCAB_SIZE=256") == []
    for meant in ("--set=DEFAULT_TOKENIZER=None", f"--tokenizer={corpus.tokenizer}"):
        assert not any(each["stops_launch"] for each in findings(*given, meant))


@pytest.mark.parametrize(("made_with", "stops"), [("t5", True), ("tokenizer.json", False)])
def test_t5s_tokenizer_does_not_pass_for_mixtrals_of_the_same_size(tmp_path, made_with, stops):
    file = Path(store := make_store(tmp_path, "web"), "manifest.json")
    record = json.loads(file.read_text())
    record["tokenizer"] |= {"name": made_with, "pieces": 32_000}
    file.write_text(json.dumps(record))
    assert any(each["stops_launch"] for each in findings("Mixtral8x7B", "--data", store)) == stops


@pytest.mark.parametrize("tokenizer", [None, "t5"])
def test_with_the_former_defaults_a_run_streams_with_t5s_tokenizer(corpus, tokenizer):
    experiment = make(today.Llama31_8B, **TINY, DATA=str(corpus.json), TOKENIZER=tokenizer)
    for name in ("DEFAULT_TOKENIZER", "RESET_AT_DOCUMENTS"):
        setattr(experiment, name, ATTRIBUTES[name].formerly)
    experiment.prepare_data()
    assert {(each.cls, each.tokenizer) for each in experiment.datasets()} == {(C4Input, "t5")}
