"""A config.json as an experiment that starts from random weights. None of this needs JAX."""

import dataclasses

from paxml_exps import json_input, storage
from paxml_exps.catalog import index
from paxml_exps.catalog.spec import Spec
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import hf_config

_FOR_LLAMA = "Llama31_8B"
_FOR_GPT2 = "C4SpmdGpt3L16AdamOrgHP"
_LONGEST_SEQUENCE = 8192
_TO_TRAIN = {
    "FPROP_DTYPE": "bfloat16",
    "ATTENTION": "flash",
    "USE_REPEATED_LAYER": True,
    "CHECKPOINT_POLICY": "SAVE_NOTHING",
    "OFFLOAD_ACTIVATIONS": None,
    "LOSS_CHUNK_TOKENS": 2048,
    "ICI_MESH_SHAPE": {"data": 1},
    "PERCORE_BATCH_SIZE": 1,
    "TARGET_LOG_PPLX": None,
    "DEFAULT_TOKENIZER": None,  # the recipe's is another model's
}


def config_at(name: str) -> object:
    """Returns what a JSON file, or a folder's config.json, holds, and None for any other name."""
    file = storage.at(name)
    if not name.lower().endswith(".json") or file.is_folder():
        file /= hf_config.CONFIG
        if not (name and file.stat()):
            return None
    elif not file.stat():
        raise InputError(f"There is no file {name}. Name a model's {hf_config.CONFIG}.")
    try:
        return json_input.loads(file.read()) or {}
    except storage.StorageError:
        raise
    except ValueError as problem:
        raise InputError(f"Cannot read {file} as JSON ({problem}). Get it again.") from None


def experiment_for(config: object, name: str) -> tuple[Spec, dict[str, object]]:
    """Returns the built-in experiment that lends its recipe, and the overrides for this model."""
    decoder = hf_config.read(config, name)
    assert isinstance(config, dict)
    recipe = _FOR_LLAMA if decoder.is_llama else _FOR_GPT2
    base = next(spec for spec in index.built_in() if spec.name == recipe)
    wanted = {**decoder.attributes, **_TO_TRAIN}
    wanted["MAX_SEQ_LEN"] = min(decoder.positions, _LONGEST_SEQUENCE)
    summary = f"The {config['model_type']} of {name}, from random weights, on {recipe}'s recipe."
    changes = {key: value for key, value in wanted.items() if base.attributes[key] != value}
    return dataclasses.replace(base, summary=summary), changes
