"""What one side cannot express is named, and nothing is left behind."""

import json

import numpy as np
import pytest
from exchanging import GPT2, LLAMA, imported, random_tensors, write_model
from helpers import SPECS, invoke, make
from hf_cases import CASES
from praxis import layers, pax_fiddle

from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import hf_config, pax_config
from paxml_exps.exchange.hf.model_files import ModelFiles
from paxml_exps.params import c4, lm_cloud, smol, today
from paxml_exps.recipes import configs

LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        (GPT2, {"model_type": "gpt_neox"}),
        (GPT2, {"scale_attn_by_inverse_layer_idx": True}),
        (GPT2, {"scale_attn_weights": False}),
        (GPT2, {"activation_function": "mish"}),
        (GPT2, {"n_layer": "two"}),
        (LLAMA, {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}),
        (LLAMA, {"rope_parameters": {"rope_type": "longrope"}}),
        (LLAMA, {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
        (LLAMA, {"rope_scaling": "linear"}),
        (LLAMA, {"rope_scaling": {"factor": 4.0}}),
        (LLAMA, {"partial_rotary_factor": 0.5}),
        (LLAMA, {"mlp_bias": True}),
        (LLAMA, {"quantization_config": {"bits": 4}}),
        (CASES["mistral"], {"layer_types": ["full_attention", "sliding_attention"]}),
        (CASES["gemma2"], {"layer_types": ["sliding_attention"]}),
        (CASES["gemma3_text"], {"use_bidirectional_attention": True}),
        (CASES["gemma3_text"], {"rope_parameters": {"sliding_attention": LINEAR}}),
        (CASES["qwen3_moe"], {"mlp_only_layers": [0]}),
        (CASES["qwen3_moe"], {"decoder_sparse_step": 2}),
    ],
    ids=lambda config: next(iter(config)),
)
def test_a_config_beyond_the_recipes_is_refused_by_its_key(base, changes):
    with pytest.raises(InputError, match=next(iter(changes))):
        hf_config.read(base | changes, "the model")


def with_tensors(**changes):
    def write(folder):
        tensors = {**random_tensors(GPT2), **changes}
        return write_model(folder, GPT2, {k: v for k, v in tensors.items() if v is not None})

    return write


def with_file(name, content, shards=1):
    def write(folder):
        path = write_model(folder, GPT2, random_tensors(GPT2), shards) / name
        path.unlink() if content is None else path.write_bytes(content)
        return folder

    return write


BAD_MODELS = {
    "would be lost: score.weight": with_tensors(**{"score.weight": np.ones(2)}),
    "lacks transformer.ln_f.bias": with_tensors(**{"ln_f.bias": None}),
    r"wpe.weight .* shape \[3, 12\]": with_tensors(**{"wpe.weight": np.ones((3, 12))}),
    "lm_head.weight differs": with_tensors(**{"lm_head.weight": np.ones((260, 12))}),
    "ln_f.bias .* not finite": with_tensors(**{"ln_f.bias": np.full(12, np.nan)}),
    "type I8": with_tensors(**{"ln_f.bias": np.ones(12, np.int8)}),
    "has no config.json": with_file("config.json", None),
    "as JSON": with_file("config.json", b"{"),
    "only 100": with_file("config.json", json.dumps(GPT2 | {"vocab_size": 100}).encode()),
    "--tokenizer FILE": with_file("tokenizer.json", None),
    "save_pretrained": with_file("model.safetensors", None),
    "cut short": with_file("model.safetensors", b"\x40" + bytes(20)),
    "git lfs pull": with_file("model.safetensors", b"version https://git-lfs.github.com/spec/v1"),
    "lacks part-1": with_file("part-1.safetensors", None, shards=2),
    "is a file": lambda folder: with_file("other.gguf", b"")(folder) / "other.gguf",
    "is no folder": lambda folder: folder,
    "could not be fetched": lambda _: "nobody/nothing",  # the tests keep the hub's client offline
}


@pytest.mark.parametrize("said", BAD_MODELS)
def test_a_bad_model_is_named_and_leaves_no_folder(tmp_path, said):
    with pytest.raises(InputError, match=said):
        imported(BAD_MODELS[said](tmp_path / "model"), tmp_path / "job")
    assert {path.name for path in tmp_path.iterdir()} <= {"model"}


