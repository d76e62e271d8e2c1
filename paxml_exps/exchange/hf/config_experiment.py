"""A config.json as an experiment that starts from random weights. None of this needs JAX."""

import json
from typing import Any

from paxml_exps import storage
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import hf_config

_FOR_LLAMA = "paxml_exps.params.today.Llama31_8B"
_FOR_GPT2 = "paxml_exps.params.c4.C4SpmdGpt3L16AdamOrgHP"
_LONGEST_SEQUENCE = 8192
_TO_TRAIN = {
    "FPROP_DTYPE": "bfloat16",
    "ATTENTION": "flash",
    "USE_REPEATED_LAYER": True,
    "CHECKPOINT_POLICY": "SAVE_NOTHING",
    "LOSS_CHUNK_TOKENS": 2048,
    "ICI_MESH_SHAPE": {"data": 1},
    "PERCORE_BATCH_SIZE": 1,
    "TARGET_LOG_PPLX": None,
}


def config_at(name: str) -> Any:
    """What a JSON file, or the config.json in a folder, holds. None for any other name."""
    file = storage.at(name)
    if not name.endswith(".json") or file.is_folder():
        file /= hf_config.CONFIG
        if not (name and file.stat()):
            return None
    elif not file.stat():
        raise InputError(f"There is no file {name}. Name a model's {hf_config.CONFIG}.")
    try:
        return json.loads(file.read()) or {}
    except storage.StorageError:
        raise
    except ValueError as problem:
        raise InputError(f"Cannot read {file} as JSON ({problem}). Get it again.") from None


def experiment_for(config: Any, name: str) -> tuple[str, str, dict[str, Any]]:
    """The built-in experiment that lends its recipe, a summary, and the attributes to set."""
    decoder = hf_config.read(config, name)
    base = _FOR_LLAMA if decoder.is_llama else _FOR_GPT2
    summary = (
        f"A {config['model_type']} from random weights, on the recipe of {base.rpartition('.')[2]}."
    )
    length = min(decoder.positions, _LONGEST_SEQUENCE)
    return base, summary, {**decoder.attributes(), **_TO_TRAIN, "MAX_SEQ_LEN": length}
