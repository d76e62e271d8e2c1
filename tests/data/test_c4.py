import collections
import io
import itertools
import json
import shutil

import numpy as np
import pytest
import sentencepiece
import seqio
import tensorflow as tf
import zstandard
from corpora import (
    documents,
    hugging_face_tokenizer,
    write_json_lines,
    write_parquet,
    write_tfds,
    write_tfrecord,
)
from helpers import SPECS, TINY, make
from praxis import base_hyperparams
from sentencepiece import sentencepiece_model_pb2
from t5.data import preprocessors

from paxml_exps.catalog.inputs import Inputs
from paxml_exps.catalog.spec import Trait
from paxml_exps.data import tokenizers
from paxml_exps.data.c4_tasks import join_documents, register_c4_task
from paxml_exps.data.readers.demo import demo_folder, train_tokenizer
from paxml_exps.data.readers.discovery import find_corpus
from paxml_exps.data.readers.documents import read_texts
from paxml_exps.data.sources import host_share, source_for
from paxml_exps.data.store.cached import to_prepare
from paxml_exps.data.store_source import StoreSource
from paxml_exps.data.tokenizer_training import train
from paxml_exps.errors import InputError
from paxml_exps.params import c4

LENGTH = TINY["MAX_SEQ_LEN"]


def experiment(**settings):
    return make(c4.C4SpmdGpt3Tiny, **{**TINY, "ICI_MESH_SHAPE": [1, 4, 1], **settings})


def windows(settings, **fields):
    """The tokens of each validation window that counts."""
    pipeline = base_hyperparams.instantiate(experiment(**settings).datasets()[1].set(**fields))
    found = []
    while True:
        try:
            batch = pipeline.get_next()
        except StopIteration:
            return found
        rows = zip(batch.ids, batch.labels, batch.weights, batch.eval_sample_weights, strict=True)
        found += [[ids[0], *labels[weights > 0]] for ids, labels, weights, real in rows if real]
        assert not batch.weights[batch.eval_sample_weights == 0].any()


@pytest.mark.short
@pytest.mark.parametrize("layout", ["json", "tfds", "mlperf"])
def test_validation_is_every_token_once_in_order(corpus, layout):
    found = windows(corpus.settings(getattr(corpus, layout)))
    assert list(itertools.chain(*found)) == corpus.validation_ids
    assert {len(window) for window in found[:-1]} == {LENGTH}


def test_validation_windows_are_the_same_for_any_number_of_hosts(corpus):
    hosts = [
        windows(corpus.settings(), num_infeed_hosts=3, infeed_host_index=host, batch_size=5)
        for host in range(3)
    ]
    ids = corpus.validation_ids
    alone = [ids[start : start + LENGTH] for start in range(0, len(ids), LENGTH)]
    assert sorted(itertools.chain(*hosts)) == sorted(alone)


WRITERS = {
    "parquet": write_parquet,
    "tfrecord": write_tfrecord,
    "json": lambda path, texts: path.write_text(json.dumps(texts)),
    "txt.zst": lambda path, texts: path.write_bytes(zstandard.compress("\n".join(texts).encode())),
    "csv": lambda path, texts: path.write_text("\n".join(["text", *texts])),
}


@pytest.mark.parametrize("ending", WRITERS)
def test_every_format_streams_and_can_be_checkpointed(corpus, tmp_path, ending):
    WRITERS[ending](tmp_path / f"train.{ending}", corpus.train)
    rows = source_for(find_corpus(str(tmp_path)).train, "train").get_dataset(shuffle=False)
    first, second = iter(rows), iter(rows)
    texts = [next(first)["text"].numpy().decode() for _ in range(30)]
    saved = tf.train.Checkpoint(at=first).write(str(tmp_path / "saved"))
    tf.train.Checkpoint(at=second).read(saved).assert_consumed()
    texts += [row["text"].numpy().decode() for row in second]
    assert [text.removesuffix("\n") for text in texts] == corpus.train


