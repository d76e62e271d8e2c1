"""A disk and the stand-in bucket answer alike."""

import io
import subprocess
import sys

import pytest
from bucket import contents
from bucket_server import GARBLE

from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.storage import retrying
from paxml_exps.storage.location import ABSENT

pytestmark = pytest.mark.short

LARGE = bytes(range(256)) * ((1 << 16) + 1)  # a chunk of an upload, and a little more


@pytest.fixture(params=["disk", "bucket"])
def root(request, tmp_path, bucket):
    bucket.set(seconds_between_writes=0)
    return storage.at(bucket / "a b/#?é" if request.param == "bucket" else tmp_path / "a b/#?é")


def test_files_and_folders(root, tmp_path):
    assert (root.exists(), root.children(), (root / "x").read_if_present()) == (False, {}, None)
    with pytest.raises(storage.MissingError, match="x does not exist"):
        (root / "x").read()
    (root / "x").write(b"0123456789")
    (tmp_path / "empty").touch()
    (root / "in/side").upload(tmp_path / "empty")
    assert root.children() == {"x": 10, "in": None}
    assert root.walk() == {"x": 10, "in/side": 0}
    assert (root.is_folder(), root.stat(), (root / "x").stat().size) == (True, None, 10)
    ranges = [(2, 3), (8, 5), (10, 1), (7, None), (0, 0)]
    assert [(root / "x").read(*part) for part in ranges] == [b"234", b"89", b"", b"789", b""]
    assert list((root / "x").blocks(5)) == [b"01234", b"56789"]
    (root / "in").move_to(root / "old/in")
    assert root.walk() == {"x": 10, "old/in/side": 0}
    for _ in range(2):
        (root / "x").delete()
        (root / "old").delete_tree()
    assert root.walk() == {}


def test_one_listing_gives_each_files_size_version_and_checksum(root, bucket):
    versions = {name: (root / name).write(b"123456789") for name in ("x", "y")}
    for name in ("not asked for", "in/side"):
        (root / name).write(b"")
    crc32c = 0xE3069283 if root.is_remote else None  # the check value of CRC-32C
    assert (root / "x").stat().crc32c == crc32c
    bucket.forget_requests()
    stats = root.stats(["x", "y", "missing"])
    found = {name: (it.size, it.version, it.crc32c) for name, it in stats.items()}
    assert found == {name: (9, version, crc32c) for name, version in versions.items()}
    assert len(bucket.requests()) == root.is_remote


def test_a_conditional_write(root):
    version = (root / "x").write(b"1", if_version=ABSENT)
    with pytest.raises(storage.ConflictError):
        (root / "x").write(b"2", if_version=ABSENT)
    (root / "x").write(b"3", if_version=version)
    assert (root / "x").read() == b"3"


@pytest.mark.parametrize("address", ["s3://bucket/x", "gs:/bucket/x", "gs://", "gs://Capital/x"])
def test_other_addresses_are_refused(address):
    with pytest.raises(InputError, match="gs://BUCKET/PATH"):
        storage.at(address)


def test_a_missing_or_forbidden_bucket_is_refused_at_the_first_answer(bucket):
    missing = storage.at("gs://no-such-bucket/x")
    for ask in (missing.read, missing.stat, missing.children, lambda: missing.write(b"")):
        with pytest.raises(storage.NoBucketError, match="gs://no-such-bucket does not exist"):
            ask()
    bucket.fail(403)
    with pytest.raises(storage.ForbiddenError, match=r"denied \(403.*gcloud auth"):
        storage.at(bucket / "x").require_usable(writes=True)
    assert len(bucket.requests()) == 1


@pytest.mark.parametrize("status", [503, 429, 0])
def test_a_failure_that_passes_is_tried_again_and_never_taken_for_absence(
    bucket, monkeypatch, tmp_path, status
):
    (tmp_path / "x").write_bytes(b"whole")
    bucket.fail(status, times=2)
    (file := storage.at(bucket / "x")).upload(tmp_path / "x")
    assert file.read() == b"whole"
    bucket.fail(status)
    monkeypatch.setenv(retrying.VARIABLE, "0.1")
    with pytest.raises(storage.UnavailableError, match="Nothing is damaged"):
        file.read_if_present()


def test_a_second_write_within_a_second_waits_its_turn(bucket):
    for content in (b"1", b"2"):
        (file := storage.at(bucket / "x")).write(content)
    assert file.read() == b"2"
    assert 429 in [request.status for request in bucket.requests()]


def test_an_append_whose_answer_is_lost_happens_once(bucket):
    bucket.set(seconds_between_writes=0)
    file, spare = storage.at(bucket / "log"), storage.at(bucket / "spare")
    file.append(b"one ", 0, spare)
    bucket.fail(503, "compose", times=1, takes_effect=True)
    assert file.append(b"two ", 4, spare) == 4
    assert file.append(b"two three", 4, spare) == 5
    assert file.read() == b"one two three"


