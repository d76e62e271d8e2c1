"""Each family against what transformers gave for it, which make_references.py has stored."""

import numpy as np
import pytest
from exchanging import config_of, exported, imported, logits, write_case
from helpers import make
from hf_cases import CASES, IDS, KEPT, gathered, saved, saved_logits, tensors_of
from safetensors.numpy import load_file, save_file

from paxml_exps.exchange.hf import families, hf_config, hf_weights, pax_config
from paxml_exps.exchange.hf.tensor_files import Tensors
from paxml_exps.lookup.entries import Catalog
from paxml_exps.params import smol, today

QUICK = ("llama llama3", "qwen3_moe")
RUNS = [
    pytest.param(name, *run, marks=[] if name in QUICK else pytest.mark.families)
    for name in CASES
    for run in gathered("RUNS").get(name, [(False, "plain")])
]


@pytest.mark.parametrize(("name", "is_scanned", "attention"), RUNS)
def test_a_family_gives_its_logits_and_comes_back(tmp_path, name, is_scanned, attention):
    job = imported(write_case(tmp_path / "model", name), tmp_path / "job", is_scanned=is_scanned)
    experiment = Catalog().find(str(job), [f"ATTENTION={attention}"]).load()
    np.testing.assert_allclose(logits(job, IDS, experiment)[KEPT], saved_logits(name), 0, 1e-4)

    config = config_of(out := exported(job, tmp_path / "out", experiment))
    assert config["model_type"] == families.text_kind(CASES[name]["model_type"])
    assert hf_config.read(config, "it") == hf_config.read(CASES[name], "it")
    expected = {
        key.removeprefix("language_model."): tensor
        for key, tensor in tensors_of(saved()["shapes"][name]).items()
        if key.startswith(("model.", "transformer.", "lm_head.", "language_model."))
    }
    found = load_file(out / "model.safetensors")
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        lift = -tensor.min() * key.endswith(gathered("LIFTED").get(name, ()))
        np.testing.assert_allclose(found[key], tensor + lift, rtol=0, atol=2e-7)


@pytest.mark.parametrize("name", CASES)
def test_the_keys_of_transformers_4_and_5_give_one_model(name):
    older, newer = (hf_config.read(c, name) for c in (CASES[name], saved()["configs"][name]))
    assert older.attributes == newer.attributes


@pytest.mark.parametrize("kind", families.FAMILIES)
def test_a_key_that_is_left_out_has_transformers_default(kind):
    ours, theirs = (
        hf_config.read(c, kind) for c in ({"model_type": kind}, saved()["defaults"][kind])
    )
    assert ours == theirs


def test_the_balancing_loss_is_converted_both_ways():
    decoder = hf_config.read(CASES["qwen3_moe"] | {"router_aux_loss_coef": 0.25}, "it")
    assert decoder.attributes["BALANCE_LOSS"] == 0.75
    assert hf_config.write(decoder)["router_aux_loss_coef"] == 0.25


@pytest.mark.parametrize(
    ("kind", "block", "names"),
    [
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
        ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
    ],
)
def test_experts_that_are_saved_together_give_the_same_weights(tmp_path, kind, block, names):
    decoder, apart = hf_config.read(CASES[kind], kind), tensors_of(saved()["shapes"][kind])
    fused = {key.replace(block, "mlp"): t for key, t in apart.items() if ".experts." not in key}
    for layer in (f"model.layers.{i}" for i in range(decoder.values.NUM_LAYERS)):
        gate, up, down = (
            np.stack(
                [
                    apart[f"{layer}.{block}.experts.{e}.{n}.weight"]
                    for e in range(decoder.values.NUM_EXPERTS)
                ]
            )
            for n in names
        )
        fused[f"{layer}.mlp.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        fused[f"{layer}.mlp.experts.down_proj"] = down
    save_file(fused, tmp_path / "fused")
    found = dict(hf_weights.ToPax(decoder, kind, Tensors([tmp_path / "fused"]).saved, "it"))
    np.testing.assert_equal(found, dict(hf_weights.ToPax(decoder, kind, apart, "it")))


NO_CAPS = {"ATTEN_LOGIT_CAP": 0.0, "SOFTMAX_CAP_LOGITS": None}


@pytest.mark.parametrize(
    ("cls", "changes", "kind"),
    [
        (today.Llama31_405B, {}, "llama"),
        (today.C4Llama31_8BMLPerf, {}, "llama"),
        (today.Qwen3_600M, {}, "qwen3"),
        (today.Gemma3_1B, {}, "gemma3_text"),
        (today.Mixtral8x7B, {}, "mixtral"),
        (today.Qwen3Moe30B, {}, "qwen3_moe"),
        (smol.SmolTiny, {"NORM_POLICY": "primer_hybrid"}, "gemma2"),
        (smol.SmolTiny, NO_CAPS | {"SLIDING_WINDOW": 4, "WINDOW_PATTERN": "LL"}, "mistral"),
        (smol.SmolTiny, NO_CAPS | {"SLIDING_WINDOW": 4, "WINDOW_PATTERN": "GL"}, "vaultgemma"),
        (smol.SmolTiny, NO_CAPS | {"NUM_HEADS": 6, "DIMS_PER_HEAD": 8}, "mistral"),
    ],
)
def test_an_export_takes_the_first_family_that_fits(cls, changes, kind):
    decoder = pax_config.decoder_of(make(cls, **changes), 16)
    assert hf_config.kind_for(decoder) == hf_config.kind_for(decoder, "gpt2") == kind


def test_the_imported_family_is_kept_only_while_it_fits():
    decoder = hf_config.read(CASES["mistral"] | {"sliding_window": None}, "it")
    kinds = [hf_config.kind_for(decoder, preferred) for preferred in (None, "mistral", "qwen3")]
    assert kinds == ["llama", "mistral", "llama"]
