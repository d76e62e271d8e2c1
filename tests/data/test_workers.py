"""However the work of `data prepare` is shared out, or lost, the store has the same bytes."""

import concurrent.futures
import json
import multiprocessing
import os
import signal
import socket
from pathlib import Path
from unittest import mock

import pytest
from bucket import contents
from corpora import documents, write_json_lines, write_parquet
from helpers import invoke, python

from paxml_exps.data.store import prepare as preparation
from paxml_exps.data.store.writing import pools, scheduling, store_writer, tokenizing
from paxml_exps.errors import ExpsError, InputError


@pytest.fixture(autouse=True)
def small_batches_and_shards(monkeypatch):
    monkeypatch.setattr(preparation, "BATCH_BYTES", 1000)
    monkeypatch.setattr(store_writer, "SHARD_LENGTH", 3000)


@pytest.fixture
def prepare(corpus, tmp_path):
    """Of two files for workers to read, many small ones, and one for the driver to share out."""
    raw = tmp_path / "raw"
    write_json_lines(raw / "a.jsonl", [*documents(40, seed=1), ""])
    write_parquet(raw / "b.parquet", documents(40, seed=2))
    for number in range(40):
        write_json_lines(raw / f"c{number}.jsonl", documents(number % 4, seed=number)[1:])
    write_json_lines(raw / "d.jsonl", [None, *documents(200, seed=3)])
    request = preparation.Request([str(raw)], str(corpus.tokenizer), validation_share=0.2, eos=True)

    def run(out="store", **options):
        return contents(preparation.prepare(request, str(tmp_path / out), **options).folder)

    return run


class Scripted(pools.Pool):
    """It does each task at once. `fate` may give it another end."""

    workers, slots = 2, 4

    def __init__(self, fate=lambda task, future: False):
        self.fate, self.tasks = fate, []

    def submit(self, job, task):
        self.tasks.append(task)
        if not self.fate(task, future := concurrent.futures.Future()):
            future.set_result(tokenizing.work(job, task))
        return future

    def result(self, future):
        return future.result()

    def close(self):
        pass

    def __call__(self, prepare, out="store"):
        with mock.patch.object(pools, "Processes", return_value=self):
            return prepare(out, workers=2)

    def files(self):
        return [Path(source.path).name for task in self.tasks for source in task.sources]


def test_processes_write_the_same_store_though_one_is_killed(prepare, caplog):
    killed, real = [], scheduling._Running.collect

    def collect(self, *, waits):
        if waits and not killed:
            killed.append(multiprocessing.active_children()[0].pid)
            os.kill(killed[0], signal.SIGKILL)
        real(self, waits=waits)

    before = multiprocessing.active_children()
    with mock.patch.object(scheduling._Running, "collect", collect):
        found = prepare(workers=2)
    assert "A worker was lost" in caplog.text and "c0.jsonl is empty" in caplog.text
    assert found == prepare("one", workers=1)
    assert json.loads(found["manifest.json"])["train"]["empty_texts"] == 2
    assert multiprocessing.active_children() == before


def test_small_files_share_a_task_and_a_huge_one_is_shared_out(prepare):
    (pool := Scripted())(prepare)
    assert pool.files()[:2] == ["a.jsonl", "b.parquet"] and "d.jsonl" not in pool.files()
    assert max(len(task.sources) for task in pool.tasks) > 10
    assert sum(bool(task.texts) for task in pool.tasks) > 10


def test_a_lost_driver_costs_only_the_tasks_under_way(prepare, tmp_path, monkeypatch):
    """The first file never ends, so nothing is appended, and all the rest waits behind it."""
    monkeypatch.setattr(tokenizing, "SMALL_PART", 0)

    def fate(task, future):
        if len(first.tasks) == 20:
            raise KeyboardInterrupt
        return len(first.tasks) == 1

    with pytest.raises(KeyboardInterrupt):
        (first := Scripted(fate))(prepare)
    parts = sorted((tmp_path / "store" / tokenizing.TOKENIZED).iterdir())
    assert len(parts) == 18
    assert (again := Scripted())(prepare) == prepare("one")
    assert again.files() == ["a.jsonl"]
    assert not {part.name for part in parts} & {task.name for task in again.tasks}


def test_parts_do_not_pile_up_in_memory_and_a_damaged_one_is_made_again(prepare, tmp_path):
    def fate(task, future):
        if len(first.tasks) == 20:
            raise KeyboardInterrupt
        return len(first.tasks) == 1

    with pytest.raises(KeyboardInterrupt):
        (first := Scripted(fate))(prepare)
    part, *others = (tmp_path / "store" / tokenizing.TOKENIZED).iterdir()
    assert len(others) == 18 - 2 * first.slots
    part.write_bytes(part.read_bytes()[:-8])
    with pytest.raises(ExpsError, match="was damaged"):
        Scripted()(prepare)
    assert Scripted()(prepare) == prepare("one")


def test_a_task_that_kills_every_worker_is_named(prepare):
    def fate(task, future):
        if is_fatal := any(source.path.endswith("b.parquet") for source in task.sources):
            future.set_exception(pools.LostError())
        return is_fatal

    with pytest.raises(ExpsError, match=r"Workers died 4 times on .*b\.parquet"):
        Scripted(fate)(prepare)
    assert (again := Scripted())(prepare) == prepare("one")
    assert "a.jsonl" not in again.files()


def test_a_workers_complaint_reaches_the_user(prepare, tmp_path):
    (tmp_path / "raw/c7.jsonl").write_text('{"body": "a"}')
    with pytest.raises(InputError, match=r"^\S+c7.jsonl, line 1: it has the fields"):
        prepare(workers=2)


def test_a_cluster_that_is_not_there(corpus, tmp_path):
    given = "data", "prepare", corpus.json, "--tokenizer", corpus.tokenizer, "--out", tmp_path / "s"
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, said = invoke(*given, "--ray", f"127.0.0.1:{unused.getsockname()[1]}")
    assert (status, "No Ray cluster answers" in said) == (2, True)
    assert "--ray takes HOST:PORT" in invoke(*given, "--ray", "local")[1]
    assert not (tmp_path / "s").exists()


@pytest.mark.faults
def test_a_ray_cluster_that_loses_a_worker_writes_the_same_store(corpus, bucket, tmp_path):
    for number in range(6):
        write_json_lines(tmp_path / f"raw/{number}.jsonl", documents(2000, seed=number) * 12)
    given = bucket.upload(tmp_path / "raw", "raw"), "--tokenizer", corpus.tokenizer, "--eos"
    script = Path(__file__).with_name("on_two_ray_nodes.py")
    result = python(
        script, "data", "prepare", *given, "--out", bucket / "store", "--json", cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert "A worker was lost" in result.stderr and "Nodes that worked: 2" in result.stderr
    assert json.loads(result.stdout)["train"]["documents"] == 6 * 24_000
    one = python(
        "-m", "paxml_exps.cli", "data", "prepare", *given, "--out=one", "--workers=1", cwd=tmp_path
    )
    assert one.returncode == 0, one.stderr
    assert contents(bucket / "store") == contents(tmp_path / "one")
