"""A job folder that `hf import` made. It holds weights to start from, and stands for a NAME."""

import json
import os
from pathlib import Path
from typing import Any

from paxml_exps.catalog import inputs

KEY = "imported"  # in run.json


def read(folder: str) -> dict[str, Any] | None:
    """Its run.json, or None for anything but such a folder on this machine."""
    try:
        record = json.loads(Path(os.path.expanduser(folder), "run.json").read_bytes())
        return record if {KEY, "experiment", "attributes"} <= set(record) else None
    except (OSError, ValueError, TypeError):
        return None


def attributes(record: dict[str, Any], folder: str) -> dict[str, Any]:
    """Those of an experiment that starts from the folder, wherever that has been moved."""
    folder = inputs.absolute(folder)
    tokenizer = f"{folder}/{record[KEY]['tokenizer']}"
    return {**record["attributes"], "TOKENIZER": tokenizer, "INITIAL_WEIGHTS": folder}


def how_to_train(folder: object) -> str:
    return f"paxml-exps run {folder} --data STORE --job-dir NEW"
