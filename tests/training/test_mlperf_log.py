"""MLPerf's Llama benchmark: its rules in `check`, and its log against the official checker."""

import re
import time

import pytest
from helpers import SPECS, invoke, invoke_json, make, metrics, train

from paxml_exps.catalog import miniature
from paxml_exps.training.tracking.mlperf_log import MLPerfLog
from paxml_exps.training.tracking.trackers import RunState, Validation

NAME = "C4Llama31_8BMLPerf"
# The values that a miniature changes.
CHANGED = {"max_sequence_length", "opt_learning_rate_decay_steps", "max_steps", "the target"}


@pytest.fixture(autouse=True)
def just_started(monkeypatch):
    """The checker limits the time from the start of the process to the first step."""
    monkeypatch.setattr("paxml_exps.training.tracking.mlperf_log._LOADED_AT", time.time())


def objections(file):
    from mlperf_logging.compliance_checker import mlp_compliance

    checker = mlp_compliance.make_checker("training", "6.1.0", quiet=True, werror=False)
    is_valid, *_ = mlp_compliance.main(str(file), "training_6.1.0/common.yaml", checker)
    said = [*checker.not_overwritable, *checker.overwritable.values()]
    assert is_valid != bool(said)
    return {"the target" if "<= 3.3" in text else re.search(r"'(\w+)'", text)[1] for text in said}


def test_the_experiment_keeps_the_rules():
    found = invoke_json("check", NAME)["findings"]
    assert [each["attribute"] for each in found] == ["VOCAB_SIZE"]  # it was given no tokenizer


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("PERCORE_BATCH_SIZE=4", "ask for EVAL_INTERVAL_STEPS=192"),
        ("PERCORE_BATCH_SIZE=4", "Use EVAL_STEPS=16"),
        ("ADAM_EPSILON=1e-8", "ask for ADAM_EPSILON=1e-05"),
        ("RESET_AT_DOCUMENTS=True", "ask for RESET_AT_DOCUMENTS=False"),
        ("ROPE_SCALING=None", "ask for ROPE_SCALING={"),
        ("TRAIN_MIXTURE=other", "data is something else"),
        ("DATA=demo", "demo is no token store"),
        ("LR_COS_WARMUP=16", "ask for LR_COS_DECAY_START=16"),
    ],
)
def test_check_names_a_broken_rule(setting, said):
    assert said in invoke("check", NAME, "--set", setting)[1]


def test_check_names_another_corpus_and_another_tokenizer(corpus):
    said = invoke("check", NAME, "--data", corpus.store)[1]
    assert "data is something else" in said and "tokenizer of 128,256 pieces" in said


def test_the_log_of_the_real_settings_passes_whole(tmp_path):
    log = MLPerfLog(tmp_path, SPECS[NAME].overridden({"MLPERF_SUBMITTER": "us"}), "TPU v6 lite")
    log.start(0, 1_200_000)
    log.step(1, 12.0, 1.0)
    log.validation(Validation(384, 3.29, 1024 * 8191, "C4Validation", complete=False))
    log.finish(RunState.TARGET_REACHED, 384)
    assert objections(tmp_path / "mlperf.log") == set()


@pytest.mark.families
def test_the_log_of_a_miniature_passes_but_for_what_it_changes(corpus, tmp_path):
    from paxml_exps.params import today

    given = {"DATA": str(corpus.store), "ICI_MESH_SHAPE": {"data": 4}}
    small = miniature.shrink(SPECS[NAME].overridden(given)) | given
    small |= {"MLPERF_SUBMITTER": "us", "EVAL_INTERVAL_STEPS": 10, "TARGET_LOG_PPLX": 9.0}
    train(make(today.C4Llama31_8BMLPerf, **small), tmp_path)
    assert objections(tmp_path / "mlperf.log") == CHANGED
    (row,) = metrics(tmp_path, "eval_log_pplx")
    text = (tmp_path / "mlperf.log").read_text()
    assert str(row["eval_log_pplx"]) in text and '"status": "success"' in text
