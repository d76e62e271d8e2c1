"""The bytes that a validation counts are those of the text, by any tokenizer and on any input."""

import json
import math
import shutil
from pathlib import Path

import chat_cases
import chatting
import pytest
import seqio
import tensorflow as tf
from corpora import documents, hugging_face_tokenizer, write_json_lines
from helpers import TINY, make
from paxml import seqio_input
from praxis import base_hyperparams, pax_fiddle

from paxml_exps.data import tokenizer_training
from paxml_exps.data.store import encoders, spelling
from paxml_exps.data.store.prepare import Request, prepare
from paxml_exps.data.store.reading import TokenStore
from paxml_exps.data.store_source import StoreSource
from paxml_exps.params import c4
from paxml_exps.training.feeding.scored_bytes import ScoredBytes

# The first token, which is never scored, is "a" or the dummy prefix with it.
TEXTS = ["a  b\tnée", " 東京 🙂\n", "<0x41> Ġ \xad!", *documents(12, seed=2)]
SIZE = len("".join(TEXTS).encode())
WHOLE = 2048


def opened(data, seq_len=WHOLE, tokenizer=None, **fields):
    settings = {"DATA": str(data), "TOKENIZER": tokenizer and str(tokenizer), "VOCAB_SIZE": 512}
    experiment = make(c4.C4SpmdGpt3Tiny, **TINY | settings | {"MAX_SEQ_LEN": seq_len})
    return base_hyperparams.instantiate(experiment.datasets()[1].set(batch_size=2, **fields))


def counted(reader, batches=math.inf):
    """The figures of a model that spends one bit on each token."""
    counter, tokens = ScoredBytes(reader), 0
    while (batches := batches - 1) >= 0:
        try:
            counter.add(batch := reader.get_next_padded())
        except StopIteration:
            break
        tokens += int(batch.weights.sum())
    assert counter.figures(1.0, tokens + 1) == {}
    figures = counter.figures(math.log(2), tokens)
    assert not figures or figures["eval_bits_per_byte"] == pytest.approx(
        tokens / figures["eval_bytes"]
    )
    return figures


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("spelling")
    for split in ("train", "validation"):
        write_json_lines(root / "raw" / f"{split}.jsonl", TEXTS)
    (root / "pieces.model").write_bytes(tokenizer_training.train(documents(120, seed=1), 400, 1))
    hugging_face_tokenizer(root / "bytes.json")
    return root


def stored(root, out, tokenizer, **options):
    return prepare(Request([str(root / "raw")], str(root / tokenizer), **options), str(out)).folder


def metaspace_tokenizer(path, **settings):
    """A tokenizer.json as Llama 2's is, with a dummy prefix, and bytes for unknown letters."""
    tokens = ["<unk>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    model = {"type": "BPE", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": ["▁ a"]}
    config = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": tokens[n], "special": True, **flags} for n in (0, 1)],
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": model | {"unk_token": "<unk>", "byte_fallback": True},
    }
    path.write_text(json.dumps(config | settings))
    return path


@pytest.mark.parametrize("eos", [False, True])
@pytest.mark.parametrize("tokenizer", ["pieces.model", "bytes.json", "metaspace.json"])
def test_every_tokenizer_counts_the_bytes_of_the_text(root, tmp_path, tokenizer, eos):
    metaspace_tokenizer(root / "metaspace.json")
    store = stored(root, tmp_path / "store", tokenizer, eos=eos)
    first = TokenStore(store).split("validation").document(0)[0]
    unscored = len(encoders.load_encoder(str(root / tokenizer)).token_of(int(first)).strip("▁"))
    found = counted(opened(store))
    assert found["eval_bytes"] == SIZE - unscored
    in_windows = counted(opened(store, 5))
    of_bytes = counted(opened(stored(root, tmp_path / "other", "bytes.json")))
    assert in_windows["eval_text"] == found["eval_text"] == of_bytes["eval_text"]
    assert spelling.text_of(TokenStore(store)) == found["eval_text"]
    assert counted(opened(store, 5), batches=3)["eval_text"] != found["eval_text"]


