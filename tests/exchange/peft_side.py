"""Runs in the environment that has PEFT. As a script, it remakes the references of adapter_cases.

PYTHONPATH=tests .venv/transformers/bin/python tests/exchange/peft_side.py
"""

import json
import tempfile
import warnings
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from safetensors.numpy import load_file, save_file

_PLAIN = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}


def _model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **_PLAIN)


@torch.no_grad()
def logits(model, adapter, ids):
    """Also returns what PEFT missed in the folder. Without a model, the folder names one."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if model:
            loaded = peft.PeftModel.from_pretrained(_model(model), adapter)
        else:
            loaded = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, **_PLAIN)
    messages = [str(each.message) for each in said]
    missed = [m for m in messages if any(w in m for w in ("missing", "Unexpected", "not match"))]
    return loaded(torch.tensor(ids)).logits.numpy(), missed


def defaults():
    return peft.LoraConfig().to_dict()


def _as_saved(model, options, folder):
    config = peft.LoraConfig(task_type="CAUSAL_LM", **options)
    peft.get_peft_model(_model(model), config).save_pretrained(folder)
    saved = json.loads((folder / "adapter_config.json").read_text())
    lists = {key: sorted(value) for key, value in saved.items() if isinstance(value, list)}
    tensors = load_file(folder / "adapter_model.safetensors")
    return saved | lists | {"base_model_name_or_path": None}, {
        n: t.shape for n, t in tensors.items()
    }


def _as_saved_by_4(matrices, options, prefix):
    """Transformers 4 has the modules that the model's own files name. PEFT converts them."""
    shapes, rank = {}, options["r"]
    for name, shape in matrices.items():
        if (module := name.removesuffix(".weight")).split(".")[-1] in options["target_modules"]:
            shapes[f"{prefix}{module}.lora_A.weight"] = rank, shape[1]
            shapes[f"{prefix}{module}.lora_B.weight"] = shape[0], rank
    return {"peft_type": "LORA", "task_type": "CAUSAL_LM", **options}, shapes


def remake():
    import adapter_cases
    import hf_cases

    lines, every = [], {}
    for case, (name, options) in adapter_cases.CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            model, matrices = Path(scratch), hf_cases.saved()["shapes"][name]
            save_file(hf_cases.tensors_of(matrices), model / "model.safetensors", {"format": "pt"})
            (model / "config.json").write_text(json.dumps(hf_cases.CASES[name]))
            if case.endswith("transformers 4"):
                config, shapes = _as_saved_by_4(matrices, options, adapter_cases.PREFIX)
            else:
                config, shapes = _as_saved(model, options, model / "first")
            tensors = adapter_cases.adapter_tensors(config, shapes)
            folder = adapter_cases.write_adapter(model / "adapter", config, tensors)
            found, missed = logits(model, folder, hf_cases.IDS)
        assert not missed, (case, missed)
        every[case] = found[hf_cases.KEPT]
        about = json.dumps({"config": config, "shapes": shapes}, separators=(",", ":"))
        lines.append(f'"{case}":{about}')
    adapter_cases.REFERENCES.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez(adapter_cases.REFERENCES.with_suffix(".npz"), **every)


if __name__ == "__main__":
    remake()
