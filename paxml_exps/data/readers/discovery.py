"""Finding C4 in whatever layout the user has, from a path at or near it."""

import collections
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from etils import epath

from paxml_exps import json_input, storage
from paxml_exps.data.readers import documents, splits
from paxml_exps.data.readers.corpus import PREPARE, Corpus, FileSplit, Split, StoreSplit, TfdsSplit
from paxml_exps.data.store.reading import TokenStore, no_validation
from paxml_exps.errors import InputError
from paxml_exps.formats import manifest

_log = logging.getLogger(__name__)

HOW_TO_GET_C4 = (
    "To get one shard of C4 and its validation set:\n"
    "  hf download allenai/c4 en/c4-train.00000-of-01024.json.gz "
    "en/c4-validation.00000-of-00008.json.gz --repo-type dataset --local-dir c4\n"
    "Then pass --data c4. Or use --data demo, which needs no download."
)

_DEPTH = 4  # reaches ROOT/tensorflow_datasets/c4/en/3.0.1
_INFO = "dataset_info.json"
_TFDS_FILE = re.compile(r"^features\.json$|\.(tfrecord|array_record)")
_MLPERF_VALIDATION = "validation_24567exp"
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice)(\.(md|txt))?|(vocab|merges)\.(txt|json)"
    r"|(dataset_(infos?|dict)|features|state|config|tokenizer(_config)?|special_tokens_map)\.json"
    r"|(pytorch_model.*|training_args)\.bin|cache-[0-9a-f]{16}.*\.arrow"
    r"|(.*[-_.])?(idx|index|indices|labels|lengths|mask|offsets)([-_.].*)?\.npy",
    re.IGNORECASE,
)
BESIDE_TOKENS = re.compile(r"\.(idx|ds\.(index|metadata|loss))$", re.IGNORECASE)
# Arrays beside other data are as likely its embeddings or a cache, so they count only alone.
_LAST_CHOICE = re.compile(r"\.(npy|ds)$", re.IGNORECASE)
# Files of these formats often lie beside a corpus as its metadata, or as a copy of it.
_SECOND_CHOICES = (documents.ARROW, documents.CSV, documents.TSV, documents.TOKENS)


def _is_folder_by_name(root: epath.Path) -> dict[str, bool]:
    """Says of each entry whether it is a folder.

    Broken links are included, so that reading them fails.
    """
    if (place := storage.at(str(root))).is_remote:
        return {name: size is None for name, size in place.children().items()}
    return {path.name: path.is_dir() for path in root.iterdir()}


def walk(root: epath.Path, depth: int | None = _DEPTH) -> Iterator[epath.Path]:
    """Finds the files below `root`.

    A TFDS folder or a token store is represented by the one file that describes it.

    A `depth` of None says that all of `root` is data, so that no folder may be passed over. That
    also holds within the folder of a split.
    """
    try:
        is_folder = _is_folder_by_name(root)
    except PermissionError:
        if root.name == "lost+found":
            return
        if depth is None or splits.is_of_shards(str(root)):
            raise InputError(
                f"{root} may not be read, so a part of the data would be missing. Allow reading "
                "it, or move it away."
            ) from None
        _log.warning("%s may not be read, so it is not searched for data.", root)
        return
    names = {name for name in is_folder if name and not name.startswith(".")}
    if names & {manifest.PROGRESS, manifest.FIRST_SHARD}:
        yield root / manifest.FIRST_SHARD
        return
    # Hugging Face's datasets write a file of the same name, beside other things.
    if _INFO in names and any(map(_TFDS_FILE.search, names)):
        yield root / _INFO
        return
    for entry in sorted(root / name for name in names):
        if entry.name == _INFO:
            continue
        if not is_folder[entry.name]:
            yield entry
        elif depth != 0 and not _leads_back(entry):
            is_split = splits.of_folder(str(entry)) in (manifest.TRAIN, manifest.VALIDATION)
            yield from walk(entry, None if depth is None or is_split else depth - 1)


def _leads_back(folder: epath.Path) -> bool:
    """Says whether the path is a link to a folder that it lies in."""
    above = map(os.path.realpath, folder.parents)
    return os.path.islink(folder) and os.path.realpath(folder) in above


def is_incidental(file: epath.Path) -> bool:
    """Says whether the file is of a kind that lies beside data, and is never missed."""
    is_ours = file.name == manifest.FIRST_SHARD or file.suffix in (".model", ".vocab")
    return is_ours or bool(_NOT_DATA.fullmatch(file.name) or BESIDE_TOKENS.search(file.name))


def data_files(files: Iterable[epath.Path]) -> list[epath.Path]:
    data = [f for f in files if documents.format_by_name(f.name) and not is_incidental(f)]
    return [f for f in data if not _LAST_CHOICE.search(documents.PACKED.sub("", f.name))] or data


