"""What other programs read in an export, without running them. test_releases.py runs transformers.

The comments cite transformers 4.51.3, ggml-org/llama.cpp and vllm-project/vllm, the last two with
the commit at which each file was read.
"""

import json

import pytest
from corpora import documents, hugging_face_tokenizer
from hf_cases import CASES

from paxml_exps.data.readers.demo import train_tokenizer
from paxml_exps.data.store import encoders
from paxml_exps.exchange.hf import families, hf_config, readers, tokenizer_files, tokenizer_json
from paxml_exps.exchange.hf.model_files import ModelFiles
from paxml_exps.formats.kept_tokenizer import companions_of

YARN = {"rope_type": "yarn", "original_max_position_embeddings": 16}


def written(name, pattern=None, **changes):
    if pattern:
        kinds = {"L": "sliding_attention", "G": "full_attention"}
        changes |= {"layer_types": [kinds[k] for k in pattern], "num_hidden_layers": len(pattern)}
    decoder = hf_config.read(CASES[name] | changes, name)
    config = readers.config_for(decoder, families.text_kind(CASES[name]["model_type"]), "float16")
    assert hf_config.read(config, name).attributes == decoder.attributes
    return config


@pytest.mark.parametrize(
    ("name", "changes", "is_refused"),
    [
        # modeling_gemma3.py:265 slides unless the layer's number divides by sliding_window_pattern.
        ("gemma3_text", {"pattern": "LLGLLGL"}, False),
        ("gemma3_text", {"pattern": "LLLLLLL"}, False),
        ("gemma3_text", {"pattern": "GLLG"}, True),
        # modeling_gemma2.py:272 slides in the even layers.
        ("gemma2", {"pattern": "LGL"}, False),
        ("gemma2", {"pattern": "LL"}, True),
        # modeling_qwen2.py:707 masks every layer if there is a window.
        ("qwen2", {"pattern": "LL"}, False),
        ("qwen2", {"pattern": "GL"}, True),
        # modeling_rope_utils.py divides the context by the original one, and always truncates.
        ("llama", {"rope_scaling": YARN | {"factor": 8.0}}, False),
        ("llama", {"rope_scaling": YARN | {"factor": 2.0}}, True),
        ("llama", {"rope_scaling": YARN | {"factor": 4.0, "truncate": False}}, True),
    ],
)
def test_a_model_beyond_transformers_4_51_gets_a_config_that_it_refuses(name, changes, is_refused):
    config = written(name, **changes)
    assert config["torch_dtype"] == (readers.NEEDS_NEWER if is_refused else "float16")
    assert config["dtype"] == "float16"


def test_transformers_4_gets_the_keys_that_it_reads():
    assert written("llama", rope_scaling=YARN | {"factor": 8.0})["max_position_embeddings"] == 128
    assert written("gemma3_text", "LLLLLLL")["sliding_window_pattern"] == 8
    assert written("qwen3")["sliding_window"] is None
    # modeling_qwen3_moe.py:168 gives flash attention the window from this layer on.
    assert written("qwen3_moe")["max_window_layers"] == 0
    # configuration_utils.py:735 overwrites attn_implementation.
    assert written("gemma2")["_attn_implementation"] == "eager"
    assert "attn_implementation" not in written("gemma2", attn_logit_softcapping=None)


def test_vllm_and_llama_cpp_get_the_keys_that_they_read():
    # Gemma2MLP in vllm/model_executor/models/gemma2.py (00620f9) compares the two activations,
    # and Gemma2Attention indexes layer_types.
    config = written("gemma2")
    assert config["hidden_act"] == config["hidden_activation"] == "gelu_pytorch_tanh"
    assert config["layer_types"][:2] == ["sliding_attention", "full_attention"]
    # GPT2Model.set_gguf_parameters in conversion/gpt2.py (5535795) indexes n_ctx.
    assert written("gpt2")["n_ctx"] == 1024
    # Gemma3Model.set_gguf_parameters in conversion/gemma.py (00bdaa1) asserts that there is no cap,
    # and leaves out the window only for a pattern of 1.
    config = written("gemma3_text", "GG")
    assert (config.get("attn_logit_softcapping"), config["sliding_window_pattern"]) == (None, 1)


PUBLISHED = {"query_pre_attn_scalar": 8}


