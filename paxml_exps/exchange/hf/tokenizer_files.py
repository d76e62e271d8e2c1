"""Taking a tokenizer into a job folder, and out of one in the form that transformers loads."""

import contextlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paxml_exps import storage
from paxml_exps.catalog import inputs
from paxml_exps.data import tokenizers
from paxml_exps.data.store import encoders, framing
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import tokenizer_json
from paxml_exps.exchange.hf.families import FAMILIES
from paxml_exps.exchange.hf.hf_config import CONFIG
from paxml_exps.exchange.hf.model_files import ModelFiles, read_json
from paxml_exps.exchange.hf.tokenizer_json import AddedToken
from paxml_exps.formats import kept_tokenizer, manifest
from paxml_exps.formats.kept_tokenizer import GENERATION, SPECIAL_IDS, Separators

_log = logging.getLogger(__name__)

_SETTINGS, _SPECIAL = "tokenizer_config.json", "special_tokens_map.json"
_ADDED = "added_tokens.json"
# Those that are asked for by name, since a model on the hub is no folder to look into.
_USUAL_FILES = (
    *(_SETTINGS, _SPECIAL, _ADDED, GENERATION, "chat_template.jinja", "chat_template.json"),
    *(f"{kept_tokenizer.TEMPLATES}/{name}.jinja" for name in ("tool_use", "rag")),
    *(manifest.HUGGING_FACE_FILE, manifest.SENTENCEPIECE_FILE, "vocab.json", "merges.txt"),
    *("tekken.json", "tokenizer.model.v3", "tokenizer.model.v7"),
)
# Settings that name code, a backend or a path on the machine that saved the tokenizer.
_OF_ITS_ORIGIN = (
    *("auto_map", "backend", "is_local", "local_files_only", "name_or_path"),
    *("vocab_file", "merges_file", "tokenizer_file", "special_tokens_map_file"),
)
_ROLES = ("bos", "eos", "pad")
_MOST_NAMED = 5


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _read_any(path: Path | None) -> dict[str, Any]:
    return read_json(path) if path else {}


def _added_tokens(model: ModelFiles) -> list[AddedToken]:
    """Returns the tokens that transformers keeps outside the vocabulary's files."""
    older, settings = (_read_any(model.find(name)) for name in (_ADDED, _SETTINGS))
    try:
        declared = {int(n): t for n, t in (settings.get("added_tokens_decoder") or {}).items()}
        for text, n in older.items():
            declared.setdefault(int(n), {"content": text, "special": False})
        tokens = [tokenizer_json.added_token(n, **declared[n]) for n in sorted(declared)]
        if all(token["id"] >= 0 and isinstance(token["content"], str) for token in tokens):
            return tokens
    except (AttributeError, TypeError, ValueError):
        pass
    raise InputError(
        f"The added tokens in {_ADDED} or {_SETTINGS} of {model.name} are damaged. Get them again."
    )


def _check_added(model: ModelFiles, encoder: encoders.Encoder, added: list[AddedToken]) -> None:
    lost = [
        f"{t['content']!r} ({t['id']})" for t in added if encoder.id_of(t["content"]) != t["id"]
    ]
    if not lost:
        return
    more = f" and {len(lost) - _MOST_NAMED:,} more" if len(lost) > _MOST_NAMED else ""
    named = ", ".join(lost[:_MOST_NAMED]) + more
    if model.find(manifest.HUGGING_FACE_FILE):
        _log.warning(
            "The %s of %s lacks its added tokens %s.", encoder.file_name, model.name, named
        )
        return
    raise InputError(
        f"{model.name} has added tokens that would lose their ids: {named}. Load its tokenizer in "
        f"transformers, write a {manifest.HUGGING_FACE_FILE} with save_pretrained, and pass that "
        "as --tokenizer. To do without them, pass the model's own file."
    )


def _own_file(model: ModelFiles, kind: str, added: list[AddedToken], folder: Path) -> Path:
    if found := model.find(manifest.HUGGING_FACE_FILE) or model.find(manifest.SENTENCEPIECE_FILE):
        return found
    vocabulary, merges = model.find("vocab.json"), model.find("merges.txt")
    if not (FAMILIES[kind].has_gpt2s_tokenizer and vocabulary and merges):
        raise InputError(
            f"{model.name} has no {manifest.HUGGING_FACE_FILE} or {manifest.SENTENCEPIECE_FILE}. "
            "Pass the tokenizer that it was trained with as --tokenizer FILE."
        )
    config = tokenizer_json.from_gpt2_files(read_json(vocabulary), merges.read_text("utf-8"), added)
    _write_json(path := folder / manifest.HUGGING_FACE_FILE, config)
    return path


def _special_ids(model: ModelFiles) -> dict[str, object]:
    """A chat model ends its turns with one id and its texts with another, so EOS may be a list."""
    config = _read_any(model.find(CONFIG))
    given = {key: config.get(key) for key in (f"{role}_token_id" for role in _ROLES)}
    return {
        key: ids
        for key, ids in given.items()
        if all(type(n) is int and n >= 0 for n in (ids if isinstance(ids, list) and ids else [ids]))
    }


