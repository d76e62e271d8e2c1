"""PEFT's folders in both directions, against the logits that peft_side.py has stored."""

import json
import shutil

import adapter_cases
import ml_dtypes
import numpy as np
import pytest
from adapter_cases import PREFIX, adapter_tensors, saved_logits, write_adapter, write_saved
from exchanging import config_of, exported, imported, logits, stored, write_case, write_model
from helpers import invoke, train
from hf_cases import CASES, IDS, KEPT, saved, tensors_of
from safetensors.numpy import load_file

import paxml_exps as px
from paxml_exps.catalog.layers.kinds.lora import Lora
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import exporting, families, hf_config, hf_weights
from paxml_exps.exchange.hf.adapters import options
from paxml_exps.exchange.hf.adapters.folder import AdapterFiles, Contents
from paxml_exps.exchange.hf.adapters.merging import Merged
from paxml_exps.exchange.hf.adapters.reading import Adapted
from paxml_exps.exchange.hf.model_files import ModelFiles
from paxml_exps.exchange.hf.tensor_files import Tensors
from paxml_exps.lookup.entries import Catalog

QUERY = f"{PREFIX}model.layers.0.self_attn.q_proj"
SCANNED = ("gpt2", "mistral", "mixtral", "gpt_oss")
MARKED = [
    pytest.param(case, marks=[] if case == "qwen3_moe" else pytest.mark.families)
    for case in adapter_cases.CASES
]


def with_adapter(root, case, **changes):
    model = write_case(root / "model", adapter_cases.CASES[case][0])
    adapter = write_saved(root / "adapter", case, **changes)
    return imported(model, root / "job", adapter=str(adapter), is_scanned=case in SCANNED)


def merged_tensors(job, out):
    return dict(Tensors([exported(job, out) / "model.safetensors"]))