def stem(file: object) -> str:
    return re.sub(r"\.[a-zA-Z]+$", "", documents.PACKED.sub("", str(file)))


def first_choices(files: Sequence[epath.Path]) -> list[epath.Path]:
    """Leaves out tables and token files, unless there are no other files."""
    first = [file for file in files if documents.format_by_name(file.name) not in _SECOND_CHOICES]
    return first or list(files)


def listed(files: Sequence[object]) -> str:
    """Names the first few files for a message, and does not repeat their folder."""
    paths = [str(file) for file in files[:3]]
    folders = [os.path.dirname(path) for path in paths]
    shown = [
        os.path.basename(path) if folders[i - 1 : i] == [folders[i]] else path
        for i, path in enumerate(paths)
    ]
    return ", ".join(shown) + f" and {len(files) - 3:,} more" * (len(files) > 3)


def _one_of(folders: Sequence[epath.Path]) -> epath.Path:
    """Picks the only corpus, or C4's variant `en`. Raises InputError if the choice is unclear."""
    english = [folder for folder in folders if folder.name == "en"]
    candidates = [folder for folder in english if folder.parent.name == "c4"] or english or folders
    if len(candidates) > 1:
        lines = "\n".join(f"  {folder}" for folder in candidates[:6])
        raise InputError(f"There are several corpora here. Pass one of them:\n{lines}")
    return candidates[0]


def tfds_info(version: object) -> tuple[str, dict[str, list[int]]]:
    """Gives the format of a TFDS folder's files, and the records in each shard of each split."""
    file = storage.at(str(version)) / _INFO
    content = file.read()
    try:
        info = json_input.loads(content)
        counts = {s["name"]: [*map(int, s.get("shardLengths", ()))] for s in info.get("splits", ())}
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as problem:
        raise InputError(
            f"{file} is not as TFDS writes it ({problem}). Copy the dataset again."
        ) from None
    return info.get("fileFormat", "tfrecord"), counts


def _first_split(
    versions: Sequence[epath.Path], names: Sequence[str], feature: str = "text"
) -> TfdsSplit | None:
    available = {version: tfds_info(version)[1] for version in versions}
    found = ((v, name) for name in names for v in versions if name in available[v])
    return next((TfdsSplit(str(version), name, feature) for version, name in found), None)


def _version_number(version: epath.Path) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version.name)]


def _tfds_corpus(versions: Sequence[epath.Path]) -> Corpus | None:
    """MLPerf's splits where they exist, else the newest version's."""
    versions = sorted(versions, key=_version_number, reverse=True)
    train = _first_split(versions, ("train2", "train"))
    if train is None:
        return None
    return Corpus(
        train,
        validation=_first_split(versions, (_MLPERF_VALIDATION, "validation")),
        tokenized_validation=_first_split(versions, ("validation_tokenized_5662seqs",), "ids"),
    )


def _tfds_in_version_folder(version: epath.Path) -> Corpus | None:
    """Returns the version that was named, with MLPerf's other half if it lies beside it."""
    if version.name not in ("3.0.4", "3.0.5"):
        return _tfds_corpus([version])
    halves = [version.parent / name for name in ("3.0.4", "3.0.5")]
    return _tfds_corpus([half for half in halves if storage.at(str(half / _INFO)).stat()])


def _tfds_among(files: Sequence[epath.Path]) -> Corpus | None:
    versions = collections.defaultdict(list)
    for file in files:
        if file.name == _INFO:
            versions[file.parent.parent].append(file.parent)
    corpora = {folder: _tfds_corpus(members) for folder, members in versions.items()}
    usable = [folder for folder, corpus in corpora.items() if corpus]
    return corpora[_one_of(usable)] if usable else None


def _rank(file: epath.Path) -> int:
    return list(documents.ENDINGS).index(documents.format_by_name(file.name) or documents.TEXT)


def _file_split(files: Sequence[epath.Path]) -> FileSplit | None:
    """A shard that is there packed and unpacked, or in two formats, counts once.

    Plain text counts only where there is nothing else, for it is as likely a log or a list.
    """
    texts = {stem(f) for f in files if documents.format_by_name(f.name) == documents.TEXT}
    structured = [f for f in files if documents.format_by_name(f.name) != documents.TEXT]
    copies = {f for f in structured if documents.format_by_name(f.name) in _SECOND_CHOICES}
    structured = [f for f in first_choices(structured) if f not in copies or stem(f) not in texts]
    chosen = sorted(structured or files, key=lambda file: (-_rank(file), str(file)))
    by_shard = {stem(file): str(file) for file in chosen}
    if left_out := sorted(set(map(str, files)) - set(by_shard.values())):
        _log.warning("Left out, as copies in another form or as notes: %s", listed(left_out))
    return FileSplit(tuple(sorted(by_shard.values()))) if by_shard else None


