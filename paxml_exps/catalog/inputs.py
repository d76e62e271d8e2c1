"""Which data and tokenizer an experiment asks for."""

import dataclasses
import hashlib
import json
import math
import os
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from paxml_exps import storage
from paxml_exps.catalog.attributes import Attributes
from paxml_exps.catalog.attributes.tokenizers import MLPERF as MLPERF
from paxml_exps.catalog.attributes.tokenizers import PUBLISHED as PUBLISHED
from paxml_exps.catalog.attributes.tokenizers import T5 as T5
from paxml_exps.errors import ExpsError
from paxml_exps.formats import manifest

DEMO = "demo"
NOT_GIVEN = "<not given>"  # stands for the tokenizer of a model that has none by default
PIECES = {T5: 32_000, MLPERF: 50_257, DEMO: 1024, NOT_GIVEN: 0}
PIECES |= {name: published.pieces for name, published in PUBLISHED.items()}
T5_FILE = "spiece.model"
NEEDS_ITS_OWN = (
    "Raw data needs the model's own tokenizer, and none is given. Pass its tokenizer.json or "
    "tokenizer.model as --tokenizer: on the Hugging Face hub, that lies beside its config.json."
)
MLPERF_FILE = "c4_en_301_5Mexp2_spm.model"
MLPERF_SHA256 = "c7322204df14896c3bfecf35ddaf3e55a81944ea78b47b5f64427273330c0219"
NO_EOS = -1  # as SentencePiece says it. No token matches it
# Beside a tokenizer, these say what goes round each document. The later one wins.
TOKENIZER_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")
VARIABLES = {"DATA": "PAXML_EXPS_DATA", "TOKENIZER": "PAXML_EXPS_TOKENIZER"}
_SECONDS_TO_REMEMBER = 30  # that a bucket has no whole store


@dataclasses.dataclass(frozen=True)
class Inputs:
    data: str | None  # a path, or DEMO
    tokenizer: str  # a path, or a key of PIECES
    vocab_size: int | None


def vocab_size(experiment: object) -> int | None:
    """An MLP's embedding is square."""
    return getattr(experiment, "VOCAB_SIZE", None) or getattr(experiment, "INPUT_DIM", None)


@dataclasses.dataclass(frozen=True)
class _Found:
    folder: Path | storage.Location | None = None  # of a store, whole or not
    whole: manifest.Manifest | None = None
    problem: ExpsError | None = None


_in_buckets: dict[str, tuple[_Found, float]] = {}  # each with the time until which it holds


def forget_buckets() -> None:
    _in_buckets.clear()


def _look(data: str | None) -> _Found:
    folder = None
    try:
        folder = None if data == DEMO else manifest.store_at(data)
        return _Found(folder, manifest.read_manifest(folder) if folder else None)
    except ExpsError as problem:
        return _Found(folder, problem=problem)


def is_on_the_hub(data: str | None) -> bool:
    return bool(data and data.startswith("hf://"))


def _found(data: str | None) -> _Found:
    """Never raises, since a config is also built where its data cannot be reached."""
    if is_on_the_hub(data):
        return _Found()
    if not (data and "://" in data):
        return _look(data)
    if data not in _in_buckets or time.monotonic() > _in_buckets[data][1]:
        found = _look(data)
        _in_buckets[data] = (
            found,
            math.inf if found.whole else time.monotonic() + _SECONDS_TO_REMEMBER,
        )
    return _in_buckets[data][0]


def problem_in_bucket(data: str | None) -> ExpsError | None:
    """Why it is not known whether `data` is a whole store, and so which tokenizer it brings."""
    return _found(data).problem if data and "://" in data else None


def store_of(data: str | None) -> Path | storage.Location | None:
    return _found(data).folder


def tokenizer_in_store(data: str | None) -> str | None:
    if (found := _found(data)).folder is None:
        return None
    if found.whole:
        return str(found.folder / found.whole.tokenizer.file)
    is_json = os.path.exists(hugging_face := str(found.folder / manifest.HUGGING_FACE_FILE))
    return hugging_face if is_json else str(found.folder / manifest.SENTENCEPIECE_FILE)