@pytest.mark.parametrize("way", ["import", "export"])
def test_a_folder_with_files_is_never_written_to(tmp_path, way):
    (tmp_path / "notes.txt").write_text("mine")
    status, said = invoke("hf", way, "any", "--out", tmp_path)
    assert (status, "is no empty folder" in said) == (2, True)


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (c4.C4SpmdGpt3Tiny, "ATTEN_LOGIT_CAP", 50.0),
        (c4.C4SpmdGpt3Tiny, "SOFTMAX_CAP_LOGITS", 30.0),
        (c4.C4SpmdGpt3Tiny, "TRAINABLE_POSITION_EMB", False),
        (c4.C4SpmdGpt3Tiny, "USE_ROTARY_POSITION_EMB", True),
        (c4.C4SpmdGpt3Tiny, "USE_GATED_ACTIVATION", True),
        (c4.C4SpmdGpt3Tiny, "RELATIVE_BIAS", True),
        (c4.C4SpmdGpt3Tiny, "ENABLE_DCONV", True),
        (c4.C4SpmdGpt3Tiny, "USE_FP8", True),
        (smol.SmolTiny, "QK_NORM", True),
        (smol.SmolTiny, "NORM_POLICY", "post"),
        (smol.SmolTiny, "QUERY_SCALE_WIDTH", 2.5),
        (c4.C4SpmdGpt3Tiny, "QK_NORM", True),
        (today.Mixtral8x7B, "NORMALIZE_ROUTING", False),
        (today.Mixtral8x7B, "SOFTMAX_CAP_LOGITS", 30.0),
        (today.Gemma3_1B, "ATTEN_LOGIT_CAP", 50.0),
        (smol.SmolTiny, "ACTIVATION_CLS", "CubedReLU"),
        (smol.SmolTiny, "TRAINABLE_POSITION_EMB", True),
        (smol.SmolTiny, "USE_ROTARY_POSITION_EMB", False),
    ],
)
def test_an_attribute_beyond_transformers_is_the_one_that_is_named(cls, name, value):
    with pytest.raises(InputError) as raised:
        pax_config.decoder_of(make(cls, **{name: value}), 16)
    assert [line.split(":")[0] for line in str(raised.value).splitlines()[1:-1]] == [f"  {name}"]


class OwnAttention(layers.DotProductAttention):
    pass


def test_what_a_users_code_changes_is_refused_too():
    class Own(c4.C4SpmdGpt3Tiny):
        def task(self):
            layer = configs.transformer_layer(task_p := super().task())
            layer.tr_fflayer_tpl.residual_weight = 0.5
            layer.tr_atten_tpl = pax_fiddle.Config(OwnAttention)
            return task_p

    with pytest.raises(InputError, match=r"(?s)OwnAttention.*residual_weight is 0\.5"):
        pax_config.decoder_of(Own(), 16)
    with pytest.raises(InputError, match="no transformer"):
        pax_config.decoder_of(lm_cloud.SmallMlp(), 16)
    with pytest.raises(InputError, match="a bias on the logits"):
        pax_config.decoder_of(c4.C4SpmdAdam(), 16)


@pytest.mark.parametrize(
    "cls", [smol.Smol125M, c4.C4SpmdPipelineGpt3AdamMLPerfHPBS2k512Replicas, c4.C4SpmdGpt3Tiny]
)
def test_the_catalogues_gpt3_and_smol_can_be_expressed(cls):
    decoder = pax_config.decoder_of(cls(), 16)
    assert decoder.values.NUM_LAYERS == SPECS[cls.__name__].values.NUM_LAYERS
    assert hf_config.read(hf_config.write(decoder), "it") == decoder


def test_only_the_files_that_the_hub_lists_are_asked_for(monkeypatch):
    def download(_, file, revision):
        raise ConnectionError(file)

    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: ["tokenizer.json"])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    model = ModelFiles("team/model")
    assert model.find("chat_template.jinja") is None
    with pytest.raises(InputError, match=r"tokenizer\.json could not be fetched"):
        model.find("tokenizer.json")
