"""The embedded corpus: the language reference that ships with Python, for `help()`."""

import hashlib
import json
from pathlib import Path

from paxml_exps.cache import cache_dir, write_atomically
from paxml_exps.catalog.inputs import DEMO, PIECES
from paxml_exps.data.tokenizer_training import train_bpe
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
    return train_bpe(texts, pieces, character_coverage=1.0)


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
