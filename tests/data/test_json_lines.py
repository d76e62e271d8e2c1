import gzip
import re

import pytest

from paxml_exps.data.documents import read_texts
from paxml_exps.errors import InputError

CLEAN = '{"text": "née"}\n{"text": "two\\nlines \u2028 here"}\n'


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("}\n", "}\r\n\r\n").encode(),
        CLEAN.rstrip().encode(),
        (CLEAN + '{"text": null}\n{"text": ""}\n').encode(),
        gzip.compress(CLEAN.encode("utf-8-sig")),
    ],
    ids=["clean", "bom", "utf-16", "crlf", "no last newline", "empty texts", "gzip"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    path = tmp_path / "my données [1].json.gz"
    path.write_bytes(content)
    assert [text.decode() for text in read_texts(str(path))] == ["née", "two\nlines \u2028 here"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (CLEAN.encode()[:-5], "line 2: it is not JSON"),
        (b'{"text": "a"}\n{"body": "b"}\n', "line 2: it has the fields ['body']"),
        (b'{"text": 3}\n', 'line 1: its "text" is int'),
        (b'{"text": "a"}\n3', "line 2: it is no object"),
        ('{"text": "a"}\n{"text": "née"}'.encode("latin-1"), "line 2: it is not UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "is cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, said):
    path = tmp_path / "train.json"
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"{re.escape(str(path))}.*{re.escape(said)}"):
        list(read_texts(str(path)))


def test_an_empty_shard_is_announced(tmp_path, caplog):
    (tmp_path / "train.json").touch()
    assert list(read_texts(str(tmp_path / "train.json"))) == []
    assert "train.json is empty" in caplog.text
