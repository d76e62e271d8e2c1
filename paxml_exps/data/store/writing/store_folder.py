"""The folder of a store while it is written: its lock, and the marks that work resumes from.

A store that is to replace a finished one is written in a folder within it, and moves up once it is
whole.
"""

import contextlib
import dataclasses
import json
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from paxml_exps import json_input, storage
from paxml_exps.catalog import inputs
from paxml_exps.data.store.writing import store_output, tokenizing
from paxml_exps.data.store.writing.store_writer import WriterPosition, shard_files
from paxml_exps.errors import InputError
from paxml_exps.formats import manifest
from paxml_exps.formats.manifest import MANIFEST, PROGRESS, TRAIN, VALIDATION
from paxml_exps.storage import disk, lock

_SECONDS_BETWEEN_WRITES = 1.05  # to one object of a bucket
_MARKS_VERSION = 1
_REPLACEMENT = ".replacement"
_NOT_THE_USERS = ("lost+found", lock.LEASE_FILE)
_TOKENIZERS = (manifest.SENTENCEPIECE_FILE, manifest.HUGGING_FACE_FILE)


@dataclasses.dataclass(frozen=True)
class ResumeMark:
    """Records how far the writing has come. A kill loses nothing before this point."""

    request: str  # a digest of the options, and of the files up to this one
    file: int
    documents: int | None  # taken from that file. None: all
    empty_texts: dict[str, int]  # in the files that are done
    written: dict[str, WriterPosition]

    @property
    def ids(self) -> int:
        return sum(split.all_ids for split in self.written.values())


def _mark(record: dict) -> ResumeMark:
    written = {
        name: WriterPosition(**split | {"shards": tuple(map(manifest.shard_from, split["shards"]))})
        for name, split in record["written"].items()
    }
    return dataclasses.replace(ResumeMark(**record), written=written)


def _is_same(file: storage.Location, given: str) -> bool:
    other = storage.at(given)
    if file.is_remote or other.is_remote:
        return file == other
    return os.path.realpath(str(file)) == os.path.realpath(str(other))


