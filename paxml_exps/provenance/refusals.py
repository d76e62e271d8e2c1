"""What a user is told of differences: each of them, and the ways to go on."""

import logging
import os
import shlex
from collections.abc import Iterable, Sequence

from paxml_exps import secrecy
from paxml_exps.catalog import inputs
from paxml_exps.catalog.overrides import as_flags
from paxml_exps.catalog.spec import ACCEPT, Spec
from paxml_exps.errors import InputError
from paxml_exps.formats.record import Makeup
from paxml_exps.provenance.comparison import Difference, Kind

_log = logging.getLogger(__name__)

_MOST_LINES = 12
_TO_PUT_BACK = {
    Kind.CLASS: "experiment",
    Kind.CODE: "code",
    Kind.DATA: "data",
    Kind.TOKENIZER: "tokenizer",
    Kind.BATCH: "devices and hosts",
    Kind.FIRST_WEIGHTS: "first weights",
}
TO_ACCEPT = f"If you mean the change, add --accept-changes, or set {ACCEPT} = True."


def listed(lines: Iterable[object]) -> str:
    shown = [f"  {line}" for line in lines]
    if (more := len(shown) - _MOST_LINES) > 1:
        shown[_MOST_LINES:] = [f"  and {more} more"]
    return "\n".join(shown)


def is_accepted(spec: Spec, head: str, found: Sequence[object]) -> bool:
    """Says whether the user accepts these differences. If so, they are named in a warning."""
    if accepted := bool(spec.attributes.get(ACCEPT)):
        _log.warning("%s, as was accepted:\n%s", head, listed(found))
    return accepted


def _from_here(value: object, folder: str) -> object:
    """Makes a value of DATA or TOKENIZER that was given in `folder` hold from here."""
    if isinstance(value, dict):
        return {name: _from_here(path, folder) for name, path in value.items()}
    if isinstance(value, list):
        return [_from_here(path, folder) for path in value]
    if not isinstance(value, str):
        return value
    is_path = value and value not in inputs.PIECES and "://" not in value
    return os.path.join(folder, value) if is_path and folder != os.getcwd() else value


def _undoing(found: Difference, before: Makeup, spec: Spec) -> dict[str, object]:
    """Returns the earlier values of the changed attributes behind a difference."""
    now, values = spec.attributes, dict[str, object]()
    for name in found.attributes:
        was = before.attributes.get(name, found.there if found.subject == name else now.get(name))
        was = _from_here(was, before.working_directory) if name in inputs.VARIABLES else was
        if name in now and secrecy.differ(was, now[name]) and not secrecy.is_withheld(was):
            values[name] = was
    return values


def _flags(spec: Spec, before: Makeup, undoing: dict[str, object]) -> str:
    """Returns today's overrides, with the earlier values.

    One that the run never had is left out.
    """
    values = {name: spec.attributes[name] for name in spec.overrides if name != ACCEPT}
    for name, was in undoing.items():
        is_default = before.stated is not None and name not in (*before.stated, *inputs.VARIABLES)
        if is_default and name in values and before.experiment == spec.path:
            del values[name]
        else:
            values[name] = was
    stores = map(inputs.tokenizer_in_store, inputs.corpora_in(values.get("DATA")).values())
    if values.get("TOKENIZER") in (None, *stores):
        values.pop("TOKENIZER", None)
    return as_flags(values)


def way_back(found: Sequence[Difference], before: Makeup, spec: Spec, job_dir: object) -> str:
    """Says how to go on unchanged: what no flag can put back, and the flags.

    With a `job_dir`, those are part of a whole command.
    """
    undone = [_undoing(each, before, spec) for each in found]
    undoing = {name: was for values in undone for name, was in values.items()}
    lost = (each.kind for each, values in zip(found, undone, strict=True) if not values)
    by_hand = " and ".join(dict.fromkeys(_TO_PUT_BACK.get(kind, "settings") for kind in lost))
    steps = [f"use the {by_hand} that it had"] if by_hand else []
    if undoing and job_dir is None:
        flags = as_flags(undoing)
        steps.append(f"add to the command:\n  {flags}")
    elif undoing:
        words = shlex.join(["paxml-exps", "run", spec.path, "--job-dir", str(job_dir)])
        steps.append(f"run:\n  {words} {_flags(spec, before, undoing)}".rstrip())
    return f"To go on unchanged, {', and '.join(steps)}" + "." * (not undoing)


def refusal(head: str, lines: Iterable[object], *advice: str) -> InputError:
    return InputError("\n".join([f"{head}:", listed(lines), *advice]))
