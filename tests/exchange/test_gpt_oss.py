"""What is particular to gpt-oss: its published config, its MXFP4, and what an export refuses."""

import ml_dtypes
import numpy as np
import pytest
from exchanging import config_of, exported, imported, logits, write_model
from helpers import TINY, invoke, make, train
from hf_cases import CASES, IDS, saved, tensors_of
from safetensors.numpy import load_file

from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import hf_config, pax_config
from paxml_exps.params import today

CASE = CASES["gpt_oss unscaled"]
TWENTY_B = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def test_the_experiment_is_the_published_model():
    ours = pax_config.decoder_of(make(today.GptOss20B), 131_072)
    assert ours == hf_config.read(TWENTY_B, "it") and hf_config.kind_for(ours) == "gpt_oss"
    assert ours.values.ROPE_SCALING["truncate"] is False and ours.windows[:3] == (128, None, 128)


@pytest.mark.parametrize(
    ("stated", "is_applied", "weight"), [(0.9, False, 0.004), (0.9, True, 3.6), (0.02, False, 0.08)]
)
def test_the_published_balancing_weight_does_not_swamp_a_fine_tune(stated, is_applied, weight):
    config = TWENTY_B | {"router_aux_loss_coef": stated, "output_router_logits": is_applied}
    assert hf_config.read(config, "it").attributes["BALANCE_LOSS"] == weight


def test_a_config_on_which_transformers_releases_disagree_is_refused():
    with pytest.raises(InputError, match="an empty rope_scaling"):
        hf_config.read(TWENTY_B | {"rope_scaling": None}, "it")


@pytest.mark.parametrize(
    ("name", "key"), [("GATE_LIMIT", "swiglu_limit"), ("GATE_GAIN", "swiglu_alpha")]
)
def test_another_gate_is_imported_but_not_exported_for_transformers_4_to_ignore(name, key):
    assert hf_config.read(TWENTY_B | {key: 2.5}, "it").attributes[name] == 2.5
    with pytest.raises(InputError, match=f"{name}: it is 2.5"):
        pax_config.decoder_of(make(today.GptOss20B, **{name: 2.5}), 16)


def test_megatron_refuses_sinks():
    status, said = invoke("export", "megatron", "Smol125M", "--set=ATTENTION_SINKS=True")
    assert status == 2 and "ATTENTION_SINKS" in said


def in_mxfp4(folder):
    """Writes a model as the published ones are stored, and returns its tensors unpacked."""
    wider = {24: 32, 20: 64, 40: 128}  # the inputs of each expert come in groups of 32
    shapes = saved()["shapes"]["gpt_oss unscaled"]
    whole = tensors_of({name: [wider.get(n, n) for n in shape] for name, shape in shapes.items()})
    whole = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in whole.items()}
    stored, random = dict(whole), np.random.default_rng(0)
    for name in (name for name in whole if name.endswith("_proj")):
        experts, inputs, outputs = stored.pop(name).shape
        codes = random.integers(16, size=(experts, outputs, inputs // 32, 32), dtype=np.uint8)
        powers = random.integers(-6, -3, codes.shape[:-1])
        stored[f"{name}_blocks"] = codes[..., ::2] + 16 * codes[..., 1::2]
        stored[f"{name}_scales"] = np.uint8(127 + powers)
        numbers = (E2M1[codes] * 2.0 ** powers[..., None]).reshape(experts, outputs, inputs)
        whole[name] = numbers.swapaxes(1, 2).astype(ml_dtypes.bfloat16)
    config = CASE | {"hidden_size": 32, "intermediate_size": 64}
    write_model(folder, config | {"quantization_config": {"quant_method": "mxfp4"}}, stored)
    return whole


@pytest.mark.families
def test_a_model_in_mxfp4_is_imported_and_comes_back_in_bfloat16(tmp_path):
    whole = in_mxfp4(tmp_path / "model")
    out = exported(imported(tmp_path / "model", tmp_path / "job"), tmp_path / "out")
    np.testing.assert_equal(load_file(out / "model.safetensors"), whole)
    assert "quantization_config" not in config_of(out) and config_of(out)["dtype"] == "bfloat16"


@pytest.mark.hf
def test_a_model_in_mxfp4_gives_the_logits_that_transformers_gets_from_it(transformers, tmp_path):
    in_mxfp4(model := tmp_path / "model")
    ours = logits(imported(model, tmp_path / "job"), IDS)
    transformers("logits", model, IDS.tolist(), file := tmp_path / "logits.npy")
    np.testing.assert_allclose(ours, np.load(file), rtol=0, atol=1e-4)


@pytest.mark.hf
def test_a_model_trained_on_a_mesh_gives_its_logits_in_transformers(transformers, corpus, tmp_path):
    settings = {**TINY, **corpus.settings(), "NUM_HEADS": 4, "NUM_KV_HEADS": 2, "DIMS_PER_HEAD": 8}
    settings.update(NUM_EXPERTS=4, EXPERTS_PER_TOKEN=2, SLIDING_WINDOW=5, FPROP_DTYPE="float32")
    settings.update(ICI_MESH_SHAPE={"expert": 2, "mdl": 2}, PERCORE_BATCH_SIZE=1, MIN_SHARDED_MB=0)
    settings.update(LEARNING_RATE=0.05, LR_COS_WARMUP=1, NUM_TRAIN_STEPS=10, EVAL_INTERVAL_STEPS=0)
    experiment = make(today.GptOss20B, **settings)
    out = exported(job := train(experiment, tmp_path / "job"), tmp_path / "out", experiment)
    learnt = load_file(out / "model.safetensors")
    from_zero = [name for name in learnt if name.endswith(("_bias", "router.bias", "sinks"))]
    assert len(from_zero) == 8 and all(np.abs(learnt[name]).max() > 0.01 for name in from_zero)
    file = tmp_path / "logits.npy"
    assert transformers("logits", out, IDS.tolist(), file) == []
    np.testing.assert_allclose(logits(job, IDS, experiment), np.load(file), rtol=0, atol=1e-4)