class StoreFolder:
    def __init__(self, path: Path | storage.Location, held: lock.FolderLock | None = None) -> None:
        self.path, self._place, self._lock = path, storage.at(path), held
        self._marked_at = -_SECONDS_BETWEEN_WRITES

    def _require_held(self) -> None:
        if self._lock:
            self._lock.require_held()

    def write(self, name: str, content: bytes) -> None:
        """Writes the file whole or not at all, even if the power fails."""
        self._require_held()
        (self._place / name).write(content)

    @property
    def is_finished(self) -> bool:
        """Says whether the store was finished, even if it has since lost its manifest."""
        is_open = (self._place / PROGRESS).stat() and not (self._place / MANIFEST).stat()
        return not is_open and manifest.store_at(str(self.path)) is not None

    def marks(self) -> list[ResumeMark]:
        """Returns the saved marks, the latest last."""
        content = (self._place / PROGRESS).read_if_present()
        try:
            record = json_input.loads(content or b"")
            is_ours = record["format_version"] == _MARKS_VERSION
            return [_mark(mark) for mark in record["marks"]] if is_ours else []
        except (ValueError, KeyError, TypeError):
            return []

    def save_marks(self, marks: Sequence[ResumeMark]) -> None:
        record = {
            "format": manifest.FORMAT,
            "format_version": _MARKS_VERSION,
            "marks": [*map(dataclasses.asdict, marks)],
        }
        if self._place.is_remote:
            time.sleep(max(self._marked_at + _SECONDS_BETWEEN_WRITES - time.monotonic(), 0))
        self.write(PROGRESS, json.dumps(record).encode())
        self._marked_at = time.monotonic()

    def reaches(self, mark: ResumeMark, token_bytes: int) -> bool:
        present = store_output.output_to(self._place).sizes()
        return all(
            present.get(name, -1) >= size
            for split, written in mark.written.items()
            for name, size in written.file_sizes(split, token_bytes).items()
        )

    def clear(self, tokenizer: str | None = None) -> None:
        """Deletes the store's own files and nothing else, but for a `tokenizer` that is in use."""
        self.save_marks([])
        files = [*shard_files(self._place, TRAIN), *shard_files(self._place, VALIDATION)]
        own = (self._place / name for name in _TOKENIZERS)
        files += [file for file in own if not (tokenizer and _is_same(file, tokenizer))]
        storage.in_parallel(lambda file: storage.at(file).delete(), files)
        (self._place / store_output.PARTS).delete_tree()

    def drop_parts(self) -> None:
        (self._place / tokenizing.TOKENIZED).delete_tree()

    def abandon(self, tokenizer: str | None = None) -> None:
        self.clear(tokenizer)
        self.drop_parts()
        if not any((self._place / name).stat() for name in _TOKENIZERS):
            (self._place / PROGRESS).delete()
        if self._place.name == _REPLACEMENT:
            self._place.delete_tree()

    def finish(self, finished: manifest.Manifest) -> None:
        (self._place / store_output.PARTS).delete_tree()
        self.drop_parts()
        self.write(MANIFEST, json.dumps(finished.to_json(), indent=1).encode() + b"\n")
        (self._place / PROGRESS).delete()
        inputs.forget_buckets()

    @property
    def replacement(self) -> "StoreFolder":
        return StoreFolder(self.path / _REPLACEMENT, self._lock)

    def take_replacement(self) -> None:
        """Puts a whole replacement in this store's place. After a kill, it can be called again.

        The folder counts as unfinished meanwhile, so that nobody opens a blend of the two.
        """
        if not has_whole_replacement(self._place):
            return
        source = self._place / _REPLACEMENT
        new = manifest.read_manifest(source)
        shards = (*new.train.shards, *new.validation.shards)
        names = {shard.name + end for shard in shards for end in manifest.SHARD_ENDINGS}
        names.add(new.tokenizer.file)
        (source / PROGRESS).delete()
        self.save_marks([])
        (self._place / MANIFEST).delete()

        def move(name: str) -> None:
            self._require_held()
            (source / name).replace(self._place / name)

        storage.in_parallel(move, names & set(source.children()))
        old = (file.name for split in (TRAIN, VALIDATION) for file in shard_files(self.path, split))
        storage.in_parallel(lambda n: (self._place / n).delete(), {*old, *_TOKENIZERS} - names)
        self.finish(new)
        source.delete_tree()


def has_whole_replacement(folder: storage.Address) -> bool:
    return (storage.at(folder) / _REPLACEMENT / MANIFEST).stat() is not None


def _require_free(place: storage.Location, out: str) -> None:
    names = place.children()
    others = [name for name in names if not name.startswith(".") and name not in _NOT_THE_USERS]
    if others and not manifest.store_at(str(place)):
        raise InputError(
            f"{out} holds other files, such as {min(others)}. Pass a new or empty --out."
        )


@contextlib.contextmanager
def claimed(out: str) -> Iterator[StoreFolder]:
    """Locks the folder for this process, making it if need be.

    A new folder that stays empty is removed again.

    A replacement that was whole when its writer was killed takes its place first.
    """
    if not out.strip():
        raise InputError("--out is empty. Name a folder, on a disk or as gs://BUCKET/PATH.")
    place = storage.at(out)
    if place.stat():
        raise InputError(f"Cannot make {out}: it is a file. Pass another --out.")
    is_new = not (place.is_remote or place.exists())
    held = lock.FolderLock(place, f"Another `data prepare` is writing {place}. Wait for it.")
    try:
        _require_free(place, out)
        folder = StoreFolder(place if place.is_remote else Path(str(place)), held)
        folder.take_replacement()
        yield folder
    except OSError as problem:
        where = f"a temporary file in {tempfile.gettempdir()}" if place.is_remote else out
        raise disk.typed(problem, "write", where) from None
    finally:
        held.release()
        if is_new:
            with contextlib.suppress(OSError):  # it is not empty
                os.rmdir(str(place))
