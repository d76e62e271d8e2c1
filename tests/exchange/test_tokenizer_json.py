"""A converted tokenizer gives the ids of its original."""

import io
import json

import pytest
import sentencepiece
from corpora import documents, hugging_face_tokenizer

from paxml_exps.data import encoders, tokenizer_training
from paxml_exps.data.demo import train_tokenizer
from paxml_exps.exchange import tokenizer_files, tokenizer_json

TEXTS = documents(60, seed=4)
ODD = ["  two  spaces ", "a\tb\nc", "ﬁ½ née 東京", "", " "]


def trained(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=model, vocab_size=70, minloglevel=2, **options
    )
    return model.getvalue()


MODELS = {
    "bpe": lambda: train_tokenizer(TEXTS, 120),
    "bpe with bytes": lambda: tokenizer_training.train(TEXTS, 400, 1),
    "unigram": trained,
}


def ids(encoder, texts):
    return [list(row) for row in encoder.encode([text.encode() for text in texts], 1)]


@pytest.mark.parametrize("kind", MODELS)
def test_sentencepiece(kind, tmp_path, caplog):
    original = encoders.SentencePiece(MODELS[kind]())
    special = tokenizer_files.give(original, "elsewhere.model", None, tmp_path)
    converted = encoders.load_encoder(str(tmp_path / "tokenizer.json"))
    assert ids(converted, TEXTS + ODD) == ids(original, TEXTS + ODD)
    assert converted.decode(ids(original, TEXTS)[0]) == TEXTS[0]
    assert special["eos_token_id"] == converted.eos_id == original.eos_id
    assert not caplog.records


def test_a_model_that_the_conversion_misses_gets_a_warning(tmp_path, caplog):
    original = encoders.SentencePiece(trained(treat_whitespace_as_suffix=True))
    tokenizer_files.give(original, "elsewhere.model", None, tmp_path)
    assert "gives other ids" in caplog.text
    assert (tmp_path / "tokenizer.model").read_bytes() == original.content


def test_gpt2s_older_files(tmp_path):
    whole = json.loads(hugging_face_tokenizer(tmp_path / "tokenizer.json").read_text())
    vocabulary = {**whole["model"]["vocab"], "<|endoftext|>": 256, "Ġa": 257}
    config = tokenizer_json.from_gpt2_files(vocabulary, "#version: 0.2\nĠ a\n")
    encoder = encoders.HuggingFace(json.dumps(config).encode())
    assert ids(encoder, ["! a<|endoftext|>"]) == [[0, 257, 256]]