def whole_store(data: str | None) -> manifest.Manifest | None:
    """None unless `data` is a whole store. What is wrong with one is said when it is opened."""
    return _found(data).whole


def stored_tokenizer(data: str | None) -> manifest.StoredTokenizer | None:
    return whole.tokenizer if (whole := whole_store(data)) else None


def store_holding(tokenizer: str) -> manifest.StoredTokenizer | None:
    """What the store that this file belongs to says of it, if there is one."""
    folder, name = os.path.split(tokenizer)
    is_named_so = name in (manifest.SENTENCEPIECE_FILE, manifest.HUGGING_FACE_FILE)
    stored = stored_tokenizer(folder) if is_named_so else None
    return stored if stored and stored.file == name else None


def _chosen(experiment: Attributes, name: str, overridden: Collection[str]) -> Any:
    """The command line wins over the environment, and that over the class."""
    value = None if name in overridden else os.environ.get(VARIABLES[name])
    return value or getattr(experiment, name)


def _names_for(paths: list[str]) -> list[str]:
    """Their last parts, or as many of them as tell them apart."""
    parts = [os.path.abspath(path.rpartition("://")[2]).split("/")[1:] for path in paths]
    for count in range(1, max(map(len, parts)) + 1):
        if len(set(names := ["/".join(each[-count:]) for each in parts])) == len(paths):
            return names
    return [f"{each[-1]}-{number}" for number, each in enumerate(parts, 1)]


def corpora_in(data: object) -> dict[str, str]:
    """The paths in a value of DATA, each by the name of its corpus."""
    if isinstance(data, Mapping):
        return {str(name): os.path.expanduser(path) for name, path in data.items()}
    given: Sequence[str] = data if isinstance(data, list | tuple) else [str(data)] if data else []
    paths = [os.path.expanduser(path) for path in given]
    return dict(zip(_names_for(paths), paths, strict=True)) if paths else {}


def chosen_corpora(experiment: Attributes, overridden: Collection[str] = ()) -> dict[str, str]:
    return corpora_in(_chosen(experiment, "DATA", overridden))


def main_corpus(data: object) -> str | None:
    """The one whose tokenizer a mixture takes: its first store, or else its first corpus."""
    paths = list(corpora_in(data).values())
    stores = (path for path in paths if len(paths) > 1 and store_of(path))
    return next(stores, paths[0] if paths else None)


def names_tokenizer(experiment: Attributes, overridden: Collection[str] = ()) -> bool:
    """False if its tokenizer is only a default, or that of a store among its data."""
    return bool(_chosen(experiment, "TOKENIZER", overridden))


def chosen_inputs(experiment: Attributes, overridden: Collection[str] = ()) -> Inputs:
    data = main_corpus(_chosen(experiment, "DATA", overridden))
    default = DEMO if data == DEMO else tokenizer_in_store(data) or experiment.DEFAULT_TOKENIZER
    given = _chosen(experiment, "TOKENIZER", overridden)
    return Inputs(data, os.path.expanduser(given or default or NOT_GIVEN), vocab_size(experiment))


def mlperf_places(data: str | None) -> list[str]:
    """Where its tokenizer is looked for. MLPerf's own layout keeps it in vocab/, beside c4/."""
    scheme, separator, path = (data or ".").rpartition("://")
    root = PurePosixPath(path)
    folders = [folder for folder in (root, *root.parents[:3]) if folder.name or not scheme]
    files = (folder / below / MLPERF_FILE for folder in folders for below in ("", "vocab"))
    return [f"{scheme}{separator}{file}" for file in files]


