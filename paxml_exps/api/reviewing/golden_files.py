"""Keeping a text file for each experiment, so that changes to them show in review."""

import contextlib
import dataclasses
import difflib
import itertools
import os
import pathlib
from collections.abc import Iterator, Sequence

from paxml_exps.api.arguments import require_on_disk
from paxml_exps.api.results import Result, with_notes
from paxml_exps.catalog import inputs, names
from paxml_exps.catalog.overrides import Path
from paxml_exps.errors import InputError
from paxml_exps.lookup.entries import Catalog
from paxml_exps.lookup.golden import KIND, orphans, text_of

FOLDER = "golden"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Golden(Result):
    folder: str
    files: list[str]
    changed: dict[str, list[str]]  # by file, the lines that went (-) and those that came (+)


@contextlib.contextmanager
def _same_on_every_machine() -> Iterator[None]:
    variables = (*inputs.VARIABLES.values(), "XLA_FLAGS", "JAX_NUM_CPU_DEVICES")
    hidden = {name: os.environ.pop(name) for name in variables if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _changed_lines(old: str, new: str) -> list[str]:
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), n=0)
    return [line for line in itertools.islice(lines, 2, None) if not line.startswith("@@")]


@with_notes
def golden(
    pattern: str = "*", *, dir: Path = FOLDER, check: bool = False, modules: Sequence[str] = ()
) -> Golden:
    """Writes the files of the experiments in `modules`, or else of the built-in ones.

    With `check` it writes nothing, and only tells which files are out of date.
    """
    require_on_disk("--dir", os.fspath(dir))
    folder = pathlib.Path(dir).expanduser()
    with _same_on_every_machine():
        catalog = Catalog(modules)
        wanted = {
            folder / f"{entry.base.path}.txt": text_of(entry)
            for entry in (catalog.given or catalog.built_in).values()
            if names.matches(entry.base.path, pattern)
        }
    if not wanted:
        raise InputError(f"No experiment matches {pattern}. `paxml-exps list` shows them all.")
    try:
        files = [*wanted, *(orphans(folder, wanted) if pattern == "*" else ())]
        present = {path: path.read_text("utf-8") if path.exists() else "" for path in files}
        stale = [path for path in files if present[path] != wanted.get(path)]
        for path in () if check else stale:
            if path in wanted:
                KIND.write(path, wanted[path].encode())
            else:
                path.unlink()
    except (OSError, UnicodeError) as problem:
        raise InputError(f"Cannot keep golden files in {folder}: {problem}") from None
    changed = {str(path): _changed_lines(present[path], wanted.get(path, "")) for path in stale}
    return Golden(folder=str(folder), files=list(map(str, wanted)), changed=changed)
