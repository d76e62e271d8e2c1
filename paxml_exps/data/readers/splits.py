"""Which split a file is of, as its name and its folders say."""

import collections
import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from paxml_exps.data.readers import documents
from paxml_exps.formats.manifest import TRAIN, VALIDATION

DEV, TEST = "dev", "test"  # dev is for validation, unless a split is called that
_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id|idation)?)"
    r"|(?P<dev>dev(?:el|set)?|eval|h[eo]ld[-_]?out)|(?P<test>(?:dev)?test(?:ing|set)?))(?![a-z])",
    re.IGNORECASE,
)
_OF_SHARDS = re.compile(r"(.*(chunk|shard|part|batch)[-_=]?)?\d+([-_]of[-_]\d+)?", re.IGNORECASE)
_NEW_WORD = re.compile(r"(?<=[a-z])(?=[A-Z])")
_OF_DATA = re.compile(r"[-_ ](data|set|dataset|split)$", re.IGNORECASE)


class Place(NamedTuple):
    split: str | None
    corpus: str  # its folder


def of_name(name: str) -> str | None:
    named = [word.lastgroup for word in _WORD.finditer(name)]
    return VALIDATION if VALIDATION in named else named[-1] if named else None


def of_folder(folder: str) -> str | None:
    name = posixpath.basename(folder).removesuffix(".parquet")
    word = _WORD.fullmatch(bare := _OF_DATA.sub("", name))
    split = word.lastgroup if word else None
    return None if split == TRAIN and bare != name else split  # training_data holds all splits


def is_of_shards(folder: str) -> bool:
    return bool(_OF_SHARDS.fullmatch(posixpath.basename(folder)))


def hinted(file: str) -> str | None:
    """Returns the split that a file's name hints at, even in a title or as in `testData`."""
    name = posixpath.basename(file)
    return of_name(name) or of_name(_NEW_WORD.sub("_", name))


def seems_held_out(file: str) -> bool:
    return (hinted(file) or of_folder(posixpath.dirname(file))) not in (None, TRAIN)


def _folders(file: str, root: str) -> list[str]:
    """Returns the folders between the file and `root`, the nearest first."""
    found = []
    while len(file := posixpath.dirname(file)) > max(len(root), 1):
        found.append(file)
    return found


def _family(file: str) -> str:
    """Returns what the names of one corpus's splits have in common."""
    bare = documents.PACKED.sub("", posixpath.basename(file)).rsplit(".", 1)[0]
    return re.sub(r"-of-|[\W\d_]", "", _WORD.sub("", bare)).lower()


def _place(
    file: str, split: str | None, root: str, has_train_folder: bool, has_train_sibling: bool
) -> Place:
    folder, folders = posixpath.dirname(file), _folders(file, root)
    if (own := of_folder(folder)) in (TRAIN, VALIDATION):
        goes_by_name = own == TRAIN and split and (has_train_sibling or not _family(file))
        return Place(split if goes_by_name else own, posixpath.dirname(folder))
    # People also keep whole corpora in folders called dev and test.
    counts = has_train_folder or split not in (TRAIN, VALIDATION)
    named = {of_folder(above): above for above in reversed(folders)}
    for kind in (TEST, VALIDATION, DEV, TRAIN) if counts else (VALIDATION, TRAIN):
        if kind in named:
            return Place(split or kind if kind == TRAIN else kind, posixpath.dirname(named[kind]))
    while folder in folders and is_of_shards(folder):
        folder = posixpath.dirname(folder)
    return Place(split, folder)


def places(files: Iterable[object], root: object) -> dict[str, Place]:
    """Finds the split of each file below `root`.

    The files are judged together, since a title may hold any word.
    """
    named = {str(file): of_name(posixpath.basename(str(file))) for file in files}
    families: dict[str | None, set[str]] = collections.defaultdict(set)
    for file, split in named.items():
        families[split].add(_family(file))
    others = families[None] | families[TRAIN] | families[VALIDATION]
    others |= families[DEV] & families[TEST]
    for file, split in named.items():
        if split in (DEV, TEST) and documents.format_by_name(file) == documents.TEXT:
            is_a_title = others and _family(file) and _family(file) not in others
            named[file] = None if is_a_title else split
    has_train = any(of_folder(f) == TRAIN for file in named for f in _folders(file, str(root)))
    return {
        file: _place(file, split, str(root), has_train, _family(file) in families[TRAIN])
        for file, split in named.items()
    }
