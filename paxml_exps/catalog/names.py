"""Finding an experiment by name, and suggesting names."""

import difflib
import fnmatch
from collections.abc import Iterable, Sequence

from paxml_exps.errors import InputError


def nearest(name: str, known: Iterable[str], count: int = 1, cutoff: float = 0.6) -> list[str]:
    by_folded = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(name.casefold(), by_folded, count, cutoff)
    return [by_folded[match] for match in close]


def did_you_mean(name: str, known: Iterable[str], count: int = 1) -> str:
    """A sentence with a leading space, or nothing."""
    close = nearest(name, known, count)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def matches(path: str, pattern: str) -> bool:
    """A glob over the short or full name, or a part of either; case does not matter."""
    path, pattern = path.casefold(), pattern.casefold()
    name = path.rpartition(".")[2]
    if any(character in pattern for character in "*?["):
        return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(path, pattern)
    return pattern in (path if "." in pattern else name) or pattern in path.split(".")[1:]


def resolve(name: str, *, users: Sequence[str], built_in: Sequence[str]) -> str:
    """The full path that `name` means. The user's experiments come first, and Pax's own last."""
    upstream = [path for path in users if path.startswith("paxml.")]
    for paths in ([path for path in users if path not in upstream], built_in, upstream):
        found = [path for path in paths if f".{path}".endswith(f".{name}")]
        if len(found) > 1:
            raise InputError(f"{name} could be {' or '.join(found)}. Use the full name.")
        if found:
            return found[0]
    known = [path.rpartition(".")[2] for path in (*users, *built_in)]
    raise InputError(
        f"No experiment is named {name}.{did_you_mean(name.rpartition('.')[2], known, 3)}\n"
        "`paxml-exps list` shows them all. For your own, add --module and register the class "
        "with @experiment_registry.register."
    )
