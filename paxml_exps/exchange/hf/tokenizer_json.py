"""A tokenizer.json, from a SentencePiece model or from GPT-2's two older files."""

import base64
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypedDict

from paxml_exps.errors import InputError

if TYPE_CHECKING:
    from google.protobuf.message import Message

_SPACE = "\u2581"


class AddedToken(TypedDict):
    id: int
    content: str
    single_word: bool
    lstrip: bool
    rstrip: bool
    normalized: bool
    special: bool


def added_token(number: int, content: str, **given: object) -> AddedToken:
    return AddedToken(
        id=number,
        content=content,
        single_word=bool(given.get("single_word")),
        lstrip=bool(given.get("lstrip")),
        rstrip=bool(given.get("rstrip")),
        normalized=bool(given.get("normalized")),
        special=bool(given.get("special", True)),
    )


def _replace(kind: str, pattern: str, content: str) -> dict[str, object]:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _normalizers(spec: "Message") -> Iterator[dict[str, object]]:
    if spec.precompiled_charsmap:
        table = base64.b64encode(spec.precompiled_charsmap).decode()
        yield {"type": "Precompiled", "precompiled_charsmap": table}
    if spec.remove_extra_whitespaces:
        yield _replace("Regex", r"\A +| +\z", "")
        yield _replace("Regex", " {2,}", " ")
    if spec.add_dummy_prefix:
        yield {"type": "Prepend", "prepend": _SPACE}
    yield _replace("String", " ", _SPACE)


def _model(proto: "Message") -> dict[str, object]:
    trainer, pieces = proto.trainer_spec, proto.pieces
    unknown = next(n for n, piece in enumerate(pieces) if piece.type == piece.UNKNOWN)
    if trainer.model_type == trainer.UNIGRAM:
        vocabulary = [[piece.piece, piece.score] for piece in pieces]
        return {"type": "Unigram", "unk_id": unknown, "vocab": vocabulary}
    if trainer.model_type != trainer.BPE:
        raise InputError(
            f"The tokenizer is of SentencePiece's type {trainer.ModelType.Name(trainer.model_type)}"
            ", and transformers has only UNIGRAM and BPE."
        )
    # SentencePiece joins whichever neighbours make the piece with the best score.
    scores = {piece.piece: piece.score for piece in pieces if piece.type == piece.NORMAL}
    merges = [
        [text[:cut], text[cut:]]
        for text in sorted(scores, key=lambda text: -scores[text])
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in scores and text[cut:] in scores
    ]
    return {
        "type": "BPE",
        "unk_token": pieces[unknown].piece,
        "fuse_unk": True,
        "vocab": {piece.piece: number for number, piece in enumerate(pieces)},
        "merges": merges,
    }


def _parsed(content: bytes) -> "Message":
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]


def user_defined(content: bytes) -> list[str]:
    """Returns the pieces that a SentencePiece model never splits or joins."""
    return [piece.piece for piece in _parsed(content).pieces if piece.type == piece.USER_DEFINED]


def adds_space(content: bytes) -> bool:
    """Whether a SentencePiece model puts a space before each text."""
    return _parsed(content).normalizer_spec.add_dummy_prefix


def _isolating(pieces: list[str]) -> dict[str, object]:
    """Added tokens would not do: the text after each would get a space, as a whole text does."""
    longest_first = sorted(pieces, key=len, reverse=True)
    pattern = "|".join(re.sub(r"[][\\^$.|?*+(){}]", r"\\\g<0>", piece) for piece in longest_first)
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def from_sentencepiece(content: bytes) -> tuple[dict[str, object], dict[str, str]]:
    """Also returns the special tokens, as tokenizer_config.json names them."""
    proto = _parsed(content)
    decoders = [_replace("String", _SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if proto.normalizer_spec.add_dummy_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    model = {**_model(proto), "byte_fallback": proto.trainer_spec.byte_fallback}
    config: dict[str, object] = {
        "version": "1.0",
        "added_tokens": [
            added_token(number, piece.piece)
            for number, piece in enumerate(proto.pieces)
            if piece.type in (piece.CONTROL, piece.UNKNOWN)
        ],
        "normalizer": {"type": "Sequence", "normalizers": [*_normalizers(proto.normalizer_spec)]},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model,
    }
    if whole := user_defined(content):
        config["pre_tokenizer"] = _isolating(whole)
        if model["type"] == "BPE":
            model["ignore_merges"] = True  # no merge leads to these pieces
    ids = {role: getattr(proto.trainer_spec, f"{role}_id") for role in ("pad", "bos", "eos", "unk")}
    return config, {f"{role}_token": proto.pieces[i].piece for role, i in ids.items() if i >= 0}


def framing(before: dict[str, int], after: dict[str, int]) -> dict[str, object]:
    """Returns the post-processor that puts these tokens, given with their ids, round each text."""

    def template(text: str, type_id: int) -> list[object]:
        def special(tokens: Iterable[str]) -> list[object]:
            return [{"SpecialToken": {"id": token, "type_id": type_id}} for token in tokens]

        return [*special(before), {"Sequence": {"id": text, "type_id": type_id}}, *special(after)]

    return {
        "type": "TemplateProcessing",
        "single": template("A", 0),
        "pair": template("A", 0) + template("B", 1),
        "special_tokens": {
            token: {"id": token, "ids": [number], "tokens": [token]}
            for token, number in (before | after).items()
        },
    }


def from_gpt2_files(
    vocabulary: dict[str, int], merges: str, added: Iterable[AddedToken] = ()
) -> dict[str, object]:
    bytes_ = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    end = "<|endoftext|>"
    lines = merges.removeprefix("\ufeff").splitlines()
    pairs = [line for line in lines if line and not line.startswith("#version")]
    tokens = {end: added_token(vocabulary[end], end)} if end in vocabulary else {}
    tokens.update({token["content"]: token for token in added})
    return {
        "version": "1.0",
        "added_tokens": sorted(tokens.values(), key=lambda token: token["id"]),
        "pre_tokenizer": bytes_,
        "decoder": bytes_,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": pairs},
    }
