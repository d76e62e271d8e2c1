"""Small models of each family, whose weights follow from a seed. It needs only NumPy."""

import functools
import json
import zlib
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).with_name("exchange")
SAVED, LOGITS = FOLDER / "references.json", FOLDER / "references.npz"
IDS = np.random.RandomState(1).randint(0, 256, (2, 24))  # longer than every window
KEPT = np.s_[..., ::16]  # of the logits

_SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 24,
    "intermediate_size": 20,
    "vocab_size": 260,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
}
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_SLIDES = {"use_sliding_window": True, "sliding_window": 5}
_GEMMA = {"sliding_window": 5, "query_pre_attn_scalar": 12}
_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
_GEMMA3 = {
    **_GEMMA,
    "num_hidden_layers": 4,
    "sliding_window_pattern": 3,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "rope_local_base_freq": 50.0,
}
_VISION = {
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
}


def _of(kind, **keys):
    return {"model_type": kind, **_SMALL, **keys}


# With the keys of transformers 4. What they leave out is left to each side's defaults.
CASES = {
    "gpt2": {"model_type": "gpt2", "n_layer": 2, "n_embd": 12, "n_head": 2, "vocab_size": 260},
    "llama": _of("llama", attention_bias=True, tie_word_embeddings=True),
    "llama linear": _of("llama", rope_scaling={"type": "linear", "factor": 3.0}),
    "llama llama3": _of(
        "llama", rope_theta=100.0, rope_scaling={"rope_type": "llama3", "factor": 8.0, **_LLAMA3}
    ),
    "llama yarn": _of("llama", rope_theta=20.0, rope_scaling=_YARN),
    "mistral": _of("mistral", sliding_window=5),
    "qwen2": _of("qwen2", **_SLIDES, max_window_layers=1),
    "qwen3": _of(
        "qwen3",
        rope_scaling={**_YARN, "mscale": 2, "mscale_all_dim": 1, "beta_fast": 2, "truncate": False},
    ),
    "vaultgemma": _of("vaultgemma", **_GEMMA, **_CAPS),
    "gemma2": _of("gemma2", **_GEMMA, **_CAPS, num_hidden_layers=4),
    "gemma3_text": _of("gemma3_text", **_GEMMA3, **_CAPS),
    "gemma3": {
        "model_type": "gemma3",
        "text_config": _of("gemma3_text", **_GEMMA3, **_CAPS),
        "vision_config": _VISION,
        "mm_tokens_per_image": 1,
    },
    "mixtral": _of("mixtral", num_local_experts=4, sliding_window=7),
    "qwen3_moe": _of(
        "qwen3_moe", **_SLIDES, num_experts=6, num_experts_per_tok=3, moe_intermediate_size=12
    ),
}


def tensors_of(shapes):
    """Far from any default, also in norms and biases. RandomState's numbers never change."""
    return {
        name: np.float32(
            np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.3, shape)
            + ("norm" in name or "ln_" in name) / 2
        )
        for name, shape in shapes.items()
    }


@functools.cache
def saved():
    """Transformers 5's `configs` and `shapes` of each case, and its `defaults` of each family."""
    return json.loads(SAVED.read_text())
