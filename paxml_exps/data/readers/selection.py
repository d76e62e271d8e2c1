"""From the files, folders and patterns that `data prepare` is given to the files of each split."""

import dataclasses
import fnmatch
import glob
import itertools
import logging
import os
import re
from collections.abc import Iterable, Sequence

from etils import epath

from paxml_exps import storage
from paxml_exps.catalog import inputs
from paxml_exps.data.readers import discovery, documents, hub, splits, token_files
from paxml_exps.data.readers.corpus import Corpus, FileSplit, Split, TfdsSplit
from paxml_exps.errors import InputError
from paxml_exps.formats import manifest
from paxml_exps.formats.manifest import TRAIN, VALIDATION

_log = logging.getLogger(__name__)

_FORM = re.compile(r"\.(jsonl?|parquet|arrow|csv|tsv|npy|ds)$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Source:
    """Names a file to read, and the split that it belongs to."""

    path: str
    split: str
    records: int | None = None  # where TFDS has counted them
    holds_ids: bool = False

    @property
    def is_token_file(self) -> bool:
        return documents.format_by_name(self.path) == documents.TOKENS

    def stamp(self) -> tuple[int, int | str]:
        """Returns the file's size, and a value that changes whenever the file does."""
        if (place := storage.at(self.path)).is_remote and (remote := place.stat()):
            return remote.size, remote.version
        with documents.naming(self.path):
            local = os.stat(self.path)
            if self.is_token_file and os.path.exists(index := token_files.index_of(self.path)):
                return local.st_size, f"{local.st_mtime_ns} {os.stat(index).st_mtime_ns}"
        return local.st_size, local.st_mtime_ns


def _tfds_sources(split: TfdsSplit, name: str) -> list[Source]:
    folder = storage.at(split.folder)
    form, counts_by_split = discovery.tfds_info(folder)
    counts = counts_by_split[split.name]
    shard = re.compile(rf"(^|-){re.escape(split.name)}\.(tfrecord|parquet)-\d+(-of-\d+)?$")
    files = sorted(str(folder / file) for file in folder.children() if shard.search(file))
    if form not in ("tfrecord", "parquet"):
        raise InputError(
            f"{split} is in the format {form}, which is not read. "
            "Build it with --file_format=tfrecord."
        )
    if len(files) != len(counts):
        raise InputError(f"{split} has {len(files)} of its {len(counts)} files. Copy it again.")
    pairs = zip(files, counts, strict=True)
    return [Source(file, name, count, split.feature == "ids") for file, count in pairs]


def _sources(split: Split | None, name: str) -> list[Source]:
    if isinstance(split, TfdsSplit):
        return _tfds_sources(split, name)
    return [Source(file, name) for file in split.files] if isinstance(split, FileSplit) else []


def _splits_of(files: Sequence[epath.Path], root: object) -> dict[str, str | None]:
    """Returns each file's split, and leaves out the test split unless there is nothing else."""
    named = {file: place.split for file, place in splits.places(files, root).items()}
    kept = {file: split for file, split in named.items() if split != splits.TEST}
    return kept or dict.fromkeys(named)


def _by_name(files: Sequence[epath.Path], root: object) -> list[Source]:
    """Assigns each file to training, unless its name says otherwise.

    A file that is there in two forms counts once.
    """
    places, once = splits.places(files, root), dict[str, Source]()
    first = set(map(str, discovery.first_choices(files)))
    for file in sorted(places, key=lambda file: file not in first):
        source = Source(file, places[file].split or TRAIN)
        once.setdefault(_FORM.sub("", documents.PACKED.sub("", file)), source)
    return list(once.values())


def _settled(found: Sequence[Source]) -> list[Source]:
    """Keeps the training and validation files. If all are named "test", they are trained on."""
    kinds = {source.split for source in found}
    roles = {TRAIN: TRAIN, VALIDATION if VALIDATION in kinds else splits.DEV: VALIDATION}
    roles = {splits.TEST: TRAIN} if kinds == {splits.TEST} else roles
    return [dataclasses.replace(s, split=roles[s.split]) for s in found if s.split in roles]


def _settled_aloud(found: Sequence[Source]) -> list[Source]:
    kept = _settled(found)
    if left_out := sorted({s.path for s in found} - {s.path for s in kept}):
        _log.warning("Left out, as a test or dev split: %s", discovery.listed(left_out))
    return kept


def _of_corpus(corpus: Corpus, takes_ids: bool) -> list[Source]:
    validation = (takes_ids and corpus.tokenized_validation) or corpus.validation
    if corpus.tokenized_validation and not validation:
        _log.warning(
            "%s is left out: its ids are of MLPerf's tokenizer, and have no separators.",
            corpus.tokenized_validation,
        )
    return [*_sources(corpus.train, TRAIN), *_sources(validation, VALIDATION)]


def _bytes_of(paths: Iterable[str]) -> int:
    """A file of the hub counts for none, as it has not been downloaded yet."""
    found = storage.in_parallel(lambda path: storage.at(path).stat(), paths)
    return sum(stat.size for stat in found if stat)


def _refuse_notes_for_a_corpus(chosen: Sequence[str], left_out: Sequence[epath.Path]) -> None:
    """Plain text wins over tables and token files, but it may be only the notes beside them."""
    if any(documents.format_by_name(p) != documents.TEXT or splits.hinted(p) for p in chosen):
        return
    stems = set(map(discovery.stem, chosen))
    known = (str(file) for file in left_out if documents.format_by_name(file.name))
    others = [path for path in known if discovery.stem(path) not in stems]
    if others and _bytes_of(others) > _bytes_of(chosen):
        raise InputError(
            f"Either {discovery.listed(chosen)} or {discovery.listed(others)} could be the corpus. "
            "Name the files that you mean, or give a quoted pattern such as 'FOLDER/*.txt'."
        )


def _in_folder(folder: epath.Path, files: Sequence[epath.Path], takes_ids: bool) -> list[Source]:
    data = discovery.data_files(files)
    named = _splits_of(data, folder)
    likeliest = {*map(str, discovery.first_choices(data))}
    kinds = [split for file, split in named.items() if split or file in likeliest]
    # Among many books, one about a train does not make a split.
    is_laid_out = kinds.count(TRAIN) >= kinds.count(None)
    if is_laid_out and (corpus := discovery.corpus_among(folder, files)):
        found = _of_corpus(corpus, takes_ids)
    else:
        likely = [f for f in data if str(f) in likeliest or named.get(str(f))]
        found = _settled(_by_name(likely, folder))
    if not found:
        held = f"It holds {discovery.listed([f.name for f in files])}" if files else "It is empty"
        raise InputError(
            f"No corpus in {folder}. {held}. Looked for .json, .jsonl, .parquet, .arrow, .csv, "
            ".tsv, .tfrecord, .txt, .bin, .ds and .npy files, and for TFDS. Name a file to have it "
            "read by its content."
        )
    used = {source.path for source in found}
    if test := [str(file) for file in data if str(file) not in named]:
        _log.warning("Left out, as a test split: %s", discovery.listed(test))
    used.update(test)
    if left_out := [f for f in files if str(f) not in used and not discovery.is_incidental(f)]:
        _refuse_notes_for_a_corpus([s.path for s in found], left_out)
        _log.warning("Left out (name a file to have it read): %s", discovery.listed(left_out))
    return found


def _in_bucket(folder: storage.Location, patterns: Sequence[str]) -> dict[str, bool]:
    """Returns the paths that match one pattern for each level, and whether each is a folder."""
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
    """Returns the paths that match, and whether each is a folder.

    A name that exists is never taken for a pattern.
    """
    if given == inputs.DEMO and not os.path.exists(given):
        from paxml_exps.data.readers.demo import demo_folder

        return {epath.Path(demo_folder()): True}
    place = storage.at(given)
    if not place.is_remote:
        location = os.path.expanduser(given)
        if os.path.exists(f"{location.removesuffix('.idx')}.idx") and not os.path.isdir(location):
            location = f"{location.removesuffix('.idx')}.bin"  # Megatron names a pair by its prefix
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
        raise InputError(
            f"{given!r} {said}. Pass files, folders, patterns such as 'c4/*.gz', or {hub.FORM}."
        )
    return {epath.Path(path): is_folder for path, is_folder in matches.items()}


def _folder_of_all(files: Sequence[epath.Path]) -> str:
    levels = zip(*(str(file).split("/")[:-1] for file in files), strict=False)
    return "/".join(names[0] for names in itertools.takewhile(lambda n: len({*n}) == 1, levels))


def _on_the_hub(address: str) -> list[Source]:
    """Chooses by the files' names, so that only those are downloaded."""
    dataset = hub.dataset_at(address)
    root = epath.Path(f"hf:/datasets/{dataset.name}")
    files = [root / file for file in dataset.files if not file.endswith("dataset_info.json")]
    try:
        if glob.has_magic(dataset.part) or dataset.part in dataset.files:
            found = _settled_aloud(_among_files(files))
        else:
            found = _in_folder(root / dataset.part, files, takes_ids=False)
    except InputError as problem:
        raise InputError(str(problem).replace("hf:/d", "hf://d")) from None
    names = [source.path.removeprefix(f"{root}/") for source in found]
    beside = {file for name in names for file in token_files.companions(name)} & set(dataset.files)
    paths = dataset.download([*names, *sorted(beside)])
    return [dataclasses.replace(s, path=path) for s, path in zip(found, paths, strict=False)]


def _among_files(files: list[epath.Path], folders: Sequence[epath.Path] = ()) -> list[Source]:
    """The `folders` were given beside them."""
    data = [file for file in files if not discovery.is_incidental(file)]
    if (data or folders) and data != files:
        left_out = sorted(map(str, {*files} - {*data}))
        if others := list(itertools.filterfalse(discovery.BESIDE_TOKENS.search, left_out)):
            _log.warning("Left out, as not data: %s", discovery.listed(others))
        files = data
    # Beside a folder, the name of the files' own folder may tell their split too.
    root = max(_folder_of_all([*files, *folders]), os.path.dirname(_folder_of_all(files)), key=len)
    named = _by_name(files, root)
    if left_out := sorted({*map(str, files)} - {source.path for source in named}):
        _log.warning("Left out, as a second form: %s", discovery.listed(left_out))
    return named


def _in_folders(folders: Sequence[epath.Path], takes_ids: bool) -> list[Source]:
    """A folder that is named for a split is that split, unless it holds a corpus of its own."""
    roles = {folder: splits.of_folder(str(folder)) for folder in folders}
    corpora = {folder.parent for folder in folders if roles[folder] == TRAIN}
    found = []
    for folder, role in roles.items():
        if role == splits.TEST and folder.parent in corpora:
            _log.warning("Left out, as a test split: %s", folder)
            continue
        sources = _in_folder(folder, list(discovery.walk(folder, None)), takes_ids)
        parts = (part for s in sources for part in s.path.removeprefix(str(folder)).split("/"))
        is_split = folder.parent in corpora or TRAIN not in map(splits.of_name, parts)
        if role and role != TRAIN and is_split:
            sources = [dataclasses.replace(source, split=role) for source in sources]
        found += sources
    return found


def _named(given: Sequence[str], takes_ids: bool) -> list[Source]:
    found = [source for one in given if one.startswith(hub.SCHEME) for source in _on_the_hub(one)]
    here = [m for one in given if not one.startswith(hub.SCHEME) for m in _expand(one).items()]
    files, stores, folders = [], [], []
    for path, is_folder in here:
        may_be_store = is_folder or path.suffix in (".json", *manifest.SHARD_ENDINGS)
        if may_be_store and manifest.store_at(str(path)):
            stores.append(path)  # a pattern may well match the one that is being written
            continue
        if path.name == "dataset_info.json" and len(given) == 1 and given[0].endswith(path.name):
            path, is_folder = path.parent, True
        if is_folder:
            folders.append(path)
        elif "://" in str(path) or os.path.isfile(path):
            files.append(path)
        else:
            raise InputError(f"{path} is a pipe or a device, or is gone. Pass a file on a disk.")
    found += _in_folders(folders, takes_ids)
    if stores and not (found or files):
        raise InputError(f"{stores[0]} is a token store already. Pass it to `run` as --data.")
    if stores:
        _log.warning("Left out, as tokenized already: %s", discovery.listed(stores))
    return _settled_aloud([*found, *_among_files(files, folders)])


def _once_each(sources: Iterable[Source]) -> dict[str, Source]:
    return {s.path if "://" in s.path else os.path.realpath(s.path): s for s in sources}


def _refuse_held_out_among(trained_on: Sequence[str]) -> None:
    """Among many books, "test" is a word of a title. Beside a training split, it is a leak."""
    hints = {path: splits.hinted(path) for path in trained_on}
    named = [path for path, hint in hints.items() if hint == TRAIN]
    doubtful = [
        path
        for path, hint in hints.items()
        if hint not in (None, TRAIN) and TRAIN not in map(splits.of_folder, path.split("/"))
    ]
    if doubtful and len(named) >= max(list(hints.values()).count(None), 1):
        raise InputError(
            f"{discovery.listed(doubtful)} would be trained on beside {discovery.listed(named)}, "
            "though named as held out. Name only the training files, and pass any others as "
            "--validation. To train on all of them, rename them."
        )


def select(paths: Sequence[str], validation: Sequence[str], *, takes_ids: bool) -> list[Source]:
    """Returns the training files, then the validation files.

    `takes_ids` admits MLPerf's tokenized ones.
    """
    found = _named(paths, takes_ids)
    if all(source.split == VALIDATION for source in found):
        found = [dataclasses.replace(source, split=TRAIN) for source in found]
    held_out = _once_each(source for source in found if source.split == VALIDATION)
    if validation:
        named = _named(validation, takes_ids)
        # A corpus that is laid out in splits stands for its validation split.
        has_folder = any(v.startswith(hub.SCHEME) or any(_expand(v).values()) for v in validation)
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
    _refuse_held_out_among(trained_on := [source.path for source in kept])
    discovery.note_held_out_names(trained_on)
    return [*kept, *held_out.values()]
