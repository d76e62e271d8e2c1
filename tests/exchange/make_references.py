"""Remakes the references of the named modules of tests/hf_cases, and leaves the others alone.

PYTHONPATH=tests .venv/transformers/bin/python tests/exchange/make_references.py llama qwen3
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

import hf_cases
import numpy as np
import torch
import transformers
import transformers_side
from precision_cases import config_of, trained_like
from safetensors.numpy import load_file, save_file

ROWS, LENGTH = 16, 32


def write(folder, config, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def reference(config, folder):
    """Returns the config and the shapes as transformers saves them, and the logits."""
    built = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    transformers.AutoModelForCausalLM.from_config(built).save_pretrained(folder)
    as_saved = json.loads((folder / "config.json").read_text())
    shapes = {name: t.shape for name, t in load_file(folder / "model.safetensors").items()}
    write(folder, config, hf_cases.tensors_of(shapes))
    assert transformers_side.logits(folder, hf_cases.IDS, folder / "logits.npy", "eager") == []
    return as_saved, shapes, np.load(folder / "logits.npy")[hf_cases.KEPT]


@torch.no_grad()
def losses(case, shapes, folder):
    """The rows are the model's own text, on which any change to it raises the loss."""
    write(folder, config_of(case), trained_like(case, shapes))
    torch.manual_seed(0)
    model, ids = transformers_side.loaded_in(folder, "float32"), torch.randint(256, (ROWS, 1))
    while ids.shape[1] < LENGTH:
        odds = model(ids).logits[:, -1, :256].softmax(-1)
        ids = torch.cat([ids, odds.multinomial(1)], 1)
    rows = ids.tolist()
    return transformers_side.losses(folder, rows) | {"rows": [bytes(row).hex() for row in rows]}


def remake(name):
    module, logits = hf_cases.MODULES[name], {}
    configs, shapes, defaults, in_bfloat16 = {}, {}, {}, {}
    for case, config in module.CASES.items():
        kind = config["model_type"]
        defaults[kind] = json.loads(transformers.AutoConfig.for_model(kind).to_json_string())
        with tempfile.TemporaryDirectory() as scratch:
            configs[case], shapes[case], logits[case] = reference(config, Path(scratch))
            if case in getattr(module, "IN_BFLOAT16", ()):
                in_bfloat16[case] = losses(case, shapes[case], Path(scratch))
    parts = {"configs": configs, "shapes": shapes, "defaults": defaults, "losses": in_bfloat16}
    hf_cases.store(name, parts, logits)


if __name__ == "__main__":
    if not sys.argv[1:] or set(sys.argv[1:]) - hf_cases.MODULES.keys():
        sys.exit(f"Name some of {', '.join(hf_cases.MODULES)}.")
    for each in sys.argv[1:]:
        remake(each)