@pytest.mark.parametrize(
    ("name", "changes", "lost"),
    [
        # src/models/llama.cpp (069be0a) has LLM_FFN_SILU, and no cache for a window.
        ("llama llama3", {}, None),
        ("llama", {"hidden_act": "relu2"}, "ACTIVATION_CLS"),
        ("mistral", {}, "SLIDING_WINDOW"),
        ("mistral", {"sliding_window": 64}, None),
        # load_arch_hparams in src/models/gemma3.cpp (0a32c5e) fixes the pattern and the scale.
        ("gemma3_text", {**PUBLISHED, "pattern": "LLLLLGL"}, None),
        ("gemma3_text", PUBLISHED, "SLIDING_WINDOW"),
        # So does that in src/models/gemma2.cpp (1093adc). Gemma2Model converts no rotary base.
        ("gemma2", {}, "QUERY_SCALE_WIDTH"),
        ("gemma2", {"query_pre_attn_scalar": 6, "num_hidden_layers": 46}, None),
        ("gemma2", {**PUBLISHED, "rope_theta": 500}, "ROPE_THETA"),
        # src/models/qwen3moe.cpp (069be0a) tells build_moe_ffn to normalize.
        ("qwen3_moe", {"use_sliding_window": False}, "NORMALIZE_ROUTING"),
    ],
)
def test_what_a_gguf_file_would_lose_is_named(caplog, name, changes, lost):
    written(name, **changes)
    said = [text.split("this model's ")[1] for text in caplog.messages if "llama.cpp" in text]
    assert [text.split(", so")[0] for text in said] == [lost] * bool(lost)


def through_import(tmp_path, files):
    for folder in (model := tmp_path / "model", job := tmp_path / "job", out := tmp_path / "out"):
        folder.mkdir()
    for name, content in files.items():
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_bytes(content)
    encoder = tokenizer_files.take(ModelFiles(str(model)), "llama", None, job)
    tokenizer_files.give(encoder, companions_of(job / encoder.file_name), out)
    return out, json.loads((out / "tokenizer_config.json").read_text())


@pytest.fixture(scope="module")
def pieces():
    return train_tokenizer(documents(60, seed=4), 120)


def test_an_export_has_every_tokenizer_file_of_its_source(tmp_path, pieces):
    """_create_vocab_sentencepiece of llama.cpp's converter opens tokenizer.model."""
    files = {
        "tokenizer.model": pieces,
        "tokenizer.json": json.dumps(tokenizer_json.from_sentencepiece(pieces)[0]).encode(),
        "added_tokens.json": b"{}",
        "tokenizer.model.v11": b"as Mistral has it",
        "chat_template.jinja": b"{{ messages }}",
        "additional_chat_templates/terse.jinja": b"{{ messages[0] }}",
    }
    out, settings = through_import(tmp_path, files | {"README.md": b"no file of the tokenizer"})
    assert {name: (out / name).read_bytes() for name in files} == files
    assert not (out / "README.md").exists()
    # src/llama-vocab.cpp has add_bos = true for LLAMA_VOCAB_TYPE_SPM, unless SpecialVocab in
    # gguf-py/gguf/vocab.py (0c1c9d3) finds this setting.
    assert settings["add_bos_token"] is False


def test_a_tokenizer_model_that_is_another_tokenizer_is_left_out(tmp_path, pieces):
    other = hugging_face_tokenizer(tmp_path / "other.json").read_bytes()
    out, _ = through_import(tmp_path, {"tokenizer.model": pieces, "tokenizer.json": other})
    assert not (out / "tokenizer.model").exists()
    assert encoders.load_encoder(str(out / "tokenizer.json")).content == other


def test_the_settings_of_transformers_5_get_the_names_of_4(tmp_path):
    """tokenization_utils_base.py takes extra_special_tokens for a dict."""
    saved = {"extra_special_tokens": ["@"], "vocab_file": "/home/me/a", "backend": "tokenizers"}
    files = {"tokenizer.json": hugging_face_tokenizer(tmp_path / "given.json").read_bytes()}
    files["tokenizer_config.json"] = json.dumps(saved).encode()
    _, settings = through_import(tmp_path, files)
    assert settings["additional_special_tokens"] == ["@"] and not settings.keys() & saved.keys()
