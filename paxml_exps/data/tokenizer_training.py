"""Training a SentencePiece tokenizer on a sample of a corpus."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from paxml_exps.errors import InputError

SAMPLE_BYTES = 32 << 20
_SAMPLED_FILES = 2048
_SENTENCE = 1000  # characters. SentencePiece skips one of over 4,192 bytes
_T = TypeVar("_T")


def sample(files: Sequence[_T], read: Callable[[_T], Iterator[bytes]]) -> list[str]:
    """Lines from the starts of files spread over the corpus, an equal part from each."""
    chosen = files[:: -(-len(files) // _SAMPLED_FILES)]
    sentences, left = list[str](), SAMPLE_BYTES
    for done, file in enumerate(chosen):
        enough = left - left // (len(chosen) - done)
        for text in read(file):
            part = text[: left - enough]
            for line in part.decode(errors="ignore").splitlines():
                sentences += (line[i : i + _SENTENCE] for i in range(0, len(line), _SENTENCE))
            if (left := left - len(part)) <= enough:
                break
    return sentences


def train_bpe(sentences: list[str], pieces: int, **options: Any) -> bytes:
    """Trains a SentencePiece model with MLPerf's special ids: pad 0, EOS 1 and unknown 2."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        model_type="bpe",
        vocab_size=pieces,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def train(sentences: list[str], pieces: int, threads: int) -> bytes:
    """Trains a lossless tokenizer, which does not normalise and spells the unknown in bytes."""
    try:
        return train_bpe(
            sentences,
            pieces,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            num_threads=min(threads, 64),
        )
    except (RuntimeError, ValueError) as problem:
        if most := re.search(r"value <= (\d+)", str(problem)):
            fix = f"The corpus is too small for that. Use --train-tokenizer {most[1]} or less."
        elif least := re.search(r"required_chars\. \d+ vs (\d+)", str(problem)):
            fix = f"Its bytes and letters alone need --train-tokenizer {least[1]}."
        else:
            fix = f"SentencePiece says: {problem}"
        raise InputError(f"Cannot train a tokenizer of {pieces:,} pieces. {fix}") from None
