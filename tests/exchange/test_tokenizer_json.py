"""A converted tokenizer gives the ids of its original."""

import io
import json

import pytest
import sentencepiece
from corpora import documents, hugging_face_tokenizer

from paxml_exps.data import tokenizer_training
from paxml_exps.data.readers.demo import train_tokenizer
from paxml_exps.data.store import encoders
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import tokenizer_files, tokenizer_json
from paxml_exps.exchange.hf.model_files import ModelFiles
from paxml_exps.formats.kept_tokenizer import Separators, companions_of

TEXTS = documents(60, seed=4)
ODD = ["  two  spaces ", "a\tb\nc", "ﬁ½ née 東京", "", " "]
WHOLE = ["<sep>", "<sep>x", "[a|b]", "c++"]
ODD += ["the<sep>run", "<sep>run <sep> <sep>x<sep>", "a [a|b]c++ c"]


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
    "bpe with user-defined pieces": lambda: trained(model_type="bpe", user_defined_symbols=WHOLE),
    "unigram with user-defined pieces": lambda: trained(user_defined_symbols=WHOLE),
}


def ids(encoder, texts):
    return [list(row) for row in encoder.encode([text.encode() for text in texts], 1)]


@pytest.mark.parametrize("kind", MODELS)
def test_sentencepiece(kind, tmp_path, caplog):
    original = encoders.SentencePiece(MODELS[kind]())
    special = tokenizer_files.give(original, {}, tmp_path)
    converted = encoders.load_encoder(str(tmp_path / "tokenizer.json"))
    assert ids(converted, TEXTS + ODD) == ids(original, TEXTS + ODD)
    assert converted.decode(ids(original, TEXTS)[0]) == TEXTS[0]
    assert special["eos_token_id"] == converted.eos_id == original.eos_id
    assert not caplog.records
    assert encoders.are_alike(original.content, converted.content)
    assert not encoders.are_alike(trained(model_type="bpe"), converted.content)


def test_a_model_that_the_conversion_misses_gets_a_warning(tmp_path, caplog):
    original = encoders.SentencePiece(trained(treat_whitespace_as_suffix=True))
    tokenizer_files.give(original, {}, tmp_path)
    assert "gives other ids" in caplog.text
    assert not encoders.are_alike(original.content, (tmp_path / "tokenizer.json").read_bytes())
    assert (tmp_path / "tokenizer.model").read_bytes() == original.content


def test_gpt2s_older_files(tmp_path):
    whole = json.loads(hugging_face_tokenizer(tmp_path / "tokenizer.json").read_text())
    vocabulary = {**whole["model"]["vocab"], "<|endoftext|>": 256, "Ġa": 257}
    config = tokenizer_json.from_gpt2_files(vocabulary, "#version: 0.2\nĠ a\n")
    encoder = encoders.HuggingFace(json.dumps(config).encode())
    assert ids(encoder, ["! a<|endoftext|>"]) == [[0, 257, 256]]


def test_a_user_defined_piece_that_normalizing_would_change_gets_a_warning(tmp_path, caplog):
    original = encoders.SentencePiece(trained(user_defined_symbols=["x²"]))
    tokenizer_files.give(original, {}, tmp_path)
    assert "gives other ids for 'x²the" in caplog.text


def write(folder, files):
    folder.mkdir()
    for name, value in files.items():
        content = value if isinstance(value, bytes) else json.dumps(value).encode()
        (folder / name).write_bytes(content)
    return folder


def taken(tmp_path, files):
    model = ModelFiles(str(write(tmp_path / "model", files)))
    return tokenizer_files.take(model, "gpt2", None, write(tmp_path / "job", {}))


def given(file, out, separators=None):
    encoder = encoders.load_encoder(str(file))
    return tokenizer_files.give(encoder, companions_of(file), out, separators)


def ending_with(separator):
    return None if separator is None else Separators(eos_id=separator, adds_eos=True)


def declared(tokens):
    entries = {str(n): {"content": text, "special": True} for text, n in tokens.items()}
    return {"tokenizer_config.json": {"added_tokens_decoder": entries}}


OLDER = {"vocab.json": {"a": 0, "b": 1, "<|endoftext|>": 2}, "merges.txt": b"#version: 0.2\n"}
FORMS = {"added_tokens": lambda tokens: {"added_tokens.json": tokens}, "decoder": declared}


@pytest.mark.parametrize("form", FORMS)
def test_added_tokens_join_gpt2s_older_files(tmp_path, form):
    encoder = taken(tmp_path, OLDER | FORMS[form]({"<pad>": 4, "<sep>": 3, "<|endoftext|>": 2}))
    assert (ids(encoder, ["a<sep>b<pad><|endoftext|>"]), encoder.pieces) == ([[0, 3, 1, 4, 2]], 5)


@pytest.mark.parametrize("form", FORMS)
def test_added_tokens_beside_a_sentencepiece_model_are_refused_by_name(tmp_path, form):
    files = {"tokenizer.model": trained(), **FORMS[form]({"</s>": 2, "<|im_end|>": 70})}
    with pytest.raises(InputError, match=r"their ids: '<\|im_end\|>' \(70\)\. "):
        taken(tmp_path, files)


@pytest.mark.parametrize(
    ("added", "said"),
    [({"<far>": 9}, "'<far>'"), (["<sep>"], "no JSON object"), ({"<sep>": None}, "damaged")],
)
def test_added_tokens_that_cannot_be_merged_are_refused(tmp_path, added, said):
    with pytest.raises(InputError, match=said):
        taken(tmp_path, OLDER | {"added_tokens.json": added})


