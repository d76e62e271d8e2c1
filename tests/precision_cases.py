"""A small model of each family, with weights as large and as small as trained ones are."""

import re

import numpy as np
from hf_cases import CASES, saved, stated_for, tensors_of

# What a norm loses, the weights after it make up for, so that every layer still matters.
_GAINS = {
    r"input_layernorm|ln_1": 1 / 256,
    r"[qkv]_proj\.weight|c_attn\.weight": 256,
    r"q_norm": 1 / 128,
    r"k_norm": 256,
    r"pre_feedforward_layernorm|ln_2": 32,
    r"c_fc\.weight": 1 / 32,
    r"post_attention_layernorm": 32,
    r"(gate|up)_proj|\.(gate|w1|w3)\.": 1 / 32,
}
_LAST_NORM = r"model\.norm|ln_f\.weight"


def config_of(family):
    """Gemma gets the caps of Gemma 2, under which a model can be sure of a token."""
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    return CASES[family] | (caps if "gemma" in family else {})


def trained_like(family, shapes=None):
    """Each weight is a bfloat16 number, as those of published models are."""
    is_gemma, tensors = "gemma" in family, tensors_of(shapes or saved()["shapes"][family])
    gains = [*stated_for(family, "GAINS", {}).items(), *_GAINS.items()]
    for name, tensor in tensors.items():
        gain = next((gain for part, gain in gains if re.search(part, name)), 1)
        if re.search(_LAST_NORM, name):  # with one sign, a tied model would only repeat its input
            gain = np.resize([6, -6], tensor.shape)
        scaled = np.float32(tensor * gain - (is_gemma and "norm" in name))  # Gemma adds 1
        tensors[name] = (scaled.view(np.uint32) & 0xFFFF0000).view(np.float32)
    return tensors
