"""Finding a SentencePiece tokenizer, and refusing one that would make the loss wrong."""

import dataclasses
import logging
import os
from collections.abc import Sequence

import sentencepiece

from paxml_exps import storage
from paxml_exps.catalog import inputs
from paxml_exps.data.readers import discovery
from paxml_exps.data.readers.corpus import prepare_command
from paxml_exps.data.readers.demo import demo_folder
from paxml_exps.data.store.reading import TokenStore
from paxml_exps.errors import InputError
from paxml_exps.formats import kept_tokenizer, manifest
from paxml_exps.formats.manifest import HUGGING_FACE_FILE, SENTENCEPIECE_FILE

_log = logging.getLogger(__name__)

_T5_MODEL = "google-t5/t5-small"
_HOW_TO_GET_MLPERF = (
    f"MLPerf's {inputs.MLPERF_FILE} is in the GitHub repository nvjax-svc-0/assets, under "
    "sentencepiece_c4/. --tokenizer t5 downloads T5's."
)


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    path: str
    processor: sentencepiece.SentencePieceProcessor

    @property
    def pieces(self) -> int:
        return self.processor.get_piece_size()

    @property
    def sees_newlines(self) -> bool:
        """Most SentencePiece models drop the white space round a text."""
        return self.processor.encode("\na.\n \n") != self.processor.encode("a.")


def _from_the_hub(model: str, files: Sequence[str], title: str, how: str) -> str:
    """Downloads these files, and returns the first. The others are its settings."""
    import huggingface_hub

    cached = [huggingface_hub.try_to_load_from_cache(model, file) for file in files]
    if all(isinstance(path, str) for path in cached):
        return str(cached[0])
    _log.info("Downloading %s from the Hugging Face model %s.", title, model)
    try:
        paths = [huggingface_hub.hf_hub_download(model, file) for file in files]
    except Exception as problem:  # the kinds depend on the hub's HTTP client
        raise InputError(f"Could not download {title} ({type(problem).__name__}). {how}") from None
    return paths[0]


def _t5_file() -> str:
    how = (
        f"Get {inputs.T5_FILE} from the Hugging Face model {_T5_MODEL}, and pass it as --tokenizer."
    )
    return _from_the_hub(_T5_MODEL, [inputs.T5_FILE], "T5's tokenizer", how)


def _published_file(model: str) -> str:
    published = inputs.PUBLISHED[model]
    files = [published.file, "tokenizer_config.json"]
    if all(os.path.isfile(os.path.join(model, file)) for file in files):  # a folder of that name
        return os.path.join(model, published.file)
    login = "Accept that model's licence on the hub, and run `hf auth login`. "
    how = (
        f"{login * published.needs_login}`hf download {model} {' '.join(files)} --local-dir DIR` "
        f"gets a copy on any machine, to pass as --tokenizer DIR/{published.file}."
    )
    return _from_the_hub(model, files, f"the tokenizer of {model}", how)


def _mlperf_file(data: str | None) -> str:
    for candidate in inputs.mlperf_places(data):
        if storage.at(candidate).stat():
            return candidate
    root = data or "."
    raise InputError(
        f"No tokenizer is given, and {inputs.MLPERF_FILE} is not in {root}, its vocab/ or the "
        f"folders above. Pass --tokenizer FILE, or set PAXML_EXPS_TOKENIZER.\n{_HOW_TO_GET_MLPERF}"
    )


def _of_model_folder(folder: storage.Location) -> str | None:
    """Returns the tokenizer of a model that transformers saved, or that `hf import` wrote."""
    names = folder.children()
    if kept := kept_tokenizer.find(folder):  # it is a run's folder
        return str(kept.file)
    is_models = any(map(kept_tokenizer.SETTINGS.fullmatch, names))
    usual = [name for name in (HUGGING_FACE_FILE, SENTENCEPIECE_FILE) if name in names]
    return str(folder / usual[0]) if is_models and usual else None


