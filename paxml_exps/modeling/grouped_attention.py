"""Grouped-query attention on Praxis's layer. Each key-value head serves a run of query heads."""

from typing import Any

import jax
from flax import linen as nn
from jax import numpy as jnp
from praxis import layers

from paxml_exps.modeling.attention import FlashAttention


class GroupedAttention(layers.DotProductAttention):
    """Its weights are those of Praxis's separate projections, with fewer heads in two of them.

    Attributes:
        num_kv_heads: A divisor of `num_heads`. None: as many.
        shard_kv_weights: False keeps the key and value weights whole on every device.
    """

    num_kv_heads: int | None = None
    shard_kv_weights: bool = True

    @property
    def group_size(self) -> int:
        return self.num_heads // (self.num_kv_heads or self.num_heads)

    @nn.nowrap
    def create_child(self, name: str, params: Any) -> Any:
        if name in ("key", "value"):
            params.num_heads = self.num_heads // self.group_size
            if not self.shard_kv_weights:
                params.weight_split_dims_mapping.wt = None
        return super().create_child(name, params)

    def _dot_atten(self, query: jax.Array, key: jax.Array, value: jax.Array, *rest: Any) -> Any:
        key, value = (jnp.repeat(array, self.group_size, axis=2) for array in (key, value))
        return super()._dot_atten(query, key, value, *rest)

    def _dot_atten_one_step(self, query: jax.Array, *args: Any, **kwargs: Any) -> Any:
        """The cache holds each key once, so the members of a group attend in turn."""
        size, attend = self.group_size, super()._dot_atten_one_step
        members = [attend(query[:, member::size], *args, **kwargs) for member in range(size)]
        return tuple(
            jnp.stack(parts, axis=2).reshape(*query.shape[:2], -1)
            for parts in zip(*members, strict=True)
        )


class GroupedFlashAttention(FlashAttention, GroupedAttention):
    """The kernels take the fewer heads as they are."""
