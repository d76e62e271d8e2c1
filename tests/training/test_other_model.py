"""Weights that fit an experiment which they were not trained as."""

import json
import shutil

import pytest
from helpers import ONE_LAYER, make, train
from jax import numpy as jnp

from paxml_exps import notes
from paxml_exps.errors import InputError
from paxml_exps.lookup.stored_run import find_run
from paxml_exps.params.smol import SmolTiny
from paxml_exps.training.starting import preflight

SETTINGS = {
    **ONE_LAYER,
    "NUM_KV_HEADS": 1,
    "ICI_MESH_SHAPE": [1, 4, 1],
    "PERCORE_BATCH_SIZE": 4,
    "OPTIMIZER": None,
    "SCHEDULE_FREE": False,
    "NUM_TRAIN_STEPS": 1,
    "EVAL_INTERVAL_STEPS": 0,
}
MODULE = """
from paxml import experiment_registry
from paxml_exps.params import smol

@experiment_registry.register
class Other(smol.SmolTiny):
    EVAL_MIXTURE = "new"
    MAX_SEQ_LEN = 8
"""


@pytest.fixture(scope="module")
def store(corpus):
    return str(corpus.store)


@pytest.fixture(scope="module")
def trained(store, tmp_path_factory):
    return train(make(SmolTiny, **SETTINGS, DATA=store), tmp_path_factory.mktemp("other") / "job")


@pytest.fixture
def job(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "job")


def edit(job, **attributes):
    record = json.loads((job / "run.json").read_text())
    record["attributes"] |= attributes
    (job / "run.json").write_text(json.dumps(record))


def found(job, name=None, sets=(), modules=(), data=None):
    return find_run(str(job), None, name, None, sets, modules, data)


def claim(folder, cls=SmolTiny, **overrides):
    experiment = make(cls, **SETTINGS | overrides)
    experiment.claim(folder)
    experiment.release()


def test_weights_without_a_record_are_said_to_be_unverified(job, store, caplog):
    (job / "run.json").unlink()
    claim(job.parent / "new", DATA=store, INITIAL_WEIGHTS=str(job))
    assert "were not compared: ACTIVATION_CLS" in caplog.text


def test_without_a_record_paxs_own_dump_tells_what_they_were_trained_as(job, store):
    (job / "run.json").unlink()
    with pytest.raises(InputError, match=r"final_ln_tpl.epsilon: 1e-0. there, 0.5 here"):
        claim(job.parent / "new", DATA=store, INITIAL_WEIGHTS=str(job), LAYERNORM_EPSILON=0.5)


def test_a_named_class_wins_over_the_record(job, store, monkeypatch):
    (job.parent / "named_other.py").write_text(MODULE)
    monkeypatch.chdir(job.parent)
    edit(job, EVAL_MIXTURE="old", EVAL_SPLIT="test", ROPE_THETA=77)
    with notes.listening((said := []).append):
        a = found(job, "Other", modules=["named_other"]).entry.spec.values
    assert (a.EVAL_MIXTURE, a.EVAL_SPLIT, a.MAX_SEQ_LEN) == ("new", "validation", 8)
    assert (SmolTiny.ROPE_THETA, 1, store) == (a.ROPE_THETA, a.NUM_LAYERS, a.DATA)
    assert "These come from run.json, not from Other: " in "".join(said)
    assert found(job).entry.spec.values.EVAL_MIXTURE == "old"


def test_a_tokenizer_that_nobody_set_is_not_blamed(job, store, corpus, tmp_path):
    shutil.rmtree(job / "tokenizer")  # as earlier releases left it
    edit(job, TOKENIZER="/gone/tokenizer.model")
    assert "TOKENIZER" not in found(job, data=store).entry.overrides
    with pytest.raises(InputError, match="trained with the tokenizer /gone/"):
        found(job, data=str(corpus.json))
    edit(job, TRAIN_MIXTURE="a", EVAL_MIXTURE="b", TOKENIZER="t5", DATA=None)
    assert "TOKENIZER" not in [each.attribute for each in found(job).entry.examine().findings]


def test_float16_is_refused_wherever_it_is_set(store):
    class Half(SmolTiny):
        def task(self):
            task_p = super().task()
            task_p.model.lm_tpl.softmax_tpl.dtype = jnp.float16
            return task_p

    with pytest.raises(InputError, match=r"sets model.lm_tpl.softmax_tpl.dtype to float16, whose"):
        preflight.preflight(make(Half, **SETTINGS, DATA=store))
    with pytest.raises(InputError, match="FPROP_DTYPE is float16, whose"):
        make(SmolTiny, **SETTINGS, DATA=store, FPROP_DTYPE="float16").validate()
