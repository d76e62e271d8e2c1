import collections
import itertools
import json
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
import seqio
from corpora import PIECES, documents, hugging_face_tokenizer, write_json_lines
from helpers import TINY, invoke, invoke_json, make
from praxis import base_hyperparams, base_layer

from paxml_exps.data import c4_tasks
from paxml_exps.data.protocols import HasOrigin, Seekable
from paxml_exps.data.readers.demo import train_tokenizer
from paxml_exps.data.store.prepare import Request, prepare
from paxml_exps.data.store.reading import TokenStore
from paxml_exps.data.store.writing import store_writer
from paxml_exps.data.store_input import StoreInput
from paxml_exps.data.store_source import StoreSource
from paxml_exps.errors import InputError
from paxml_exps.formats import manifest
from paxml_exps.params import c4

LENGTH = TINY["MAX_SEQ_LEN"]
FIELDS = ("ids", "labels", "weights", "paddings", "segment_ids", "segment_pos")


def stored(corpus, out, data=None, **options):
    request = Request([str(data or corpus.json)], **{"tokenizer": str(corpus.tokenizer), **options})
    with mock.patch.object(store_writer, "SHARD_LENGTH", 300):
        return str(prepare(request, str(out)).folder)


@pytest.fixture(scope="module")
def store(corpus, tmp_path_factory):
    return stored(corpus, tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def exclaiming(tmp_path_factory):
    """A store of a Hugging Face tokenizer whose id 0 is "!", as GPT-2's is."""
    root = tmp_path_factory.mktemp("exclaiming")
    for name in ("train", "validation"):
        write_json_lines(root / "raw" / f"{name}.jsonl", ["a!!b!", "!!!!!!!!!"])
    tokenizer = hugging_face_tokenizer(root / "tokenizer.json")
    return str(prepare(Request([str(root / "raw")], str(tokenizer), eos=True), f"{root}/s").folder)


def experiment(data, **settings):
    settings = {**TINY, "ICI_MESH_SHAPE": [1, 4, 1], "DATA": str(data), **settings}
    return make(c4.C4SpmdGpt3Tiny, **settings)


def pipeline(data, training=True, settings=None, **fields):
    input_p = experiment(data, **settings or {}).datasets()[not training]
    return base_hyperparams.instantiate(input_p.set(**fields))


def ids_of(source, batches):
    return np.stack([source.get_next().ids for _ in range(batches)])


def drained(source):
    batches = []
    with pytest.raises(StopIteration):
        while True:
            batches.append(source.get_next())
    return batches


def rows(batches):
    """Those that count, with all their fields."""
    return [
        [batch[name][row].tolist() for name in FIELDS]
        for batch in batches
        for row in np.flatnonzero(batch.eval_sample_weights)
    ]


@pytest.mark.short
def test_validation_has_the_rows_of_the_stream(corpus, store):
    from_stream = drained(pipeline(corpus.json, False, corpus.settings()))
    from_store = drained(pipeline(store, False))
    assert rows(from_store) == rows(from_stream)
    assert sum(batch.weights.sum() for batch in from_store) == corpus.scored_tokens(LENGTH)
    specs = base_hyperparams.instantiate(experiment(store).get_input_specs_provider_params())
    for batch in (from_store[0], pipeline(store).get_next()):
        found = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batch)
        assert found == specs.get_input_specs()


def test_validation_cuts_after_each_run_of_documents_as_the_stream_does(corpus, tmp_path):
    texts = documents(manifest.DOCUMENTS_JOINED + 50, seed=3)
    texts[7:7] = ["", " \n", "\x01"]  # two are no documents, and one has no tokens
    write_json_lines(tmp_path / "raw/train.jsonl", corpus.train)
    write_json_lines(tmp_path / "raw/validation.jsonl", texts)
    store = prepare(Request([f"{tmp_path}/raw"], str(corpus.tokenizer)), f"{tmp_path}/store")
    from_stream, from_store = (
        rows(drained(pipeline(data, False, corpus.settings(data) | {"MAX_SEQ_LEN": 1021})))
        for data in (tmp_path / "raw", store.folder)
    )
    assert from_store == from_stream
    assert sum(sum(weights) < 1020 for _, _, weights, *_ in from_store) == 2


def test_mlperfs_tokenized_validation_is_stored_as_it_is(corpus, tmp_path):
    settings = corpus.settings(corpus.mlperf) | {"MAX_SEQ_LEN": 24}
    with mock.patch("paxml_exps.catalog.inputs.is_mlperfs", return_value=True):
        store = stored(corpus, tmp_path, corpus.mlperf)
    from_store = drained(pipeline(store, False, {"MAX_SEQ_LEN": 24}))
    assert rows(from_store) == rows(drained(pipeline(corpus.mlperf, False, settings)))