def options_of(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def test_every_family_has_a_case():
    assert families.FAMILIES.keys() <= adapter_cases.CASES.keys()


@pytest.fixture(scope="module")
def there_and_back(request, tmp_path_factory):
    """The case, and a folder with its model, its adapter, their import and the export of that."""
    root = tmp_path_factory.mktemp("adapter")
    exported(with_adapter(root, request.param), root / "out", adapter=True)
    return request.param, root


def merged_weights(model, adapter):
    files = ModelFiles(str(model))
    decoder, kind = hf_config.read(files.config(), "it"), files.config()["model_type"]
    base = hf_weights.ToPax(decoder, kind, files.tensors().saved, "it")
    contents = Contents(AdapterFiles(str(adapter), files), decoder, families.FAMILIES[kind])
    adapted = Adapted(base, decoder, contents)
    return dict(Merged(adapted, Lora(decoder.changed(adapted.attributes).values).scale))


@pytest.mark.parametrize("there_and_back", MARKED, indirect=True)
def test_an_adapter_gives_pefts_logits_and_comes_back(there_and_back):
    case, root = there_and_back
    np.testing.assert_allclose(logits(root / "job", IDS)[KEPT], saved_logits(case), 0, 1e-4)
    first, second = (merged_weights(root / "model", root / each) for each in ("adapter", "out"))
    assert first.keys() == second.keys()
    for name, weight in first.items():
        np.testing.assert_allclose(second[name], weight, rtol=0, atol=1e-6, err_msg=name)


@pytest.mark.hf
@pytest.mark.parametrize("there_and_back", adapter_cases.CASES, indirect=True)
def test_peft_gives_the_stored_logits_for_its_adapter_and_for_ours(transformers, there_and_back):
    case, root = there_and_back
    base, file = None, root / "logits.npy"  # PEFT then takes the base that the export names
    if case == "gemma3":
        assert "base_model_name_or_path" not in options_of(root / "out")
        base = exported(imported(root / "model", root / "text"), root / "base")
    for model, adapter in ((root / "model", root / "adapter"), (base, root / "out")):
        assert transformers("adapted_logits", model, adapter, IDS.tolist(), file) == []
        error = np.abs(np.load(file)[KEPT] - saved_logits(case)).max()
        print(f"Largest difference in logits: {error:.1e}, with {adapter.name}")
        assert error < 1e-4


def tuned(root, corpus, base, *sets):
    """A few large steps, after which every factor is far from where it started."""
    store, tokenizer = root / "store", base / "tokenizer.json"
    assert invoke("data", "prepare", corpus.json, "--out", store, "--tokenizer", tokenizer)[0] == 0
    common = (
        *(f"DATA={store}", "ICI_MESH_SHAPE=[1, 4, 1]", "PERCORE_BATCH_SIZE=1", "MAX_SEQ_LEN=16"),
        *("NUM_TRAIN_STEPS=3", "LEARNING_RATE=0.1", "EVAL_INTERVAL_STEPS=0"),
        "LR_COS_WARMUP=1" if "n_embd" in config_of(root / "model") else "LR_LINEAR_WARMUP=1",
    )
    experiment = Catalog().find(str(base), [*common, *sets]).load()
    return train(experiment, root / "tuned"), experiment


TUNED = {
    "gpt2": ("LORA_RANK=2", "LORA_RANK_STABILIZED=True", "TRAINED_WEIGHTS=['softmax','b']"),
    "gpt_oss": ("LORA_RANK=2", "LORA_ALPHA=3", "TRAINED_WEIGHTS=['sinks','router']"),
    "phi3": ("LORA_RANK=2", "LORA_TARGETS=['query','value','ff_layer']"),
    "deepseek_v3": ("LORA_RANK=2", "TRAINED_WEIGHTS=experts_down"),
}


@pytest.mark.hf
@pytest.mark.parametrize("case", TUNED)
def test_peft_loads_an_adapter_that_was_trained_here(transformers, corpus, tmp_path, case):
    base = imported(write_case(tmp_path / "model", case), tmp_path / "job")
    job, experiment = tuned(tmp_path, corpus, base, *TUNED[case])
    ours, file = logits(job, IDS, experiment), tmp_path / "logits.npy"
    assert np.abs(ours - logits(base, IDS)).max() > 0.1
    out = exported(job, tmp_path / "out", experiment, adapter=True)
    assert transformers("adapted_logits", None, out, IDS.tolist(), file) == []
    print(f"Largest difference in logits: {np.abs(np.load(file) - ours).max():.1e}")
    np.testing.assert_allclose(np.load(file), ours, rtol=0, atol=1e-4)
    whole = exported(job, tmp_path / "whole", experiment)
    assert transformers("logits", whole, IDS.tolist(), file, "eager") == []
    np.testing.assert_allclose(np.load(file), ours, rtol=0, atol=1e-4)
    assert transformers("tokenize", out, ["!a é"]) == transformers("tokenize", whole, ["!a é"])


@pytest.mark.hf
def test_pefts_defaults_are_accepted(transformers):
    assert options.read(transformers("lora_options"), "it").r == 8


@pytest.mark.families
@pytest.mark.parametrize("layout", ["USE_REPEATED_LAYER=False", "USE_REPEATED_LAYER=True"])
def test_a_run_on_an_imported_adapter_keeps_what_that_had_replaced(corpus, tmp_path, layout):
    base = with_adapter(tmp_path, "qwen3")
    job, experiment = tuned(
        tmp_path, corpus, base, "TRAINED_WEIGHTS=final_ln", "FROZEN_WEIGHTS=None", layout
    )
    out = exported(job, tmp_path / "out", experiment, adapter=True)
    config = options_of(out)
    assert config["base_model_name_or_path"] == str(tmp_path / "model")
    assert config["target_modules"] == ["self_attn.q_proj", "self_attn.v_proj"]
    expected = ["input_layernorm", "lm_head", "mlp.down_proj", "model.norm"]
    assert sorted(config["modules_to_save"]) == expected
    again = imported(tmp_path / "model", tmp_path / "again", adapter=str(out))
    np.testing.assert_allclose(logits(again, IDS), logits(job, IDS, experiment), 0, 1e-4)
    assert np.abs(logits(again, IDS)[KEPT] - saved_logits("qwen3")).max() > 0.1


@pytest.mark.families
def test_merging_an_adapter_of_the_head_leaves_a_tied_embedding_as_it_was(tmp_path):
    """PEFT's issue 2018."""
    assert not hf_config.read(CASES["gemma2"], "it").values.SEPARATE_EMBEDDING
    found = merged_tensors(with_adapter(tmp_path, "gemma2"), tmp_path / "out")
    table = tensors_of(saved()["shapes"]["gemma2"])["model.embed_tokens.weight"]
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is False
    np.testing.assert_array_equal(found["model.embed_tokens.weight"], table)
    assert np.abs(found["lm_head.weight"] - table).max() > 0.1


@pytest.fixture(scope="module")
def slight(tmp_path_factory):
    """A model in bfloat16, with an update that is far below the last bit of its weights."""
    root, rng = tmp_path_factory.mktemp("slight"), np.random.default_rng(0)
    tensors = tensors_of(saved()["shapes"]["llama"])
    rounded = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()}
    model = write_model(root / "model", CASES["llama"] | {"eos_token_id": [256, 7]}, rounded)
    matrix = rounded["model.layers.0.self_attn.q_proj.weight"].astype(np.float32)
    a, b = np.float32(rng.normal(0, 3e-3, (2, 24))), np.float32(rng.normal(0, 3e-3, (32, 2)))
    config = {
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 4,
        "target_modules": ["0.self_attn.q_proj"],
    }
    factors = {f"{QUERY}.lora_A.weight": a, f"{QUERY}.lora_B.weight": b}
    adapter = write_adapter(root / "adapter", config, factors)
    shutil.copy(model / "tokenizer.json", adapter)
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return px.import_hf(model, root / "job", adapter=adapter), root, matrix, 2 * b @ a


