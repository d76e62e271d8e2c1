"""The embedded corpus: the language reference that ships with Python, for `help()`."""

import hashlib
import json
import logging
from pathlib import Path

from paxml_exps.cache import cache_dir
from paxml_exps.catalog.inputs import DEMO, PIECES
from paxml_exps.data.tokenizer_training import train_bpe
from paxml_exps.digests import digest_of
from paxml_exps.errors import InputError
from paxml_exps.storage.disk import write_atomically

_log = logging.getLogger(__name__)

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


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _make_again(path: Path, content: bytes) -> None:
    if path.exists():
        _log.warning("%s, of the demo's cache, had changed or was damaged. It is made again.", path)
    write_atomically(path, content)


def demo_folder() -> Path:
    """Makes the corpus and its `tokenizer.model` on first use, and mends them after."""
    paragraphs = _paragraphs()
    train = [text for i, text in enumerate(paragraphs) if i % _HELD_OUT]
    digest = digest_of((paragraphs, PIECES[DEMO]))
    folder = cache_dir(f"demo-{digest[:12]}")
    model, checksum = folder / "tokenizer.model", folder / ".tokenizer.sha256"
    texts = {"train.jsonl": train, "validation.jsonl": paragraphs[::_HELD_OUT]}
    for name, content in ((name, _json_lines(texts[name])) for name in texts):
        if _read(folder / name) != content:
            _make_again(folder / name, content)
    if _read(checksum) != _checksum(_read(model)):
        content = train_tokenizer(train, PIECES[DEMO])
        if _read(model) != content:
            _make_again(model, content)
        write_atomically(checksum, _checksum(content))
    return folder
