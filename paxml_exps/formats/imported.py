"""A job folder of `hf import` or `average`. It has weights to start from, and is a NAME."""

from typing import TYPE_CHECKING

from paxml_exps import json_input, storage

if TYPE_CHECKING:
    from paxml_exps.formats.record import RunRecord

KEY, AVERAGED = "imported", "averaged"  # in run.json
_OF_THE_DATA = ("DATA", "DATA_WEIGHTS", "TARGET_CORPUS")
LONGEST_SEQUENCE = 2048  # the MAX_SEQ_LEN of an import whose model takes more


def read(folder: str) -> "RunRecord | None":
    """Returns such a folder's run.json, or else None. A bucket may raise StorageError."""
    file = storage.at(folder) / "run.json"
    try:
        keys = set(json_input.loads(file.read_if_present() or b""))
        if not ({"experiment", "attributes"} <= keys and {KEY, AVERAGED} & keys):
            return None
    except (storage.StorageError, ValueError, TypeError) as problem:
        if file.is_remote and isinstance(problem, storage.StorageError):
            raise
        return None
    from paxml_exps.formats import job_folder  # slow to import, for a mere look

    return job_folder.read_typed(folder)


def attributes(record: "RunRecord", folder: str) -> dict[str, object]:
    """Returns the attributes that the folder stands for. Its paths follow it, wherever it is now.

    An average records its run's data in order to be scored on it. A new run names its own.
    """
    if not (about := record.imported or record.averaged):
        return record.attributes
    folder = storage.absolute(folder).rstrip("/")
    own = {n: v for n, v in record.attributes.items() if not (v and n in _OF_THE_DATA)}
    tokenizer = {"TOKENIZER": f"{folder}/{about.tokenizer}"} if about.tokenizer else {}
    return {**own, **tokenizer, "INITIAL_WEIGHTS": folder}


def kind_of(record: "RunRecord") -> str:
    return "averaged weights" if record.averaged else "imported weights"


def how_to_train(folder: object) -> str:
    return f"paxml-exps run {folder} --data STORE --job-dir NEW"
