"""The tokens that go before and after each document, as a tokenizer's own files ask for them."""

import dataclasses
import functools
import json
import logging
from collections.abc import Iterator
from typing import Any

from paxml_exps import json_input, storage
from paxml_exps.catalog import inputs
from paxml_exps.data.store import encoders
from paxml_exps.errors import InputError
from paxml_exps.formats import kept_tokenizer

_log = logging.getLogger(__name__)

_PLACES = {"bos": "begins", "eos": "ends"}


# Stores hold a digest of the repr of these two classes, so their names and fields must stay.
@dataclasses.dataclass(frozen=True)
class Special:
    id: int | None
    is_added: bool

    @property
    def added(self) -> int | None:
        return self.id if self.is_added else None


@dataclasses.dataclass(frozen=True)
class Framing:
    bos: Special
    eos: Special

    @property
    def count(self) -> int:
        """Returns how many ids are added to each document."""
        return self.bos.is_added + self.eos.is_added


def _settings(file: str | None, encoder: encoders.Encoder) -> dict[str, object]:
    """Reads the settings that lie beside the tokenizer's file.

    They apply to a SentencePiece model only if its file has the usual name, which T5's does not.
    """
    path, found = storage.at(file or "."), dict[str, object]()
    if not file or (isinstance(encoder, encoders.SentencePiece) and path.name != encoder.file_name):
        return found
    for name in inputs.TOKENIZER_SETTINGS:
        if (content := (path.parent / name).read_if_present()) is None:
            continue
        record = json_input.object_in(content, path.parent / name)
        found |= {key: value for key, value in record.items() if value is not None}
    if (store := inputs.whole_store(str(path.parent))) and store.bos_before_documents:
        found |= {"add_bos_token": True, "bos_id": store.tokenizer.bos_id}
    return found


def _template(processor: Any) -> Iterator[int | None]:
    """Yields the ids that a tokenizer.json's post-processor adds, with None for the text."""
    if (kind := processor and processor.get("type")) == "Sequence":
        yield from next(filter(None, ([*_template(p)] for p in processor["processors"])), ())
    elif kind in ("BertProcessing", "RobertaProcessing"):
        yield from (processor["cls"][1], None, processor["sep"][1])
    elif kind == "TemplateProcessing":
        for piece in processor["single"]:
            token = piece.get("SpecialToken")
            yield from processor["special_tokens"][token["id"]]["ids"] if token else [None]


def templated(encoder: encoders.Encoder) -> dict[str, list[int]]:
    """Returns the ids that the tokenizer's file puts around a text, under "bos" and "eos"."""
    is_json = isinstance(encoder, encoders.HuggingFace)
    ids = [*_template(json.loads(encoder.content).get("post_processor") if is_json else None)]
    at = ids.index(None) if ids else 0
    sides = {"bos": ids[:at], "eos": ids[at + 1 :]}
    return {role: [each for each in side if each is not None] for role, side in sides.items()}


@functools.cache  # once, however often it is asked
def _warn(message: str) -> None:
    _log.warning("%s", message)


def _declared(
    role: str, encoder: encoders.Encoder, settings: dict[str, object], is_added: bool
) -> int | None:
    """Returns the id of the token that the settings name, or else the tokenizer's own."""
    token, own = settings.get(f"{role}_token"), getattr(encoder, f"{role}_id")
    token = token.get("content") if isinstance(token, dict) else token
    token = token if isinstance(token, str) else ""
    for number in (encoder.id_of(token) if token else None, settings.get(f"{role}_id")):
        if isinstance(number, int):
            return number
    said = f"The tokenizer lacks {token!r}, which its settings name as the {role}_token."
    if token and is_added:
        raise InputError(
            f"{said} Pass the model's tokenizer.json, correct the settings, or "
            f"give `paxml-exps data prepare` --{role}-token or --no-{role}."
        )
    if token and own is not None:  # no document gets it
        _warn(f"{said} {encoder.token_of(own)!r} counts as its {role.upper()} instead.")
    return own


def _special(
    role: str,
    encoder: encoders.Encoder,
    settings: dict[str, object],
    added: list[int],
    flag: bool | None,
    token: str | None,
) -> Special:
    asked = settings.get(f"add_{role}_token", bool(added)) if flag is None else flag
    if asked not in (True, False):
        raise InputError(
            f"In the tokenizer's settings, add_{role}_token is {asked!r}. Make it true or false, "
            f"or pass --{role} or --no-{role}."
        )
    is_added = bool(asked)
    if token:
        number = encoder.id_of(token)
    else:
        number = added[0] if added else _declared(role, encoder, settings, is_added)
    if number is None and token:
        raise InputError(f"The tokenizer has no token {token!r}. Check --{role}-token.")
    if is_added and (number is None or (len(added) > 1 and not token)):
        raise InputError(
            f"The tokenizer does not say which one token {_PLACES[role]} a text. Name it with "
            f"--{role}-token, or pass --no-{role}."
        )
    return Special(number, is_added)


def chosen(
    encoder: encoders.Encoder,
    file: str | None,
    *,
    bos: bool | None = None,
    eos: bool | None = None,
    bos_token: str | None = None,
    eos_token: str | None = None,
) -> Framing:
    """Decides the framing.

    The arguments win over tokenizer_config.json, and that over the post-processor.

    The copy in a job folder frames a text as that run's documents were framed.
    """
    settings, around = _settings(file, encoder), templated(encoder)
    note = kept_tokenizer.note_beside(file, encoder.content) if file else None
    if run := note and note.separators:
        settings |= {"add_bos_token": run.bos_id is not None, "add_eos_token": run.adds_eos}
        around |= {k: [n] for k, n in (("bos", run.bos_id), ("eos", run.eos_id)) if n is not None}
    return Framing(
        _special("bos", encoder, settings, around["bos"], bos, bos_token),
        _special("eos", encoder, settings, around["eos"], eos, eos_token),
    )
