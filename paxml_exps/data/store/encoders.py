"""SentencePiece and Hugging Face tokenizers, behind the few calls that a token store needs."""

import abc
import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from paxml_exps import json_input, storage
from paxml_exps.catalog import inputs
from paxml_exps.errors import InputError
from paxml_exps.formats import manifest

# A tokenizer.json does not say which of its tokens ends a text.
_USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_LARGEST_FILE = 256 << 20
PROBES = (
    "The quick brown fox doesn't jump over 1,234.50 lazy dogs!",
    "  Two  spaces,\ta tab,\nand a new line. ",
    "Naïve café, ﬁ½ — Ελλάδα, 東京 🙂",
)


Ids = np.ndarray | list[int]  # the tokens of one text


@dataclasses.dataclass(frozen=True)
class Pieces:
    """A tokenizer's tokens, and how they are written in its file."""

    ids: dict[str, int]
    special: set[int]
    unknown: set[int]
    added: set[int]  # which are written as plain text, whatever the others are
    is_byte_level: bool  # each character of a token stands for one byte
    has_byte_fallback: bool  # a token such as <0x0A> stands for one byte


class Encoder(abc.ABC):
    file_name: str  # in a store
    content: bytes
    pieces: int
    eos_id: int | None
    bos_id: int | None = None

    @abc.abstractmethod
    def vocabulary(self) -> dict[str, int]:
        """Returns the id of every token."""

    @abc.abstractmethod
    def described(self) -> Pieces: ...

    @abc.abstractmethod
    def encode(self, texts: list[bytes], threads: int) -> Sequence[Ids]:
        """Returns the ids of each text, with none added and none cut off."""

    @abc.abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abc.abstractmethod
    def id_of(self, token: str) -> int | None: ...

    @property
    @abc.abstractmethod
    def uses_id_zero(self) -> bool:
        """Says whether a text can give the id that SeqIO takes for padding."""

    def token_of(self, number: int) -> str:
        return self.decode([number])

    def decode(self, ids: Iterable[int]) -> str:
        """Leaves out ids that only a model with a padded vocabulary can give."""
        return self._decode([int(i) for i in ids if 0 <= i < self.pieces])


class SentencePiece(Encoder):
    file_name = manifest.SENTENCEPIECE_FILE

    def __init__(self, content: bytes) -> None:
        import sentencepiece

        self._processor = processor = sentencepiece.SentencePieceProcessor()
        processor.LoadFromSerializedProto(content)
        self.content, self.pieces = content, processor.get_piece_size()
        self.eos_id = None if processor.eos_id() == inputs.NO_EOS else processor.eos_id()
        self.bos_id = None if processor.bos_id() < 0 else processor.bos_id()

    def vocabulary(self) -> dict[str, int]:
        return {self.token_of(number): number for number in range(self.pieces)}

    def described(self) -> Pieces:
        processor = self._processor
        special = set(filter(processor.is_control, range(self.pieces)))
        has_bytes = processor.is_byte(processor.piece_to_id("<0x00>"))
        return Pieces(self.vocabulary(), special, {processor.unk_id()}, set(), False, has_bytes)

    def encode(self, texts: list[bytes], threads: int) -> Sequence[Ids]:
        # Older releases have only lists, which are slower.
        encode = getattr(self._processor, "EncodeAsNumpy", self._processor.EncodeAsIds)
        return encode(texts, num_threads=threads)

    def _decode(self, ids: list[int]) -> str:
        return self._processor.decode(ids) if ids else ""

    def id_of(self, token: str) -> int | None:
        found = self._processor.piece_to_id(token)
        return found if self._processor.id_to_piece(found) == token else None

    def token_of(self, number: int) -> str:
        return self._processor.id_to_piece(number) if number < self.pieces else ""

    @property
    def uses_id_zero(self) -> bool:
        is_never_needed = self._processor.is_unknown(0) and self.id_of("<0x00>") is not None
        return not (self._processor.is_control(0) or is_never_needed)


