import time

import pytest
from bucket import contents

from paxml_exps import storage
from paxml_exps.storage import mirror


@pytest.fixture(autouse=True)
def quick(monkeypatch, bucket):
    monkeypatch.setattr(mirror, "SECONDS_BETWEEN_ROUNDS", 0.01)
    monkeypatch.setattr(mirror, "_BYTES_A_SECOND_OF_DELAY", 1e9)
    bucket.set(seconds_between_writes=0)


def append(folder, name, content):
    with (folder.path / name).open("ab") as file:
        file.write(content)


def wait_until_sent(folder, name):
    deadline = time.monotonic() + 60
    while folder.sent(name) < (folder.path / name).stat().st_size:
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_growing_files_arrive_while_they_grow_and_each_byte_is_sent_once(bucket):
    for name in ("log", "rows"):
        storage.at(bucket / f"job/{name}").write(b"earlier\n")
    folder, line = mirror.Mirror(bucket / "job", continued=["log"], growing=["rows"]), b"x" * 9999
    for number in range(30):
        if number % 10 == 5:
            bucket.fail(503, "compose", times=3, takes_effect=number == 15)
        for name in ("log", "rows"):
            append(folder, name, line)
            wait_until_sent(folder, name)
    assert storage.at(bucket / "job/log").read() == b"earlier\n" + 30 * line
    (folder.path / "state").write_bytes(b"last")
    folder.close()
    expected = {"log": b"earlier\n" + 30 * line, "rows": 30 * line, "state": b"last"}
    assert contents(bucket / "job") == expected
    assert sum(request.sent for request in bucket.requests()) < 1.2 * 60 * len(line)
    assert not folder.path.exists()


def test_where_objects_cannot_be_joined_the_traffic_still_grows_in_step(bucket):
    bucket.fail(404, "compose")
    folder = mirror.Mirror(bucket / "job", growing=["rows"])
    for _ in range(100):
        append(folder, "rows", b"x" * 999)
        time.sleep(0.01)
    folder.close()
    assert contents(bucket / "job") == {"rows": b"x" * 99_900}
    assert sum(request.sent for request in bucket.requests()) < 5 * 99_900


def test_what_cannot_be_sent_is_kept_and_named(bucket, caplog):
    bucket.fail(403, "rows")
    folder = mirror.Mirror(bucket / "job", growing=["rows", "log"])
    for name in ("rows", "log"):
        append(folder, name, b"1\n")
    folder.close()
    assert contents(bucket / "job") == {"log": b"1\n"}
    assert (folder.path / "rows").read_bytes() == b"1\n"
    assert f"stay in {folder.path}" in caplog.text
    storage.at(folder.path).delete_tree()