@pytest.mark.families
def test_raw_files_count_as_their_store_does_on_each_host(root, tmp_path):
    store, tokenizer = stored(root, tmp_path / "store", "pieces.model"), root / "pieces.model"
    hosts = [counted(opened(store, 7, num_infeed_hosts=2, infeed_host_index=n)) for n in (0, 1)]
    whole = counted(opened(root / "raw", 7, tokenizer))
    assert whole == counted(opened(store, 7))
    assert whole["eval_bytes"] == sum(each["eval_bytes"] for each in hosts)


def test_what_a_tokenizer_loses_counts_no_bytes_and_makes_another_text(root, tmp_path, corpus):
    write_json_lines(tmp_path / "raw/train.jsonl", ["a"])
    write_json_lines(tmp_path / "raw/validation.jsonl", ["b", "ab 東京 cd"])
    lossy, whole = (
        counted(opened(stored(tmp_path, tmp_path / tokenizer.stem, tokenizer)))
        for tokenizer in (corpus.tokenizer, root / "bytes.json")
    )
    assert lossy["eval_bytes"] - len("ab  cd") in (0, 1)  # if "b" follows a prefix of its own
    assert whole["eval_bytes"] == len("ab 東京 cd".encode())
    assert lossy["eval_text"] != whole["eval_text"]


def test_chats_count_only_their_answers_whatever_the_template(tmp_path):
    answers = ["Oui, à côté.", "No 🙂"]
    rows = [
        {"messages": [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": a}]}
        for a in answers
    ]
    found = []
    for family in ("smollm2", "llama"):
        chat_cases.write_tokenizer(tmp_path / family, family)
        found.append(counted(opened(chatting.prepared(tmp_path / family, rows, rows), 512)))
    assert [each["eval_bytes"] for each in found] == [len("".join(answers).encode())] * 2
    assert found[0]["eval_text"] == found[1]["eval_text"]


def own_input(name, source, vocabulary, *preprocessors):
    features = {"targets": seqio.Feature(vocabulary, add_eos=False)}
    config = pax_fiddle.Config(
        seqio_input.SeqIOInput,
        name=name,
        mixture_or_task=seqio.Task(name, source, features, preprocessors),
        split_name="validation",
        task_feature_lengths={"targets": 512},
        feature_converter=seqio_input.LanguageModelFeatures(),
        batch_size=5,
        reset_for_eval=True,
    )
    return base_hyperparams.instantiate(config)


@pytest.mark.families
def test_tasks_of_ones_own_are_counted_if_their_vocabulary_is_known(root, tmp_path):
    def read(split, shuffle_files, seed=None):
        return tf.data.Dataset.from_tensor_slices({"targets": TEXTS})

    texts, tokenize = seqio.FunctionDataSource(read, ["validation"]), seqio.preprocessors.tokenize
    pieces = seqio.SentencePieceVocabulary(str(root / "pieces.model"))
    moved = StoreSource(stored(root, tmp_path / "store", "bytes.json"), move_id_zero=True)
    found = [
        counted(own_input("in_pieces", texts, pieces, tokenize)),
        counted(own_input("in_bytes", texts, seqio.ByteVocabulary(), tokenize)),
        counted(own_input("moved", moved, moved.vocabulary)),
    ]
    assert {(f["eval_bytes"], f["eval_text"]) for f in found} == {(SIZE, found[0]["eval_text"])}
    assert counted(own_input("of_ids", moved, seqio.PassThroughVocabulary(300))) == {}


def test_a_tokenizer_whose_tokens_do_not_add_up_to_the_text_gives_no_bytes(tmp_path):
    splits = {"normalizer": None, "pre_tokenizer": {"type": "Whitespace"}}
    assert spelling.of_tokenizer(metaspace_tokenizer(tmp_path / "t", **splits).read_bytes()) is None
    of_words = shutil.copytree(Path(__file__).with_name("store_version_1"), tmp_path / "store")
    assert counted(opened(of_words)) == {}
    assert spelling.of_tokenizer(b"no tokenizer") is None
