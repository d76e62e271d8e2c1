"""The batches of a mixture, and the boundaries of documents within them."""

import itertools

import jax
import numpy as np
import pytest
from helpers import TINY, make
from mixing import make_store
from praxis import base_hyperparams, base_layer, py_utils

from paxml_exps.data.store import boundaries
from paxml_exps.data.store.reading import TokenStore
from paxml_exps.params import c4, smol

SMALL = {**TINY, "VOCAB_SIZE": 512, "ICI_MESH_SHAPE": [1, 1, 1], "PERCORE_BATCH_SIZE": 8}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixture")
    return [make_store(root, name, eos=False) for name in ("web", "code", "books")]


def pipeline(data, which=0, fields=None, **settings):
    input_p = make(c4.C4SpmdGpt3Tiny, **SMALL, DATA=data, **settings).datasets()[which]
    return base_hyperparams.instantiate(input_p.set(**fields or {}))


def rows(source, batches):
    return np.concatenate([source.get_next().ids for _ in range(batches)])


def test_each_corpus_gives_the_rows_that_it_gives_alone_on_any_number_of_hosts(stores):
    mixed = rows(pipeline(stores[:2], DATA_WEIGHTS=[3, 1]), 8)
    web, code = (rows(pipeline(store), 6) for store in stores[:2])
    is_web = np.isin(mixed[:, 0], web)
    assert np.array_equal(mixed[is_web], web) and np.array_equal(mixed[~is_web], code[:16])
    shares = [{"num_infeed_hosts": 4, "infeed_host_index": i, "batch_size": 2} for i in range(4)]
    hosts = [pipeline(stores[:2], fields=share, DATA_WEIGHTS=[3, 1]) for share in shares]
    for host in hosts:
        host.seek(5)
    assert np.array_equal(np.concatenate([rows(host, 1) for host in hosts]), mixed[40:48])


def test_another_mixture_takes_over_without_repeating_a_row(stores):
    before, after = (
        pipeline(stores[:2], DATA_WEIGHTS=[3, 1]),
        pipeline(stores[1:], DATA_WEIGHTS=[1, 1]),
    )
    after.take_over(4, before.rows_given(4))
    after.seek(4)
    code, books, found = rows(pipeline(stores[1]), 2), rows(pipeline(stores[2]), 1), rows(after, 2)
    assert np.array_equal(found[::2], code[8:]) and np.array_equal(found[1::2], books)


def test_a_mixture_in_a_bucket_gives_the_same_batches_and_boundaries(stores, bucket):
    from paxml_exps import storage

    copies = [bucket / "web", bucket / "code"]
    for store, copy in zip(stores, copies, strict=False):
        for name in storage.at(store).children():
            (storage.at(copy) / name).write((storage.at(store) / name).read())
    near, far = (pipeline(data, RESET_AT_DOCUMENTS=True) for data in (stores[:2], copies))
    for _ in range(4):
        np.testing.assert_equal(dict(far.get_next()), dict(near.get_next()))
    far.close()


@pytest.mark.parametrize("entries", [2, 5, 4096])
def test_every_end_of_a_document_is_found_also_across_shards(stores, monkeypatch, entries):
    monkeypatch.setattr(boundaries, "_ENTRIES_READ", entries)
    tokens = TokenStore(stores[0]).split("train")
    true = np.zeros(tokens.length, np.int32)
    true[np.cumsum(np.concatenate([*tokens.document_lengths()])) - 1] = 1
    for start, size in itertools.product(range(0, tokens.length, 37), (1, 16, 900)):
        boundaries.Boundaries(tokens).mark(found := np.zeros(size, np.int32), start)
        assert np.array_equal(found, np.take(true, range(start, start + size), mode="wrap"))


def one_by_one(batch):
    """Each piece of a document in a row of its own, with its labels, and without segments."""
    places = [
        (row, segments == number)
        for row, segments in enumerate(batch.segment_ids)
        for number in range(1, segments.max() + 1)
    ]
    sizes, length = np.array([mask.sum() for _, mask in places]), batch.ids.shape[1]
    moved = {
        key: np.array([np.pad(batch[key][row, at], (0, length - at.sum())) for row, at in places])
        for key in ("ids", "labels", "weights")
    }
    masks = boundaries.masks(sizes, np.zeros_like(moved["ids"]))
    return py_utils.NestedMap(masks | moved | {"paddings": 1 - moved["weights"]})


@pytest.mark.parametrize(
    ("cls", "attention"), [(c4.C4SpmdGpt3Tiny, "plain"), (smol.SmolTiny, "flash")]
)
def test_packed_documents_cost_what_they_cost_one_by_one(stores, cls, attention):
    if attention == "flash" and not hasattr(jax, "shard_map"):
        pytest.skip("needs Python 3.11")
    more = {"NUM_KV_HEADS": 1} if cls is smol.SmolTiny else {}
    settings = {**SMALL, **more, "ICI_MESH_SHAPE": None, "ATTENTION": attention, "NUM_LAYERS": 1}
    model = base_layer.instantiate(make(cls, **settings).task().model)
    packed, glued = (
        pipeline(stores[0], 1, RESET_AT_DOCUMENTS=on).get_next() for on in (True, False)
    )
    assert packed.segment_ids.max() > 1 and np.array_equal(packed.weights, glued.weights)

    def run():
        weights = jax.tree.map(lambda w: 20 * w, model.init(jax.random.PRNGKey(0), packed))
        batches = packed, one_by_one(packed), glued
        return [model.apply(weights, batch)[0]["log_pplx"] for batch in batches]

    with base_layer.JaxContext.new_context():
        together, apart, unmasked = np.array(jax.jit(run)())
    assert together == pytest.approx(apart, rel=1e-5)
    assert abs(unmasked[0] - together[0]) > 1e-3
