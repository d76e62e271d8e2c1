"""A store of chats: writing it, inspecting it, and the batches that it gives."""

import collections
import json
import random
import shutil
from unittest import mock

import numpy as np
import pytest
from bucket import contents
from chat_cases import FOLDER, assistant, chats, user, write_rows
from chatting import examples, prepared
from helpers import invoke, invoke_json
from praxis import base_hyperparams, pax_fiddle

import paxml_exps as px
from paxml_exps.catalog.corpora import packing
from paxml_exps.data.input_specs import static_specs
from paxml_exps.data.store import prepare as preparation
from paxml_exps.data.store.writing import appending, store_writer
from paxml_exps.data.store_input import StoreInput
from paxml_exps.errors import InputError
from paxml_exps.formats.manifest import read_manifest
from paxml_exps.formats.stored_chats import ID_BITS, TRAINED

VERSION_3 = FOLDER.with_name("data") / "store_version_3"
LENGTH = 256


def config(store, **fields):
    fields = {"batch_size": 4, "num_infeed_hosts": 1, "is_training": True, **fields}
    return pax_fiddle.Config(StoreInput, data=str(store), **{"seq_len": LENGTH, **fields})


def batches(store, count, step=0, **fields):
    source = base_hyperparams.instantiate(config(store, **fields))
    source.seek(step)
    found = [source.get_next() for _ in range(count)]
    source.close()
    return {key: np.concatenate([batch[key] for batch in found]) for key in found[0]}


def segments(batch):
    """Each segment as the store would hold it, after a check of its labels and positions."""
    for row, numbers in enumerate(batch["segment_ids"]):
        assert (batch["paddings"][row] == (numbers == 0)).all()
        assert not batch["weights"][row, numbers == 0].any()
        for number in range(1, numbers.max() + 1):
            names = "ids", "labels", "weights", "segment_pos"
            ids, labels, weights, places = (batch[name][row, numbers == number] for name in names)
            assert (places == np.arange(len(ids))).all()
            assert (labels[:-1] == ids[1:]).all() and not weights[-1]
            yield tuple(ids | np.roll(weights, 1).astype(np.int32) * TRAINED)


@pytest.mark.short
def test_a_store_of_version_3_opens_and_gives_the_same_batches():
    report = invoke_json("data", "inspect", VERSION_3)
    assert (report["format_version"], report["train"]["documents"]) == (3, 6)
    batch = batches(VERSION_3, 1, input_random_seed=1)
    assert [len(each) for each in segments(batch)] == [
        57,
        50,
        45,
        104,
        86,
        57,
        104,
        86,
        57,
        57,
        50,
        45,
    ]
    assert batch["weights"].sum() == 184


def test_inspect_marks_the_trained_tokens(model):
    rows = [{"messages": [user("Hi"), assistant(text)]} for text in ("Ho", " ", "o" * 99)]
    store = prepared(model, rows, max_length=60)
    said = invoke("data", "inspect", store)[1]
    assert "Hi<|im_end|>\n<|im_start|>assistant\n[[Ho<|im_end|>]]\n" in said
    assert ["train", "1", "2", "45", "3", "6.7%"] in [line.split() for line in said.splitlines()]
    pairs = prepared(model, [{"prompt": "Hi", "chosen": "Ho", "rejected": "No"}])
    chosen, rejected = invoke("data", "inspect", pairs)[1].split("example 0, rejected")
    assert "[[Ho<|im_end|>]]" in chosen and "[[No<|im_end|>]]" in rejected


def test_workers_an_interruption_and_a_bucket_give_the_same_store(
    model, tmp_path, bucket, monkeypatch
):
    monkeypatch.setattr(preparation, "BATCH_BYTES", 1000)
    monkeypatch.setattr(store_writer, "SHARD_LENGTH", 1500)
    file = write_rows(tmp_path / "rows.jsonl", [*chats(30), {"messages": []}, *chats(30)])

    def written(out, **options):
        px.prepare_data(file, out=out, tokenizer=model, validation_share=0.2, **options)
        return contents(out)

    whole = written(store := tmp_path / "whole", threads=1)
    train, held_out = ({*map(tuple, examples(store, name))} for name in ("train", "validation"))
    assert held_out and len(train) + len(held_out) == len(train | held_out) == 30
    assert written(tmp_path / "workers", workers=2) == whole
    real, calls = appending.Appender.append, iter(range(9))

    def stopping(*arguments):
        if next(calls) == 5:
            raise KeyboardInterrupt
        real(*arguments)

    interrupted = mock.patch.object(appending.Appender, "append", stopping)
    with interrupted, pytest.raises(KeyboardInterrupt):
        written(tmp_path / "again", threads=1)
    assert written(tmp_path / "again", threads=1) == whole
    assert written(bucket / "store", threads=1) == whole
    np.testing.assert_equal(batches(bucket / "store", 3), batches(store, 3))
    with pytest.raises(InputError, match="other files or options"):
        written(store, chat_template="plain")


