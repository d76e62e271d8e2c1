"""What users keep: a store of each version, and the order of its batches. Neither may change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import invoke, invoke_json
from praxis import base_hyperparams, pax_fiddle

from paxml_exps.data.readers.discovery import find_corpus
from paxml_exps.data.store import order, reading, store_file
from paxml_exps.data.store_input import StoreInput
from paxml_exps.errors import InputError

VERSION_1 = Path(__file__).with_name("store_version_1")


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "store")


@pytest.mark.short
def test_a_store_of_version_1_opens():
    report = invoke_json("data", "inspect", VERSION_1, "--samples=9")
    assert [sample["text"] for sample in report["train"]["samples"]] == [
        "a b c d e",
        "f g",
        "h i j k l m",
        "n",
        "o p q r",
    ]
    assert (report["train"]["tokens"], report["train"]["shards"]) == (18, 2)
    assert (report["validation"]["documents"], report["validation"]["tokens"]) == (1, 3)


def test_a_store_of_version_2_opens():
    report = invoke_json("data", "inspect", VERSION_1.with_name("store_version_2"), "--window=8")
    assert [sample["text"] for sample in report["train"]["samples"]] == ["a b c d e", "f g"]
    assert (report["format_version"], report["train"]["tokens"]) == (2, 7)
    assert (report["train"]["lengths"]["min"], report["tokenizer"]["bos_id"]) == (2, 25)
    assert report["window"]["ids"] == [2, 3, 4, 26, 25, 5, 6, 26]
    assert report["window"]["document_starts"] == [4]


def test_a_store_with_block_checksums_opens_and_needs_no_file_read_whole(monkeypatch):
    """Its training shard has two blocks of ids, and two of its index."""
    folder = VERSION_1.with_name("store_version_2_with_sums")
    report = invoke_json("data", "inspect", folder)
    assert (report["has_block_checksums"], report["train"]["tokens"]) == (True, 6600)
    monkeypatch.delattr(store_file.StoreFile, "prove")
    tokens = reading.TokenStore(folder).split("train")
    assert [tokens.document(number).tolist() for number in (0, 1099)] == [
        [25, 0, 1, 2, 3, 4, 5, 26],
        [25, 19, 20, 21, 22, 23, 24, 26],
    ]


@pytest.mark.short
def test_the_batches_of_version_1_are_those_of_the_first_release():
    input_p = pax_fiddle.Config(StoreInput, data=str(VERSION_1), seq_len=4, batch_size=2)
    source = base_hyperparams.instantiate(input_p.set(is_training=True, input_random_seed=9876))
    assert [source.get_next().ids.tolist() for _ in range(4)] == [
        [[3, 4, 26, 5], [26, 13, 26, 14]],
        [[14, 15, 16, 17], [26, 0, 1, 2]],
        [[6, 26, 7, 8], [9, 10, 11, 12]],
        [[26, 7, 8, 9], [26, 13, 26, 14]],
    ]
    source.seek(100_000)
    assert source.get_next().ids.tolist() == [[11, 12, 26, 13], [7, 8, 9, 10]]
    assert StoreInput.origin(input_p).data == (
        "4d520ead6b7cee1ee339f273e9ed2d53cf62a55e79fc894af9d27c45950d4e3e"
    )


def test_the_order_of_a_corpus_as_large_as_c4_is_that_of_the_first_release():
    rows = np.array([0, 1, 1536 * 4000, 10**10])
    starts = order.window_starts(rows, tokens=174_000_000_001, length=2048, seed=9876)
    assert starts.tolist() == [90363117973, 85075229077, 76029759893, 43125526780]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 16, 17, 1000, 4097])
def test_an_epoch_is_a_permutation(size):
    assert sorted(order.shuffled(np.arange(size), size, seed=1, epoch=2)) == list(range(size))


def test_any_window_is_as_likely_to_come_first():
    firsts = [order.shuffled(np.arange(1), 10, seed=0, epoch=epoch)[0] for epoch in range(1000)]
    assert 60 < np.bincount(firsts).min() <= np.bincount(firsts).max() < 140


def test_more_shards_than_may_be_open_at_once(monkeypatch):
    monkeypatch.setattr(reading, "_MOST_OPEN", 1)
    reading.TokenStore(VERSION_1).split("train").copy_to(ids := np.empty(50, np.int32), 20)
    assert ids[:3].tolist() == [16, 17, 26]
    assert (ids[23:] == ids[:-23]).all()


def test_a_changed_byte_fails_inspection(copy):
    (shard := copy / "train-00001.tokens").write_bytes(b"\x07" + shard.read_bytes()[1:])
    status, said = invoke("data", "inspect", copy)
    assert (status, "train-00001.tokens is damaged" in said) == (1, True)
    assert "were not verified" in invoke("data", "inspect", copy, "--no-verify")[1]


@pytest.mark.parametrize(
    ("name", "cut", "said"),
    [
        ("train-00001.tokens", 2, "has .* bytes, not"),
        ("validation-00000.index", None, "Cannot read .*validation-00000.index"),
        ("tokenizer.json", 1, "its checksum has changed"),
        ("manifest.json", 40, "manifest.json is damaged"),
        ("manifest.json", None, "Cannot read .*manifest.json"),
    ],
)
def test_a_partial_copy_does_not_open(copy, name, cut, said):
    (copy / name).write_bytes((copy / name).read_bytes()[:-cut]) if cut else (copy / name).unlink()
    with pytest.raises(InputError, match=said):
        find_corpus(str(copy))


def test_a_later_version_is_refused_and_a_new_key_is_not(copy):
    record = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps(record | {"new": 1}))
    assert invoke("data", "inspect", copy)[0] == 0
    (copy / "manifest.json").write_text(json.dumps(record | {"format_version": 4}))
    assert "version 4, and this release reads up to 3" in invoke("data", "inspect", copy)[1]


def test_a_path_beside_the_store_says_where_it_is(copy):
    assert find_corpus(str(copy / "manifest.json")) == find_corpus(str(copy))
    with pytest.raises(InputError, match=f"own folder as --data: {copy}"):
        find_corpus(str(copy.parent))
    assert "is not a token store" in invoke("data", "inspect", copy.parent)[1]
