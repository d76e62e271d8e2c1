"""Experts with Praxis's own feed-forward block beside them, which every token goes through."""

import fiddle as fdl
import jax
from flax import linen as nn
from praxis import base_layer, layers, pax_fiddle

from paxml_exps.catalog.layers.kinds import shared_experts as catalog
from paxml_exps.modeling.experts import Experts
from paxml_exps.modeling.kinds import Parts


class SharedExperts(Experts):
    """That block is as wide as `shared_experts` of the others."""

    shared_experts: int = 1

    @nn.nowrap
    def create_child(self, name: str, params: pax_fiddle.Config) -> base_layer.BaseLayer | None:
        if name.startswith("ffn_layer"):
            side = "input_dims" if name == "ffn_layer2" else "output_dims"
            params.set(**{side: self.shared_experts * self.hidden_dims})
        return layers.TransformerFeedForward.create_child(self, name, params)

    def _compute_ffns(
        self, inputs: jax.Array, paddings: jax.Array | None, hidden_axes: object = None
    ) -> jax.Array:
        shared = layers.TransformerFeedForward._compute_ffns(self, inputs, paddings, hidden_axes)
        return shared + super()._compute_ffns(inputs, paddings)


def edit_template(parts: Parts, kind: catalog.SharedExperts) -> None:
    fdl.update_callable(parts["block"], SharedExperts)
