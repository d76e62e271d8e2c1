"""Small stores whose text tells which corpus a row came from."""

from unittest import mock

import numpy as np
from corpora import hugging_face_tokenizer, write_json_lines

from paxml_exps.data.store.prepare import Request, prepare
from paxml_exps.data.store.writing import store_writer

LETTERS = {"web": "abc", "code": "xyz", "books": "mno"}


def texts(name, count, seed=0):
    random = np.random.default_rng(seed)
    return ["".join(random.choice([*LETTERS[name]], random.integers(2, 30))) for _ in range(count)]


def make_store(root, name, *, documents=200, validation=8, tokenizer=None, **options):
    raw = root / "raw" / name
    write_json_lines(raw / "train.jsonl", texts(name, documents))
    if validation:
        write_json_lines(raw / "validation.jsonl", texts(name, validation, 1))
    file = tokenizer or hugging_face_tokenizer(root / "tokenizer.json")
    with mock.patch.object(store_writer, "SHARD_LENGTH", 700):
        return str(prepare(Request([str(raw)], str(file), **options), str(root / name)).folder)
