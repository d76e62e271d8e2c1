"""Widens the norms of QK_NORM from one head to all the heads of a projection."""

import fiddle as fdl
import jax
from flax import linen as nn
from jax import numpy as jnp
from praxis import base_layer, pax_fiddle

from paxml_exps.catalog.layers.kinds.projections import WholeQkNorm
from paxml_exps.modeling import precise, qk_norm
from paxml_exps.modeling.kinds import Parts


class NormOfAllHeads(precise.RmsNorm):
    """It leaves the heads on their axis, so a mesh that splits them exchanges only their sums.

    Its scale is a vector, which optimizers treat as they treat any other norm's.
    """

    def __call__(self, inputs: jax.Array, paddings: jax.Array | None = None) -> jax.Array:
        heads, scale = inputs.astype(jnp.float32), self.theta.scale.astype(jnp.float32)
        variance = jnp.mean(jnp.square(heads), axis=(-2, -1), keepdims=True)
        gain = 1 + scale.reshape(heads.shape[-2:])
        return (heads * jax.lax.rsqrt(variance + self.epsilon) * gain).astype(self.fprop_dtype)


class _WidensNorms(base_layer.BaseLayer):
    @nn.nowrap
    def create_child(self, name: str, params: pax_fiddle.Config) -> base_layer.BaseLayer:
        if name.endswith("_norm"):
            fdl.update_callable(params, NormOfAllHeads)
            params.dim *= self.num_heads
        return super().create_child(name, params)


class WholeNormedProjection(_WidensNorms, qk_norm.NormedProjection):
    pass


class WholeNormedCombinedProjection(_WidensNorms, qk_norm.NormedCombinedProjection):
    pass


def edit_template(parts: Parts, kind: WholeQkNorm) -> None:
    fdl.update_callable(parts["attention"].proj_tpl, WholeNormedProjection)
    fdl.update_callable(parts["attention"].combined_qkv_proj_tpl, WholeNormedCombinedProjection)


def read_back(parts: Parts) -> dict[str, object]:
    projection = getattr(getattr(parts.get("attention"), "proj_tpl", None), "cls", None)
    is_whole = isinstance(projection, type) and issubclass(projection, _WidensNorms)
    return {"QK_NORM_ACROSS_HEADS": is_whole}
