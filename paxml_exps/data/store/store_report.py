"""What `data prepare` and `data inspect` say of a store."""

import itertools
from collections.abc import Callable
from typing import Any, TypedDict

import numpy as np

from paxml_exps import storage
from paxml_exps.data.store import encoders
from paxml_exps.data.store.reading import TokenStore
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.formats import manifest
from paxml_exps.formats.stored_chats import ID_BITS, REJECTED, TRAINED

SPLITS = (manifest.TRAIN, manifest.VALIDATION)
_QUANTILES = {"min": 0, "median": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
_SAMPLE_IDS = 48


class Passage(TypedDict):
    text: str
    ids: list[int]
    is_trained: bool
    is_rejected: bool


class Sample(TypedDict):
    document: int
    tokens: int
    text: str
    passages: list[Passage] | None  # all of an example, if the store holds chats


class Window(TypedDict):
    ids: list[int]
    tokens: list[str]
    document_starts: list[int]


def counts(store: TokenStore) -> dict[str, Any]:
    found = store.manifest
    splits = {name: found.split(name) for name in SPLITS}
    return {
        "path": str(store.folder),
        "format_version": found.version,
        "bytes": sum(size for _, size, _ in store.files()),
        "has_block_checksums": not store.bytes_without_sums,
        "tokenizer": vars(found.tokenizer),
        "bos_before_documents": found.bos_before_documents,
        "eos_after_documents": found.eos_after_documents,
        "chats": found.chats
        and {
            "are_pairs": found.chats.are_pairs,
            "template_sha256": found.chats.template_sha256,
            "end_tokens": [*map(vars, found.chats.end_tokens)],
            "max_length": found.chats.max_length,
        },
        **{
            name: {
                "documents": split.documents,
                "tokens": split.tokens,
                "trained_tokens": found.chats and found.chats.split(name).trained_tokens,
                "empty_texts": split.empty_texts,
                "shards": len(split.shards),
            }
            for name, split in splits.items()
        },
    }


def lengths(store: TokenStore, split: str) -> dict[str, int] | None:
    """Returns quantiles of the documents' lengths, holding only a count of each length."""
    histogram = np.zeros(0, np.int64)
    for shard in store.split(split, on_trust=True).document_lengths():
        more = np.bincount(shard - store.manifest.separators, minlength=len(histogram))
        more[: len(histogram)] += histogram
        histogram = more
    if not len(histogram):
        return None
    up_to = np.cumsum(histogram)
    return {name: int(up_to.searchsorted(max(q * up_to[-1], 1))) for name, q in _QUANTILES.items()}


def _passages(tokens: np.ndarray, encoder: encoders.Encoder) -> list[Passage]:
    """Cuts an example wherever its flags change."""
    return [
        {
            "text": encoder.decode(part & ID_BITS),
            "ids": (part & ID_BITS).tolist(),
            "is_trained": bool(part[0] & TRAINED),
            "is_rejected": bool(part[0] & REJECTED),
        }
        for part in np.split(tokens, np.flatnonzero(np.diff(tokens & ~ID_BITS)) + 1)
    ]


def samples(store: TokenStore, count: int) -> dict[str, list[Sample]]:
    """Returns the beginnings of `count` documents that are spread evenly over each split."""
    encoder = encoders.load_encoder(str(store.tokenizer_file))
    found: dict[str, list[Sample]] = {name: [] for name in SPLITS}
    for name in SPLITS:
        tokens = store.split(name, on_trust=True)
        taken = min(count, tokens.documents)
        for number in (tokens.documents * i // taken for i in range(taken)):
            ids = tokens.document(number)
            passages = _passages(ids, encoder) if store.manifest.chats else None
            ids, length = ids & ID_BITS, len(ids) - store.manifest.separators
            ids = ids[store.manifest.bos_before_documents :]
            text = encoder.decode(ids[: min(length, _SAMPLE_IDS)]) + " ..." * (length > _SAMPLE_IDS)
            found[name].append(
                {"document": number, "tokens": length, "text": text, "passages": passages}
            )
    return found


def window(store: TokenStore, length: int) -> Window:
    """Returns the training ids around the end of the first document, as a model gets them."""
    tokens = store.split(manifest.TRAIN, on_trust=True)
    ends = np.cumsum(next(tokens.document_lengths())[:length])
    start = max(int(ends[0]) - length // 2, 0)
    tokens.copy_to(ids := np.empty(min(length, tokens.length - start), np.int32), start)
    ids &= ID_BITS
    starts = sorted({int(at) - start for at in (0, *ends) if start <= at < start + len(ids)})
    encoder = encoders.load_encoder(str(store.tokenizer_file))
    return {
        "ids": ids.tolist(),
        "tokens": [encoder.token_of(int(i)) for i in ids],
        "document_starts": starts,
    }


def verify(store: TokenStore, progress: Callable[[int, int], None]) -> None:
    """Reads every file for its checksum. `progress` takes the bytes done, and those in all."""
    total = sum(size for _, size, _ in store.files())
    try:
        for done in itertools.accumulate(store.verify()):
            progress(done, total)
    except storage.StorageError:
        raise
    except InputError as problem:
        raise ExpsError(str(problem)) from None


def contents(store: TokenStore, sample_count: int, window_length: int) -> dict[str, Any]:
    report = counts(store)
    for name, decoded in samples(store, sample_count).items():
        report[name] |= {"lengths": lengths(store, name), "samples": decoded}
    return report | {"window": window(store, window_length)}
