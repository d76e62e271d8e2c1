"""`make test-hf`: an export in transformers 4.51, 4.57 and 5 is our model, or it is refused."""

import json

import numpy as np
import pytest
from corpora import hugging_face_tokenizer
from exchanging import exported, imported, logits, write_model
from hf_cases import CASES, IDS, gathered, saved, tensors_of
from scipy.special import log_softmax

from paxml_exps.data.store import encoders
from paxml_exps.exchange.hf import readers, tokenizer_files
from paxml_exps.formats.kept_tokenizer import Separators

pytestmark = pytest.mark.hf


def windows(pattern):
    return {"layer_types": ["sliding_attention" if k == "L" else "full_attention" for k in pattern]}


def yarn(factor):
    scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": 16}
    return {"rope_scaling": scaling}


# Each has the case that lends its tensors, and the keys that it changes.
MODELS = {
    **{name: (name, {}) for name in CASES},
    "gemma3 GLLG": ("gemma3_text", windows("GLLG")),
    "gemma3 LLLL": ("gemma3_text", windows("LLLL")),
    "gemma2 GLGL": ("gemma2", windows("GLGL")),
    "qwen2 LL": ("qwen2", {"max_window_layers": 0}),
    "qwen3 yarn beyond its context": ("qwen3", yarn(8.0)),
    "qwen3 yarn short of its context": ("qwen3", yarn(2.0)),
}
REFUSED_BY_4_51 = {
    **gathered("REFUSED_BY_4_51"),
    **dict.fromkeys(
        ("gemma3 GLLG", "gemma2 GLGL", "qwen3 yarn short of its context"),
        readers.NEEDS_NEWER,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_release_gives_our_loss_or_refuses_the_config(releases, tmp_path, name):
    case, changes = MODELS[name]
    tensors = tensors_of(saved()["shapes"][case])
    model = write_model(tmp_path / "model", CASES[case] | changes, tensors)
    out = exported(job := imported(model, tmp_path / "job"), tmp_path / "out")
    scores = log_softmax(np.float64(logits(job, IDS)[:, :-1]), axis=-1)
    ours = -np.take_along_axis(scores, IDS[:, 1:, None], axis=-1).ravel()
    for release, call in releases.items():
        found = call("loss", out, IDS.tolist())
        if release == "4.51" and name in REFUSED_BY_4_51:
            assert REFUSED_BY_4_51[name] in found["refusal"]
        else:
            error = np.abs(np.array(found["losses"]) - ours).max()
            print(f"{name} in {release}: the loss of each token is within {error:.1e}")
            assert error < 1e-4 and found["unused"] == []
        assert call("tokenize", out, ["!a é"])["ids"] == [[0, 64, 220, 127, 102]]


SAVED_BY_5 = {
    "backend": "tokenizers",
    "tokenizer_class": "TokenizersBackend",
    "vocab_file": "elsewhere/tokenizer.model",
    "extra_special_tokens": ["@"],
    "model_specific_special_tokens": {"image_token": "^"},
    "bos_token": "~",
    "add_bos_token": True,
}


def test_a_tokenizer_that_5_saved_works_in_each_release(releases, tmp_path):
    spaced = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}
    file = hugging_face_tokenizer(tmp_path / "source.json", pre_tokenizer=spaced)
    files = {"tokenizer_config.json": json.dumps(SAVED_BY_5).encode()}
    files["chat_template.jinja"] = b"{{ bos_token }}{{ messages[0].content }}@"
    (out := tmp_path / "out").mkdir()
    (out / "config.json").write_text(json.dumps(CASES["llama"]))
    tokenizer_files.give(encoders.load_encoder(str(file)), files, out)
    for call in releases.values():
        assert call("tokenize", out, ["ab"])["ids"] == [[93, 220, 64, 65]]
        assert call("chat", out) == {"text": "~ab@", "special": ["<|endoftext|>", "@", "^", "~"]}


@pytest.mark.parametrize("opener", [None, 0])
def test_a_sentencepiece_model_gives_its_ids_in_each_release(releases, corpus, tmp_path, opener):
    (tmp_path / "config.json").write_text(json.dumps(CASES["llama"]))
    encoder = encoders.load_encoder(str(corpus.tokenizer))
    tokenizer_files.give(encoder, {}, tmp_path, Separators(bos_id=opener))
    expected = [[opener] * (opener is not None) + ids for ids in corpus.encode(corpus.validation)]
    for call in releases.values():
        found = call("tokenize", tmp_path, corpus.validation)
        assert (found["ids"], found["eos"]) == (expected, 1)
