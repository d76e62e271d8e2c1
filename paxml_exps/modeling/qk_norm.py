"""RMSNorm on each head's queries and keys, before any rotary embedding.

It is part of the projections, so it works with every attention layer, and in decoding.
"""

import fiddle as fdl
import jax
from praxis import base_layer, pax_fiddle
from praxis.layers import attentions

from paxml_exps.catalog.layers.shared_rows import Sizes
from paxml_exps.modeling.precise import RmsNorm

_NORMED = ("query", "key")


def _add_norm(layer: base_layer.BaseLayer, name: str) -> None:
    norm = pax_fiddle.Config(
        RmsNorm, dim=layer.dim_per_head, epsilon=layer.epsilon, direct_scale=False
    )
    layer.create_child(f"{name}_norm", norm)


class NormedProjection(attentions.AttentionProjection):
    normalizes_qk: bool = True
    epsilon: float = 1e-6

    def setup(self) -> None:
        super().setup()
        if self.normalizes_qk and self.name in _NORMED:
            _add_norm(self, self.name)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        heads = super().__call__(inputs)
        is_normed = self.normalizes_qk and self.name in _NORMED
        return getattr(self, f"{self.name}_norm")(heads) if is_normed else heads


class NormedCombinedProjection(attentions.CombinedQKVProjectionLayer):
    epsilon: float = 1e-6

    def setup(self) -> None:
        super().setup()
        for name in _NORMED:
            _add_norm(self, name)

    def __call__(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        query, key, value = super().__call__(inputs)
        return self.query_norm(query), self.key_norm(key), value


def add_to(attention: pax_fiddle.Config, experiment: object) -> None:
    for config, cls in (
        (attention.proj_tpl, NormedProjection),
        (attention.combined_qkv_proj_tpl, NormedCombinedProjection),
    ):
        fdl.update_callable(config, cls)
        config.epsilon = Sizes(experiment).epsilon
