"""A job folder that `hf import` made. It holds weights to start from, and stands for a NAME."""

from typing import TYPE_CHECKING

from paxml_exps import json_input, storage

if TYPE_CHECKING:
    from paxml_exps.formats.record import RunRecord

KEY = "imported"  # in run.json
LONGEST_SEQUENCE = 2048  # the MAX_SEQ_LEN of an import whose model takes more


def read(folder: str) -> "RunRecord | None":
    """Returns an import's run.json, and None for anything else. A bucket may raise StorageError."""
    file = storage.at(folder) / "run.json"
    try:
        if not {KEY, "experiment", "attributes"} <= set(
            json_input.loads(file.read_if_present() or b"")
        ):
            return None
    except (storage.StorageError, ValueError, TypeError) as problem:
        if file.is_remote and isinstance(problem, storage.StorageError):
            raise
        return None
    from paxml_exps.formats import job_folder  # slow to import, for a mere look

    return job_folder.read_typed(folder)


def attributes(record: "RunRecord", folder: str) -> dict[str, object]:
    """Returns a record's attributes. An import's paths follow its folder, wherever that is now."""
    if not record.imported:
        return record.attributes
    folder = storage.absolute(folder).rstrip("/")
    tokenizer = f"{folder}/{record.imported.tokenizer}"
    return {**record.attributes, "TOKENIZER": tokenizer, "INITIAL_WEIGHTS": folder}


def how_to_train(folder: object) -> str:
    return f"paxml-exps run {folder} --data STORE --job-dir NEW"
