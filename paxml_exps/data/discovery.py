"""Finding C4 in whatever layout the user has, from a path at or near it."""

import collections
import json
import logging
import re
from collections.abc import Iterator, Sequence

from etils import epath

from paxml_exps.data.corpus import Corpus, JsonSplit, Split, TfdsSplit
from paxml_exps.errors import InputError

_log = logging.getLogger(__name__)

HOW_TO_GET_C4 = (
    "To get one shard of C4 and its validation set:\n"
    "  hf download allenai/c4 en/c4-train.00000-of-01024.json.gz "
    "en/c4-validation.00000-of-00008.json.gz --repo-type dataset --local-dir c4\n"
    "Then pass --data c4. Or use --data demo, which needs no download."
)

_DEPTH = 4  # reaches ROOT/tensorflow_datasets/c4/en/3.0.1
_INFO = "dataset_info.json"
_JSON = re.compile(r"\.(json|jsonl|ndjson)(\.gz)?$", re.IGNORECASE)
# On a bucket, asking whether a name is a folder is a request of its own.
_SURELY_A_FILE = re.compile(r"\.(jsonl?|gz|parquet|tfrecord.*|array_record.*)$")
_TFDS_FILE = re.compile(r"^features\.json$|\.(tfrecord|array_record)")
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_VALIDATION = re.compile(r"(?<![a-z])val(id|idation)?(?![a-z])", re.IGNORECASE)
_MLPERF_VALIDATION = "validation_24567exp"


def _walk(root: epath.Path, depth: int = _DEPTH) -> Iterator[epath.Path]:
    """The files below `root`. Of a TFDS folder, only its dataset_info.json."""
    try:
        entries = sorted(path for path in root.iterdir() if not path.name.startswith("."))
    except PermissionError:
        return
    # Hugging Face's datasets write a file of the same name, beside other things.
    is_tfds = any(_TFDS_FILE.search(path.name) for path in entries)
    info = [path for path in entries if path.name == _INFO]
    for entry in info if info and is_tfds else [path for path in entries if path not in info]:
        if _SURELY_A_FILE.search(entry.name) or not entry.is_dir():
            yield entry
        elif depth:
            yield from _walk(entry, depth - 1)


def _one_of(folders: Sequence[epath.Path]) -> epath.Path:
    """Among C4's variants, `en` is the one that is meant."""
    english = [folder for folder in folders if folder.name == "en"]
    candidates = [folder for folder in english if folder.parent.name == "c4"] or english or folders
    if len(candidates) > 1:
        listed = "\n".join(f"  {folder}" for folder in candidates[:6])
        raise InputError(f"There are several corpora here. Pass one of them as --data:\n{listed}")
    return candidates[0]


def _split_names(version: epath.Path) -> list[str]:
    try:
        info = json.loads((version / _INFO).read_bytes())
        return [split["name"] for split in info.get("splits", ())]
    except (ValueError, TypeError, KeyError, AttributeError) as problem:
        raise InputError(
            f"{version / _INFO} is not as TFDS writes it ({problem}). Copy the dataset again."
        ) from None


def _first_split(
    versions: Sequence[epath.Path], names: Sequence[str], feature: str = "text"
) -> TfdsSplit | None:
    available = {version: _split_names(version) for version in versions}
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
    """The version that was named, with MLPerf's other half if it lies beside it."""
    if version.name not in ("3.0.4", "3.0.5"):
        return _tfds_corpus([version])
    halves = [version.parent / name for name in ("3.0.4", "3.0.5")]
    return _tfds_corpus([half for half in halves if (half / _INFO).exists()])


def _tfds_among(files: Sequence[epath.Path]) -> Corpus | None:
    versions = collections.defaultdict(list)
    for file in files:
        if file.name == _INFO:
            versions[file.parent.parent].append(file.parent)
    corpora = {folder: _tfds_corpus(members) for folder, members in versions.items()}
    usable = [folder for folder, corpus in corpora.items() if corpus]
    return corpora[_one_of(usable)] if usable else None


def _json_split(files: Sequence[epath.Path]) -> JsonSplit | None:
    """A shard that is there both packed and unpacked counts once."""
    by_shard = {str(file).removesuffix(".gz"): str(file) for file in sorted(files, key=str)}
    return JsonSplit(tuple(by_shard.values())) if by_shard else None


def _note_missing_shards(split: JsonSplit | None) -> None:
    total = split and re.search(r"-of-(\d+)\.", split.files[0].rpartition("/")[2])
    if split and total and int(total[1]) > len(split.files):
        _log.warning(
            "Only %d of the %d validation shards are here, so the score covers only those.",
            len(split.files),
            int(total[1]),
        )


def _json_among(files: Sequence[epath.Path], only: epath.Path | None = None) -> Corpus | None:
    train, validation = collections.defaultdict(list), collections.defaultdict(list)
    for file in files:
        if not _JSON.search(file.name):
            continue
        # The split is in the file's name, or is the name of its folder.
        in_split = _TRAIN.fullmatch(file.parent.name) or _VALIDATION.fullmatch(file.parent.name)
        folder = file.parent.parent if in_split else file.parent
        label = file.parent.name if in_split else file.name
        if _VALIDATION.search(label):
            validation[folder].append(file)
        elif _TRAIN.search(label):
            train[folder].append(file)
    if not train:
        return None
    folder = _one_of(list(train))
    mlperf = [file for file in validation[folder] if _MLPERF_VALIDATION in file.name]
    held_out = _json_split(mlperf or validation[folder])
    _note_missing_shards(held_out)
    shards = _json_split([only] if only in train[folder] else train[folder])
    return Corpus(shards, held_out) if shards else None


def _nothing_found(folder: epath.Path, files: Sequence[epath.Path]) -> InputError:
    if any(file.suffix == ".parquet" for file in files):
        held = "It holds Parquet, which is not read: convert it to JSON lines."
    elif files:
        held = f"It holds {', '.join(file.name for file in files[:3])}{', ...' * (len(files) > 3)}"
    else:
        held = "It is empty."
    return InputError(
        f"No training data in {folder}, or up to {_DEPTH} folders below it. {held}\n"
        "Looked for JSON lines with 'train' in the name (c4-train.*.json.gz), and for a TFDS "
        f"{_INFO} with a split train or train2.\n{HOW_TO_GET_C4}"
    )


def find_corpus(location: str) -> Corpus:
    path = epath.Path(location)
    if not path.exists():
        raise InputError(f"The data folder {location} does not exist.\n{HOW_TO_GET_C4}")
    if "://" not in location:
        path = path.resolve()
    is_file = not path.is_dir()
    folder = path.parent if is_file else path
    files = list(_walk(folder, 0 if is_file else _DEPTH))
    if folder / _INFO in files:
        corpus = _tfds_in_version_folder(folder)
    else:
        corpus = _tfds_among(files) or _json_among(files, path if is_file else None)
    if corpus is None:
        raise _nothing_found(folder, files)
    return corpus


def require_validation(corpus: Corpus) -> Split:
    if corpus.validation is None:
        raise InputError(
            f"There is training data, {corpus.train}, but no validation data beside it.\n"
            "Looked for JSON lines with 'validation' in the name, and for a TFDS split "
            "validation. allenai/c4 has en/c4-validation.00000-of-00008.json.gz. To train "
            "without validation, add --set EVAL_INTERVAL_STEPS=0."
        )
    return corpus.validation