def test_plain_text_streams_with_its_newlines_and_is_told_from_the_first_releases(corpus, tmp_path):
    (tmp_path / "train.txt").write_text("abc\n\nde\n")
    (keeping := tmp_path / "keeping.model").write_bytes(train(corpus.train, 400, threads=1))

    def streamed(tokenizer, **options):
        name = register_c4_task(Inputs(str(tmp_path), str(tokenizer), None), "train", **options)
        task = seqio.get_mixture_or_task(name)
        [row] = task.get_dataset({"targets": 99}, "train", shuffle=False).as_numpy_iterator()
        return task.output_features["targets"].vocabulary.decode(row["targets"]), task.source

    released = ["train.txt", 8]
    text, source = streamed(keeping)
    assert (text, source.signature() == released) == ("abc\n\n de\n", False)
    for text, source in (streamed(keeping, keeps_newlines=False), streamed(corpus.tokenizer)):
        assert (text, source.signature()) == ("abc de", released)


def test_stores_with_one_tokenizer_mix(corpus, tmp_path):
    for name in ("first_copy", "second_copy"):
        source = StoreSource(shutil.copytree(corpus.store, tmp_path / name))
        features = {"targets": seqio.Feature(source.vocabulary, add_eos=False)}
        seqio.TaskRegistry.add(name, source=source, output_features=features)
    mixture = seqio.MixtureRegistry.add("two_copies", ["first_copy", "second_copy"], 1.0)
    rows = mixture.get_dataset(None, "train", shuffle=False, num_epochs=1).as_numpy_iterator()
    ids, expected = [row["targets"].tolist() for row in rows], corpus.encode(corpus.train)
    assert ids.count(expected[0]) == 2 and all(document in expected for document in ids)
    assert source.vocabulary != seqio.SentencePieceVocabulary(
        str(demo_folder() / "tokenizer.model")
    )


