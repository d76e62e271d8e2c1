"""Objects with Content-Encoding: gzip. See https://cloud.google.com/storage/docs/transcoding."""

import gzip
import io

import google_crc32c
import pytest
from bucket import contents

from paxml_exps import storage
from paxml_exps.data.readers.documents import read_texts
from paxml_exps.errors import InputError
from paxml_exps.storage.cloud import gzipped

pytestmark = pytest.mark.short

DOCUMENTS = [b"This is document number %d." % number for number in range(20_000)]
TEXT = b"".join(document + b"\n" for document in DOCUMENTS)


@pytest.fixture
def file(bucket):
    """In two members, as `cat a.gz b.gz` makes it, so its last bytes do not tell its size."""
    packed = gzip.compress(TEXT[:1000], 1) + gzip.compress(TEXT[1000:], 1)
    return storage.at(bucket.put_gzipped("raw/a.txt", packed))


def test_every_document_is_read(file):
    assert [text.strip() for text in read_texts(str(file))] == DOCUMENTS


def test_sizes_checksums_and_ranges_are_those_of_the_unpacked_file(file, bucket):
    found = file.stat()
    assert (found.size, found.crc32c) == (len(TEXT), google_crc32c.value(TEXT))
    assert file.parent.children() == file.parent.walk() == {"a.txt": len(TEXT)}
    assert file.parent.stats(["a.txt"])["a.txt"].crc32c == found.crc32c
    assert len(bucket.requests("alt=media")) == 1
    for start, length in [(0, None), (0, 9), (500, 999), (len(TEXT) - 5, 9), (len(TEXT), 1)]:
        assert file.read(start, length) == TEXT[start:][:length]
    assert b"".join(file.blocks(100_000)) == TEXT
    with file.open() as opened:
        assert (opened.seek(-7, io.SEEK_END), opened.read()) == (len(TEXT) - 7, b"19999.\n")


def test_the_stats_of_other_files_do_not_download_it(file, bucket):
    bucket.put_gzipped("raw/below/b.txt", gzip.compress(b"b"))
    (file.parent / "plain.txt").write(b"plain")
    assert list(file.parent.stats(["plain.txt"])) == ["plain.txt"]
    assert not bucket.requests("alt=media")


def test_readers_that_take_turns_download_each_object_once(file, bucket, monkeypatch):
    monkeypatch.setattr(gzipped, "_BYTES_KEPT", 0)
    other = storage.at(bucket.put_gzipped("raw/b.txt", gzip.compress(TEXT, 1)))
    assert all(a == b for a, b in zip(file.blocks(9999), other.blocks(9999), strict=True))
    assert len(bucket.requests("alt=media.*ifGenerationMatch")) == 2


def test_it_can_be_moved_added_to_and_replaced(file, bucket):
    bucket.set(seconds_between_writes=0)
    file.replace(moved := file.parent / "b.txt")
    moved.append(b"more", len(TEXT), storage.at(bucket / "spare"))
    assert contents(file.parent) == {"b.txt": TEXT + b"more"}
    bucket.put_gzipped("raw/b.txt", gzip.compress(b""))
    assert (moved.stat().size, moved.read()) == (0, b"")


@pytest.mark.parametrize("stored", [b"plain text", gzip.compress(TEXT[:9999])[:-20]], ids=len)
def test_one_that_is_no_whole_gzip_file_is_refused(bucket, stored):
    with pytest.raises(InputError, match=r"a\.txt has the Content-Encoding gzip, but is no whole"):
        storage.at(bucket.put_gzipped("a.txt", stored)).read()


def test_a_look_does_not_download_a_corpus(file, bucket, monkeypatch):
    monkeypatch.setattr(gzipped, "_BYTES_FOR_A_LOOK", 1000)
    with storage.briefly(), pytest.raises(storage.UnavailableError, match="only a run"):
        file.parent.children()
    assert not bucket.requests("alt=media")


def test_it_is_kept_from_the_clients_that_would_misread_it(file):
    for place in (file, file.parent):
        with pytest.raises(InputError, match=r"a\.txt is stored with.*without gcloud's -z"):
            place.require_direct_access(reads=True)
