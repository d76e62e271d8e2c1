"""Counting what a finished store of chats trains, from the tokens as they were written."""

import collections

import numpy as np

from paxml_exps import storage
from paxml_exps.data.chats.chat_format import ChatFormat
from paxml_exps.data.chats.preparing import ChatSettings
from paxml_exps.data.store import encoders
from paxml_exps.data.store.framing import Framing
from paxml_exps.data.store.reading import SplitTokens
from paxml_exps.formats import manifest
from paxml_exps.formats.stored_chats import (
    ID_BITS,
    TOKEN_BYTES,
    TRAINED,
    EndToken,
    Examples,
    StoredChats,
)

_TOKENS_AT_ONCE = 1 << 20


def _counts(values: np.ndarray) -> dict[int, int]:
    return dict(zip(*(x.tolist() for x in np.unique(values, return_counts=True)), strict=True))


def _of_split(tokens: SplitTokens) -> tuple[Examples, collections.Counter[int]]:
    """Also counts the ids that answers end with."""
    lengths, ends, trained = collections.Counter[int](), collections.Counter[int](), 0
    for shard in tokens.document_lengths():
        lengths.update(_counts(shard))
    for start in range(0, tokens.length, _TOKENS_AT_ONCE):
        # It reads one more token, to see whether the last one ends an answer.
        some = np.empty(min(_TOKENS_AT_ONCE, tokens.length - start) + 1, np.int32)
        tokens.copy_to(some, start)
        is_trained = (some & TRAINED) > 0
        trained += int(is_trained[:-1].sum())
        ends.update(_counts(some[:-1][is_trained[:-1] & ~is_trained[1:]] & ID_BITS))
    return Examples(trained, dict(sorted(lengths.items()))), ends


def of_store(
    folder: storage.Location,
    splits: dict[str, manifest.StoredSplit],
    settings: ChatSettings,
    encoder: encoders.Encoder,
    framing: Framing,
) -> StoredChats:
    """`framing` is what a plain text would get from this tokenizer."""
    present, chat_format = folder.children(), ChatFormat(settings.template, encoder)
    (train, ends), (validation, _) = (
        _of_split(SplitTokens(folder, splits[name], TOKEN_BYTES, present))
        for name in (manifest.TRAIN, manifest.VALIDATION)
    )
    return StoredChats(
        are_pairs=settings.are_pairs,
        template=settings.template,
        template_sha256=settings.template.digest,
        end_tokens=tuple(
            EndToken(number, text, number in chat_format.stop_ids, ends[number])
            for text, number in chat_format.end_ids.items()
        ),
        train=train,
        validation=validation,
        max_length=settings.max_length,
        bos_before_texts=framing.bos.is_added,
        eos_after_texts=framing.eos.is_added,
    )
