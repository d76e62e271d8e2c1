"""PEFT adapters on the models of hf_cases, whose tensors follow from a seed. It needs only NumPy.

Every family has one, and the options are spread over them. `exchange/peft_side.py` has stored the
config and the shapes that PEFT saves for each, and its logits.
"""

import functools
import json
from pathlib import Path

import numpy as np
from hf_cases import tensors_of
from safetensors.numpy import save_file

REFERENCES = Path(__file__).with_name("exchange") / "adapter_references"
PREFIX = "base_model.model."
_ALL = {"r": 3, "lora_alpha": 4, "target_modules": "all-linear"}
_SOME = {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "v_proj"]}
_EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]

# Each has the name of its model in hf_cases, and the options of its LoraConfig.
CASES = {
    "gpt2": ("gpt2", _ALL | {"bias": "all", "lora_dropout": 0.1}),
    "llama": ("llama", _ALL | {"use_rslora": True, "init_lora_weights": "gaussian"}),
    "mistral": (
        "mistral",
        _ALL | {"rank_pattern": {"o_proj": 5, r"0\.mlp\..*": 1}, "alpha_pattern": {"k_proj": 1}},
    ),
    "qwen2": ("qwen2", _SOME | {"bias": "lora_only", "layers_to_transform": 1}),
    "qwen3": ("qwen3", _SOME | {"modules_to_save": ["input_layernorm", "down_proj", "lm_head"]}),
    "mixtral": ("mixtral", _ALL),
    "qwen3_moe": ("qwen3_moe", _SOME | {"target_parameters": _EXPERTS[1:]}),
    "gpt_oss": ("gpt_oss", _ALL | {"target_parameters": [*_EXPERTS, "router.weight"]}),
    "vaultgemma": ("vaultgemma", _SOME | {"target_modules": ["up_proj", "embed_tokens"]}),
    "gemma2": ("gemma2", _SOME | {"target_modules": ["o_proj", "lm_head"]}),
    "gemma3_text": (
        "gemma3_text",
        _SOME | {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
    ),
    "gemma3": ("gemma3", _SOME | {"target_modules": r".*language_model.*\.(q|down)_proj"}),
    "olmo3": ("olmo3", _ALL | {"exclude_modules": ["layers.0.mlp.up_proj", "k_proj"]}),
    "smollm3": ("smollm3", _SOME | {"target_parameters": ["up_proj.weight"]}),
    "phi3": ("phi3", _ALL),
    "deepseek_v3": ("deepseek_v3", _ALL),
    "mixtral of transformers 4": (
        "mixtral",
        _SOME | {"target_modules": ["k_proj", "gate", "w1", "w2", "w3"]},
    ),
}


@functools.cache
def saved():
    """Returns the `config` and the `shapes` of each case."""
    return json.loads(REFERENCES.with_suffix(".json").read_text())


def saved_logits(case):
    with np.load(REFERENCES.with_suffix(".npz")) as logits:
        return logits[case]


def adapter_tensors(config, shapes):
    tensors = tensors_of(shapes)
    if config.get("ensure_weight_tying"):
        tensors[f"{PREFIX}lm_head.weight"] = tensors[f"{PREFIX}model.embed_tokens.weight"]
    # PEFT saves the model's own embeddings beside their adapters. These leave the model as it is.
    own = {n: n.removeprefix(PREFIX).replace(".base_layer", "") for n in shapes}
    for name in (name for name in shapes if name.endswith("base_layer.weight")):
        table = "model.embed_tokens.weight" if "lm_head" in name else own[name]
        tensors[name] = tensors_of({table: shapes[name]})[table]
    return tensors


def write_adapter(folder, config, tensors):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def write_saved(folder, case, **changes):
    config, shapes = saved()[case]["config"], saved()[case]["shapes"]
    return write_adapter(folder, config | changes, adapter_tensors(config, shapes))