def locate(chosen: inputs.Inputs) -> str:
    """Returns the tokenizer's file, downloaded or made if need be."""
    if chosen.tokenizer == inputs.T5:
        return _t5_file()
    if chosen.tokenizer in inputs.PUBLISHED:
        return _published_file(chosen.tokenizer)
    if chosen.tokenizer == inputs.NOT_GIVEN:
        raise InputError(inputs.NEEDS_ITS_OWN)
    if chosen.tokenizer == inputs.DEMO:
        return str(demo_folder() / "tokenizer.model")
    if chosen.tokenizer == inputs.MLPERF:
        return _mlperf_file(chosen.data)
    place, path = storage.at(chosen.tokenizer), chosen.tokenizer
    if place.stat():
        return str(place) if place.is_remote else os.path.normpath(path)
    if not place.is_folder():
        raise InputError(f"The tokenizer {path} does not exist.\n{_HOW_TO_GET_MLPERF}")
    if own := _of_model_folder(place):
        return own
    names = [n for n in sorted(place.children()) if n.endswith(".model") or n == "tokenizer.json"]
    names.sort(key=lambda name: not name.endswith(".model"))
    example = f", such as {os.path.join(path, names[0])}" if names else ""
    raise InputError(f"{path} is a folder. Pass a file as --tokenizer{example}.")


def check_against_store(store: TokenStore, chosen: inputs.Inputs) -> None:
    stored = store.manifest.tokenizer
    if said := inputs.other_than_the_stores(chosen):
        raise InputError(said)
    # The store has all that it needs, so nothing is fetched for the name that it was made with.
    named = (inputs.MLPERF, stored.name) if chosen.tokenizer in inputs.PIECES else ()
    if chosen.tokenizer not in (*named, str(store.tokenizer_file)):
        if chosen.tokenizer not in inputs.PIECES and not storage.at(chosen.tokenizer).stat():
            raise InputError(
                f"The tokenizer {chosen.tokenizer} does not exist, or is a folder. The token store "
                f"has its own: give none, or pass --tokenizer {store.tokenizer_file}"
            )
        if manifest.sha256_of(locate(chosen)) != stored.sha256:
            raise InputError(inputs.wrong_for_store(chosen, stored))
    if chosen.vocab_size and stored.pieces > chosen.vocab_size:
        file = str(store.tokenizer_file)
        raise InputError(inputs.too_small(chosen.vocab_size, stored.pieces, file))


def _has_validation(data: str) -> bool:
    try:
        return data == inputs.DEMO or discovery.find_corpus(data).validation is not None
    except InputError:  # `data prepare` takes more layouts than `run`
        return False


def _how_to_prepare(data: str | None, tokenizer: str) -> str:
    has_validation = bool(data and _has_validation(data))
    command = prepare_command(data or "PATH", tokenizer, has_validation=has_validation)
    return f"`{command}`, then --data STORE."


def only_in_a_store(chosen: inputs.Inputs) -> str:
    """Explains that a tokenizer.json works only with data in a token store."""
    how = _how_to_prepare(chosen.data, chosen.tokenizer)
    return f"A Hugging Face tokenizer works through a token store: {how}"


def _check_piece_zero(tokenizer: Tokenizer, data: str | None) -> None:
    """SeqIO takes id 0 for padding, and neither trains on it nor scores it."""
    processor = tokenizer.processor
    has_bytes = processor.is_byte(processor.piece_to_id("<0x00>"))
    if processor.is_control(0) or (processor.is_unknown(0) and has_bytes):
        return
    said = f"Id 0 of {tokenizer.path} is {processor.id_to_piece(0)!r}, and SeqIO drops id 0"
    if not processor.is_unknown(0):
        raise InputError(
            f"{said} as padding. Use a tokenizer trained with pad_id=0, or a token store, which "
            f"scores id 0: {_how_to_prepare(data, tokenizer.path)}"
        )
    _log.warning("%s: unknown characters are not scored. Train it with pad_id=0.", said)


def load_tokenizer(chosen: inputs.Inputs) -> Tokenizer:
    path = locate(chosen)
    processor, content = sentencepiece.SentencePieceProcessor(), storage.at(path).read()
    try:
        processor.LoadFromSerializedProto(content)
    except (RuntimeError, ValueError):
        raise InputError(
            f"Cannot read {path} as a SentencePiece model (a binary *.model file).\n"
            + (only_in_a_store(chosen) if path.endswith(".json") else _HOW_TO_GET_MLPERF)
        ) from None
    tokenizer = Tokenizer(path, processor)
    if chosen.vocab_size and tokenizer.pieces > chosen.vocab_size:
        raise InputError(inputs.too_small(chosen.vocab_size, tokenizer.pieces, path))
    _check_piece_zero(tokenizer, chosen.data)
    return tokenizer
