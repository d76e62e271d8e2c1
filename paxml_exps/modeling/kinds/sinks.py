"""Attention with sinks. A head's sink takes its part of each softmax, and adds nothing."""

import fiddle as fdl
import jax
from jax import numpy as jnp
from praxis import base_layer, py_utils

from paxml_exps.catalog.layers.kinds.sinks import Sinks
from paxml_exps.modeling.attention import FlashAttention
from paxml_exps.modeling.grouped_attention import GroupedAttention
from paxml_exps.modeling.kinds import Parts


def _log_softmax_beside(logits: jax.Array, extra: jax.Array) -> jax.Array:
    """The log of a softmax over the last axis, whose sum has one more term for `extra`."""
    extra = extra.astype(logits.dtype)
    top = jax.lax.stop_gradient(jnp.maximum(logits.max(-1, keepdims=True), extra))
    total = jnp.exp(logits - top).sum(-1, keepdims=True) + jnp.exp(extra - top)
    return logits - top - jnp.log(total)


class _WithSinks(GroupedAttention):
    """Holds the sinks and decodes with them, for both plain and flash attention."""

    def setup(self) -> None:
        super().setup()
        sinks = base_layer.WeightHParams(
            [self.num_heads],
            init=base_layer.WeightInit.Constant(0.0),
            collections=[base_layer.WeightHParamsCollection.SKIP_LP_REGULARIZATION],
        )
        self.create_variable("sinks", sinks)

    def _dot_atten_one_step(
        self,
        query: jax.Array,
        key_name: str,
        value_name: str,
        atten_mask: jax.Array,
        relative_bias: jax.Array | None = None,
        time_step: jax.Array | None = None,
    ) -> tuple[jax.Array, ...]:
        """Praxis's step would take a group's members in turn, and not tell whose sinks to use."""
        key, value = (self._shard_blnh(self.get_decode_state(n)) for n in (key_name, value_name))
        (batch, heads, width), groups = query.shape, (len(query), -1, self.group_size)
        query = self._scale_query(self._shard_bnh(query)).reshape(*groups, width)
        logits = self.qk_einsum("BKGH,BSKH->BKGS", query, key).reshape(batch, heads, -1)
        if relative_bias is not None:
            logits += relative_bias[:, :, 0]
        if self.scale_logits_by_head_dims:
            logits *= width**-0.5
        logits = py_utils.apply_mask_to_logits(
            self._cap_logits(logits).astype(jnp.float32), self._windowed(atten_mask, time_step)
        )
        weights = jnp.exp(_log_softmax_beside(logits, self.theta.sinks[:, None])).astype(key.dtype)
        encoded = self.pv_einsum("BKGS,BSKH->BKGH", weights.reshape(*groups, key.shape[1]), value)
        return self._shard_bnh(encoded.reshape(batch, heads, -1)), weights


class SinkAttention(_WithSinks):
    # Praxis asks the method below for its softmax only if this is set. Its value is not used.
    attention_extra_logit: float | None = 0.0

    def _log_softmax_with_extra_logit(self, logits: jax.Array) -> jax.Array:
        return _log_softmax_beside(logits, self.theta.sinks[:, None, None])


class SinkFlashAttention(FlashAttention, _WithSinks):
    def _extra_logits(self) -> jax.Array:
        return self.theta.sinks


def edit_template(parts: Parts, kind: Sinks) -> None:
    is_flash = kind.ATTENTION == "flash"
    fdl.update_callable(parts["attention"], SinkFlashAttention if is_flash else SinkAttention)


def read_back(parts: Parts) -> dict[str, object]:
    attention = parts.get("attention")
    has_sinks = attention is not None and issubclass(fdl.get_callable(attention), _WithSinks)
    return {"ATTENTION_SINKS": has_sinks}