def _note_missing_shards(split: FileSplit | None) -> None:
    total = split and re.search(r"-of-(\d+)\.", split.files[0].rpartition("/")[2])
    if split and total and int(total[1]) > len(split.files):
        _log.warning(
            "Only %d of the %d validation shards are here, so the score covers only those.",
            len(split.files),
            int(total[1]),
        )


def note_held_out_names(trained_on: Iterable[str]) -> None:
    if doubtful := list(filter(splits.seems_held_out, trained_on)):
        _log.warning("Trained on, though named as held out: %s", listed(doubtful))


def _files_among(
    root: epath.Path, files: Sequence[epath.Path], only: epath.Path | None = None
) -> Corpus | None:
    found = collections.defaultdict(list)
    places = splits.places(data := data_files(files), root)
    for file in data:
        found[places[str(file)]].append(file)
    ranks = {at: min(map(_rank, held)) for (s, at), held in found.items() if s == manifest.TRAIN}
    if not ranks:
        return None
    best = min(ranks.values())
    folder = str(_one_of([epath.Path(at) for at, rank in ranks.items() if rank == best]))
    train, validation, dev = (
        found[splits.Place(name, folder)]
        for name in (manifest.TRAIN, manifest.VALIDATION, splits.DEV)
    )
    validation = validation or dev
    mlperf = [file for file in validation if _MLPERF_VALIDATION in file.name]
    held_out = _file_split(mlperf or validation)
    _note_missing_shards(held_out)
    shards = _file_split([only] if only in train else train)
    return Corpus(shards, held_out) if shards else None


def corpus_among(
    folder: epath.Path, files: Sequence[epath.Path], only: epath.Path | None = None
) -> Corpus | None:
    """Returns the corpus whose splits are named, among the files that a walk of `folder` gave."""
    if folder / _INFO in files:
        return _tfds_in_version_folder(folder)
    return _tfds_among(files) or _files_among(folder, files, only)


def _nothing_found(folder: epath.Path, files: Sequence[epath.Path]) -> InputError:
    stores = [file.parent for file in files if file.name == manifest.FIRST_SHARD]
    if stores:
        return InputError(f"Pass the token store's own folder as --data: {listed(stores)}")
    held = f"It holds {listed([file.name for file in files])}" if files else "It is empty."
    return InputError(
        f"No training data in {folder}, or up to {_DEPTH} folders below it. {held}\n"
        "Looked for a token store, for files with 'train' in the name (c4-train.*.json.gz), and "
        f"for a TFDS {_INFO} with a split train or train2.\n"
        f"For files of other names, run {PREPARE}\n{HOW_TO_GET_C4}"
    )


def _in_store(folder: str) -> Corpus:
    store = TokenStore(folder)
    store.check()
    has_validation = store.manifest.validation.tokens
    validation = StoreSplit(folder, manifest.VALIDATION) if has_validation else None
    return Corpus(StoreSplit(folder, manifest.TRAIN), validation)


def find_corpus(location: str) -> Corpus:
    place = storage.at(location)
    if not (place.exists() if place.is_remote else os.path.exists(location)):
        is_pattern = re.search(r"[*?]", location)
        advice = f"For a pattern, run {PREPARE}" if is_pattern else HOW_TO_GET_C4
        raise InputError(f"The data folder {location} does not exist.\n{advice}")
    if store := manifest.store_at(location):
        return _in_store(str(store))
    path = epath.Path(str(place) if place.is_remote else os.path.realpath(location))
    is_file = not place.is_folder()
    folder = path.parent if is_file else path
    files = list(walk(folder, 0 if is_file else _DEPTH))
    corpus = corpus_among(folder, files, path if is_file else None)
    if corpus is None:
        raise _nothing_found(folder, files)
    if is_file and isinstance(corpus.train, FileSplit) and corpus.train.files != (str(path),):
        raise InputError(
            f"{path} has no 'train' in its name. To train on {corpus.train}, pass the folder. "
            f"To train on this file, run {PREPARE}"
        )
    if isinstance(corpus.train, FileSplit):
        note_held_out_names(corpus.train.files)
    return corpus


def require_validation(corpus: Corpus) -> Split:
    if corpus.validation is None and isinstance(corpus.train, StoreSplit):
        raise no_validation(corpus.train.folder)
    if corpus.validation is None:
        raise InputError(
            f"There is training data, {corpus.train}, but no validation data beside it.\n"
            "Looked for files with 'validation' in the name, and for a TFDS split validation. "
            "allenai/c4 has en/c4-validation.00000-of-00008.json.gz, and `paxml-exps data prepare` "
            "can hold out a share. To train without validation, add --set EVAL_INTERVAL_STEPS=0."
        )
    return corpus.validation
