"""What the published DeepSeek-V3 has beyond a model that transformers saves."""

import jax
import ml_dtypes
import numpy as np
import pytest
from exchanging import config_of, exported, imported, logits, write_model
from helpers import TINY, make, train
from hf_cases import CASES, IDS, KEPT, saved, saved_logits, tensors_of
from safetensors.numpy import load_file, save_file

from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import hf_config, hf_weights, pax_config, readers
from paxml_exps.params import deepseek

pytestmark = pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="needs Python 3.11")

CASE, BIAS = CASES["deepseek_v3"], "model.layers.1.mlp.gate.e_score_correction_bias"
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
YARN |= {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
PUBLISHED = {
    "model_type": "deepseek_v3",
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "max_position_embeddings": 163_840,
    "rope_scaling": YARN,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}


def test_the_experiment_is_the_published_model_and_its_export_has_both_of_yarns_scales():
    ours = pax_config.decoder_of(deepseek.DeepSeekV3(), 163_840)
    assert ours == hf_config.read(PUBLISHED, "it")
    config = readers.config_for(ours, hf_config.kind_for(ours), "bfloat16")
    assert config["rope_scaling"].items() >= {("mscale", 1.0), ("mscale_all_dim", 1.0)}


@pytest.mark.parametrize(
    "keys",
    [
        {"scoring_func": "softmax"},
        {"topk_method": "greedy"},
        {"moe_layer_freq": 2},
        {"num_key_value_heads": 2},
        {"head_dim": 14},
    ],
)
def test_another_model_is_refused_by_its_key(keys):
    with pytest.raises(InputError, match=f"{next(iter(keys))} = "):
        hf_config.read(CASE | keys, "it")


def test_an_export_without_the_router_is_refused_by_name():
    with pytest.raises(InputError, match="SIGMOID_ROUTER: it is False"):
        pax_config.decoder_of(make(deepseek.Moonlight16B, SIGMOID_ROUTER=False), 16)


def test_a_further_layer_is_left_out_only_if_it_predicts_a_further_token():
    decoder = hf_config.read(CASE | {"num_hidden_layers": 2}, "it")
    with pytest.raises(InputError, match=r"would be lost: model\.layers\.2\."):
        hf_weights.ToPax(decoder, "deepseek_v3", tensors_of(saved()["shapes"]["deepseek_v3"]), "it")


def test_a_model_without_a_query_rank_gets_a_config_that_transformers_4_51_refuses():
    for name, dtype in {"deepseek_v3": "float16", "moonlight": readers.NEEDS_NEWER}.items():
        config = readers.config_for(hf_config.read(CASES[name], "it"), "deepseek_v3", "float16")
        assert config["torch_dtype"] == dtype


def with_negative_biases(name):
    tensors = tensors_of(saved()["shapes"][name])
    return {key: tensor - 2 * key.endswith("correction_bias") for key, tensor in tensors.items()}


@pytest.mark.parametrize(("name", "is_lifted"), [("deepseek_v3", True), ("moonlight", False)])
def test_an_export_lifts_negative_biases_where_some_groups_lose(name, is_lifted):
    decoder, tensors = hf_config.read(CASES[name], "it"), with_negative_biases(name)
    weights = hf_weights.ToPax(decoder, "deepseek_v3", tensors, "it")
    found = hf_weights.FromPax(decoder, "deepseek_v3", weights).tensor(BIAS)
    np.testing.assert_equal(found, tensors[BIAS] - is_lifted * tensors[BIAS].min())


@pytest.mark.hf
def test_negative_biases_choose_the_same_experts_in_every_release(releases, tmp_path):
    model = write_model(tmp_path / "model", CASE, with_negative_biases("deepseek_v3"))
    out = exported(job := imported(model, tmp_path / "job"), tmp_path / "out")
    np.testing.assert_allclose(logits(job, IDS)[KEPT], saved_logits("deepseek_v3"), 0, 1e-4)
    wanted = releases["5"]("loss", model, IDS.tolist())["losses"]
    for call in releases.values():
        np.testing.assert_allclose(call("loss", out, IDS.tolist())["losses"], wanted, 0, 1e-4)


def in_fp8(matrix, rows, columns):
    """Its numbers, a scale for each block, and the matrix that those stand for."""
    grid = np.ix_(np.arange(len(matrix)) // rows, np.arange(matrix.shape[1]) // columns)
    scales = np.zeros([each.max() + 1 for each in grid], np.float32)
    np.maximum.at(scales, grid, np.abs(matrix) / 448)
    numbers = (matrix / scales[grid]).astype(ml_dtypes.float8_e4m3fn)
    return numbers, scales, np.float32(numbers) * scales[grid]


def test_a_whole_model_in_fp8_is_imported_without_its_prediction_layer(tmp_path, caplog):
    """Its blocks cut across heads, and across the latent vector and the rotary key."""
    tensors, wanted = {}, {}
    for name, tensor in tensors_of(saved()["shapes"]["deepseek_v3"]).items():
        if "_proj" in name:
            tensors[name], tensors[f"{name}_scale_inv"], wanted[name] = in_fp8(tensor, 5, 7)
        else:
            tensors[name] = wanted[name] = tensor.astype("f4" if "bias" in name else "bfloat16")
    tensors |= {n.replace("layers.2.", "layers.3."): t for n, t in tensors.items() if "s.2." in n}
    tensors["model.layers.3.eh_proj.weight"] = np.zeros((24, 48), ml_dtypes.bfloat16)
    config = CASE | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [5, 7]}}
    model = write_model(tmp_path / "model", config, {})
    save_file(tensors, model / "model.safetensors")
    job = imported(model, tmp_path / "job")
    assert "model.layers.3 of" in caplog.text and "predicts a further token" in caplog.text

    out = exported(job, tmp_path / "out")
    found = load_file(out / "model.safetensors")
    rounded = {n: t - t.min() if "bias" in n else t.astype("bfloat16") for n, t in wanted.items()}
    np.testing.assert_equal(found, rounded)
    assert (found[BIAS].dtype, config_of(out)["num_nextn_predict_layers"]) == (np.float32, 0)


@pytest.mark.hf
def test_a_model_trained_here_gives_its_logits_in_transformers(transformers, corpus, tmp_path):
    settings = {**TINY, **corpus.on_store(), "NUM_LAYERS": 3, "NUM_HEADS": 2, "DIMS_PER_HEAD": 12}
    settings |= {"KV_RANK": 8, "QUERY_RANK": 12, "ROTARY_DIMS": 4, "VALUE_DIMS": 6}
    settings |= {"DENSE_LAYERS": 1, "DENSE_HIDDEN_DIMS": 24, "NUM_EXPERTS": 16}
    settings |= {"EXPERTS_PER_TOKEN": 3, "ROUTER_BIAS_RATE": 0.03, "FPROP_DTYPE": "float32"}
    settings |= {"ICI_MESH_SHAPE": {"data": 4}, "PERCORE_BATCH_SIZE": 1, "VOCAB_SIZE": 260}
    settings |= {"LEARNING_RATE": 0.03, "LR_COS_WARMUP": 1, "NUM_TRAIN_STEPS": 10}
    experiment = make(deepseek.DeepSeekV3, **settings, EVAL_INTERVAL_STEPS=0)
    job = train(experiment, tmp_path / "job")
    out = exported(job, tmp_path / "out", experiment)
    assert load_file(out / "model.safetensors")[BIAS].any()
    assert transformers("logits", out, IDS.tolist(), tmp_path / "logits.npy") == []
    ours, theirs = logits(job, IDS, experiment), np.load(tmp_path / "logits.npy")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)
