"""Answers about users' modules, kept for as long as all that they came from is unchanged."""

import dataclasses
import functools
import hashlib
import json
import os
import stat
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from paxml_exps import cache

_LARGEST = 2**26  # bytes that are hashed at each look
_UNREAD = "unread"


def _digest(path: str) -> str | None:
    try:
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode) or found.st_size > _LARGEST:
            return _UNREAD
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return None


def _digest_of_variable(name: str) -> str | None:
    value = os.environ.get(name)
    return None if value is None else hashlib.sha256(os.fsencode(value)).hexdigest()


@dataclasses.dataclass(frozen=True)
class Sources:
    """The user's files and the environment variables that they name, all by their hashes."""

    files: dict[str, str | None]
    variables: dict[str, str | None]
    # Something that they use, and that may read more than these. Such an answer is never recalled.
    unproven: str | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, files: Iterable[str], variables: Iterable[str]) -> "Sources":
        digests = {file: _digest(file) for file in sorted(files)}
        unread = (f"{file}, which is not hashed" for file in digests if digests[file] == _UNREAD)
        values = {name: _digest_of_variable(name) for name in sorted(variables)}
        return cls(digests, values, next(unread, None))

    def is_current(self) -> bool:
        return self == Sources.of(self.files, self.variables)


@functools.cache
def _installation() -> list[object]:
    """Changes with our own code, with any install or upgrade, and with the import path."""
    ours = sorted(Path(__file__).parents[1].rglob("*.py"))
    sites = [Path(entry) for entry in sys.path if entry.endswith("-packages")]
    stamps = [(str(path), path.stat().st_mtime_ns) for path in (*ours, *sites) if path.exists()]
    return [stamps, sys.executable, os.getcwd(), os.environ.get("PYTHONPATH")]


def _name(question: object) -> str:
    key = json.dumps([question, _installation()], sort_keys=True)
    return f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def _current(question: object) -> tuple[Any, Sources] | tuple[None, None]:
    """Returns the remembered answer and what it came from, unless that has changed."""
    try:
        entry = json.loads(cache.read("specs", _name(question)))
        sources = Sources(**entry["sources"])
        return (entry["answer"], sources) if sources.is_current() else (None, None)
    except (OSError, ValueError, KeyError, TypeError):
        return None, None


def recall(question: object) -> Any | None:
    answer, sources = _current(question)
    return None if sources is None or sources.unproven else answer


def sources_of(question: object) -> Sources | None:
    return _current(question)[1]


def remember(question: object, answer: object, sources: Sources | None) -> None:
    if sources is None:
        return
    entry = {"answer": answer, "sources": dataclasses.asdict(sources)}
    try:
        cache.write("specs", _name(question), json.dumps(entry).encode())
    except OSError:
        return  # the answer stands; it will only be slow again
