"""From the files, folders and patterns that `data prepare` is given to the files of each split."""

import dataclasses
import fnmatch
import glob
import itertools
import json
import logging
import os
import re
from collections.abc import Iterable, Sequence

from etils import epath

from paxml_exps import storage
from paxml_exps.catalog import inputs
from paxml_exps.data.readers import discovery, documents
from paxml_exps.data.readers.corpus import Corpus, FileSplit, Split, TfdsSplit
from paxml_exps.errors import InputError
from paxml_exps.storage import manifest
from paxml_exps.storage.manifest import TRAIN, VALIDATION

_log = logging.getLogger(__name__)

_DEPTH = 20
_TEST = re.compile(r"(.*/)?test(/.*|[-_.\d][^/]*)", re.IGNORECASE)
_FORM = re.compile(r"\.(jsonl?|parquet)$")


@dataclasses.dataclass(frozen=True)
class Source:
    """A file to read."""

    path: str
    split: str
    records: int | None = None  # where TFDS has counted them
    holds_ids: bool = False

    def stamp(self) -> tuple[int, int | str]:
        """Its size, and what changes whenever it does."""
        if (place := storage.at(self.path)).is_remote and (remote := place.stat()):
            return remote.size, remote.version
        with documents.naming(self.path):
            local = os.stat(self.path)
        return local.st_size, local.st_mtime_ns


def _tfds_sources(split: TfdsSplit, name: str) -> list[Source]:
    folder = storage.at(split.folder)
    info = json.loads((folder / "dataset_info.json").read())
    counts = next(s for s in info["splits"] if s["name"] == split.name).get("shardLengths", [])
    shard = re.compile(rf"(^|-){re.escape(split.name)}\.(tfrecord|parquet)-\d+(-of-\d+)?$")
    files = sorted(str(folder / file) for file in folder.children() if shard.search(file))
    if info.get("fileFormat", "tfrecord") not in ("tfrecord", "parquet"):
        raise InputError(
            f"{split} is in the format {info['fileFormat']}, which is not read. "
            "Build it with --file_format=tfrecord."
        )
    if len(files) != len(counts):
        raise InputError(f"{split} has {len(files)} of its {len(counts)} files. Copy it again.")
    pairs = zip(files, counts, strict=True)
    return [Source(file, name, int(count), split.feature == "ids") for file, count in pairs]


def _sources(split: Split | None, name: str) -> list[Source]:
    if isinstance(split, TfdsSplit):
        return _tfds_sources(split, name)
    return [Source(file, name) for file in split.files] if isinstance(split, FileSplit) else []


def _split_of(file: epath.Path, root: str) -> str | None:
    """By its name, or that of any folder between it and `root`."""
    folders = [p for p in file.parents if len(str(p)) > len(root)]
    named = {discovery.split_of(path)[0] for path in (file, *(p / "-" for p in folders))}
    return next((name for name in (VALIDATION, TRAIN) if name in named), None)


def _without_test_split(files: Sequence[epath.Path], root: str) -> list[epath.Path]:
    if not any(_split_of(file, root) for file in files):  # then "test" is just a name
        return list(files)
    return [file for file in files if not _TEST.fullmatch(str(file).removeprefix(root))]


def _by_name(files: Sequence[epath.Path], root: str) -> list[Source]:
    """All are for training, but for those named for validation. Two forms of one count once."""
    once: dict[str, epath.Path] = {}
    for file in files:
        once.setdefault(_FORM.sub("", documents.PACKED.sub("", str(file))), file)
    return [Source(str(file), _split_of(file, root) or TRAIN) for file in once.values()]


def _of_corpus(corpus: Corpus, takes_ids: bool) -> list[Source]:
    validation = (takes_ids and corpus.tokenized_validation) or corpus.validation
    if corpus.tokenized_validation and not validation:
        _log.warning(
            "%s is left out: its ids are of MLPerf's tokenizer, and have no separators.",
            corpus.tokenized_validation,
        )
    return [*_sources(corpus.train, TRAIN), *_sources(validation, VALIDATION)]


def _in_folder(folder: epath.Path, takes_ids: bool) -> list[Source]:
    files = list(discovery.walk(folder, _DEPTH))
    data = _without_test_split(discovery.data_files(files), str(folder))
    splits = [discovery.split_of(file)[0] for file in data]
    # Among many books, one about a train does not make a split.
    is_laid_out = splits.count(TRAIN) >= splits.count(None)
    if is_laid_out and (corpus := discovery.corpus_among(folder, files)):
        found = _of_corpus(corpus, takes_ids)
    else:
        found = _by_name(data, str(folder))
    if not found:
        held = f"It holds {discovery.listed([f.name for f in files])}" if files else "It is empty"
        raise InputError(
            f"No corpus in {folder}. {held}. Looked for .json, .jsonl, .parquet, .tfrecord and "
            ".txt files, packed or not, and for TFDS. Name a file to have it read by its content."
        )
    used = {source.path for source in found}
    if left_out := [f for f in files if str(f) not in used and not discovery.is_incidental(f)]:
        _log.warning("Left out (name a file to have it read): %s", discovery.listed(left_out))
    return found


