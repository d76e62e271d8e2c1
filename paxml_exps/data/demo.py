"""The embedded corpus: the language reference that ships with Python, for `help()`."""

import hashlib
import io
import json
from pathlib import Path

import sentencepiece

from paxml_exps.cache import cache_dir, write_atomically
from paxml_exps.catalog.inputs import DEMO, PIECES
from paxml_exps.errors import InputError

_HELD_OUT = 16  # one paragraph in this many
_SHORTEST = 80  # characters; shorter ones are mostly headings and code


def _paragraphs() -> list[str]:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise InputError(
            "The demo corpus is Python's pydoc_data, which this Python lacks. "
            "Install its full standard library, or pass a corpus as --data."
        ) from None
    pieces = (piece for _, text in sorted(topics.items()) for piece in text.split("\n\n"))
    # Topics repeat each other, which would leak validation text into training.
    unique = dict.fromkeys(" ".join(piece.split()) for piece in pieces)
    return [paragraph for paragraph in unique if len(paragraph) >= _SHORTEST]


def train_tokenizer(texts: list[str], pieces: int) -> bytes:
    """A SentencePiece model with the special ids of MLPerf's: pad 0, EOS 1, unknown 2."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="bpe",
        vocab_size=pieces,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        character_coverage=1.0,
        minloglevel=2,
    )
    return model.getvalue()


def _json_lines(texts: list[str]) -> bytes:
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def demo_folder() -> Path:
    """Makes the corpus and its `tokenizer.model` on first use."""
    paragraphs = _paragraphs()
    train = [text for i, text in enumerate(paragraphs) if i % _HELD_OUT]
    digest = hashlib.sha256(repr((paragraphs, PIECES[DEMO])).encode()).hexdigest()
    folder = cache_dir(f"demo-{digest[:12]}")
    makers = {
        "train.jsonl": lambda: _json_lines(train),
        "validation.jsonl": lambda: _json_lines(paragraphs[::_HELD_OUT]),
        "tokenizer.model": lambda: train_tokenizer(train, PIECES[DEMO]),
    }
    for name, make in makers.items():
        if not (folder / name).exists():
            write_atomically(folder / name, make())
    return folder
