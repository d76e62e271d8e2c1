"""Latent attention. Training makes every head's keys and values, and decoding never does.

Its cache holds only each token's latent vector and rotary key. A step takes its queries into the
latent space, attends there, and makes values of the result.
"""

import math

import fiddle as fdl
import jax
from flax import linen as nn
from jax import numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from praxis import base_layer, layers, pax_fiddle, py_utils

from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.layers.kinds import latent_attention as catalog
from paxml_exps.modeling.attention import FlashAttention
from paxml_exps.modeling.flash import equally_wide
from paxml_exps.modeling.grouped_attention import GroupedAttention
from paxml_exps.modeling.kinds import Parts
from paxml_exps.modeling.precise import RmsNorm

_CACHE = "key_state"  # Praxis reads the length of the cache from the state of this name
_NORM_EPSILON = 1e-6  # DeepSeek's norms of latents have it, whatever the other norms have


class LatentAttention(GroupedAttention):
    """Self-attention. Its fields are the attributes of `catalog.LatentAttention`."""

    kv_rank: int = 0
    query_rank: int | None = None
    rotary_dims: int = ATTRIBUTES["ROTARY_DIMS"].default
    value_dims: int = ATTRIBUTES["VALUE_DIMS"].default
    interleaves_rotary: bool = False
    logit_gain: float = 0.0

    @nn.nowrap
    def create_child(self, name: str, params: pax_fiddle.Config) -> base_layer.BaseLayer:
        if name == "rotary_position_emb":
            params.embedding_dims = self.rotary_dims
        elif name == "key":
            params.dim_per_head -= self.rotary_dims
        elif name in ("value", "post"):
            params.dim_per_head = self.value_dims
        if name in ("query", "key", "value"):
            rank = (self.query_rank or self.input_dim) if name == "query" else self.kv_rank
            # The model's first weights suit a fan-in of its width.
            scale = self.params_init.scale * math.sqrt(self.input_dim / rank)
            first = base_layer.WeightInit(self.params_init.method, scale)
            params.set(input_dim=rank, use_bias=False, params_init=first)
        return super().create_child(name, params)

    def setup(self) -> None:
        super().setup()
        if self.query_rank:
            self._add_latent("query_latent", self.query_rank)
        self._add_latent("kv_latent", self.kv_rank, self.rotary_dims)

    @nn.nowrap
    def _add_latent(self, name: str, rank: int, more: int = 0) -> None:
        down = pax_fiddle.Config(
            layers.FeedForward,
            input_dims=self.input_dim,
            output_dims=rank + more,
            has_bias=self.use_bias,
            activation_tpl=pax_fiddle.Config(layers.Identity),
        )
        if weights := self.weight_split_dims_mapping.proj:
            down.weight_split_dims_mapping.wt = [weights[0], None]
        if tokens := self.activation_split_dims_mapping.bld:
            down.activation_split_dims_mapping.out = [*tokens[:2], None]
        self.create_child(name, down)
        norm = pax_fiddle.Config(RmsNorm, dim=rank, epsilon=_NORM_EPSILON, direct_scale=False)
        self.create_child(f"{name}_norm", norm)

    def _apart(self, heads: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The dimensions that are not rotated, and those that are."""
        return heads[..., : -self.rotary_dims], heads[..., -self.rotary_dims :]

    def _rotated(self, heads: jax.Array, positions: jax.Array | None) -> jax.Array:
        """Queries and keys are put in the same new order, which leaves their products alone."""
        if not self.use_rotary_position_emb:
            return heads
        if self.interleaves_rotary:
            heads = heads.reshape(*heads.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(heads.shape)
        return self.rotary_position_emb(heads, positions)

    def _queries(self, inputs: jax.Array, positions: jax.Array | None) -> jax.Array:
        if self.query_rank:
            inputs = self.query_latent_norm(self.query_latent(inputs))
        still, turning = self._apart(self.query(inputs))
        return jnp.concatenate([still, self._rotated(turning, positions)], axis=-1)

    def _latents(self, inputs: jax.Array, positions: jax.Array | None) -> jax.Array:
        """Each token's latent vector and then its rotary key, as a single head."""
        latent, key = self._apart(self.kv_latent(inputs)[:, :, None])
        return jnp.concatenate([self.kv_latent_norm(latent), self._rotated(key, positions)], -1)

    def _scale_query(self, query: jax.Array) -> jax.Array:
        factor = (self.rope_scaling or {}).get("factor", 1)
        assert isinstance(factor, int | float)
        gain = (1 + 0.1 * self.logit_gain * math.log(max(factor, 1))) ** 2
        return (gain * super()._scale_query(query.astype(jnp.float32))).astype(query.dtype)

    def _dot_atten(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        atten_mask: jax.Array,
        relative_bias: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array | None]:
        query, key, value = equally_wide(query, key, value)
        encoded, probabilities = super()._dot_atten(query, key, value, atten_mask, relative_bias)
        return encoded[..., : self.value_dims], probabilities

    def __call__(
        self,
        query_vec: jax.Array,
        key_vec: jax.Array,
        value_vec: jax.Array,
        atten_mask: jax.Array,
        query_segment_pos: jax.Array | None = None,
        key_segment_pos: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array | None]:
        query = self._queries(query_vec, query_segment_pos)
        self._fprop_update_decode_state(_CACHE, both := self._latents(key_vec, key_segment_pos))
        latent, shared = both[:, :, 0, : self.kv_rank], both[..., self.kv_rank :]
        key = jnp.concatenate([self.key(latent), shared.repeat(self.num_heads, axis=2)], axis=-1)
        encoded, probabilities = self._dot_atten(query, key, self.value(latent), atten_mask)
        return checkpoint_name(self._shard_bld(self.post(encoded)), "out_proj"), probabilities

    def extend_step(
        self,
        query_vec: jax.Array,
        *,
        atten_mask: jax.Array,
        time_step: jax.Array,
        segment_pos: jax.Array | None,
        is_cross_attention: bool = False,
    ) -> jax.Array:
        time_step, inputs = jnp.asarray(time_step), query_vec[:, None]
        positions = jnp.broadcast_to(time_step if segment_pos is None else segment_pos, len(inputs))
        new = self._latents(inputs, positions[:, None])[:, 0]
        cache = self.extend_decode_state(_CACHE, new, time_step, time_dim=1)[:, :, 0]
        # Projections are asked for their matrices, so that any adapter on them is included.
        basis = jnp.eye(self.kv_rank, dtype=cache.dtype)
        to_keys, to_values = self.key(basis), self.value(basis)

        query = self._scale_query(self._queries(inputs, positions[:, None])[:, 0])
        still, turning = self._apart(self._shard_bnh(query))
        query = jnp.concatenate([jnp.einsum("bnh,rnh->bnr", still, to_keys), turning], axis=-1)
        logits = jnp.einsum("bnr,bsr->bns", query, cache, preferred_element_type=jnp.float32)
        mask = self._windowed(atten_mask, time_step)
        weights = jax.nn.softmax(py_utils.apply_mask_to_logits(self._cap_logits(logits), mask))
        latent = jnp.einsum("bns,bsr->bnr", weights.astype(cache.dtype), cache[..., : self.kv_rank])
        return self._shard_bd(self.post(jnp.einsum("bnr,rnh->bnh", latent, to_values)))


class LatentFlashAttention(FlashAttention, LatentAttention):
    """The kernels take the values at their own width."""


def edit_template(parts: Parts, kind: catalog.LatentAttention) -> None:
    is_flash = issubclass(fdl.get_callable(parts["attention"]), FlashAttention)
    fdl.update_callable(parts["attention"], LatentFlashAttention if is_flash else LatentAttention)
