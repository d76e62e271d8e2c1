"""Checks on the API's arguments, for the mistakes that click finds on the command line."""

import math
import os
from collections.abc import Sequence

from paxml_exps.catalog.overrides import Path
from paxml_exps.errors import InputError


def require_range(name: str, value: float | None, least: float, most: float = math.inf) -> None:
    """Lets None pass. Where `least` is a whole number, the value must be one too."""
    is_whole = isinstance(least, int)
    is_number = isinstance(value, int if is_whole else (int, float))
    if value is not None and not (is_number and least <= value <= most):
        span = f"from {least:,}" + (f" to {most:,}" if most < math.inf else " up")
        raise InputError(f"{name} is a {'whole ' * is_whole}number {span}, not {value!r}.")


def require_choice(name: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{name} is one of {', '.join(choices)}, not {value!r}.")


def several(given: Path | Sequence[Path]) -> tuple[str, ...]:
    """Takes one text or path in place of a list, which would otherwise fall into its letters."""
    if isinstance(given, str | os.PathLike):
        return (os.fspath(given),)
    return tuple(os.fspath(each) for each in given)


def require_on_disk(flag: str, path: str | None) -> None:
    """Refuses a bucket's address, for which a local folder `gs:` would otherwise be made."""
    if path and ("://" in path or path.lower().startswith("gs:")):
        raise InputError(f"{flag} takes a path on a disk, not {path}. Copy the result there.")
