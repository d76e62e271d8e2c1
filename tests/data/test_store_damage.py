"""A shard that was overwritten at its own size is refused, at a cost that does not grow."""

import json
import logging
import shutil
from unittest import mock

import numpy as np
import pytest
from helpers import invoke
from praxis import base_hyperparams, pax_fiddle
from stores import random_store

from paxml_exps.data.store import reading, store_file
from paxml_exps.data.store_input import StoreInput
from paxml_exps.errors import InputError
from paxml_exps.storage import manifest

SHARD = 20_000  # ids


@pytest.fixture(autouse=True)
def every_shard_is_large(monkeypatch):
    monkeypatch.setattr(reading, "_BYTES_PROVEN_AT_START", 0)
    monkeypatch.setattr(store_file, "SMALL_BYTES", 100)


def as_the_first_release_wrote_it(folder):
    record = json.loads((folder / "manifest.json").read_text())
    del record["is_of_c4"]
    for shard in (*record["train"]["shards"], *record["validation"]["shards"]):
        del shard["tokens_sample"], shard["index_sample"]
    (folder / "manifest.json").write_text(json.dumps(record))


@pytest.fixture(params=["new", "old"])
def folder(request, tmp_path):
    random_store(tmp_path / "store", shards=3, shard_length=SHARD)
    if request.param == "old":
        as_the_first_release_wrote_it(tmp_path / "store")
    return tmp_path / "store"


def config(folder, **fields):
    fields = {"seq_len": 64, "batch_size": 8, "is_training": True, **fields}
    return pax_fiddle.Config(StoreInput, data=str(folder), **fields)


def overwrite(file, start, stop, value):
    ids = np.fromfile(file, "<u2")
    ids[start:stop] = value
    ids.tofile(file)


def read_an_epoch(folder):
    source = base_hyperparams.instantiate(config(folder))
    for _ in range(StoreInput.sequences_per_epoch(config(folder)) // 8 + 1):
        source.get_next()


@pytest.mark.parametrize("value", [0, 0xFFFF])
def test_a_shard_that_is_mostly_wiped_is_refused_before_training(folder, value):
    overwrite(folder / "train-00001.tokens", 1000, SHARD - 1000, value)
    with pytest.raises(InputError, match=r"train-00001\.tokens is damaged"):
        StoreInput.origin(config(folder))
    status, said = invoke("check", "C4SpmdGpt3Tiny", "--data", folder)
    assert (status, "train-00001.tokens is damaged" in said) == (1, True)


def test_a_shard_of_other_text_is_refused(folder):
    ids = np.fromfile(file := folder / "train-00002.tokens", "<u2")
    np.roll(ids, 7).tofile(file)
    with pytest.raises(InputError, match=r"train-00002\.tokens is damaged"):
        StoreInput.origin(config(folder))


def test_a_wiped_index_is_refused(folder):
    overwrite(folder / "validation-00000.index", 0, None, 0)
    with pytest.raises(InputError, match=r"validation-00000\.index is damaged"):
        StoreInput.origin(config(folder, split_name="validation"))


def test_a_small_hole_is_found_by_the_window_that_meets_it(folder):
    overwrite(folder / "train-00001.tokens", 3000, 3128, 0)
    StoreInput.origin(config(folder))
    with pytest.raises(InputError, match=r"train-00001\.tokens is damaged"):
        read_an_epoch(folder)


def test_a_shard_that_the_start_passes_over_is_checked_before_it_is_used(folder, monkeypatch):
    monkeypatch.setattr(reading, "_SHARDS_CHECKED_AT_START", 2)
    overwrite(folder / "train-00001.tokens", 0, None, 5)
    StoreInput.origin(config(folder))
    with pytest.raises(InputError, match=r"train-00001\.tokens is damaged"):
        reading.TokenStore(folder).split("train").copy_to(np.empty(4, np.int32), SHARD + 999)


def test_a_sound_store_is_not_read_whole_and_says_so(folder, caplog):
    is_old = "tokens_sample" not in (folder / "manifest.json").read_text()
    spy = mock.patch.object(manifest, "sha256_of", side_effect=manifest.sha256_of)
    with spy as hashed, caplog.at_level(logging.INFO, "paxml_exps"):
        read_an_epoch(folder)
    assert {call.args[0].name for call in hashed.call_args_list} == {"tokenizer.json"}
    [said] = [record for record in caplog.records if "not verified" in record.message]
    assert said.levelno == (logging.WARNING if is_old else logging.INFO)


def test_text_that_really_is_mostly_id_0_is_read(tmp_path):
    read_an_epoch(random_store(tmp_path / "store", shards=2, shard_length=SHARD, below=1))


def test_a_small_store_is_verified_to_the_byte(folder, tmp_path, monkeypatch, caplog):
    monkeypatch.undo()
    with caplog.at_level(logging.INFO, "paxml_exps"):
        read_an_epoch(shutil.copytree(folder, tmp_path / "sound"))
    assert "not verified" not in caplog.text
    overwrite(folder / "train-00000.tokens", 3000, 3001, 256)
    with pytest.raises(InputError, match="is damaged"):
        StoreInput.origin(config(folder))
