"""The files that we add to Pax's job folder: run.json and metrics.jsonl."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from etils import epath

from paxml_exps import json_input, secrecy, storage
from paxml_exps.errors import InputError
from paxml_exps.formats import kept_tokenizer
from paxml_exps.formats.metrics_file import METRICS_FILE, Row, damaged, rows_in
from paxml_exps.formats.record import RunRecord
from paxml_exps.storage.lock import LEASE_FILE
from paxml_exps.storage.mirror import Mirror

FORMAT_VERSION = 3
RUN_FILE = "run.json"
LOG_FILE = "train.log"
DIGESTS_FILE = "data-digests.json"
SAVED_STEP = "saved_step"  # in run.json
# These keys may quote values that the user gave.
_OF_THE_USER = ("attributes", "code", "history", "starts", "notices")
_FIRST_FILES = (RUN_FILE, LOG_FILE, "experiment_cls_vars.txt", "model_params.txt")


def read_metrics(folder: storage.Address) -> list[Row]:
    """Returns the rows of metrics.jsonl, without a last line that a crash cut short."""
    return list(rows_in(folder))


def read_record(folder: storage.Address) -> dict[str, Any]:
    """Returns all keys of run.json, to show or rewrite them. To use them, call `read_typed`.

    A new folder has none, and neither has one of stock Pax.
    """
    path = storage.at(folder) / RUN_FILE
    if (text := path.read_if_present()) is None:
        return {}
    try:
        record = json_input.loads(text)
        if (version := record["format_version"]) <= FORMAT_VERSION:
            RunRecord.of(record)
    except msgspec.ValidationError as problem:
        raise damaged(path, problem) from None
    except (ValueError, KeyError, TypeError):
        raise damaged(path, "it is not the record of a run") from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this paxml_exps reads up to {FORMAT_VERSION}. "
            "Upgrade it."
        )
    # Earlier releases recorded secrets.
    return record | secrecy.withheld({key: record[key] for key in _OF_THE_USER if key in record})


def read_typed(folder: storage.Address) -> RunRecord | None:
    """Returns run.json, or None if the folder has none. A damaged one is an InputError."""
    return RunRecord.of(record) if (record := read_record(folder)) else None


def has_run_files(folder: storage.Address) -> bool:
    names = storage.at(folder).children()
    return any(name in _FIRST_FILES or name.startswith("train.host") for name in names)


def holds_run(folder: storage.Address) -> bool:
    """Returns False for an empty folder, and refuses one that holds anything but a run."""
    names = {name for name in storage.at(folder).children() if name[0] != "."} - {LEASE_FILE}
    if kept := kept_tokenizer.noted(folder) if names & {*kept_tokenizer.FOLDERS} else None:
        names.remove(kept.file.parent.name)  # a start writes these two before it has a record
    if not names - {DIGESTS_FILE}:
        return False
    if not has_run_files(folder):
        raise InputError(
            f"{folder} holds files but no run, so --fresh leaves it. Use a new folder."
        )
    return True


def places_aside(folder: storage.Location) -> Iterator[storage.Location]:
    return (folder.parent / f"{folder.name}.old-{number}" for number in itertools.count(1))


def move_aside(folder: storage.Address) -> epath.Path | None:
    """Moves an earlier run to the first free NAME.old-N, and returns that."""
    folder = storage.at(folder)
    if not holds_run(folder):
        return None
    if folder == folder.parent:
        raise InputError(f"--fresh has no place beside {folder}. Use a folder inside it.")
    aside = next(place for place in places_aside(folder) if not place.exists())
    folder.move_to(aside, leaving=[LEASE_FILE])
    return epath.Path(str(aside))


def mirror_of(folder: storage.Address, require_held: Callable[[], None] = lambda: None) -> Mirror:
    """Returns the mirror in which Pax and we write a job folder's small files."""
    return Mirror(
        folder, continued=["*tfevents*"], growing=[METRICS_FILE], before_sending=require_held
    )