@pytest.mark.parametrize("cut", ["rewriteTo", "DELETE"])
def test_a_move_that_is_cut_short_leaves_one_folder_whole_and_is_finished_later(bucket, cut):
    bucket.set(seconds_between_writes=0)
    files = {f"part/{number}": bytes([number]) for number in range(50)}
    source, target = storage.at(bucket / "job"), storage.at(bucket / "job.old-1")
    storage.in_parallel(lambda name: (source / name).write(files[name]), files)
    bucket.fail(403, cut, skip=20)
    with pytest.raises(storage.ForbiddenError):
        source.move_to(target)
    bucket.heal()
    assert contents(source if cut == "rewriteTo" else target).items() >= files.items()
    assert source.finish_move() == target
    assert (contents(source), contents(target)) == ({}, files)


def test_a_listing_of_several_pages(bucket):
    folder = storage.at(bucket / "many")
    storage.in_parallel(lambda number: (folder / str(number)).write(b""), range(1001))
    assert len(folder.walk()) == len(folder.children()) == 1001


@pytest.mark.parametrize("content", [b"mine", LARGE], ids=["small", "large"])
def test_a_conditional_write_whose_answer_is_lost_is_no_conflict(bucket, content):
    bucket.set(seconds_between_writes=0)
    bucket.fail(0, "multipart|upload_id", times=1, takes_effect=True, skip=content is LARGE)
    file = storage.at(bucket / "x")
    assert file.write(io.BytesIO(content), if_version=ABSENT) == file.stat().version
    with pytest.raises(storage.ConflictError):
        file.write(content[:-1] + b"!", if_version=ABSENT)
    assert file.read() == content


@pytest.mark.parametrize("kind", ["stalls", "fails late"])
def test_a_request_that_outlasts_the_patience_is_still_tried_again(bucket, monkeypatch, kind):
    """A failure after 65 s, against a patience of 60 s, on a smaller scale."""
    (file := storage.at(bucket / "x")).write(b"whole")
    monkeypatch.setenv(retrying.VARIABLE, "0.3")
    if kind == "stalls":
        monkeypatch.setattr(retrying, "SECONDS_OF_SILENCE", 0.35)
    for ask, right in [
        (file.read, b"whole"),
        (lambda: file.read(1, 2), b"ho"),
        (lambda: (file.parent / "y").write(b"").isdigit(), True),
    ]:
        bucket.fail(503, times=1, after=3600 if kind == "stalls" else 0.35)
        assert ask() == right


@pytest.mark.faults
def test_tensorstore_tries_a_stalled_request_again(bucket, monkeypatch):
    monkeypatch.delenv("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", raising=False)  # a run sets it
    ((folder := storage.at(bucket / "state")) / "x").write(b"whole")
    bucket.fail(503, times=1, after=3600)
    script = f"""
import tensorstore
from paxml_exps.training import environment
environment.retrying.SECONDS_OF_SILENCE = 1
environment.let_tensorstore_notice_stalls()
print(tensorstore.KvStore.open({folder.kvstore()}).result()["x"])
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"b'whole'\n"


@pytest.mark.parametrize("status", [503, 0])
def test_a_large_upload_resumes_where_it_failed(bucket, status):
    bucket.fail(status, "^PUT", times=1, skip=1)
    (file := storage.at(bucket / "x")).write(LARGE)
    assert [request.sent for request in bucket.requests("^PUT")] == [16 << 20, 256, 256]
    file.replace(moved := file.parent / "moved")  # which takes several requests
    assert contents(file.parent) == {moved.name: LARGE}


def test_an_upload_that_the_service_has_forgotten_begins_again(bucket):
    bucket.fail(410, "^PUT", times=1, skip=1)
    (file := storage.at(bucket / "x")).write(LARGE)
    assert file.read() == LARGE


@pytest.mark.parametrize("content", [b"whole", LARGE], ids=["small", "large"])
def test_a_byte_that_changes_on_its_way_is_noticed_in_both_directions(bucket, content):
    bucket.fail(GARBLE, "multipart|upload_id", times=1)
    bucket.fail(GARBLE, "alt=media", times=1)
    (file := storage.at(bucket / "x")).write(content)
    assert file.read() == content
    statuses = [request.status for request in bucket.requests()]
    assert (400 in statuses, len(bucket.requests("alt=media"))) == (True, 2)


def test_naming_a_bucket_does_not_import_the_client():
    script = "import sys; from paxml_exps import storage; storage.at('gs://some/path') / 'x'\n"
    script += "sys.exit('requests' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