def test_a_changed_flag_template_or_length_is_found(tmp_path):
    store = shutil.copytree(VERSION_3, tmp_path / "store")
    content = bytearray((store / "train-00000.tokens").read_bytes())
    content[7] ^= TRAINED >> 24
    (store / "train-00000.tokens").write_bytes(content)
    with pytest.raises(InputError, match="its checksum has changed"):
        batches(store, 1)
    text = (store / "manifest.json").read_text()
    for edited, said in (
        (text.replace("Be of use", "Be of USE"), "chat template has changed"),
        (text.replace('"lengths": {', '"lengths": {"7": 1, ', 1), "do not add up"),
        (json.dumps(json.loads(text) | {"chats": None}), "does not describe its chats"),
    ):
        (store / "manifest.json").write_text(edited)
        with pytest.raises(InputError, match=said):
            read_manifest(store)


@pytest.mark.parametrize(("shortest", "longest"), [(1, 512), (90, 110), (50, 90), (20, 300)])
def test_packing_takes_every_example_and_leaves_little_padding(shortest, longest):
    rng = random.Random(0)
    counts = collections.Counter(rng.randint(shortest, longest) for _ in range(3000))
    rows = [each.lengths for each in packing.patterns(counts, 512) for _ in range(each.rows)]
    assert collections.Counter(length for row in rows for length in row) == counts
    assert max(map(sum, rows)) <= 512
    assert sum(map(sum, rows)) / len(rows) > 0.97 * 512


def test_each_epoch_has_each_example_once_whole_and_apart_in_a_new_order(model):
    """trl 1230."""
    store = prepared(model, chats(40), chats(9, seed=1))
    rows = StoreInput.sequences_per_epoch(config(store))
    first, second = ([*segments(batches(store, rows, n * rows, batch_size=1))] for n in (0, 1))
    assert sorted(first) == sorted(second) == sorted(map(tuple, examples(store)))
    assert first != second and rows < 40 / 3
    held_out = batches(store, 1, is_training=False, split_name="validation", batch_size=8)
    assert sorted(segments(held_out)) == sorted(map(tuple, examples(store, "validation")))
    assert (held_out["eval_sample_weights"] == held_out["weights"].any(axis=1)).all()
    with pytest.raises(InputError, match=r"\d+ of 40 examples .* more than MAX_SEQ_LEN=64"):
        batches(store, 1, seq_len=64)


def test_a_mixture_with_text_has_the_same_batches_on_any_number_of_hosts(model):
    store, text = prepared(model, chats(40)), prepared(model, [{"text": "z" * 99}] * 20)
    mixed = {"mixture": [str(store), str(text)], "weights": [3, 1], "input_random_seed": 5}
    whole = batches(store, 9, **mixed)
    is_text = whole["weights"].sum(axis=1) == LENGTH - 1
    assert is_text.sum() == 9 and (whole["segment_ids"][is_text] == 1).all()
    alone = batches(store, 27, batch_size=1, input_random_seed=5)
    np.testing.assert_equal({key: rows[~is_text] for key, rows in whole.items()}, alone)
    for host in (0, 1):
        share = batches(
            store, 1, 8, batch_size=2, num_infeed_hosts=2, infeed_host_index=host, **mixed
        )
        np.testing.assert_equal(share, {k: rows[32 + 2 * host :][:2] for k, rows in whole.items()})


def test_both_sides_of_a_pair_share_a_row(model):
    rows = [{"prompt": "Hi", "chosen": "y" * n, "rejected": "n" * (9 - n)} for n in range(1, 5)]
    store = prepared(model, rows)
    batch = batches(store, 1, batch_size=2)
    specs = base_hyperparams.instantiate(static_specs(config(store))).get_input_specs()
    assert {key: each.dtype for key, each in specs.items()} == {
        k: v.dtype for k, v in batch.items()
    }
    assert len([*segments(batch)]) == 8 and batch["ids"].max() <= ID_BITS
    for sides, numbers, weights in zip(
        *map(batch.get, ("pair_sides", "segment_ids", "weights")), strict=True
    ):
        assert (numbers == 2 * abs(sides) - (sides > 0)).all()
        assert [weights[abs(sides) == pair].sum() for pair in (1, 2)] == [11, 11]
        assert all(weights[sides == pair].sum() < weights[sides == -pair].sum() for pair in (1, 2))
