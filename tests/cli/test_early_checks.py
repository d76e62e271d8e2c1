"""What depends on the data and on other files is checked as soon as those can be seen."""

import json

import pytest
from helpers import invoke, invoke_json, make

TINY = ("C4SpmdGpt3Tiny", "--set", "VOCAB_SIZE=1024", "--set", "MAX_SEQ_LEN=16")


def findings(*arguments):
    return [
        (found["severity"], found["attribute"], found["message"])
        for found in invoke_json("check", *arguments)["findings"]
    ]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("early") / "store"
    status, said = invoke("data", "prepare", "demo", "--tokenizer", "demo", "--out", folder)
    assert status == 0, said
    return str(folder)


def test_check_show_and_the_run_hold_the_schedule_against_the_epochs(store, caplog):
    from paxml_exps.params import c4

    options = (*TINY, "--set", "NUM_TRAIN_EPOCHS=0.001", "--set", f"DATA={store}")
    ((severity, attribute, said),) = findings(*options)
    assert (severity, attribute) == ("warning", "NUM_TRAIN_EPOCHS")
    assert "ends inside the warm-up of 20" in said
    settings = {"VOCAB_SIZE": 1024, "MAX_SEQ_LEN": 16, "NUM_TRAIN_EPOCHS": 0.001, "DATA": store}
    experiment = make(c4.C4SpmdGpt3Tiny, ICI_MESH_SHAPE=[1, 4, 1], **settings)
    experiment.validate()
    on_four = (*options, "--set", "ICI_MESH_SHAPE=[1,4,1]")
    assert findings(*on_four)[0][2] in caplog.messages
    experiment = make(type(experiment), NUM_TRAIN_EPOCHS=3)
    experiment.validate()
    shown = invoke_json("show", *on_four, "--set", "NUM_TRAIN_EPOCHS=3")
    assert shown["steps"] == experiment.task().train.num_train_steps > 1


def test_epochs_that_cannot_be_counted_are_a_finding():
    ((_, attribute, said),) = findings("C4SpmdGpt3Tiny", "--set", "NUM_TRAIN_EPOCHS=0.01")
    assert (attribute, "checked only when the run starts" in said) == ("NUM_TRAIN_EPOCHS", True)


@pytest.mark.parametrize("name", ["INITIAL_CHECKPOINT", "INITIAL_WEIGHTS", "HELLASWAG_FILE"])
def test_a_file_that_is_missing_is_an_error(tmp_path, name):
    options = ("--set", f"{name}={tmp_path}/absent", "--set", "HELLASWAG_INTERVAL_STEPS=100")
    ((severity, attribute, said),) = findings("C4SpmdGpt3Tiny", *options)
    assert (severity, attribute, "does not exist" in said) == ("error", name, True)


def test_an_initial_checkpoint_is_looked_at(tmp_path):
    options = ("C4SpmdGpt3Tiny", "--set", f"INITIAL_CHECKPOINT={tmp_path}")
    assert "holds no checkpoint" in findings(*options)[0][2]
    checkpoint = tmp_path / "checkpoints/checkpoint_00009000"
    checkpoint.mkdir(parents=True)
    (checkpoint / "commit_success.txt").touch()
    assert "starts at step 9,000" in findings(*options)[0][2]


def test_data_from_the_environment_is_shown_and_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("PAXML_EXPS_DATA", str(tmp_path / "corpus"))
    shown = invoke_json("show", "C4SpmdGpt3Tiny")
    assert shown["attributes"]["DATA"] == str(tmp_path / "corpus")
    assert shown["set_by"]["DATA"] == "$PAXML_EXPS_DATA"
    assert findings("C4SpmdGpt3Tiny")[0][:2] == ("warning", "DATA")
    (tmp_path / "corpus").mkdir()
    assert findings("C4SpmdGpt3Tiny")[0][:2] == ("error", "DATA")


def test_the_rate_among_the_figures_is_the_peak():
    doubled = ("C4SpmdGpt3Tiny", "--set", "LR_COS_MAX=2")
    assert invoke_json("show", *doubled)["learning_rate"] == 0.006
    assert "rate changes from 0.003 to 0.006" in invoke("show", *doubled)[1]


def test_an_import_is_what_overrides_are_compared_with(tmp_path):
    attributes = {"LEARNING_RATE": 1e-5, "NUM_LAYERS": 3}
    record = {"experiment": "SmolTiny", "attributes": attributes, "format_version": 3, "step": 0}
    record |= {"state": "finished", "imported": {"model_type": "llama", "tokenizer": "t"}}
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert "changes from" not in invoke("show", tmp_path)[1]
    faster = (tmp_path, "--set", "LEARNING_RATE=1e-4")
    assert "rate changes from 1e-05 to 0.0001" in invoke("show", *faster)[1]
    origins = invoke_json("show", *faster)["set_by"]
    assert (origins["NUM_LAYERS"], origins["LEARNING_RATE"]) == ("hf import", "--set")
