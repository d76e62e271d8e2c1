"""The manifest of a token store. It is written last, so a store that has one is whole."""

import dataclasses
import hashlib
import os
import re
from pathlib import Path
from typing import TypeVar

from paxml_exps import json_input, storage
from paxml_exps.errors import InputError
from paxml_exps.formats.stored_chats import TOKEN_BYTES, StoredChats

FORMAT, VERSION = "paxml_exps token store", 3
VERSION_OF_CHATS = 3
MANIFEST, PROGRESS = "manifest.json", "unfinished.json"
TRAIN, VALIDATION = "train", "validation"
SENTENCEPIECE_FILE, HUGGING_FACE_FILE = "tokenizer.model", "tokenizer.json"
TOKENS, INDEX, SUMS = SHARD_ENDINGS = ".tokens", ".index", ".sums"
FIRST_SHARD = f"{TRAIN}-00000{TOKENS}"
INDEX_BYTES = 4
DOCUMENTS_JOINED = 4096  # by MLPerf, before it cuts windows
COPY_AGAIN = "Copy the store again, or run `paxml-exps data prepare` with --overwrite."
_TWO_SHA256 = re.compile(r"[0-9a-f]{64} [0-9a-f]{64}")
_Part = TypeVar("_Part")


@dataclasses.dataclass(frozen=True)
class Shard:
    name: str  # of its files: the ids, where each document ends among them, and their checksums
    documents: int
    length: int  # ids, with any separators
    tokens_sha256: str
    index_sha256: str

    def __post_init__(self) -> None:
        if not _TWO_SHA256.fullmatch(f"{self.tokens_sha256} {self.index_sha256}"):
            raise ValueError(f"the checksums of {self.name}")


@dataclasses.dataclass(frozen=True)
class StoredSplit:
    documents: int
    tokens: int  # without separators
    empty_texts: int  # that the input had, and that are not among the documents
    documents_joined: int  # no validation window crosses the end of such a run
    shards: tuple[Shard, ...]

    @property
    def digest(self) -> str:
        checksums = (shard.tokens_sha256 + shard.index_sha256 for shard in self.shards)
        return hashlib.sha256("".join(checksums).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class StoredTokenizer:
    file: str
    name: str  # what it was called when the store was prepared
    sha256: str
    pieces: int
    eos_id: int | None
    bos_id: int | None = None  # the first release did not record it


@dataclasses.dataclass(frozen=True)
class Manifest:
    tokenizer: StoredTokenizer
    token_bytes: int  # of a little-endian unsigned id
    eos_after_documents: bool
    request: str  # a digest of the files and options, to know the same command again
    train: StoredSplit
    validation: StoredSplit
    is_of_c4: bool = False  # its validation split; the first release did not record this
    bos_before_documents: bool = False
    chats: StoredChats | None = None  # then each document is an example, and its ids have flags

    @property
    def holds_pairs(self) -> bool:
        return bool(self.chats and self.chats.are_pairs)

    @property
    def separators(self) -> int:
        """Counts the ids that were added to each document."""
        return self.bos_before_documents + self.eos_after_documents

    @property
    def version(self) -> int:
        """Returns the lowest version of the format that can hold it. Version 2 added BOS."""
        return VERSION_OF_CHATS if self.chats else 2 if self.bos_before_documents else 1

    def split(self, name: str) -> StoredSplit:
        return {TRAIN: self.train, VALIDATION: self.validation}[name]

    def to_json(self) -> dict[str, object]:
        fields = {
            key: value for key, value in dataclasses.asdict(self).items() if value is not None
        }
        return {"format": FORMAT, "format_version": self.version, **fields}


def sha256_of(path: storage.Address) -> str:
    digest = hashlib.sha256()
    for block in storage.at(path).blocks():
        digest.update(block)
    return digest.hexdigest()


def _is_ours(manifest: storage.Location) -> bool:
    try:
        return FORMAT.encode() in manifest.read(0, 200)
    except storage.MissingError:
        return False
    except storage.StorageError:
        if manifest.is_remote:
            raise
        return False  # whoever reads the folder says what is wrong with it


def store_at(data: str | None) -> Path | storage.Location | None:
    """Finds the store, whole or not, that a path names. A bucket may raise StorageError."""
    if not data:
        return None
    place = storage.at(data)
    is_part = place.name in (MANIFEST, PROGRESS) or place.name.endswith(SHARD_ENDINGS)
    folder = place.parent if is_part and not place.is_folder() else place
    if _is_ours(folder / MANIFEST) or _is_ours(folder / PROGRESS):
        is_store = True
    else:
        first = folder / FIRST_SHARD
        is_store = bool(first.stat()) if folder.is_remote else os.path.isfile(str(first))
    if not is_store or folder.is_remote:
        return folder if is_store else None
    as_given = Path(data).expanduser()
    return as_given if folder == place else as_given.parent


def shard_from(record: object) -> Shard:
    """Raises ValueError if the record is ill-formed."""
    return _converted(record, Shard)


def _converted(record: object, kind: type[_Part]) -> _Part:
    """Ignores other keys, so that a later release may add some, with defaults, within a version."""
    import msgspec  # a command that names no store does without it

    try:
        return msgspec.convert(record, kind, str_keys=True)
    except msgspec.ValidationError as problem:
        raise ValueError(str(problem)) from None


def _check_chats(found: Manifest, chats: StoredChats) -> None:
    if chats.template.digest != chats.template_sha256:
        raise ValueError("its chat template has changed")
    for name in (TRAIN, VALIDATION):
        split, lengths = found.split(name), chats.split(name).lengths
        totals = sum(lengths.values()), sum(length * count for length, count in lengths.items())
        if totals != (split.documents, split.tokens) or min((*lengths, *lengths.values(), 1)) < 1:
            raise ValueError("the lengths of its examples do not add up")
    if found.token_bytes != TOKEN_BYTES or not chats.end_tokens:
        raise ValueError("its tokens are not those of chats")


def _checked(found: Manifest, version: int) -> Manifest:
    if found.chats:
        _check_chats(found, found.chats)
    elif version == VERSION_OF_CHATS:
        raise ValueError("it does not describe its chats")
    for split in (found.train, found.validation):
        totals = sum(s.documents for s in split.shards), sum(s.length for s in split.shards)
        if totals != (split.documents, split.tokens + found.separators * split.documents):
            raise ValueError("its counts do not add up")
    return found


def read_manifest(folder: storage.Address) -> Manifest:
    path = storage.at(folder) / MANIFEST
    content = path.read_if_present()
    if content is None and (path.parent / PROGRESS).stat():
        raise InputError(
            f"The token store {folder} is unfinished. Run the same `paxml-exps data prepare` "
            "again: it goes on from where it stopped."
        )
    if content is None:
        raise InputError(f"Cannot read {path}: there is no such file. {COPY_AGAIN}")
    try:
        record = json_input.loads(content)
        if record["format_version"] > VERSION:
            raise InputError(
                f"{folder} is a token store of version {record['format_version']}, and this "
                f"release reads up to {VERSION}. Upgrade paxml_exps, or prepare the data again."
            )
        return _checked(_converted(record, Manifest), record["format_version"])
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as problem:
        raise InputError(f"{path} is damaged ({problem}). {COPY_AGAIN}") from None
