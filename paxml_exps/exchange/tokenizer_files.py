"""Taking a tokenizer into a job folder, and out of one in the form that transformers loads."""

import json
import logging
from pathlib import Path
from typing import Any

from etils import epath

from paxml_exps.catalog import inputs, manifest
from paxml_exps.data import encoders, tokenizers
from paxml_exps.errors import InputError
from paxml_exps.exchange import hf_config, tokenizer_json
from paxml_exps.exchange.model_files import ModelFiles, read_json

_log = logging.getLogger(__name__)

_SETTINGS = "tokenizer_config.json"
_COMPANIONS = (
    _SETTINGS,
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
_PROBES = [
    "The quick brown fox doesn't jump over 1,234.50 lazy dogs!",
    "  Two  spaces,\ta tab,\nand a new line. ",
    "Naïve café, ﬁ½ — Ελλάδα, 東京 🙂",
]


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _own_file(model: ModelFiles, kind: str, folder: Path) -> Path:
    if found := model.find(manifest.HUGGING_FACE_FILE) or model.find(manifest.SENTENCEPIECE_FILE):
        return found
    vocabulary, merges = model.find("vocab.json"), model.find("merges.txt")
    if not (kind == hf_config.GPT2 and vocabulary and merges):  # others split text in other ways
        raise InputError(
            f"{model.name} has no {manifest.HUGGING_FACE_FILE} or {manifest.SENTENCEPIECE_FILE}. "
            "Pass the tokenizer that it was trained with as --tokenizer FILE."
        )
    config = tokenizer_json.from_gpt2_files(read_json(vocabulary), merges.read_text("utf-8"))
    _write_json(path := folder / manifest.HUGGING_FACE_FILE, config)
    return path


def take(model: ModelFiles, kind: str, given: str | None, folder: Path) -> encoders.Encoder:
    """Writes the model's tokenizer, or else the given one, into `folder`."""
    if given:
        encoder = encoders.load_encoder(tokenizers.locate(inputs.Inputs(None, given, None)))
    else:
        encoder = encoders.load_encoder(str(_own_file(model, kind, folder)))
        for name in _COMPANIONS:
            if path := model.find(name):
                (folder / name).write_bytes(path.read_bytes())
    (folder / encoder.file_name).write_bytes(encoder.content)
    return encoder


def _warn_of_other_ids(original: encoders.Encoder, converted: encoders.Encoder) -> None:
    texts = [text.encode() for text in _PROBES]
    pairs = zip(original.encode(texts, 1), converted.encode(texts, 1), strict=True)
    for text, (ours, theirs) in zip(_PROBES, pairs, strict=True):
        if list(ours) != list(theirs):
            _log.warning(
                "tokenizer.json cannot express all of this SentencePiece model: it gives other ids "
                "for %r. The model itself is beside it, as tokenizer.model.",
                text,
            )
            return


def give(encoder: encoders.Encoder, file: str, data: str | None, folder: Path) -> dict[str, Any]:
    """Writes the tokenizer that `file` holds. Returns the special ids, as config.json has them."""
    (folder / encoder.file_name).write_bytes(encoder.content)
    beside, settings = epath.Path(file).parent, dict[str, Any]()
    # Among many files in one folder, only a tokenizer of the usual name owns the companions.
    for name in _COMPANIONS if epath.Path(file).name == encoder.file_name else ():
        if (beside / name).exists():
            (folder / name).write_bytes((beside / name).read_bytes())
    if (folder / _SETTINGS).exists():
        settings = read_json(folder / _SETTINGS)
    if isinstance(encoder, encoders.SentencePiece):
        config, special = tokenizer_json.from_sentencepiece(encoder.content)
        _write_json(path := folder / manifest.HUGGING_FACE_FILE, config)
        _warn_of_other_ids(encoder, encoders.load_encoder(str(path)))
        settings = {**special, **settings}
    stored = inputs.stored_tokenizer(data)
    eos_id = stored.eos_id if stored else encoder.eos_id
    if eos_id is not None and not settings.get("eos_token"):
        settings["eos_token"] = encoder.decode([eos_id])
    # A model's own class would put its own rules in place of those in the file.
    settings.update(tokenizer_class="PreTrainedTokenizerFast", clean_up_tokenization_spaces=False)
    settings.pop("auto_map", None)
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    _write_json(folder / _SETTINGS, settings)
    tokens = {role: settings.get(f"{role}_token") for role in ("bos", "eos", "pad")}
    texts = {role: t["content"] if isinstance(t, dict) else t for role, t in tokens.items()}
    return {f"{role}_token_id": encoder.id_of(text) for role, text in texts.items() if text}
