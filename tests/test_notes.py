"""Notes reach those who listen to the call that made them, and nobody else."""

import concurrent.futures
import threading

import pytest

from paxml_exps import notes, storage

pytestmark = pytest.mark.short


def test_calls_in_two_threads_hear_only_their_own_notes():
    both = threading.Barrier(2, timeout=10)

    def call(text):
        with notes.listening((heard := []).append):
            both.wait()
            notes.note(text)
            both.wait()
        return heard

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(call, "ab")) == [["a"], ["b"]]


def test_notes_of_worker_threads_reach_the_caller():
    with notes.listening((heard := []).append):
        storage.in_parallel(notes.note, "abc")
    assert sorted(heard) == ["a", "b", "c"]


def test_withheld_notes_reach_no_outer_listener_but_progress_does():
    with notes.listening((heard := []).append, (shown := []).append):
        with notes.withheld() as kept:
            notes.note("inside")
            notes.progress("working")
        notes.note("after")
    assert (kept, heard, shown) == (["inside"], ["after"], ["working"])
