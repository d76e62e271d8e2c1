"""Rotary embeddings that are stretched for longer sequences: linear, Llama 3's, and YaRN."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from praxis.layers import embedding_softmax

from paxml_exps.catalog.terms.rope import ORIGINAL

UNSCALED: Mapping[str, object] = {"rope_type": "linear", "factor": 1.0}


def _kept(rates: np.ndarray, theta: float, scaling: Mapping[str, Any]) -> np.ndarray | float:
    """How far each pair keeps its rate: 1 for fast ones, and 0 for those that are slowed down."""
    if scaling["rope_type"] == "linear":
        return 0.0
    turns = scaling[ORIGINAL] * rates / (2 * math.pi)  # within the original context
    if scaling["rope_type"] == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        return np.clip((turns - low) / (high - low), 0, 1)
    first, last = (
        len(rates) * math.log(turns[0] / scaling.get(name, default), theta)
        for name, default in (("beta_fast", 32), ("beta_slow", 1))
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(rates) - 1)
    return 1 - np.clip((np.arange(len(rates)) - first) / (last - first or 1e-3), 0, 1)


def _gain(scaling: Mapping[str, Any]) -> float:
    if scaling["rope_type"] != "yarn":
        return 1.0
    return scaling.get("attention_factor", 1 + 0.1 * math.log(max(scaling["factor"], 1)))


class ScaledRotary(embedding_softmax.RotaryPositionalEmbedding):
    """It turns the first `embedding_dims` of each head, and leaves any others as they are."""

    scaling: Any = None  # as ROPE_SCALING

    def __call__(self, inputs: jax.Array, position: jax.Array | None = None) -> jax.Array:
        theta, pairs = self.max_timescale, self.embedding_dims // 2
        rates = float(theta) ** -(np.arange(pairs) / pairs)
        kept = _kept(rates, theta, self.scaling)
        rates *= kept + (1 - kept) / self.scaling["factor"]
        position = jnp.arange(inputs.shape[1])[None] if position is None else position
        angles = position[..., None, None].astype(jnp.float32) * np.float32(rates)
        sin, cos = (_gain(self.scaling) * wave(angles) for wave in (jnp.sin, jnp.cos))
        left, right, rest = jnp.split(inputs, [pairs, 2 * pairs], axis=-1)
        turned = jnp.concatenate([left * cos - right * sin, right * cos + left * sin, rest], -1)
        return turned.astype(self.fprop_dtype) if self.cast_as_fprop_dtype else turned