@pytest.mark.parametrize("layout", ["json", "tfds"])
@pytest.mark.parametrize("hosts", [2, 5])
def test_hosts_get_disjoint_even_shares_even_of_fewer_files(corpus, layout, hosts):
    source = source_for(find_corpus(str(getattr(corpus, layout))).train, "train")
    shards = (seqio.ShardInfo(host, hosts) for host in range(hosts))
    shares = [
        [row["text"].decode() for row in source.get_dataset(shard_info=shard).as_numpy_iterator()]
        for shard in shards
    ]
    assert sorted(itertools.chain(*shares)) == sorted(corpus.train)
    assert {len(share) for share in shares} == {len(corpus.train) // hosts}


def test_documents_are_joined_as_t5_joins_them(monkeypatch):
    monkeypatch.setattr("paxml_exps.formats.manifest.DOCUMENTS_JOINED", 8)
    short = tf.data.Dataset.range(12).map(
        lambda n: {"targets": tf.range(tf.cast(n % 5, tf.int32)) * 2}
    )
    ours, theirs = join_documents(short), preprocessors.reduce_concat_tokens(short, batch_size=8)
    runs = [[row["targets"].tolist() for row in ds.as_numpy_iterator()] for ds in (ours, theirs)]
    assert runs[0] == runs[1] and len(runs[0]) == 2


def test_a_host_of_a_pod_opens_few_files():
    files = [str(number) for number in range(1024)]
    assert max(len(host_share(files, host, 384)) for host in range(384)) == 4


def test_training_is_the_corpus_in_full_windows_and_is_reshuffled(corpus):
    def first_batches(**settings):
        input_p = experiment(**corpus.settings(), **settings).datasets()[0].set(batch_size=64)
        pipeline = base_hyperparams.instantiate(input_p)
        assert pipeline.mixture_name in seqio.TaskRegistry.names()
        return np.stack([pipeline.get_next().ids for _ in range(8)])

    batches = first_batches()
    rows = batches.reshape(-1, LENGTH)
    tokens = collections.Counter(i for text in corpus.train for i in corpus.encode(text))
    epoch = tokens.total() // LENGTH
    assert set(np.unique(rows)) <= {0, *tokens}
    assert (rows != 0).mean() > 0.99
    assert len(rows) > 2 * epoch
    assert (rows[:epoch] == rows[epoch : 2 * epoch]).all(axis=1).mean() < 0.1
    assert (first_batches(TRAINING_NUM_BATCHES_TO_SKIP=2)[:6] == batches[2:]).all()


def test_the_seven_32k_experiments_default_to_t5():
    defaults = collections.Counter(
        (spec.values.VOCAB_SIZE < 33_000, spec.values.DEFAULT_TOKENIZER)
        for spec in SPECS.values()
        if spec.has(Trait.C4) and ".c4." in spec.path
    )
    assert set(defaults) == {(True, "t5"), (False, "mlperf")}
    assert defaults[True, "t5"] == 7


def test_the_demo_holds_out_text_that_is_not_trained_on():
    train, held_out = (
        set(read_texts(str(demo_folder() / name))) for name in ("train.jsonl", "validation.jsonl")
    )
    assert len(train) > 10 * len(held_out) > 300
    assert not train & held_out


@pytest.mark.parametrize("name", ["train.jsonl", "validation.jsonl", "tokenizer.model"])
def test_a_damaged_demo_cache_is_made_again(name, caplog):
    whole = (file := demo_folder() / name).read_bytes()
    file.write_bytes(whole[: len(whole) // 2])
    assert (demo_folder() / name).read_bytes() == whole
    assert f"{name}, of the demo's cache, had changed or was damaged" in caplog.text


def test_the_command_line_beats_the_environment_which_beats_the_class(monkeypatch):
    class Own(c4.C4SpmdGpt3Tiny):
        DATA = "of the class"

    assert Own().datasets()[0].data == "of the class"
    monkeypatch.setenv("PAXML_EXPS_DATA", "of the environment")
    assert Own().datasets()[0].data == "of the environment"
    assert make(Own, DATA="given").datasets()[0].data == "given"


class TestMistakes:
    def refused(self, said, **settings):
        with pytest.raises(InputError, match=said):
            experiment(**settings).validate()

    def test_no_data(self):
        self.refused(r"(?s)No data is given.*PAXML_EXPS_DATA.*allenai/c4", VOCAB_SIZE=50304)

    def test_no_validation_unless_it_is_turned_off(self, corpus, tmp_path):
        write_json_lines(tmp_path / "c4-train.json", corpus.train)
        self.refused("no validation data", **corpus.settings(tmp_path))
        experiment(**corpus.settings(tmp_path), EVAL_INTERVAL_STEPS=0).validate()

    def test_empty_files(self, corpus, tmp_path):
        write_json_lines(tmp_path / "train.json", corpus.train)
        write_json_lines(tmp_path / "validation.json", [])
        self.refused("no documents in .*validation.json", **corpus.settings(tmp_path))

    def test_tokenizer_missing_or_of_another_kind(self, corpus, tmp_path):
        data = {"DATA": str(corpus.json), "VOCAB_SIZE": 50304}
        self.refused(r"(?s)No tokenizer is given.*nvjax-svc-0/assets", **data)
        self.refused("does not exist", **data, TOKENIZER=str(tmp_path / "x.model"))
        self.refused("is a folder.*tokenizer.model", **data, TOKENIZER=str(corpus.tokenizer.parent))
        (tmp_path / "x.json").write_text("{}")
        self.refused("as a SentencePiece model", **data, TOKENIZER=str(tmp_path / "x.json"))

    def test_a_hugging_face_tokenizer_gets_a_store(self, corpus, tmp_path):
        tokenizer = str(hugging_face_tokenizer(tmp_path / "tokenizer.json"))
        settings = {"DATA": str(corpus.json), "TOKENIZER": tokenizer, "VOCAB_SIZE": 384}
        (made := experiment(**settings)).validate()
        assert [each.cls.__name__ for each in made.datasets()] == ["StoreInput"] * 2

    def test_tokenizer_larger_than_the_vocabulary(self, corpus):
        self.refused("VOCAB_SIZE is 199.*200 pieces", **corpus.settings(), VOCAB_SIZE=199)
        with pytest.raises(InputError, match="200 pieces"):
            windows({**corpus.settings(), "VOCAB_SIZE": 199})

    def test_tokenizer_whose_id_0_is_dropped(self, corpus, tmp_path, caplog):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(corpus.train), model_writer=model, vocab_size=60, minloglevel=2
        )
        (tmp_path / "x.model").write_bytes(model.getvalue())
        tokenizers.load_tokenizer(Inputs(None, str(tmp_path / "x.model"), 256))
        assert "unknown characters are not scored" in caplog.text
        raw = [str(corpus.json)]  # so only a run that began as a stream goes on as one
        stored = [to_prepare(raw, str(tmp_path / "x.model"), False, as_) for as_ in (None, "a")]
        assert stored == [raw, []]

    def test_a_tokenizer_that_asks_for_what_the_stream_lacks(self, corpus, tmp_path, caplog):
        (tmp_path / "tokenizer_config.json").write_text('{"add_eos_token": true}')
        register_c4_task(
            Inputs(str(corpus.json), shutil.copy(corpus.tokenizer, tmp_path), None), "train"
        )
        assert "streamed files get neither" in caplog.text

    def test_tokenized_validation_of_another_tokenizer(self, corpus, tmp_path):
        def settings(pieces):
            path = tmp_path / f"{pieces}.model"
            path.write_bytes(train_tokenizer(documents(50, seed=7)[::-1], pieces))
            return {"DATA": str(corpus.mlperf), "TOKENIZER": str(path)}

        self.refused("has ids up to .* VOCAB_SIZE is 64", **settings(64), VOCAB_SIZE=64)
        self.refused("was not made by .*64.model", **settings(64))
        larger = sentencepiece_model_pb2.ModelProto.FromString(corpus.tokenizer.read_bytes())
        for number in range(60_000):
            larger.pieces.add(piece=f"extra{number}")
        (tmp_path / "larger.model").write_bytes(larger.SerializeToString())
        beyond = {"TOKENIZER": str(tmp_path / "larger.model"), "VOCAB_SIZE": 61_000}
        self.refused("was not made by .*larger.model", DATA=str(corpus.mlperf), **beyond)

    def test_another_tokenizer_gets_mlperfs_text_validation(self, corpus, tmp_path):
        splits = {"train2": corpus.train, "validation_24567exp": corpus.validation}
        write_tfds(tmp_path / "3.0.4", splits)
        write_tfds(tmp_path / "3.0.5", {"validation_tokenized_5662seqs": [[50_000]] * 2}, "ids")
        assert list(itertools.chain(*windows(corpus.settings(tmp_path)))) == corpus.validation_ids

    def test_a_bad_line_deep_in_a_file(self, corpus, tmp_path):
        write_json_lines(tmp_path / "train.json", corpus.train)
        with write_json_lines(tmp_path / "validation.json", corpus.validation).open("a") as file:
            file.write('{"text": "cut')
        with pytest.raises(InputError, match=r"^\S+validation.json, line 26: it is not JSON"):
            windows(corpus.settings(tmp_path))

    def test_tfds_files_missing_or_cut_short(self, corpus, tmp_path):
        shard = "c4/en/3.0.1/c4-validation.tfrecord-00001-of-00002"
        (shutil.copytree(corpus.tfds, tmp_path / "a") / shard).unlink()
        self.refused("lacks 1 of its files", **corpus.settings(tmp_path / "a"))
        cut = shutil.copytree(corpus.tfds, tmp_path / "b") / shard
        cut.write_bytes(cut.read_bytes()[:-30])
        with pytest.raises(InputError, match="is damaged"):
            windows(corpus.settings(tmp_path / "b"))

    def test_an_unregistered_mixture(self, corpus):
        self.refused("no task or mixture 'absent'", **corpus.settings(), EVAL_MIXTURE="absent")
