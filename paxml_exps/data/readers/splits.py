"""Which split a file is of, as its name and its folders say."""

import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from paxml_exps.data.readers import documents
from paxml_exps.storage.manifest import TRAIN, VALIDATION

DEV, TEST = "dev", "test"  # dev is for validation, unless a split is called that
_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id|idation)?)"
    r"|(?P<dev>dev(?:el|set)?|eval|h[eo]ld[-_]?out)|(?P<test>(?:dev)?test(?:ing|set)?))(?![a-z])",
    re.IGNORECASE,
)
_OF_SHARDS = re.compile(r"(.*(chunk|shard|part|batch)[-_=]?)?\d+([-_]of[-_]\d+)?", re.IGNORECASE)


class Place(NamedTuple):
    split: str | None
    corpus: str  # its folder


def _of_name(name: str) -> str | None:
    named = [word.lastgroup for word in _WORD.finditer(name)]
    return VALIDATION if VALIDATION in named else named[-1] if named else None


def of_folder(folder: str) -> str | None:
    word = _WORD.fullmatch(posixpath.basename(folder).removesuffix(".parquet"))
    return word.lastgroup if word else None


def _folders(file: str, root: str) -> list[str]:
    """Those between the two, the nearest first."""
    found = []
    while len(file := posixpath.dirname(file)) > max(len(root), 1):
        found.append(file)
    return found


def _family(file: str) -> str:
    """What the names of one corpus's splits have in common."""
    bare = documents.PACKED.sub("", posixpath.basename(file)).rsplit(".", 1)[0]
    return re.sub(r"-of-|[\W\d_]", "", _WORD.sub("", bare)).lower()


def _place(file: str, split: str | None, root: str, has_train_folder: bool) -> Place:
    folder, folders = posixpath.dirname(file), _folders(file, root)
    if (own := of_folder(folder)) in (TRAIN, VALIDATION):
        is_held_out = own == TRAIN and split == TEST and not _family(file)
        return Place(TEST if is_held_out else own, posixpath.dirname(folder))
    # People also keep whole corpora in folders called dev and test.
    counts = has_train_folder or split not in (TRAIN, VALIDATION)
    named = {of_folder(above): above for above in reversed(folders)}
    for kind in (TEST, VALIDATION, DEV, TRAIN) if counts else (VALIDATION, TRAIN):
        if kind in named:
            return Place(split or kind if kind == TRAIN else kind, posixpath.dirname(named[kind]))
    while folder in folders and _OF_SHARDS.fullmatch(posixpath.basename(folder)):
        folder = posixpath.dirname(folder)
    return Place(split, folder)


def places(files: Iterable[object], root: object) -> dict[str, Place]:
    """Of each file below `root`. They are judged together, since a title may hold any word."""
    named = {str(file): _of_name(posixpath.basename(str(file))) for file in files}
    others = {_family(file) for file, split in named.items() if split not in (DEV, TEST)}
    for file, split in named.items():
        if split in (DEV, TEST) and documents.format_by_name(file) == documents.TEXT:
            is_a_title = others and _family(file) and _family(file) not in others
            named[file] = None if is_a_title else split
    has_train = any(of_folder(f) == TRAIN for file in named for f in _folders(file, str(root)))
    return {file: _place(file, split, str(root), has_train) for file, split in named.items()}
