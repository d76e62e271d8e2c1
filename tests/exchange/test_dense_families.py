"""What olmo3, smollm3, phi3 and qwen2 need beyond the tests that every family has."""

import json

import numpy as np
import pytest
from exchanging import config_of, exported, imported, logits, write_case
from helpers import TINY, invoke_json, make, train
from hf_cases import CASES, IDS, KEPT, saved, saved_logits
from safetensors.numpy import load_file

from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import hf_config, pax_config
from paxml_exps.exchange.hf.families import FAMILIES
from paxml_exps.lookup import continuing
from paxml_exps.lookup.entries import Catalog
from paxml_exps.params import smol
from paxml_exps.provenance import comparison, makeup

SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)


@pytest.mark.parametrize(
    ("kind", "sizes", "params"),
    [
        pytest.param("olmo3", (64, 5120, 27_648, 40, 8, 100_278), 32_233_522_176, id="OLMo 3.1"),
        pytest.param("phi3", (40, 5120, 17_920, 40, 10, 100_352), 14_659_507_200, id="phi-4"),
        pytest.param("qwen2", (28, 3584, 18_944, 28, 4, 152_064), 7_615_616_512, id="Qwen2.5-7B"),
        pytest.param("smollm3", (36, 2048, 11_008, 16, 4, 128_256), 3_075_098_624, id="SmolLM3"),
    ],
)
def test_a_published_config_has_transformers_count(tmp_path, kind, sizes, params):
    config = {"model_type": kind, **dict(zip(SIZES, sizes, strict=True))}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert invoke_json("show", tmp_path)["params"] == params


LONGROPE = {"short_factor": [1, 1, 1], "long_factor": [2, 2, 2]}


@pytest.mark.parametrize(
    ("kind", "changes", "said"),
    [
        ("phi3", {"rope_scaling": {"type": "longrope", **LONGROPE}}, "'longrope'"),
        ("phi3", {"rope_scaling": {"type": "yarn", **LONGROPE}}, "'yarn': phi3's longrope"),
        ("phi3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "'linear'"),
        ("phi3", {"partial_rotary_factor": 1.5}, "partial_rotary_factor must be"),
        ("olmo3", {"rope_theta": 10_000}, "rope_theta = 10000, which transformers 4"),
        ("olmo3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "for each of the 4 layers"),
        ("smollm3", {"no_rope_layers": [1, 0, 2, 0]}, "no_rope_layers"),
        ("smollm3", {"no_rope_layer_interval": 0}, "no_rope_layer_interval"),
        ("smollm3", {"mlp_bias": True}, "mlp_bias"),
    ],
)
def test_a_config_beyond_the_recipes_is_refused_by_name(kind, changes, said):
    with pytest.raises(InputError, match=said):
        hf_config.read(CASES[kind] | changes, "it")


PLAIN = {**TINY, "ATTEN_LOGIT_CAP": 0.0, "SOFTMAX_CAP_LOGITS": None, "NUM_HEADS": 4}
OURS = {
    "qwen2": {"USE_BIAS": True, "USE_OUTPUT_BIAS": False},
    "smollm3": {"ROTARY_PATTERN": "NRNR"},
    "phi3": {"ROTARY_FRACTION": 0.5, "NUM_KV_HEADS": None, "COMBINE_QKV": True},
    "olmo3": {
        **FAMILIES["olmo3"].fixed,
        "NUM_KV_HEADS": None,
        "COMBINE_QKV": True,
        "SLIDING_WINDOW": 5,
        "WINDOW_PATTERN": "LG",
    },
}


@pytest.mark.parametrize("kind", OURS)
def test_a_model_from_random_weights_finds_its_family(kind):
    decoder = pax_config.decoder_of(make(smol.SmolTiny, **PLAIN | OURS[kind]), 16)
    assert hf_config.kind_for(decoder) == kind


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (OURS["olmo3"] | {"ROPE_SCALING": LINEAR}, "LOCAL_ROPE_THETA: it is None"),
        (OURS["olmo3"] | {"LOCAL_ROPE_THETA": 7}, "4.57 would use ROPE_THETA"),
        (OURS["phi3"] | {"ROPE_SCALING": LINEAR}, "ROTARY_FRACTION|ROPE_SCALING"),
        (OURS["phi3"] | OURS["smollm3"], "ROTARY_"),
    ],
)
def test_a_model_that_no_family_has_is_refused_by_name(changes, said):
    with pytest.raises(InputError, match=said):
        pax_config.decoder_of(make(smol.SmolTiny, **PLAIN | changes), 16)


@pytest.mark.hf
@pytest.mark.parametrize("kind", OURS)
def test_a_model_trained_here_gives_its_logits_in_transformers(
    transformers, corpus, tmp_path, kind
):
    settings = {**PLAIN, **corpus.on_store(), "LEARNING_RATE": 0.05, "NUM_TRAIN_STEPS": 3}
    settings |= {"ICI_MESH_SHAPE": [1, 2, 2], "PERCORE_BATCH_SIZE": 1}
    experiment = make(smol.SmolTiny, **settings | OURS[kind], EVAL_INTERVAL_STEPS=0)
    job, ids = train(experiment, tmp_path / "job"), IDS[:, :16] % 200
    out, file = exported(job, tmp_path / "out", experiment), tmp_path / "logits.npy"
    assert config_of(out)["model_type"] == kind
    assert transformers("logits", out, ids.tolist(), file) == []
    np.testing.assert_allclose(logits(job, ids, experiment), np.load(file), rtol=0, atol=1e-4)


@pytest.mark.families
def test_a_qwen2_that_was_imported_with_an_output_bias_stays_a_qwen2(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(FAMILIES["qwen2"], "fixed", {"USE_BIAS": True})
        job = imported(write_case(tmp_path / "model", "qwen2"), tmp_path / "job")
    assert Catalog().find(str(job)).spec.attributes["USE_OUTPUT_BIAS"]
    np.testing.assert_allclose(logits(job, IDS)[KEPT], saved_logits("qwen2"), 0, 1e-4)
    assert config_of(out := exported(job, tmp_path / "out"))["model_type"] == "qwen2"
    assert load_file(out / "model.safetensors").keys() == saved()["shapes"]["qwen2"].keys()


def test_a_run_from_a_qwen2s_config_keeps_the_output_bias_that_it_began_with(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CASES["qwen2"]))
    entry = Catalog().find(str(tmp_path))
    now = makeup.of_spec(entry.spec)
    earlier = now.replaced(
        **{
            part: {name: v for name, v in getattr(now, part).items() if name != "USE_OUTPUT_BIAS"}
            for part in ("attributes", "stated")
        }
    )
    assert not continuing.with_defaults_of(now, entry).spec.attributes["USE_OUTPUT_BIAS"]
    resumed = continuing.with_defaults_of(earlier, entry).spec
    assert resumed.attributes["USE_OUTPUT_BIAS"]
    assert comparison.differences(earlier, makeup.of_spec(resumed), resumed) == []
