"""Grouped-query attention on Praxis's layer. Each key-value head serves a run of query heads."""

from collections.abc import Mapping

import fiddle as fdl
import jax
from flax import linen as nn
from jax import numpy as jnp
from praxis import base_layer, layers, pax_fiddle, py_utils

from paxml_exps.modeling.attention import FlashAttention
from paxml_exps.modeling.rotary import UNSCALED, ScaledRotary


class GroupedAttention(layers.DotProductAttention):
    """Its weights are those of Praxis's separate projections, with fewer heads in two of them.

    Attributes:
        num_kv_heads: A divisor of `num_heads`. None: as many.
        shard_kv_weights: False keeps the key and value weights whole on every device.
        window: The tokens that a token sees, itself among them. None: all earlier ones.
        rope_scaling: As ROPE_SCALING.
        local_rope_theta: With a window, the rotary base, which is then not scaled.
        rotary_fraction: The share of each head, from its start, that is turned. None: all of it.
        query_scale_width: Logits are divided by its root. None: as Praxis scales them.
        use_output_bias: False leaves the output projection without the bias that the others have.
    """

    num_kv_heads: int | None = None
    shard_kv_weights: bool = True
    window: int | None = None
    rope_scaling: Mapping[str, object] | None = None
    local_rope_theta: float | None = None
    rotary_fraction: float | None = None
    query_scale_width: float | None = None
    use_output_bias: bool | None = None

    @property
    def group_size(self) -> int:
        return self.num_heads // (self.num_kv_heads or self.num_heads)

    @nn.nowrap
    def create_child(self, name: str, params: pax_fiddle.Config) -> base_layer.BaseLayer:
        if name in ("key", "value"):
            params.num_heads = self.num_heads // self.group_size
            if not self.shard_kv_weights:
                params.weight_split_dims_mapping.wt = None
        if name == "post" and self.use_output_bias not in (None, True):
            params.use_bias = False
        if name == "rotary_position_emb":
            self._edit_rotary(params)
        return super().create_child(name, params)

    @nn.nowrap
    def _edit_rotary(self, params: pax_fiddle.Config) -> None:
        scaling, fraction = self.rope_scaling, self.rotary_fraction or 1
        if self.window and self.local_rope_theta:
            params.max_timescale, scaling = self.local_rope_theta, None
        if scaling or fraction < 1:
            fdl.update_callable(params, ScaledRotary)
            params.scaling = dict(scaling or UNSCALED)
            params.embedding_dims = int(params.embedding_dims * fraction)

    def _scale_query(self, query: jax.Array) -> jax.Array:
        """Works in float32, since a rounded factor would put all logits off in one direction."""
        width, wide = self.query_scale_width, query.astype(jnp.float32)
        return (wide * width**-0.5 if width else super()._scale_query(wide)).astype(query.dtype)

    def _windowed(self, mask: jax.Array, steps: jax.Array) -> jax.Array:
        """For queries at these steps of the sequence."""
        if not self.window:
            return mask
        is_near = steps - jnp.arange(mask.shape[-1]) < self.window
        return jnp.where(is_near, mask, py_utils.get_large_negative_number(mask.dtype))

    def _dot_atten(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        atten_mask: jax.Array,
        relative_bias: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array | None]:
        key, value = (jnp.repeat(array, self.group_size, axis=2) for array in (key, value))
        mask = self._windowed(atten_mask, jnp.arange(query.shape[1])[:, None])
        return super()._dot_atten(query, key, value, mask, relative_bias)

    def _dot_atten_one_step(
        self,
        query: jax.Array,
        key_name: str,
        value_name: str,
        atten_mask: jax.Array,
        relative_bias: jax.Array | None = None,
        time_step: jax.Array | None = None,
    ) -> tuple[jax.Array, ...]:
        """The cache holds each key once, so the members of a group attend in turn."""
        size, attend = self.group_size, super()._dot_atten_one_step
        rest = key_name, value_name, self._windowed(atten_mask, time_step), relative_bias, time_step
        members = [attend(query[:, member::size], *rest) for member in range(size)]
        return tuple(
            jnp.stack(parts, axis=2).reshape(*query.shape[:2], -1)
            for parts in zip(*members, strict=True)
        )


class GroupedFlashAttention(FlashAttention, GroupedAttention):
    """The kernels take the fewer heads as they are."""