class HuggingFace(Encoder):
    file_name = manifest.HUGGING_FACE_FILE
    uses_id_zero = True

    def __init__(self, content: bytes) -> None:
        import tokenizers

        config = json_input.loads(content)
        # Settings for fine-tuning are often saved with it, and would cut or pad every document.
        config.update(truncation=None, padding=None)
        if config["model"].get("dropout"):
            config["model"]["dropout"] = None
        loaded = tokenizers.Tokenizer.from_str(json.dumps(config))
        # Before release 1.0 there is nothing to compile, and the loaded one has the same methods.
        ready = loaded.compile() if hasattr(loaded, "compile") else loaded
        self._tokenizer = cast("tokenizers.CompiledTokenizer", ready)
        self.content, self.pieces = content, inputs.hugging_face_pieces(config)
        self.eos_id = next((i for i in map(self.id_of, _USUAL_EOS) if i is not None), None)

    def vocabulary(self) -> dict[str, int]:
        return self.described().ids

    def described(self) -> Pieces:
        config = json.loads(self.content)
        model, added = config["model"], config.get("added_tokens") or ()
        if not isinstance(ids := model["vocab"], dict):
            ids = {token: number for number, (token, _) in enumerate(ids)}
        ids |= {token["content"]: token["id"] for token in added}
        unknown = model.get("unk_id", ids.get(model.get("unk_token")))
        steps = json.dumps([config.get(key) for key in ("normalizer", "pre_tokenizer", "decoder")])
        return Pieces(
            ids,
            special={token["id"] for token in added if token.get("special")},
            unknown=set() if unknown is None else {unknown},
            added={token["id"] for token in added},
            is_byte_level='"ByteLevel"' in steps,
            has_byte_fallback=bool(model.get("byte_fallback")),
        )

    def encode(self, texts: list[bytes], threads: int) -> Sequence[Ids]:
        _limit_threads(threads)
        strings = [text.decode() for text in texts]
        try:
            encodings = self._tokenizer.encode_batch(strings, add_special_tokens=False)
        except Exception as problem:  # it raises nothing narrower
            raise InputError(f"The tokenizer fails on this text: {problem}. Use another.") from None
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)


@functools.lru_cache(1)
def _limit_threads(threads: int) -> None:
    import tokenizers

    if hasattr(tokenizers, "set_max_threads"):
        tokenizers.set_max_threads(threads)
    else:
        os.environ["RAYON_NUM_THREADS"] = str(threads)


def _declared_eos(path: storage.Location) -> str | None:
    """Returns the EOS token that is named in the settings beside the tokenizer's file."""
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        content = (path.parent / name).read_if_present()
        with contextlib.suppress(ValueError, KeyError, TypeError):
            token = json_input.loads(content or b"")["eos_token"]
            return token if isinstance(token, str) else token["content"]
    return None


def kind_of(content: bytes) -> type[HuggingFace] | type[SentencePiece]:
    is_json = content.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \r\n")[:1] == b"{"
    return HuggingFace if is_json else SentencePiece


def parsed(content: bytes) -> Encoder | None:
    """Builds an encoder from the file's content alone, or returns None if it is no tokenizer."""
    try:
        return kind_of(content)(content)
    except ImportError:
        raise
    except Exception:  # the kinds differ between the libraries and their releases
        return None


def load_encoder(location: str) -> Encoder:
    """Goes by what the file holds, not by its name."""
    path = storage.at(location)
    with path.open() as file:
        encoder = parsed(file.read(_LARGEST_FILE))
    if encoder is None:
        raise InputError(
            f"Cannot read {path} as a SentencePiece model (a binary *.model file) or as a Hugging "
            "Face tokenizer.json. Pass one of those as --tokenizer, or use --train-tokenizer."
        )
    eos = _declared_eos(path) if isinstance(encoder, HuggingFace) else None
    if eos and encoder.id_of(eos) is not None:
        encoder.eos_id = encoder.id_of(eos)
    return encoder


def disagreement(one: Encoder, other: Encoder, texts: Sequence[str] = PROBES) -> str | None:
    """Returns the first of the texts for which two tokenizers give different ids."""
    ours, theirs = (each.encode([text.encode() for text in texts], 1) for each in (one, other))
    rows = zip(texts, ours, theirs, strict=True)
    return next((text for text, a, b in rows if list(a) != list(b)), None)


def are_alike(content: bytes, other: bytes) -> bool:
    """Says whether two files hold one tokenizer, as a SentencePiece model and its export do.

    Every id must stand for the same token in both, and sample texts must give the same ids.
    """
    if content == other:
        return True
    one, two = parsed(content), parsed(other)
    if not (one and two and one.vocabulary() == two.vocabulary()):
        return False
    with contextlib.suppress(InputError):  # one without an unknown token may fail on a sample
        return disagreement(one, two) is None
    return False
