"""Compiled programs in the job folder."""

import re
import threading

import pytest
from jobs import Jobs, history

from paxml_exps import storage
from paxml_exps.training.compiled import shared_programs
from paxml_exps.training.compiled.shared_programs import SharedPrograms


def opened(folder, processor="cpu", machine=None):
    programs = SharedPrograms(folder, processor, machine)
    programs.read()
    programs.agree()
    return programs


def keep(folder, **entries):
    programs = opened(folder)
    for key, program in entries.items():
        programs.put(key, program)
    programs.finish()


def test_a_program_is_uploaded_once_and_serves_only_its_kind_of_processor(bucket):
    keep(bucket / "job", a=b"one")
    keep(bucket / "job", a=b"one")
    assert len(bucket.requests("POST .*compiled")) == 1
    assert opened(bucket / "job").get("a") == b"one"
    assert opened(bucket / "job", "other").get("a") is None


def test_a_program_from_the_machines_cache_reaches_the_job_folder_too(tmp_path):
    programs = opened(tmp_path, machine={"a": b"one"})
    assert (programs.get("a"), programs.get("b")) == (b"one", None)
    programs.finish()
    assert opened(tmp_path).get("a") == b"one"


def test_an_entry_that_is_cut_short_is_dropped_and_replaced(tmp_path):
    keep(tmp_path, a=b"one", b=b"two")
    (entry,) = tmp_path.glob("compiled/*.a")
    entry.write_bytes(entry.read_bytes()[:-1])
    (tmp_path / "compiled/.killed.partial").write_bytes(b"half")
    programs = opened(tmp_path)
    assert (programs.get("a"), programs.get("b")) == (None, b"two")
    keep(tmp_path, a=b"one")
    assert (opened(tmp_path).get("a"), len(list(tmp_path.glob("compiled/*")))) == (b"one", 2)


def test_the_oldest_entries_make_room(tmp_path, monkeypatch):
    keep(tmp_path, new=bytes(100), old=bytes(100))
    (entry,) = tmp_path.glob("compiled/*.old")
    entry.rename(entry.with_name("1000000000.cpu.old"))
    monkeypatch.setattr(shared_programs, "MAX_BYTES", 200)
    assert opened(tmp_path).get("new")
    assert [path.suffix for path in tmp_path.glob("compiled/*")] == [".new"]


@pytest.mark.parametrize("status", [403, 503])
def test_a_bucket_that_fails_only_costs_a_compilation(bucket, status, monkeypatch):
    monkeypatch.setenv("PAXML_EXPS_PATIENCE_SECONDS", "0")
    keep(bucket / "job", a=b"one")
    bucket.fail(status)
    keep(bucket / "job", b=b"two")
    assert opened(bucket / "job").get("a") is None
    bucket.heal()
    assert opened(bucket / "job").get("a") == b"one"


def test_a_folder_that_hangs_is_not_waited_for(tmp_path, monkeypatch):
    keep(tmp_path, a=b"one")
    answer = threading.Event()
    monkeypatch.setattr(shared_programs, "SECONDS_TO_READ", 0.01)
    monkeypatch.setattr(storage.OnDisk, "read_if_present", lambda *_: answer.wait() and None)
    assert opened(tmp_path).get("a") is None
    answer.set()


def step_hits(folder, host):
    """How often a host, in all its starts, found a step function in the cache."""
    log = (storage.at(folder) / ("train.host1.log" if host else "train.log")).read().decode()
    return len(re.findall("Persistent compilation cache hit for '.*step_fn", log))


@pytest.mark.faults
def test_two_hosts_with_new_disks_restart_without_compiling_or_else_both_compile(tmp_path, corpus):
    settings = {"ICI_MESH_SHAPE": [1, 2, 1], **corpus.on_store()}
    with Jobs(tmp_path, **settings, EVAL_INTERVAL_STEPS=0) as jobs:

        def run(steps, **second):
            second["PAXML_EXPS_CACHE"] = tmp_path / f"disk{steps}b"
            first = {"PAXML_EXPS_CACHE": tmp_path / f"disk{steps}a"}
            for host in jobs.start_two("job", "--steps", steps, second=second, **first):
                host.ends_with(0)
            return [step_hits(tmp_path / "job", host) for host in (0, 1)]

        assert run(2) == [0, 0]
        assert run(4) == [1, 1]
        assert run(6, forked=False, JAX_ENABLE_COMPILATION_CACHE="false") == [1, 1]
    assert [row["step"] for row in history(tmp_path / "job")] == [1, 2, 3, 4, 5, 6]
