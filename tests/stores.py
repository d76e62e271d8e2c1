"""Token stores of random ids, of any size, written as `data prepare` writes them."""

import hashlib
import json
from unittest import mock

import numpy as np

from paxml_exps.data.store.writing import store_folder, store_writer
from paxml_exps.formats import manifest

EOS = 256
_LONGEST = 400


def _split(folder, name, shards, shard_length, below):
    rng = np.random.default_rng(len(name))
    writer = store_writer.SplitWriter(folder.path, name, 2, EOS, store_writer.WriterPosition())
    with mock.patch.object(store_writer, "SHARD_LENGTH", 2 * shard_length + _LONGEST):
        for _ in range(shards):
            ends = np.cumsum(rng.integers(1, _LONGEST, 2 * shard_length // _LONGEST + 1))
            ids = rng.integers(below, size=shard_length, dtype=np.uint16)
            writer.write(np.split(ids, ends[ends < shard_length]))
            writer.end_shard()
    documents = writer.written.all_documents
    counts = documents, writer.written.all_ids - documents, 0, manifest.DOCUMENTS_JOINED
    return manifest.StoredSplit(*counts, writer.written.shards)


def random_store(out, *, shards, shard_length, below=EOS):
    """Each shard has `shard_length` ids under `below`, and separators. Returns `out`."""
    vocabulary = {f"<{number}>": number for number in range(EOS + 1)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    content = json.dumps({"version": "1.0", "model": model}).encode()
    name, digest = manifest.HUGGING_FACE_FILE, hashlib.sha256(content).hexdigest()
    with store_folder.claimed(str(out)) as folder:
        folder.write(name, content)
        tokenizer = manifest.StoredTokenizer(name, name, digest, EOS + 1, EOS)
        train = _split(folder, manifest.TRAIN, shards, shard_length, below)
        validation = _split(folder, manifest.VALIDATION, 1, min(shard_length, 20_000), below)
        folder.finish(manifest.Manifest(tokenizer, 2, True, "", train, validation))
    return out