def _in_bucket(folder: storage.Location, patterns: Sequence[str]) -> dict[str, bool]:
    """What matches, with one pattern for each level, and whether it is a folder."""
    first, *rest = patterns
    if rest and not glob.has_magic(first):
        return _in_bucket(folder / first, rest)
    sizes, found = folder.children(), {}
    for name in sorted(fnmatch.filter(sizes, first)):
        if not rest:
            found[str(folder / name)] = sizes[name] is None
        elif sizes[name] is None:
            found |= _in_bucket(folder / name, rest)
    return found


def _expand(given: str) -> dict[epath.Path, bool]:
    """Each with whether it is a folder. A name that exists is never taken for a pattern."""
    if given == inputs.DEMO and not os.path.exists(given):
        from paxml_exps.data.readers.demo import demo_folder

        return {epath.Path(demo_folder()): True}
    place = storage.at(given)
    if not place.is_remote:
        location = os.path.expanduser(given)
        paths = [location] if os.path.exists(location) else glob.glob(location, recursive=True)
        matches = {os.path.abspath(path): os.path.isdir(path) for path in sorted(paths)}
    elif place.exists():
        matches = {str(place): not place.stat()}
    elif "**" in given:
        raise InputError(f"A pattern on a bucket may have * but not **: {given}")
    else:
        scheme, _, bucket, *patterns = str(place).split("/")
        matches = _in_bucket(storage.at(f"{scheme}//{bucket}"), patterns)
    if not matches:
        said = "matches no file" if glob.has_magic(given) else "does not exist"
        raise InputError(f"{given!r} {said}. Pass files, folders or patterns such as 'c4/*.gz'.")
    return {epath.Path(path): is_folder for path, is_folder in matches.items()}


def _folder_of_all(files: Sequence[epath.Path]) -> str:
    levels = zip(*(str(file).split("/")[:-1] for file in files), strict=False)
    return "/".join(names[0] for names in itertools.takewhile(lambda n: len({*n}) == 1, levels))


def _named(given: Sequence[str], takes_ids: bool) -> list[Source]:
    found, files, stores = [], [], []
    for path, is_folder in (match for location in given for match in _expand(location).items()):
        may_be_store = is_folder or path.suffix in (".json", manifest.TOKENS, manifest.INDEX)
        if may_be_store and manifest.store_at(str(path)):
            stores.append(path)  # a pattern may well match the one that is being written
            continue
        if path.name == "dataset_info.json" and len(given) == 1 and given[0].endswith(path.name):
            path, is_folder = path.parent, True
        if is_folder:
            found += _in_folder(path, takes_ids)
        elif "://" in str(path) or os.path.isfile(path):
            files.append(path)
        else:
            raise InputError(f"{path} is a pipe or a device, or is gone. Pass a file on a disk.")
    if stores and not (found or files):
        raise InputError(f"{stores[0]} is a token store already. Pass it to `run` as --data.")
    if stores:
        _log.warning("Left out, as tokenized already: %s", discovery.listed(stores))
    if (data := [file for file in files if not discovery.is_incidental(file)]) and data != files:
        _log.warning("Left out, as not data: %s", discovery.listed(sorted({*files} - {*data})))
        files = data
    root = _folder_of_all(files)
    named = _by_name(_without_test_split(files, root), root)
    if left_out := sorted({*map(str, files)} - {source.path for source in named}):
        _log.warning("Left out, as a test split or a second form: %s", discovery.listed(left_out))
    return [*found, *named]


def _once_each(sources: Iterable[Source]) -> dict[str, Source]:
    return {s.path if "://" in s.path else os.path.realpath(s.path): s for s in sources}


def select(paths: Sequence[str], validation: Sequence[str], *, takes_ids: bool) -> list[Source]:
    """The training files, then the validation files. `takes_ids` admits MLPerf's tokenized ones."""
    found = _named(paths, takes_ids)
    if all(source.split == VALIDATION for source in found):
        found = [dataclasses.replace(source, split=TRAIN) for source in found]
    held_out = _once_each(source for source in found if source.split == VALIDATION)
    if validation:
        named = _named(validation, takes_ids)
        # A corpus that is laid out in splits stands for its validation split.
        has_folder = any(any(_expand(given).values()) for given in validation)
        own = [source for source in named if source.split == VALIDATION and has_folder]
        chosen = _once_each(dataclasses.replace(s, split=VALIDATION) for s in own or named)
        used = {*chosen, *_once_each(source for source in found if source.split == TRAIN)}
        if unused := [
            s.path for key, s in (held_out | _once_each(named)).items() if key not in used
        ]:
            _log.warning("Left out, since --validation is given: %s", discovery.listed(unused))
        held_out = chosen
    train = _once_each(source for source in found if source.split == TRAIN)
    if not (kept := [source for key, source in train.items() if key not in held_out]):
        raise InputError(
            "Every training file is also given as --validation. Name others, or hold out a "
            "part with --validation-share 0.01."
        )
    return [*kept, *held_out.values()]