def too_small(vocabulary: int, pieces: int, tokenizer: str) -> str:
    """What to say of a VOCAB_SIZE below the tokenizer's size."""
    in_store = store_holding(tokenizer)
    return (
        f"VOCAB_SIZE is {vocabulary:,}, but the tokenizer ({tokenizer}) has {pieces:,} pieces. "
        "The others would cost no loss, and it would read too low. "
        f"Use VOCAB_SIZE={-(-pieces // 128) * 128}, or "
        f"{'prepare the data with ' if in_store else ''}a smaller --tokenizer."
    )


def may_be_published(stored: manifest.StoredTokenizer, name: str) -> bool:
    """Whether a store's tokenizer can be that one of PUBLISHED. T5's has the size of Mixtral's."""
    return PUBLISHED[name].is_about(stored.pieces) and stored.name not in (T5, T5_FILE)


def other_than_the_stores(chosen: Inputs) -> str | None:
    """What to say of a tokenizer that surely did not make the store."""
    stored, given = stored_tokenizer(chosen.data), chosen.tokenizer
    if stored is None or given == tokenizer_in_store(chosen.data):
        return None
    if given in PUBLISHED:
        differs = not may_be_published(stored, given)
    elif given in PIECES:
        differs = (PIECES[given], manifest.SENTENCEPIECE_FILE) != (stored.pieces, stored.file)
    else:
        differs = os.path.isfile(given) and manifest.sha256_of(Path(given)) != stored.sha256
    return wrong_for_store(chosen, stored) if differs else None


def wrong_for_store(chosen: Inputs, stored: manifest.StoredTokenizer) -> str:
    return (
        f"The token store {chosen.data} was made with {stored.name} ({stored.pieces:,} pieces), "
        f"not with {chosen.tokenizer}. It brings its own: leave out --tokenizer, "
        f"{VARIABLES['TOKENIZER']} and TOKENIZER, or prepare the data again."
    )


def mixed_tokenizers(
    name: str, store: manifest.Manifest, other: str, theirs: manifest.Manifest
) -> str | None:
    """What to say of two corpora of a mixture, if their ids mean different things."""
    one, two = store.tokenizer, theirs.tokenizer
    if one.sha256 == two.sha256:
        return None
    return (
        f"{name} was made with {one.name} ({one.pieces:,} pieces), and {other} with another "
        f"tokenizer, {two.name} ({two.pieces:,} pieces). Prepare all corpora with the same one."
    )


def hugging_face_pieces(config: Any) -> int:
    """One more than the largest id in a parsed tokenizer.json, since ids may have gaps."""
    vocabulary = config["model"]["vocab"]
    ids = vocabulary.values() if isinstance(vocabulary, dict) else [len(vocabulary) - 1]
    return 1 + max([*ids, *(token["id"] for token in config.get("added_tokens") or ())])


def _sentencepiece(tokenizer: str) -> Any | None:
    if tokenizer in PIECES or not os.path.isfile(tokenizer):
        return None
    import sentencepiece

    try:
        return sentencepiece.SentencePieceProcessor(model_file=tokenizer)
    except (OSError, RuntimeError, ValueError):
        return None


def count_pieces(tokenizer: str) -> int | None:
    """None for a file that is elsewhere or unreadable, which `run` deals with."""
    if "://" in tokenizer:
        stored = store_holding(tokenizer)
        return stored.pieces if stored else None
    if tokenizer.endswith(".json"):
        try:
            return hugging_face_pieces(json.loads(Path(tokenizer).read_bytes()))
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return None
    processor = _sentencepiece(tokenizer)
    return PIECES.get(tokenizer) if processor is None else processor.get_piece_size()


def eos_id(chosen: Inputs) -> int | None:
    """NO_EOS if the tokenizer has none, and None if that cannot be told here."""
    if stored := stored_tokenizer(chosen.data):
        return NO_EOS if stored.eos_id is None else stored.eos_id
    processor = _sentencepiece(chosen.tokenizer)
    return None if processor is None else processor.eos_id()


def is_mlperfs(tokenizer: bytes) -> bool:
    """Another tokenizer of the same size would misread MLPerf's tokenized validation set."""
    return hashlib.sha256(tokenizer).hexdigest() == MLPERF_SHA256
