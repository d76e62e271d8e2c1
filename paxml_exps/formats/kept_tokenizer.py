"""The copy of its tokenizer that a job folder keeps, with the files that belong to it.

A note marks the folder as ours, and is written first. The tokenizer is written last, so a copy is
whole if that file has the note's digest.
"""

import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Mapping
from typing import Literal

import msgspec

from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.formats import manifest

NOTE = "kept.json"
FOLDERS = ("tokenizer", "tokenizer.kept")  # the second, if the user's own files are in the first
GENERATION = "generation_config.json"
SPECIAL_IDS = "special_ids.json"  # of ours: those in the config.json that was imported
TEMPLATES = "additional_chat_templates"
# These say how a model uses its tokenizer, and the others hold the vocabulary in some form.
SETTINGS = re.compile(
    rf"(tokenizer_config|special_tokens_map|chat_template)\.json|{GENERATION}|{SPECIAL_IDS}"
    rf"|(chat_template|{TEMPLATES}/[\w.-]+)\.jinja"
)
VOCABULARIES = re.compile(
    r"tokenizer\.model(\.v\w+)?|(tokenizer|tekken|vocab|added_tokens)\.json|merges\.txt"
)


@dataclasses.dataclass(frozen=True)
class Separators:
    """The ids around each document that a run trained on."""

    bos_id: int | None = None  # only if it was put before each
    eos_id: int | None = None  # the one that the token store names. None: the tokenizer's own
    adds_eos: bool = False


@dataclasses.dataclass(frozen=True)
class ImportedModel:
    model_type: str
    dtype: str | None = None  # of its tensors. Imports of earlier releases did not record it


@dataclasses.dataclass(frozen=True)
class Note:
    file: str
    sha256: str
    separators: Separators | None
    imported: ImportedModel | None = None  # that the run descends from
    unread: str | None = None  # a folder that it descends from, which was not there to be copied
    format_version: Literal[1] = 1


@dataclasses.dataclass(frozen=True)
class Kept:
    file: storage.Location
    note: Note


def _note_in(folder: storage.Location) -> Note | None:
    if (content := (folder / NOTE).read_if_present()) is None:
        return None
    try:
        return msgspec.json.decode(content, type=Note)
    except (msgspec.DecodeError, RecursionError) as problem:
        raise InputError(
            f"{folder / NOTE} is damaged, or a later release wrote it ({problem}). Upgrade "
            "paxml_exps, or delete that file."
        ) from None


def note_beside(file: storage.Address, content: bytes) -> Note | None:
    """Returns the note of a tokenizer file with this content, if the file is a run's copy."""
    folder = storage.at(file).parent
    note = _note_in(folder) if folder.name in FOLDERS else None
    return note if note and note.sha256 == hashlib.sha256(content).hexdigest() else None


def noted(job_dir: storage.Address) -> Kept | None:
    """Returns what the job folder's note says, whether or not the copy is whole."""
    folders = (storage.at(job_dir) / name for name in FOLDERS)
    return next((Kept(f / note.file, note) for f in folders if (note := _note_in(f))), None)


def find(job_dir: storage.Address) -> Kept | None:
    """Returns None for a run of an earlier release, one without a tokenizer, or a damaged copy."""
    with contextlib.suppress(storage.MissingError):
        if (kept := noted(job_dir)) and manifest.sha256_of(kept.file) == kept.note.sha256:
            return kept
    return None


def is_tokenizer_file(name: str) -> bool:
    return bool(SETTINGS.fullmatch(name) or VOCABULARIES.fullmatch(name))


def names_in(folder: storage.Location) -> list[str]:
    """Lists the folder's files that belong to a tokenizer."""
    names = folder.children()
    if TEMPLATES in names:
        names |= {f"{TEMPLATES}/{n}": size for n, size in (folder / TEMPLATES).children().items()}
    return sorted(n for n, size in names.items() if size is not None and is_tokenizer_file(n))


def companions_of(file: storage.Address) -> dict[str, bytes]:
    """Among many files in one folder, only a tokenizer of the usual name owns the others."""
    path = storage.at(file)
    if path.name not in (manifest.SENTENCEPIECE_FILE, manifest.HUGGING_FACE_FILE):
        return {}
    return {n: (path.parent / n).read() for n in names_in(path.parent) if n != path.name}


def keep(
    job_dir: storage.Location,
    note: Note,
    content: bytes,
    companions: Mapping[str, bytes],
    *,
    replaces: bool,
) -> None:
    """Writes what the job folder's copy lacks. Unless it `replaces` them, its companions stay."""
    folder, other = (job_dir / name for name in FOLDERS)
    present = [name for name in folder.children() if not name.startswith(".")]
    if folder.stat() or (present and NOTE not in present):
        folder = other
    written = msgspec.json.format(msgspec.json.encode(note)) + b"\n"
    if not (folder / NOTE).stat():
        (folder / NOTE).write(written)
    there = set(names_in(folder)) - {note.file}
    files = {n: each for n, each in companions.items() if replaces or n not in there}
    for name in there - set(files) if replaces else ():
        (folder / name).delete()
    for name, wanted in (*files.items(), (note.file, content), (NOTE, written)):
        if (folder / name).read_if_present() != wanted:
            (folder / name).write(wanted)