def test_merging_keeps_an_update_that_bfloat16_would_lose(slight, tmp_path):
    """Megatron-Bridge's issue 2574."""
    run, _, matrix, update = slight

    def found(out):
        tensor = Tensors([out / "model.safetensors"])["model.layers.0.self_attn.q_proj.weight"]
        return tensor.astype(np.float32) - matrix

    run.export_hf(tmp_path / "default")
    assert config_of(tmp_path / "default")["dtype"] == "float32"
    np.testing.assert_allclose(found(tmp_path / "default"), update, rtol=0, atol=1e-7)
    rounded = run.export_hf(tmp_path / "rounded", dtype="bfloat16")
    assert (found(tmp_path / "rounded") == 0).mean() > 0.8
    assert any("can lose much of the adapters' update" in str(note) for note in rounded.notes)


def test_an_exported_adapter_has_its_own_tensors_and_all_that_a_chat_needs(slight, tmp_path):
    run, root, _, _ = slight
    out = tmp_path / "out"
    assert run.export_hf(out, adapter=True).params == 2 * (24 + 32)
    tensors = (load_file(each / "adapter_model.safetensors") for each in (out, root / "adapter"))
    np.testing.assert_equal(*tensors)
    config = options_of(out)
    assert (config["r"], config["lora_alpha"]) == (2, 4)
    assert config["target_modules"] == ["model.layers.0.self_attn.q_proj"]
    assert config["base_model_name_or_path"] == str(root / "model")
    assert (out / "chat_template.jinja").read_text() == "{{ messages[0].content }}"
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [256, 7]
    assert (out / "tokenizer.json").exists()
    assert not (out / "config.json").exists()


def test_an_adapter_cannot_carry_another_model(slight, tmp_path):
    job = slight[1] / "job"
    respelled = Catalog().find(
        str(job), ["ROPE_THETA=1e4", "QUERY_SCALE_WIDTH=8", "ACCEPT_CHANGES=True"]
    )
    assert options_of(exported(job, tmp_path / "same", respelled.load(), adapter=True))["r"] == 2
    experiment = Catalog().find(str(job), ["ROPE_THETA=123.0", "ACCEPT_CHANGES=True"]).load()
    with pytest.raises(InputError, match=r"ROPE_THETA=123\.0 and its base"):
        exported(job, tmp_path / "out", experiment, adapter=True)
    assert not (tmp_path / "out").exists()


def test_a_run_without_lora_has_no_adapter(slight, tmp_path):
    experiment = Catalog().find("SmolTiny", []).load()
    arguments = *stored(slight[1] / "job", experiment), None, str(tmp_path / "out")
    with pytest.raises(InputError, match="no LORA_RANK"):
        exporting.export_model(*arguments, adapter=True)


