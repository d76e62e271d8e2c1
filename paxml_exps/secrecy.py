"""What counts as a secret, and values and texts without their secrets.

A secret is known by its name, such as HF_TOKEN, or by its form, such as a password in a URL. From
then on, this process also knows it by its value, under any name and within any text.
"""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

WITHHELD = "<withheld>"

# These are held against the end of a name, so TOKENIZER and API_KEY_FILE are no secrets.
_SURE_NAME = re.compile(
    r"(SECRETS?|PASSWORD|PASSWD|PASSPHRASE|(?<!APPLICATION_)CREDENTIALS?|AUTHORIZATION|WEBHOOK(_URL)?"
    r"|(^|_)(API|ACCESS|AUTH|BEARER|GH|GITHUB|HF|HUB|PRIVATE|SECRET|WANDB)_?(KEY|TOKEN))$"
)
_OF_A_VOCABULARY = re.compile(
    r"(^|_)(PER|[BE]OS|EO[DT]|PAD|UNK|SEP|CLS|MASK|START|END|STOP)_TOKEN$"
)
_DOUBTFUL_NAME = re.compile(r"(^|_)(KEY|TOKEN|AUTH|PASS|PAT)$")
_ANYTHING = re.compile(r"\S")
_ONE_WORD = re.compile(r"^[\w.+/=:~-]{8,}$")
_RANDOM = re.compile(r"(?=[A-Za-z]*[0-9])[A-Za-z0-9]{16}")
_FORMS = (
    re.compile(r"://[^\s/:@]*:([^\s/@<{$]+)@"),
    re.compile(r"\b((?:hf_|gh[pousr]_|github_pat_|sk-(?:\w+-)?|AIza)[A-Za-z0-9]{20}[\w-]*)"),
    re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----([^-]{64,})"),
)
# It only looks ahead at the value, which may hold further pairs, as a URL does.
_PAIR = re.compile(
    r"""\b(\w+)["']?[ \t]*[=:][ \t]*["']?(?=([^\s"'&,;<>{}()\[\]$]{1,4096})(?![^\s"'&,;})]))"""
)
_CONSTANT = re.compile(r"""\b([A-Z_][A-Z0-9_]*)(?:: str)? = ["']([^\s"']+)["']""")
_FIELD = re.compile(r"^( *\S+ ?: )(?!(?:None|NoneType|True|False|[-\d.]+)$)(.+)$", re.MULTILINE)
_FILE_NAME = re.compile(r"\.env(\..+)?|.+\.env|\.envrc|\.netrc")
_LARGEST_FILE = 2**20  # a larger one is data
_DEEPEST = 8

_learned: set[str] = set()


@functools.lru_cache(maxsize=4096)
def _secrets_under(name: str) -> re.Pattern[str] | None:
    """Returns what a text must look like to be a secret, if it has this name."""
    name = re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_0123456789")
    if _SURE_NAME.search(name):
        return _ANYTHING
    if not _DOUBTFUL_NAME.search(name) or _OF_A_VOCABULARY.search(name):
        return None
    return _ONE_WORD if name.endswith("_TOKEN") else _RANDOM


def _is_named_so(name: str, value: str) -> bool:
    return bool((look := _secrets_under(name)) and look.search(value))


def _stands_out(value: str) -> bool:
    """Says whether a text that contains this value must contain the secret, not just a word."""
    is_long = len(value) >= (12 if value.isalpha() or value.isdigit() else 8)
    return (
        is_long and WITHHELD not in value and not (os.path.isabs(value) and os.path.exists(value))
    )


def _named(value: object, names: tuple[str, ...] = (), depth: int = 0) -> Iterator[str]:
    if isinstance(value, str):
        if any(_is_named_so(name, value) for name in names):
            yield value
    elif isinstance(value, dict) and depth < _DEEPEST:
        for key, item in value.items():
            if not str(key).startswith("__"):
                yield from _named(item, (*names, str(key)), depth + 1)
    elif isinstance(value, list | tuple) and depth < _DEEPEST:
        for item in value:
            yield from _named(item, names, depth + 1)


def learn(values: Mapping[str, object]) -> None:
    """Notes the secrets among these, so that they are also found under other names."""
    _learned.update(filter(_stands_out, map(str.strip, _named(dict(values)))))


def _known() -> list[str]:
    """Returns the known secrets, also as Python quotes them.

    The longest come first, since one may contain another.
    """
    learn(os.environ)
    forms = {form for value in _learned for form in (value, repr(value)[1:-1])}
    return sorted(forms, key=len, reverse=True)


def _stated_in(text: str, pairs: re.Pattern[str]) -> list[str]:
    return [v for name, v in pairs.findall(text) if _stands_out(v) and _is_named_so(name, v)]


def _scrubbed(text: str, known: list[str], pairs: re.Pattern[str] = _PAIR) -> str:
    for value in known:
        text = text.replace(value, WITHHELD)
    for form in _FORMS:
        text = form.sub(lambda found: found[0].replace(found[1], WITHHELD), text)
    for value in _stated_in(text, pairs):
        text = text.replace(value, WITHHELD)
    return text


def scrubbed(text: str) -> str:
    return _scrubbed(text, _known())


def scrubbed_dump(text: str) -> str:
    """Scrubs Pax's lines of `name: value`, where the name also gives a short secret away."""

    def field(found: re.Match[str]) -> str:
        value = found[2].strip("'\"")
        is_named = _is_named_so(found[1], value)
        return found[1] + found[2].replace(value, WITHHELD) if is_named else found[0]

    return _FIELD.sub(field, scrubbed(text))


def withheld(values: Mapping[str, object]) -> dict[str, Any]:
    """Returns a copy of these plain values, with WITHHELD in the place of each secret."""
    if not values:
        return {}
    learn(values)
    known = _known()

    def without(value: object, names: tuple[str, ...]) -> object:
        if isinstance(value, dict):
            return {key: without(item, (*names, str(key))) for key, item in value.items()}
        if isinstance(value, list):
            return [without(item, names) for item in value]
        if not isinstance(value, str):
            return value
        return WITHHELD if any(_named(value, names)) else _scrubbed(value, known)

    return {name: without(value, (name,)) for name, value in values.items()}


def is_secret(name: str, value: object) -> bool:
    """Says whether the plain value of an attribute or a variable is a secret, or contains one."""
    return bool(withheld({name: value})[name] != value)


def is_withheld(value: object) -> bool:
    """Says whether a part of the value was withheld, so that it must not be used."""
    return WITHHELD in str(value)


def differ(a: object, b: object) -> bool:
    """Says whether two values are known to differ. What was withheld of one may be anything."""
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return any(differ(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return any(map(differ, a, b))
    for pattern, other in ((a, b), (b, a)):
        if isinstance(pattern, str) and WITHHELD in pattern:
            parts = map(re.escape, pattern.split(WITHHELD))
            if re.fullmatch(".*".join(parts), str(other), re.DOTALL):
                return False
    return bool(a != b)


def _text_of(file: Path) -> str:
    with contextlib.suppress(OSError):
        if file.is_file() and file.stat().st_size <= _LARGEST_FILE:
            return file.read_text(errors="replace")
    return ""


def learn_from(file: Path) -> None:
    """Notes the secrets in a file such as .env."""
    if _FILE_NAME.fullmatch(file.name):
        _learned.update(_stated_in(_text_of(file), _PAIR))


def is_secret_file(file: Path) -> bool:
    if _FILE_NAME.fullmatch(file.name):
        return True
    text = _text_of(file)
    return _scrubbed(text, _known(), _CONSTANT if file.suffix == ".py" else _PAIR) != text