def test_an_added_token_that_a_tokenizer_json_lacks_gets_a_warning(tmp_path, caplog):
    whole = hugging_face_tokenizer(tmp_path / "tokenizer.json").read_bytes()
    taken(tmp_path, {"tokenizer.json": whole, **declared({"<|endoftext|>": 256, "<new>": 257})})
    assert "lacks its added tokens '<new>' (257)." in caplog.text


@pytest.mark.parametrize(
    ("separator", "token", "before", "after"),
    [
        (3, "<sep>", 2, 3),
        (3, "<sep>", [1, 2], 3),
        (2, "</s>", [1, 2], [1, 2]),
        (None, "</s>", 2, 2),
    ],
)
def test_the_separator_of_training_is_the_eos_of_every_file(
    tmp_path, separator, token, before, after
):
    original = encoders.SentencePiece(trained(user_defined_symbols=["<sep>"]))
    files = "tokenizer_config.json", "special_tokens_map.json"
    named = {name: {"eos_token": "</s>"} for name in files}
    base = write(tmp_path / "base", {**named, "generation_config.json": {"eos_token_id": before}})
    out = write(tmp_path / "out", {})
    (base / "tokenizer.model").write_bytes(original.content)
    special = given(base / "tokenizer.model", out, ending_with(separator))
    assert special["eos_token_id"] == original.id_of(token)
    assert [json.loads((out / name).read_text())["eos_token"] for name in named] == [token] * 2
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == after


@pytest.mark.parametrize(("named", "end"), [(3, 3), (2, 5), (5, 5)])
def test_an_eos_that_a_store_only_names_counts_unless_it_is_a_default(tmp_path, named, end):
    model = encoders.SentencePiece(trained(user_defined_symbols=["<sep>"]))
    settings = {"eos_token": model.token_of(5)}
    base = write(
        tmp_path / "a", {model.file_name: model.content, "tokenizer_config.json": settings}
    )
    special = given(base / model.file_name, write(tmp_path / "out", {}), Separators(eos_id=named))
    assert special["eos_token_id"] == end


def through_import(tmp_path, files, other=None, separator=None):
    """The special ids of an export, and the ids that its tokenizer.json adds round a text."""
    import tokenizers

    job, out = write(tmp_path / "job", {}), write(tmp_path / "out", {})
    model = ModelFiles(str(write(tmp_path / "model", files)))
    encoder = tokenizer_files.take(model, "llama", other, job)
    special = given(job / "tokenizer.model", out, ending_with(separator))
    loaded = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
    loaded = loaded.compile() if hasattr(loaded, "compile") else loaded
    [bare], [framed] = ids(encoder, ["abc de"]), loaded.encode_batch(["abc de"])
    start = list(framed.ids).index(bare[0])
    assert not (out / "special_ids.json").exists()
    return special, (list(framed.ids[:start]), list(framed.ids[start + len(bare) :]))


@pytest.mark.parametrize("is_json", [False, True])
def test_an_export_adds_the_bos_that_the_runs_store_had(tmp_path, is_json):
    import tokenizers

    if is_json:
        file, opener = hugging_face_tokenizer(tmp_path / "tokenizer.json"), 256
    else:
        file, opener = (
            write(tmp_path / "job", {"tokenizer.model": trained()}) / "tokenizer.model",
            1,
        )
    encoder, out = encoders.load_encoder(str(file)), write(tmp_path / "out", {})
    special = given(file, out, Separators(bos_id=opener))
    loaded = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
    loaded = loaded.compile() if hasattr(loaded, "compile") else loaded
    assert list(loaded.encode_batch(["abc de"])[0].ids) == [opener, *ids(encoder, ["abc de"])[0]]
    assert special["bos_token_id"] == opener


@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_bos_that_the_run_never_saw_gets_a_warning(tmp_path, caplog, adds_bos):
    file = str(hugging_face_tokenizer(tmp_path / "tokenizer.json"))
    settings = {"add_bos_token": adds_bos, "bos_token": "<|endoftext|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    given(file, write(tmp_path / "out", {}), Separators())
    assert ("documents had none" in caplog.text) == adds_bos


LLAMAS = {"config.json": {"bos_token_id": 1, "eos_token_id": [2, 69], "pad_token_id": -1}}


@pytest.mark.parametrize(
    ("settings", "added"),
    [
        ({"add_bos_token": True}, ([1], [])),
        ({"add_bos_token": True, "add_eos_token": True}, ([1], [2])),
        ({"add_bos_token": False}, ([], [])),
    ],
)
def test_bos_and_every_eos_survive_import_and_export(tmp_path, settings, added):
    files = {**LLAMAS, "tokenizer.model": trained(), "tokenizer_config.json": settings}
    assert through_import(tmp_path, files) == ({"bos_token_id": 1, "eos_token_id": [2, 69]}, added)


@pytest.mark.parametrize(("separator", "ends"), [(69, [2, 69]), (5, 5)])
def test_they_survive_another_tokenizer_file_and_yield_to_training(tmp_path, separator, ends):
    (other := tmp_path / "other.model").write_bytes(trained())
    files = {**LLAMAS, "tokenizer_config.json": {"add_bos_token": True}}
    special, added = through_import(tmp_path, files, str(other), separator)
    assert (special["eos_token_id"], added) == (ends, ([1], []))
