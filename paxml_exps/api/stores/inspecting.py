"""What a token store holds, and whether it is whole."""

import dataclasses
import os
from collections.abc import Callable

import msgspec

from paxml_exps.api.arguments import require_range
from paxml_exps.api.results import Result
from paxml_exps.catalog.overrides import Path
from paxml_exps.formats.manifest import StoredTokenizer
from paxml_exps.formats.stored_chats import EndToken

LONGEST_WINDOW = 1 << 16

Progress = Callable[[int, int], None]  # takes the bytes done, and the bytes in all


@dataclasses.dataclass(frozen=True)
class SplitCounts:
    documents: int
    tokens: int
    trained_tokens: int | None  # of chats. Text is trained whole
    empty_texts: int  # or the rows of chats that were left out
    shards: int


@dataclasses.dataclass(frozen=True)
class Chats:
    are_pairs: bool
    template_sha256: str
    end_tokens: list[EndToken]
    max_length: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Store(Result):
    """A token store's counts. Pass its `path` as `data=` to train on it."""

    path: str
    format_version: int
    bytes: int
    has_block_checksums: bool
    tokenizer: StoredTokenizer
    bos_before_documents: bool
    eos_after_documents: bool
    chats: Chats | None
    train: SplitCounts
    validation: SplitCounts


@dataclasses.dataclass(frozen=True)
class Passage:
    """Tokens of an example that are all trained, or all not."""

    text: str
    ids: list[int]
    is_trained: bool
    is_rejected: bool  # whether they belong to the rejected side of a pair


@dataclasses.dataclass(frozen=True)
class DocumentStart:
    document: int
    tokens: int  # of the whole document
    text: str
    passages: list[Passage] | None  # the whole example, in a store of chats


@dataclasses.dataclass(frozen=True)
class SplitContents(SplitCounts):
    lengths: dict[str, int] | None  # quantiles of the tokens in a document
    samples: list[DocumentStart]


@dataclasses.dataclass(frozen=True)
class Window:
    """Some training tokens, as the model sees them."""

    ids: list[int]
    tokens: list[str]
    document_starts: list[int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoreContents(Store):
    train: SplitContents
    validation: SplitContents
    window: Window
    verified: bool


def inspect_data(
    folder: Path,
    *,
    samples: int = 2,
    window: int = 32,
    verify: bool = True,
    progress: Progress = lambda *_: None,
) -> StoreContents:
    """Describes a store. With `verify` it reads all of it, and raises if a checksum fails."""
    from paxml_exps.data.store import store_file, store_report
    from paxml_exps.data.store.reading import TokenStore

    require_range("samples", samples, 0)
    require_range("window", window, 1, LONGEST_WINDOW)
    store = TokenStore(os.path.expanduser(folder))
    if verify:
        store_report.verify(store, progress)
    report = store_report.contents(store, samples, window) | {"verified": verify}
    if store.bytes_without_sums:
        report["notes"] = [
            "The store lacks block checksums, so a run reads each shard whole before it first "
            f"uses it. {store_file.how_to_add_sums(os.fspath(folder))} ends that."
        ]
    return msgspec.convert(report, StoreContents)


def add_checksums(folder: Path, *, progress: Progress = lambda *_: None) -> int:
    """Adds block checksums to a store of an earlier release, and returns the bytes that it read."""
    from paxml_exps.data.store.reading import TokenStore

    store = TokenStore(os.path.expanduser(folder))
    size = store.bytes_without_sums
    store.add_sums(progress)
    return size
