"""A job folder that `hf import` made. It holds weights to start from, and stands for a NAME."""

from typing import Any

from paxml_exps import json_input, storage

KEY = "imported"  # in run.json


def read(folder: str) -> dict[str, Any] | None:
    """Its run.json, or None for anything but such a folder. A bucket may raise StorageError."""
    file = storage.at(folder) / "run.json"
    try:
        record = json_input.loads(file.read_if_present() or b"")
        return record if {KEY, "experiment", "attributes"} <= set(record) else None
    except (storage.StorageError, ValueError, TypeError) as problem:
        if file.is_remote and isinstance(problem, storage.StorageError):
            raise
        return None


def attributes(record: dict[str, Any], folder: str) -> dict[str, Any]:
    """Those of an experiment that starts from the folder, wherever that has been moved."""
    folder = storage.absolute(folder).rstrip("/")
    tokenizer = f"{folder}/{record[KEY]['tokenizer']}"
    return {**record["attributes"], "TOKENIZER": tokenizer, "INITIAL_WEIGHTS": folder}


def how_to_train(folder: object) -> str:
    return f"paxml-exps run {folder} --data STORE --job-dir NEW"
