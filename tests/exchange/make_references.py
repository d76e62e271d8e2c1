"""Remakes references.json and references.npz, in the environment that has transformers.

PYTHONPATH=tests .venv/transformers/bin/python tests/exchange/make_references.py
"""

import copy
import json
import tempfile
from pathlib import Path

import numpy as np
import transformers
import transformers_side
from hf_cases import CASES, IDS, KEPT, LOGITS, SAVED, tensors_of
from safetensors.numpy import load_file, save_file


def reference(config, folder):
    """The config and the shapes as transformers saves them, and the logits."""
    built = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    transformers.AutoModelForCausalLM.from_config(built).save_pretrained(folder)
    as_saved = json.loads((folder / "config.json").read_text())
    shapes = {name: t.shape for name, t in load_file(folder / "model.safetensors").items()}
    save_file(tensors_of(shapes), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    assert transformers_side.logits(folder, IDS, folder / "logits.npy", "eager") == []
    return as_saved, shapes, np.load(folder / "logits.npy")[KEPT]


def _one_a_line(rows):
    lines = (f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in rows.items())
    return "{\n" + ",\n".join(lines) + "\n}"


if __name__ == "__main__":
    configs, shapes, logits = {}, {}, {}
    for name, config in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            configs[name], shapes[name], logits[name] = reference(config, Path(scratch))
    kinds = sorted({config["model_type"] for config in CASES.values()})
    defaults = {k: json.loads(transformers.AutoConfig.for_model(k).to_json_string()) for k in kinds}
    parts = {"configs": configs, "shapes": shapes, "defaults": defaults}
    SAVED.write_text("{" + ",\n".join(f'"{k}":{_one_a_line(v)}' for k, v in parts.items()) + "}\n")
    np.savez(LOGITS, **logits)
