"""Data is known by its contents: any edit changes its digest, and a touch or a move does not."""

import json
import os
import shutil
import uuid
from unittest import mock

import pytest
import seqio
import tensorflow as tf
from corpora import write_json_lines, write_tfds, write_tfrecord
from paxml import seqio_input
from praxis import pax_fiddle

from paxml_exps.data import seqio_tasks
from paxml_exps.data.c4_input import C4Input
from paxml_exps.data.protocols import HasContents
from paxml_exps.data.store import file_digests
from paxml_exps.data.store_source import StoreSource
from paxml_exps.formats import manifest


@pytest.fixture
def new_machine(tmp_path_factory, monkeypatch):
    """Call it for an empty cache. A file is remembered at once, however new it is."""
    monkeypatch.setattr(file_digests, "_SECONDS_A_TICK", 0)
    return lambda: monkeypatch.setenv("PAXML_EXPS_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def read():
    with mock.patch.object(file_digests, "_crc32c_of", wraps=file_digests._crc32c_of) as spy:
        yield spy


@pytest.fixture
def raw(tmp_path):
    for number in range(40):
        write_json_lines(tmp_path / f"raw/train-{number:02}.jsonl", [f"text {number}"])
    write_json_lines(tmp_path / "raw/validation.jsonl", ["held out"])
    return tmp_path / "raw"


@pytest.fixture
def contents(corpus):
    def of(data, known=None, split="train"):
        fields = {"data": str(data), "tokenizer": str(corpus.tokenizer), "split_name": split}
        config = pax_fiddle.Config(C4Input, **fields)
        return C4Input.contents(config, {} if known is None else known)

    return of


def edit(file, old, new):
    """It leaves the modification time as it was."""
    before, content = file.stat(), file.read_bytes()
    assert old in content
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_bytes(content.replace(old, new))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_any_edit_of_forty_files_is_a_change(raw, contents, new_machine):
    assert issubclass(C4Input, HasContents)
    known = {}
    seen, held_out = [contents(raw, known)], contents(raw, known, "validation")
    for name, new in (("train-17.jsonl", b"test "), ("train-05.jsonl", b"more text ")):
        edit(raw / name, b"text ", new)
        seen.append(contents(raw, known))
    assert (len(set(seen)), contents(raw, known, "validation")) == (3, held_out)
    edit(raw / "validation.jsonl", b"held", b"left")
    assert (contents(raw, known, "validation") != held_out, contents(raw)) == (True, seen[-1])
    assert len(" ".join(known.values()).split()) == 41


def test_a_touch_or_a_move_is_no_change(raw, contents, bucket, read, tmp_path):
    known = {}
    first = contents(raw, known)
    os.utime(raw / "train-03.jsonl", (1, 1))
    assert contents(raw, known) == contents(shutil.copytree(raw, tmp_path / "b"), known) == first
    assert contents(remote := bucket.upload(raw, "raw"), known) == first
    read.reset_mock()
    bucket.forget_requests()
    assert contents(remote) == first
    assert (read.call_count, len(bucket.requests())) == (0, 1)


def test_no_file_is_read_twice_by_a_job_or_by_a_machine(raw, contents, new_machine, read):
    known = {}
    first, _ = contents(raw, known), contents(raw, known, "validation")
    assert (contents(raw), read.call_count) == (first, 41)
    new_machine()
    known = json.loads(kept := json.dumps(known))
    assert (contents(raw, known), read.call_count, len(kept) < 30 * 41) == (first, 41, True)
    edit(raw / "train-39.jsonl", b"39", b"93")
    assert (contents(raw, known) != first, read.call_count) == (True, 42)


def test_a_file_that_was_just_written_is_not_remembered(raw, monkeypatch):
    monkeypatch.setattr(file_digests, "_SECONDS_A_TICK", 1000)
    file_digests.digests_of([str(raw / "validation.jsonl")], known := {}, "new")
    assert known == {"new": ""}


def test_tfds_is_known_by_its_records(corpus, contents, tmp_path):
    folder = shutil.copytree(corpus.tfds, tmp_path / "tfds")
    assert contents(folder) == contents(corpus.tfds) != contents(folder, split="validation")
    edit(next(folder.rglob("c4-train.tfrecord-00001*")), b"1119 ", b"1191 ")
    assert contents(folder) != contents(corpus.tfds)


class TestOwnTasks:
    def task(self, source, vocabulary=None):
        features = {"targets": seqio.Feature(vocabulary or seqio.ByteVocabulary())}
        return seqio.Task(f"t{uuid.uuid4().hex}", source, features)

    def config(self, whole, **fields):
        fields = {"mixture_or_task": whole, "split_name": "train", "is_training": True, **fields}
        return pax_fiddle.Config(seqio_input.SeqIOInput, **fields)

    def contents(self, source):
        return seqio_tasks.contents(self.config(self.task(source)), {})

    def lines(self, files):
        return seqio.TextLineDataSource({"train": files})

    def made_up(self):
        return seqio.FunctionDataSource(
            lambda split, shuffle_files: tf.data.Dataset.range(3), ["train"]
        )

    def test_files_are_known_in_any_order_and_any_place(self, raw, bucket):
        first = self.contents(self.lines(f"{raw}/train-*"))
        names = [f"train-{number:02}.jsonl" for number in reversed(range(40))]
        for folder in (raw, bucket.upload(raw, "raw")):
            assert self.contents(self.lines([f"{folder}/{name}" for name in names])) == first
        edit(raw / "train-17.jsonl", b"text ", b"test ")
        assert self.contents(self.lines(f"{raw}/train-*")) not in (first, None)

    def test_what_cannot_be_known(self, raw, bucket):
        for files in (f"{raw}/absent", f"{raw}/absent-*", bucket / "absent", f"{raw}"):
            assert self.contents(self.lines([files])) is None
        assert self.contents(self.made_up()) is None

    def test_a_store_and_slices_of_tfds(self, corpus, tmp_path):
        copy = shutil.copytree(corpus.store, tmp_path / "store")
        stored = self.contents(StoreSource(copy))
        assert stored and stored == self.contents(StoreSource(corpus.store))
        folder = str(write_tfds(tmp_path / "mine/1.0.0", {"train": list("abcdefgh")}))

        def of(part):
            splits = {"train": seqio.TfdsSplit(None, part, folder)}
            return self.contents(seqio.TfdsDataSource(splits=splits))

        assert len({of("train"), of("train"), of("train[:2]"), of("train[2:4]"), None}) == 4

    def test_a_cached_task_is_known_by_its_cache(self, tmp_path, monkeypatch):
        task = self.task(self.made_up())
        monkeypatch.setattr(seqio.utils, "get_global_cache_dirs", lambda: [str(tmp_path)])
        seen = [seqio_tasks.contents(config := self.config(task, use_cached=True), {})]
        (folder := tmp_path / task.name).mkdir()
        (folder / "COMPLETED").touch()
        for text in "aab":
            write_tfrecord(folder / "train.tfrecord-00000-of-00001", [text])
            seen.append(seqio_tasks.contents(config, {}))
        assert [seen.index(each) for each in seen] == [0, 1, 1, 3] and seen[0] is None

    def test_a_mixture_is_known_by_its_shares_and_the_files_that_it_names(self, raw):
        tasks = self.task(self.lines(f"{raw}/validation.jsonl")), self.task(self.made_up())

        def of(*rates):
            whole = seqio.Mixture("m", [*zip(tasks, rates, strict=True)])
            return seqio_tasks.contents(self.config(whole), {})

        assert (first := of(3, 1)) == of(0.75, 0.25) != of(1, 1)
        edit(raw / "validation.jsonl", b"held", b"left")
        assert of(3, 1) != first

    def test_a_vocabulary_is_known_by_what_its_ids_mean(self, corpus, tmp_path):
        def of(vocabulary):
            return seqio_tasks.vocabulary_digest(self.config(self.task(self.made_up(), vocabulary)))

        copy = str(shutil.copy(corpus.tokenizer, tmp_path))
        assert of(seqio.SentencePieceVocabulary(copy)) == manifest.sha256_of(corpus.tokenizer)
        kinds = [
            lambda: seqio.SentencePieceVocabulary(copy),
            lambda: seqio.SentencePieceVocabulary(copy, extra_ids=2),
            lambda: seqio.UnigramVocabulary(["a", "b"]),
            lambda: seqio.UnigramVocabulary(["b", "a"]),
            lambda: seqio.PassThroughVocabulary(4),
            seqio.ByteVocabulary,
        ]
        digests = [of(make()) for make in kinds]
        assert (digests, len(set(digests))) == ([of(make()) for make in kinds], len(kinds))
