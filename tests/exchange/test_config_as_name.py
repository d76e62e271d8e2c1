"""A config.json stands for an experiment, without its weights."""

import json
import math
import re

import pytest
from helpers import command, invoke, invoke_json, look, run_record
from hf_cases import CASES, saved, stated_for

import paxml_exps
from paxml_exps.lookup.entries import Catalog


def written(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


@pytest.mark.parametrize("name", CASES)
def test_each_family_has_its_parameters_and_no_errors(tmp_path, name):
    file, shapes = written(tmp_path, CASES[name]), saved()["shapes"][name]
    left_out = re.compile(stated_for(name, "NOT_PARAMETERS", "^$"))
    count = sum(math.prod(shape) for key, shape in shapes.items() if not left_out.search(key))
    assert invoke_json("show", file)["params"] == count
    assert invoke_json("check", tmp_path)["findings"] == []


@pytest.mark.parametrize("kind", ["gpt2", "mistral"])
def test_raw_data_never_gets_another_models_tokenizer(tmp_path, corpus, kind):
    check = ("check", written(tmp_path, {"model_type": kind}), "--data")
    status, said = invoke(*check, corpus.json)
    assert (status, "needs the model's own tokenizer" in said) == (1, True)
    for given in ([corpus.json, "--tokenizer", corpus.tokenizer], [corpus.store], ["demo"]):
        assert invoke(*check, *given)[0] == 0


def test_a_target_gives_it_a_mesh_unless_the_user_has(tmp_path):
    file = str(written(tmp_path, {"model_type": "mixtral"}))
    found = paxml_exps.find(file)
    assert (found.params, found.set_by["NUM_EXPERTS"]) == (46_702_792_704, "config.json")
    plan = found.plan("v5p-128", slices=2)
    assert (plan.name, plan.devices, plan.fits) == (file, 128, True)
    assert "sharded over the 64 device(s) of a v5p-128 on the data axis" in plan.notes[0]
    assert invoke("check", file, "--target=v5p-128")[0] == 0
    status, said = invoke("plan", file, "--target=v5p-128", "--set=ICI_MESH_SHAPE={'data': 1}")
    assert (status, "needs 1 slice(s) of 1 device(s)" in said) == (2, True)


def test_a_small_vocabulary_does_not_keep_it_from_being_planned(tmp_path):
    file = written(tmp_path, CASES["llama"] | {"vocab_size": 8000})
    status, said = invoke("plan", file, "--target=v6e-8")
    assert status == 0, said


def test_planning_it_takes_no_jax(tmp_path):
    written(tmp_path, {"model_type": "gemma2"})
    plan, is_heavy = look("plan", "config.json", "--target=v6e-8", cwd=tmp_path)
    assert (plan["devices"], bool(is_heavy)) == (8, False)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "There is no file"),
        ("{", "as JSON"),
        ("null", "model_type None"),
        ('{"model_type": "llama", "mlp_bias": true}', "mlp_bias"),
        ('{"model_type": "gemma2", "num_hidden_layers": 1000000000000}', "at most 1,024"),
    ],
)
def test_a_bad_one_is_refused(tmp_path, content, said):
    if content:
        (tmp_path / "config.json").write_text(content)
    status, answer = invoke("show", tmp_path / "config.json")
    assert (status, said in answer) == (2, True)


def test_an_experiments_name_comes_before_a_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "SmolTiny").mkdir()
    written(tmp_path / "SmolTiny", CASES["mixtral"])
    assert [Catalog().find(name).config for name in ("SmolTiny", "./SmolTiny")] == [
        None,
        "./SmolTiny",
    ]


@pytest.mark.slow
def test_it_trains_from_random_weights_and_is_exported(tmp_path):
    written(tmp_path, CASES["qwen3_moe"] | {"vocab_size": 1024})
    data = "--data=demo", "--tokenizer=demo", "--set=EVAL_INTERVAL_STEPS=0"
    for words in (
        ("smoke", "config.json"),
        ("run", "config.json", *data, "--steps=2", "--job-dir=job"),
        ("hf", "export", "job", "--out=out"),
    ):
        result = command(*words, cwd=tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr
    assert run_record(tmp_path / "job")["state"] == "finished"
    assert json.loads((tmp_path / "out/config.json").read_text())["num_experts"] == 6
