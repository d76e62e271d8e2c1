import json
import tempfile
from unittest import mock

import forks
import pytest
import users_layers
from corpora import PIECES
from helpers import SPECS, command, invoke, invoke_json

import paxml_exps as px
from paxml_exps.api import smoking
from paxml_exps.catalog.spec import Trait
from paxml_exps.params import smol

MODULE = """
from paxml.experiment_registry import register
from paxml.tasks.lm.params import lm_cloud
from paxml_exps.params import c4, lm_cloud as ours

@register
class Frozen(lm_cloud.SmallMlp):  # Pax's own MLP, whose loss has no gradient
    pass

@register
class Sound(ours.LargeMlp):
    pass

@register
class Twin(Sound):
    pass

@register
class Uneven(c4.C4SpmdPipelineAdam):
    NUM_LAYERS = 25
"""


def test_an_experiment_with_an_error_fails_before_shrinking_hides_it():
    status, said = invoke("smoke", "C4SpmdPipelineAdam", "--set", "NUM_LAYERS=25")
    assert status == 1
    assert "NUM_LAYERS=24 or 26" in said


@pytest.mark.families
def test_the_smoke_of_the_readme_passes(tmp_path):
    result = command("smoke", "C4SpmdPipelineGpt3AdamMLPerfHPBS8k1024Replicas", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert ["MAX_SEQ_LEN", "2048", "32"] in map(str.split, result.stdout.splitlines())
    assert "saved and restored, on 8 CPU device(s)" in result.stdout
    assert "No output depends on other rows or later tokens." in result.stdout


@pytest.fixture
def forking(monkeypatch):
    """The miniature's process is a fork, which finds Pax already imported."""
    monkeypatch.setattr(smoking, "multiprocessing", mock.Mock(get_context=lambda _: forks.CONTEXT))


@pytest.mark.families
@pytest.mark.parametrize(
    "name",
    [
        "LmCloudSpmdPipelineMultislice2BCircular",
        "LmCloudSpmdMultislice2B",
        "C4SpmdAdam",
        "LmCloudTransformerAdam",
        "Smol125M",
    ],
)
def test_one_of_each_other_family_passes(forking, corpus, name):
    reads_text = SPECS[name].has(Trait.C4)
    record = invoke_json("smoke", name, *["--data", corpus.store] * reads_text)
    assert record["passed"], record["error"]
    assert record["independent_of"][:2] == ["other_rows", "later_tokens"]
    assert record["last_loss"] < record["first_loss"]
    assert record["changes"]["MAX_SEQ_LEN"][1] == 32
    assert not reads_text or record["changes"]["VOCAB_SIZE"][1] == PIECES


@pytest.mark.families
def test_all_fails_a_model_that_does_not_learn_and_trains_equal_ones_once(tmp_path, monkeypatch):
    (tmp_path / "several.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # a failure keeps its job folder
    status, said = invoke("smoke", "--all", "--module", "several", "--json")
    found = {record["name"]: record for record in json.loads(said)}
    assert status == 1 and list(found) == ["Frozen", "Sound", "Twin", "Uneven"]
    assert "does not learn" in found["Frozen"]["error"]
    assert found["Sound"]["passed"], found["Sound"]["error"]
    assert found["Sound"]["independent_of"][:2] == ["other_rows", "later_tokens"]
    assert found["Sound"]["last_loss"] < found["Sound"]["first_loss"]
    assert found["Sound"]["changes"]["MAX_SEQ_LEN"][1] == 32
    assert found["Twin"] == found["Sound"] | {"name": "Twin", "same_as": "Sound"}
    assert "NUM_LAYERS=24 or 26" in found["Uneven"]["error"]


@pytest.mark.families
def test_a_model_that_sees_the_future_fails(forking, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    cheat = users_layers.using(smol.SmolTiny, block=users_layers.LooksAhead)
    result = px.find(cheat).smoke(data=corpus.store)
    assert not result.passed
    assert result.error.startswith("The layer LooksAhead") and "a later token" in result.error
    assert list(tmp_path.glob("paxml-exps-smoke-*")) == []
