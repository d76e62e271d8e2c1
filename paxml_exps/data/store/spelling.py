"""The UTF-8 bytes that a tokenizer's ids stand for, and counting them in batches."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from paxml_exps import storage
from paxml_exps.data.store import encoders
from paxml_exps.data.store.reading import TokenStore
from paxml_exps.errors import InputError
from paxml_exps.formats.manifest import VALIDATION

_IDS_AT_ONCE = 1 << 22
_SPACE = "\u2581"  # how SentencePiece writes one
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE writes a printable byte as itself, and the nth other one as character 256 + n.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_AS_LATIN_1 = {256 + place: byte for place, byte in enumerate(_UNPRINTABLE)}
# A text's checksum is the sum of these over its bytes, so it does not matter where tokens, rows and
# hosts divide it. Spaces add nothing, since some tokenizers put one before each document.
_ADDENDS = np.frombuffer(hashlib.shake_128(b"text").digest(256 * 8), "<u8").copy()
_ADDENDS[ord(" ")] = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Spelling:
    """Each array has an entry for each id, and a last one for any id beyond the vocabulary."""

    sizes: np.ndarray
    checksums: np.ndarray
    # A dummy prefix is a space that a tokenizer adds before a text, and that the text never had.
    may_have_dummy: np.ndarray
    precedes_text: np.ndarray

    @classmethod
    def of(
        cls, tokens: Sequence[bytes], special: Collection[int] = (), *, adds_dummy: bool = False
    ) -> "Spelling":
        sizes = np.array([*map(len, tokens), 0])
        sums = np.cumsum(_ADDENDS[np.frombuffer(b"".join([b" ", *tokens]), np.uint8)])
        checksums = sums[np.cumsum(sizes)] - sums[np.cumsum(sizes) - sizes]
        spaces = np.array([*(adds_dummy and token.startswith(b" ") for token in tokens), False])
        is_special = np.isin(np.arange(len(sizes)), [*special]) & (sizes == 0)
        return cls(sizes, checksums, spaces, is_special)

    def with_zero_last(self) -> "Spelling":
        """Follows a vocabulary that pads with id 0, and has moved that token to after its last."""
        order = np.r_[-1, 1 : len(self.sizes) - 1, 0, -1]
        return Spelling(*(array[order] for array in vars(self).values()))


def _spelled(token: str, pieces: encoders.Pieces) -> bytes:
    if pieces.is_byte_level:
        with contextlib.suppress(UnicodeEncodeError):
            return token.translate(_AS_LATIN_1).encode("latin-1")
    elif pieces.has_byte_fallback and (byte := _BYTE.fullmatch(token)):
        return bytes.fromhex(byte[1])
    return token.replace(_SPACE, " ").encode()


def _tokens(pieces: encoders.Pieces, count: int, silent: Collection[int]) -> list[bytes]:
    tokens = [b""] * count
    for token, number in pieces.ids.items():
        is_plain = pieces.is_byte_level and number in pieces.added
        tokens[number] = token.encode() if is_plain else _spelled(token, pieces)
    for number in silent:
        if 0 <= number < count and tokens[number].strip():  # a newline is text, whatever it ends
            tokens[number] = b""
    return tokens


@functools.lru_cache(1)  # the validation sets of a run share their tokenizer
def of_tokenizer(
    content: bytes, separators: frozenset[int] = frozenset(), *, in_chats: bool = False
) -> Spelling | None:
    """Takes a tokenizer's file. Special tokens, `separators` and the unknown token spell nothing.

    It returns None if the tokens do not add up to their text, as WordPiece's do not.
    """
    if (encoder := encoders.parsed(content)) is None:
        return None
    pieces = encoder.described()
    special = (pieces.special - pieces.unknown) | separators
    tokens = _tokens(pieces, encoder.pieces, special | pieces.unknown)
    letter = next((token for token in tokens if len(token) == 1 and token.isalnum()), b"a")
    probe = letter + b" " + letter

    def spelled(text: bytes) -> bytes | None:
        with contextlib.suppress(InputError):
            return b"".join(tokens[i] for i in encoder.encode([text], os.cpu_count() or 1)[0])
        return None

    if (found := spelled(probe)) not in (probe, b" " + probe):
        return None
    if in_chats and separators:  # a document is encoded alone, but an answer after special tokens
        found = spelled(encoder.token_of(min(separators)).encode() + probe)
    return Spelling.of(tokens, special, adds_dummy=found == b" " + probe)


def of_store(store: TokenStore) -> Spelling | None:
    stored, chats = store.manifest.tokenizer, store.manifest.chats
    ends = [token.id for token in chats.end_tokens] if chats else [stored.bos_id, stored.eos_id]
    separators = frozenset(number for number in ends if number is not None)
    return of_tokenizer(storage.at(store.tokenizer_file).read(), separators, in_chats=bool(chats))


def as_text(checksum: int) -> str:
    return f"{checksum % 2**64:016x}"


def text_of(store: TokenStore) -> str | None:
    """Returns the checksum that a whole validation on this store of plain text will have."""
    if (spelling := of_store(store)) is None:
        return None
    split, checksum = store.split(VALIDATION), 0
    for start in range(0, split.length, _IDS_AT_ONCE):
        split.copy_to(ids := np.empty(min(split.length - start, _IDS_AT_ONCE), np.int32), start)
        checksum += int(spelling.checksums.take(ids, mode="clip").sum())
    return as_text(checksum)


def count(
    spelling: Spelling, batch: Mapping[str, np.ndarray], openings: np.ndarray | None = None
) -> np.ndarray:
    """Returns a batch's scored tokens, their bytes and its text's checksum, all to be added up.

    `openings` marks the labels that begin a document, which matters where no special token does.
    The checksum also covers the unscored first token of each window, whose place depends on the
    tokenizer. It leaves out a row's first token if that begins a prompt.
    """
    last, is_scored = len(spelling.sizes) - 1, np.asarray(batch["weights"]) > 0
    ids, labels = (np.minimum(batch[name], last) for name in ("ids", "labels"))
    scored, begins_text = labels[is_scored], spelling.precedes_text[ids]
    if openings is not None:
        begins_text[: len(openings)] |= openings  # Pax may have added rows
    dummies = begins_text[is_scored] & spelling.may_have_dummy[scored]
    is_real = np.asarray(batch.get("eval_sample_weights", 1)) > 0
    firsts = ids[is_real & (is_scored[:, 0] | ~is_scored.any(axis=1)), 0]
    checksum = spelling.checksums[np.concatenate([firsts, scored])].sum()
    size = int(spelling.sizes[scored].sum() - dummies.sum())
    return np.array([len(scored), size, int(checksum)], np.uint64)
