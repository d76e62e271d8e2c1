"""What is installed, read from package metadata alone."""

import csv
import enum
import gc
from importlib import metadata
from pathlib import Path

from paxml_exps.errors import InputError
from paxml_exps.stack import edits, support
from paxml_exps.stack.upstream import WHEELS, Upstream

_YOUNG_OBJECTS = 50_000  # between collections; Python's default is 700 or 2,000
_REPORTED = (
    "paxml",
    "praxis",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "psgd-jax",
    "orbax-checkpoint",
    "fiddle",
    "tensorflow",
    "tensorflow-datasets",
    "seqio",
    "seqio-nightly",
    "t5",
    "lingvo",
    "numpy",
    "libtpu",
)


class State(enum.Enum):
    READY = "ready"
    MISSING = "not installed"
    STALE = "out of date or incomplete"
    FOREIGN = "not installed by paxml-exps"


def find(name: str) -> metadata.Distribution | None:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None


def _is_whole(dist: metadata.Distribution) -> bool:
    # Not `dist.files`, which leaves out missing files from Python 3.12 on.
    names = [row[0] for row in csv.reader((dist.read_text("RECORD") or "").splitlines()) if row]
    root = Path(str(dist.locate_file("")))
    return bool(names) and all((root / n).exists() for n in names if not n.endswith(".pyc"))


def state_of(upstream: Upstream) -> State:
    dist = find(upstream.name)
    if dist is None:
        return State.MISSING
    if not dist.read_text("METADATA"):
        return State.STALE
    if "+exps" not in dist.version:
        replaceable = upstream.is_dependency and dist.version == upstream.version
        return State.STALE if replaceable else State.FOREIGN
    current = dist.read_text(edits.STAMP_FILE) == edits.stamp()
    return State.READY if current and _is_whole(dist) else State.STALE


def versions() -> dict[str, str]:
    """Returns the installed version of each library that can change a run's numbers."""
    return {name: dist.version for name in _REPORTED if (dist := find(name))}


def _collect_garbage_seldom() -> None:
    """Importing and tracing make millions of lasting objects, and each full pass visits all."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _YOUNG_OBJECTS), *older)


def require_pax() -> None:
    """Call it before importing Pax. Says in one line how to get Pax, if it cannot be used."""
    support.require_supported_system()
    _collect_garbage_seldom()
    if support.uses_stock_pax():
        if find("paxml") is None:
            raise InputError(
                "Pax is not installed. Run: pip install paxml==1.4.0 jaxlib==0.4.26 'setuptools<81'"
            )
        return
    states = {upstream.name: state_of(upstream) for upstream in WHEELS}
    flag = " --force" if State.FOREIGN in states.values() else ""
    for name, state in states.items():
        if state is not State.READY:
            raise InputError(
                f"Pax is not ready: {name} is {state.value}. Run: paxml-exps setup{flag}"
            )