def _write_all(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _within(vocabulary: int, encoder: encoders.Encoder, folder: Path) -> encoders.Encoder:
    """Drops added tokens that have no embedding, such as an image's in a model for text."""
    if encoder.pieces <= vocabulary or isinstance(encoder, encoders.SentencePiece):
        return encoder
    config = json.loads(encoder.content)
    added = config.get("added_tokens") or []
    config["added_tokens"] = [token for token in added if token["id"] < vocabulary]
    _write_json(path := folder / encoder.file_name, config)
    if (shorter := encoders.load_encoder(str(path))).pieces > vocabulary:
        return encoder
    lost = [repr(token["content"]) for token in added if token["id"] >= vocabulary]
    _log.warning(
        "The tokenizer is imported without %d added token(s) that the model has no embedding "
        "for: %s.",
        len(lost),
        ", ".join(lost[:_MOST_NAMED]),
    )
    return shorter


def take(
    model: ModelFiles, kind: str, given: str | None, folder: Path, vocabulary: int | None = None
) -> encoders.Encoder:
    """Writes the model's tokenizer files into `folder`, or its settings and the given one."""
    for name in sorted({*_USUAL_FILES, *kept_tokenizer.names_in(storage.at(model.name))}):
        if (not given or kept_tokenizer.SETTINGS.fullmatch(name)) and (path := model.find(name)):
            _write_all({name: path.read_bytes()}, folder)
    if given:
        file = tokenizers.locate(inputs.Inputs(None, given, None))
        encoder = encoders.load_encoder(file)
        _write_all(kept_tokenizer.companions_of(file), folder)
    else:
        added = _added_tokens(model)
        encoder = encoders.load_encoder(str(_own_file(model, kind, added, folder)))
        _check_added(model, encoder, added)
        encoder = _within(vocabulary or encoder.pieces, encoder, folder)
    _write_json(folder / SPECIAL_IDS, _special_ids(model))
    (folder / encoder.file_name).write_bytes(encoder.content)
    return encoder


def _warn_of_other_ids(original: encoders.Encoder, converted: encoders.Encoder) -> None:
    whole = (
        piece.replace("\u2581", " ") for piece in tokenizer_json.user_defined(original.content)
    )
    probes = [*encoders.PROBES, *(f"{piece}the{piece}run {piece} on" for piece in whole)]
    if (text := encoders.disagreement(original, converted, probes)) is not None:
        _log.warning(
            "tokenizer.json cannot express all of this SentencePiece model: it gives other ids "
            "for %r. The model itself is beside it, as tokenizer.model.",
            text,
        )


def _ending_with(number: int, config: dict[str, object]) -> dict[str, object]:
    is_among = isinstance(ends := config.get("eos_token_id"), list) and number in ends
    return config if is_among else {**config, "eos_token_id": number}


def _end_texts_with(number: int, token: str, folder: Path) -> None:
    """Changes the companion files, which describe the model as it was before this run."""
    if (path := folder / _SPECIAL).exists():
        _write_json(path, {**read_json(path), "eos_token": token})
    for path in (folder / GENERATION, folder / SPECIAL_IDS):
        if path.exists():
            _write_json(path, _ending_with(number, read_json(path)))


def _named(settings: dict[str, object], role: str, encoder: encoders.Encoder) -> dict[str, int]:
    """Returns the token that has this role, with its id, if there is one."""
    token = settings.get(f"{role}_token")
    text = token["content"] if isinstance(token, dict) else token
    number = encoder.id_of(text) if text and isinstance(text, str) else None
    return {} if number is None else {str(text): number}


def _add_framing(settings: dict[str, object], path: Path) -> None:
    """Beside a tokenizer.json, transformers ignores add_bos_token and add_eos_token."""
    encoder = encoders.load_encoder(str(path))
    wanted = dict(present := framing.templated(encoder))
    for role in wanted:
        if settings.get(f"add_{role}_token"):
            wanted[role] = [*_named(settings, role, encoder).values()] or present[role]
    if wanted != present:
        tokens = _by_id(encoder)
        before, after = ({tokens[n]: n for n in wanted[role]} for role in ("bos", "eos"))
        config = read_json(path) | {"post_processor": tokenizer_json.framing(before, after)}
        _write_json(path, config)
    if not wanted["bos"] and path.with_name(manifest.SENTENCEPIECE_FILE).exists():
        settings["add_bos_token"] = False  # llama.cpp would add one to a SentencePiece text


def _by_id(encoder: encoders.Encoder) -> dict[int, str]:
    return {number: token for token, number in encoder.vocabulary().items()}


def _in_words_of_4(settings: dict[str, object]) -> dict[str, object]:
    """Transformers 5 renamed two kinds of special tokens, and still reads the names of 4."""
    settings = {key: value for key, value in settings.items() if key not in _OF_ITS_ORIGIN}
    extra, older = settings.get("extra_special_tokens"), settings.get("additional_special_tokens")
    if isinstance(extra, list):
        del settings["extra_special_tokens"]
        listed = older if isinstance(older, list) else []
        more = [token for token in extra if token not in listed]
        settings["additional_special_tokens"] = [*listed, *more]
    if isinstance(named := settings.pop("model_specific_special_tokens", None), dict):
        settings["extra_special_tokens"] = named | (extra if isinstance(extra, dict) else {})
    return settings


def _prefix_space(encoder: encoders.Encoder, folder: Path) -> dict[str, bool]:
    """Without this setting, transformers 4 takes the space away, and llama.cpp adds one."""
    if isinstance(encoder, encoders.SentencePiece):
        return {} if tokenizer_json.adds_space(encoder.content) else {"add_prefix_space": False}
    splitter = read_json(folder / encoder.file_name).get("pre_tokenizer") or {}
    return {key: splitter[key] for key in ["add_prefix_space"] if key in splitter}


def _warn_of_unseen_bos(encoder: encoders.Encoder, file: str) -> None:
    """The run's documents had no BOS, but the weights that it started from may still want it."""
    with contextlib.suppress(InputError):
        if framing.chosen(encoder, file, eos=False).bos.is_added:
            _log.warning(
                "The tokenizer puts BOS before each text, but this run's documents had none. To "
                "encode as in training, pass add_special_tokens=False to it."
            )


def _write_both_forms(encoder: encoders.Encoder, folder: Path) -> dict[str, str]:
    """Every export has a tokenizer.json, and no tokenizer.model that is another tokenizer.

    Returns the special tokens that a SentencePiece model names.
    """
    as_json, as_model = folder / manifest.HUGGING_FACE_FILE, folder / manifest.SENTENCEPIECE_FILE
    if isinstance(encoder, encoders.SentencePiece):
        config, special = tokenizer_json.from_sentencepiece(encoder.content)
        if not (as_json.exists() and encoders.are_alike(encoder.content, as_json.read_bytes())):
            _write_json(as_json, config)
            _warn_of_other_ids(encoder, encoders.load_encoder(str(as_json)))
        return special
    if as_model.exists() and (other := encoders.parsed(as_model.read_bytes())):
        ours, theirs = encoder.vocabulary(), other.vocabulary()
        # A chat model may have renamed a few spare tokens in its tokenizer.json alone.
        if len(theirs.items() - ours.items()) > len(theirs) / 100:
            _log.warning("The export leaves out %s, which is another tokenizer.", as_model.name)
            as_model.unlink()
    return {}


def _learnt_eos(
    run: Separators, settings: dict[str, object], encoder: encoders.Encoder
) -> int | None:
    """Returns the id that ended documents in training, unless the store only repeats a default."""
    if run.adds_eos or run.eos_id in (None, *_named(settings, "eos", encoder).values()):
        return run.eos_id if run.adds_eos else None
    bare = encoders.parsed(encoder.content)
    return None if bare and bare.eos_id == run.eos_id else run.eos_id


def give(
    encoder: encoders.Encoder,
    companions: Mapping[str, bytes],
    folder: Path,
    separators: Separators | None = None,
) -> dict[str, object]:
    """Writes a tokenizer with its files. Returns the special ids, as config.json has them."""
    _write_all({**companions, encoder.file_name: encoder.content}, folder)
    settings = dict[str, object](_write_both_forms(encoder, folder))
    if (folder / _SETTINGS).exists():
        settings |= read_json(folder / _SETTINGS)
    if (path := folder / _SPECIAL).exists():
        _write_json(path, _in_words_of_4(read_json(path)))
    settings = _in_words_of_4(settings) | _prefix_space(encoder, folder)
    tokens, run = _by_id(encoder), separators or Separators()
    if (eos_id := _learnt_eos(run, settings, encoder)) is not None:
        settings["eos_token"] = tokens[eos_id]
        _end_texts_with(eos_id, tokens[eos_id], folder)
    elif encoder.eos_id is not None and not settings.get("eos_token"):
        settings["eos_token"] = tokens[encoder.eos_id]
    if (opener := run.bos_id) is not None:
        settings.update(bos_token=tokens[opener], add_bos_token=True)
    # A model's own class would put its own rules in place of those in the file.
    settings.update(tokenizer_class="PreTrainedTokenizerFast", clean_up_tokenization_spaces=False)
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    _add_framing(settings, folder / manifest.HUGGING_FACE_FILE)
    _write_json(folder / _SETTINGS, settings)
    if separators and opener is None:
        _warn_of_unseen_bos(encoder, str(folder / encoder.file_name))
    ids: dict[str, object] = {
        f"{r}_token_id": n for r in _ROLES for n in _named(settings, r, encoder).values()
    }
    if (path := folder / SPECIAL_IDS).exists():
        ids |= read_json(path)
        path.unlink()
    return ids if opener is None else ids | {"bos_token_id": opener}