def read(adapter, kind="llama"):
    files = AdapterFiles(str(adapter), ModelFiles(str(adapter.parent)))
    return Contents(files, hf_config.read(CASES[kind], "it"), families.FAMILIES[kind])


REFUSED = [
    *({key: True} for key in ("use_dora", "lora_bias", "use_qalora", "an_option_of_tomorrow")),
    *({key: [1, 2]} for key in ("trainable_token_indices", "alora_invocation_tokens")),
    *({key: {"a": 1}} for key in ("megatron_config", "monteclora_config", "arrow_config")),
    *({key: {"a": 1}} for key in ("use_bdlora", "kasa_config")),
    *({"init_lora_weights": start} for start in ("pissa", "pissa_niter_4", "olora", "loftq")),
    *({"init_lora_weights": start} for start in ("corda", "astra", "lora_ga", "unknown")),
    {"layer_replication": [[0, 2], [1, 2]]},
    {"task_type": "SEQ_CLS"},
    {"peft_type": "IA3"},
    {"r": 0},
    {"lora_alpha": "16"},
    {"use_rslora": "false"},
    {"bias": "some"},
    {"rank_pattern": {"(": 2}},
    {"target_modules": "*"},
]


@pytest.mark.parametrize("change", REFUSED, ids=str)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, change):
    with pytest.raises(InputError, match=next(iter(change))):
        read(write_saved(tmp_path / "adapter", "llama", **change))


def test_dropout_and_another_base_are_named(tmp_path, caplog):
    changes = {"lora_dropout": 0.05, "base_model_name_or_path": "a/b", "unset_option": None}
    read(write_saved(tmp_path / "adapter", "llama", **changes))
    assert "lora_dropout" in caplog.text
    assert "was trained on a/b" in caplog.text


@pytest.mark.parametrize(
    ("options", "tensors", "said"),
    [
        ({}, {f"{QUERY}.lora_B.weight": None}, "lacks .*q_proj.lora_B.weight"),
        ({}, {f"{QUERY}.lora_{x}.weight": None for x in "AB"}, "lacks .*q_proj.lora_A.weight"),
        ({"modules_to_save": ["norm"]}, {}, "lacks .*model.norm.weight"),
        ({}, {f"{QUERY}.lora_magnitude_vector": np.ones(32)}, "no place for: .*magnitude"),
        ({}, {f"{QUERY}.lora_A.weight".replace(".0.", ".9."): np.ones((3, 24))}, "layers.9"),
        ({"exclude_modules": ["q_proj"]}, {}, "no place for: .*q_proj"),
        ({}, {f"{QUERY}.lora_A.weight": np.ones((3, 48))}, r"\[3, 48\], but .* give \[3, 24\]"),
        ({"r": 4}, {}, "has the shape"),
        ({}, {f"{PREFIX}model.embed_tokens.weight": np.ones((270, 24))}, "same vocabulary"),
        ({}, {f"{QUERY}.lora_A.weight": np.full((3, 24), np.nan)}, "is not finite"),
        ({"target_parameters": ["embed_tokens.weight"]}, {}, "in its target_parameters"),
    ],
)
def test_tensors_that_do_not_fit_are_named(tmp_path, options, tensors, said):
    config, shapes = adapter_cases.saved()["llama"].values()
    kept = {n: t for n, t in (adapter_tensors(config, shapes) | tensors).items() if t is not None}
    with pytest.raises(InputError, match=said):
        read(write_adapter(tmp_path / "adapter", config | options, kept))


def test_a_folder_that_is_not_as_peft_saves_it_is_refused(tmp_path):
    adapter = write_saved(tmp_path / "adapter", "llama")
    with pytest.raises(InputError, match="has tensors that"):
        read(adapter, "gpt2")
    with pytest.raises(InputError, match=r"is an adapter\. Name its model"):
        imported(adapter, tmp_path / "job")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(InputError, match=r"only an adapter_model\.bin"):
        read(adapter)
    (adapter / "adapter_config.json").unlink()
    with pytest.raises(InputError, match=r"has no adapter_config\.json"):
        read(adapter)