@pytest.mark.parametrize(("hosts", "batch"), [(1, 1), (1, 1000), (3, 5), (8, 64)])
def test_validation_is_the_same_for_any_batch_and_hosts(store, hosts, batch):
    shares = [
        drained(
            pipeline(store, False, batch_size=batch, num_infeed_hosts=hosts, infeed_host_index=i)
        )
        for i in range(hosts)
    ]
    batches = list(itertools.chain(*zip(*shares, strict=True)))
    assert rows(batches) == rows(drained(pipeline(store, False)))
    assert not any(batch.weights[batch.eval_sample_weights == 0].any() for batch in batches)


def test_validation_starts_again_and_can_be_cut_short(store):
    source = pipeline(store, False, max_windows=5)
    first = rows(drained(source))
    source.reset()
    assert rows(drained(source)) == first == rows(drained(pipeline(store, False)))[:5]


def test_an_epoch_is_the_whole_corpus_and_the_next_is_another_order(corpus, store):
    tokens = [i for text in corpus.train for i in corpus.encode(text)]
    windows = -(-len(tokens) // LENGTH)
    epochs = ids_of(pipeline(store, batch_size=windows), 2)
    ring = bytes(tokens + tokens[:LENGTH])
    for epoch in epochs.tolist():
        assert collections.Counter(tokens) <= collections.Counter(itertools.chain(*epoch))
        starts = [ring.index(bytes(row)) for row in epoch]
        assert abs(np.corrcoef(starts, range(windows))[0, 1]) < 0.3
    assert (epochs[0] == epochs[1]).all(axis=1).mean() < 0.1


def test_batches_depend_on_the_seed_and_not_on_the_hosts(store):
    whole = ids_of(pipeline(store, batch_size=12), 400)
    for hosts in (2, 6):
        share = {"batch_size": 12 // hosts, "num_infeed_hosts": hosts}
        parts = [ids_of(pipeline(store, infeed_host_index=i, **share), 400) for i in range(hosts)]
        assert (np.concatenate(parts, axis=1) == whole).all()
    other = ids_of(pipeline(store, settings={"TRAINING_SEED": 1}, batch_size=12), 400)
    assert (other == whole).all(axis=2).mean() < 0.01


def test_a_seek_gives_the_batch_of_that_step_and_skips_once(store):
    plain = ids_of(pipeline(store), 30)
    source = pipeline(store, settings={"TRAINING_NUM_BATCHES_TO_SKIP": 3})
    assert isinstance(source, Seekable)
    assert (source.peek_padded().ids == plain[3]).all()
    source.seek(20)
    assert (source.get_next_padded().ids == plain[23]).all()
    source.peek_padded()
    (restored := pipeline(store)).set_state(source.get_state())
    assert (restored.get_next().ids == plain[24]).all()
    source.seek(10**12)
    assert source.get_next().ids.any()


def test_the_origin_follows_the_content_and_not_the_place(corpus, store, tmp_path):
    def origin(data):
        return StoreInput.origin(experiment(data).datasets()[0])

    assert issubclass(StoreInput, HasOrigin)
    assert origin(store).tokenizer == manifest.sha256_of(corpus.tokenizer)
    assert origin(store) == origin(shutil.copytree(store, tmp_path / "moved"))
    assert origin(store) == origin(stored(corpus, tmp_path / "from tfds", corpus.tfds))
    assert origin(store).data != origin(stored(corpus, tmp_path / "eos", eos=True)).data


def test_praxis_scores_id_0_and_decodes_to_the_stores_eos(exclaiming):
    chosen = experiment(
        exclaiming, VOCAB_SIZE=384, LOSS_CHUNK_TOKENS=None, ICI_MESH_SHAPE=[1, 1, 1]
    )
    source = base_hyperparams.instantiate(chosen.datasets()[1])
    batch = source.get_next()
    assert source.ids_to_strings(batch.ids[:1], [8]) == ["a!!b!<|endoftext|>!!"]
    assert (batch.labels[0, :15] == 0).sum() == 12

    model = base_hyperparams.instantiate(chosen.task()).model
    assert model.decoder_tpl.eos_id == batch.ids[0, 5] == 256

    def score(batch):
        weights = model.init(jax.random.PRNGKey(0), batch)
        logits = model.apply(weights, batch, method=model.compute_predictions).logits
        return model.apply(weights, batch)[0]["log_pplx"], jax.nn.log_softmax(logits)

    with base_layer.JaxContext.new_context(hparams=base_layer.JaxContext.HParams(do_eval=True)):
        (loss, scored), log_probs = jax.jit(score)(batch)
    assert scored == 15
    expected = -np.asarray(log_probs)[0, np.arange(15), batch.labels[0, :15]].mean()
    assert float(loss) == pytest.approx(expected, rel=1e-5)


class TestMistakes:
    def refused(self, said, data, training=True, **settings):
        with pytest.raises(InputError, match=said):
            StoreInput.origin(experiment(data, **settings).datasets()[not training])

    def test_a_vocabulary_that_is_too_small(self, store, exclaiming):
        self.refused("VOCAB_SIZE is 199.*200 pieces.*prepare the data", store, VOCAB_SIZE=199)
        found = invoke_json("check", "C4SpmdGpt3Tiny", "--data", exclaiming, "--set=VOCAB_SIZE=256")
        assert ["has 257 pieces" in finding["message"] for finding in found["findings"]] == [True]

    def test_another_tokenizer_even_of_the_same_size(self, corpus, store, tmp_path):
        (other := tmp_path / "other.model").write_bytes(train_tokenizer(documents(99, 5), PIECES))
        for tokenizer in (str(other), "t5", "mlperf"):
            self.refused("was made with tokenizer.model", store, TOKENIZER=tokenizer)
            found = invoke_json(
                "check", "C4SpmdGpt3Tiny", "--data", store, "--tokenizer", tokenizer
            )
            assert "TOKENIZER" in [finding["attribute"] for finding in found["findings"]]
        self.refused("does not exist", store, TOKENIZER="absent.model")
        assert pipeline(store, settings={"TOKENIZER": str(corpus.tokenizer)}).get_next().ids.any()

    def test_no_validation(self, corpus, tmp_path):
        store = stored(corpus, tmp_path, corpus.json / "c4-train*")
        self.refused("no validation data.*EVAL_INTERVAL_STEPS=0", store, training=False)
        check = ("check", "C4SpmdGpt3Tiny", "--data", store)
        assert "no validation data" in json.dumps(invoke_json(*check))
        assert invoke(*check, "--set=EVAL_INTERVAL_STEPS=0")[0] == 0

    def test_an_id_that_the_tokenizer_lacks(self, store, tmp_path):
        shard = shutil.copytree(store, tmp_path / "store") / "validation-00000.tokens"
        shard.write_bytes(b"\xff\xff" + shard.read_bytes()[2:])
        with pytest.raises(InputError, match="is damaged"):
            pipeline(shard.parent, False).get_next()
        with pytest.raises(InputError, match="holds an impossible id"):
            TokenStore(store).require_possible(np.array([3, PIECES], np.int32))


class TestAsSeqioSource:
    def targets(self, source, split="train", **options):
        dataset = source.get_dataset(split, **{"shuffle": False, **options})
        return [row["targets"].tolist() for row in dataset.as_numpy_iterator()]

    def test_it_gives_each_document_to_one_host(self, corpus, store):
        source, expected = StoreSource(store), corpus.encode(corpus.train)
        assert self.targets(source) == expected
        assert source.num_input_examples("validation") == len(corpus.validation)
        shards = (seqio.ShardInfo(host, 7) for host in range(7))
        shares = [self.targets(source, shuffle=True, seed=1, shard_info=shard) for shard in shards]
        assert sorted(itertools.chain(*shares)) == sorted(expected)
        assert shares[0] != expected[::7]

    def test_it_feeds_a_task_of_ones_own(self, corpus, store):
        source = StoreSource(store)
        seqio.TaskRegistry.add(
            "from_a_store",
            source=source,
            preprocessors=c4_tasks.INTO_WINDOWS,
            output_features={"targets": seqio.Feature(source.vocabulary, add_eos=False)},
        )
        own = pipeline(store, False, {"EVAL_MIXTURE": "from_a_store"})
        assert rows(drained(own)) == rows(drained(pipeline(store, False)))

    def test_a_real_id_0_is_refused_or_moved(self, exclaiming):
        with pytest.raises(InputError, match="move_id_zero=True"):
            StoreSource(exclaiming)
        source = StoreSource(exclaiming, move_id_zero=True)
        vocabulary, first = source.vocabulary, self.targets(source)[0]
        assert (first.count(257), min(first) > 0, vocabulary.vocab_size) == (3, True, 258)
        assert vocabulary.encode_tf("a!!b!").numpy().tolist() == first[:-1]
        assert vocabulary.decode([*first[:-1], 0, 0]) == "a!!b!"
        assert vocabulary.decode_tf(np.array([first[:2]])).numpy().tolist() == [b"a!"]
