"""Gives a layer Praxis's feed-forward block again, in the place of its template's experts."""

from collections.abc import Hashable

import fiddle as fdl
from praxis import layers, pax_fiddle

from paxml_exps.catalog.layers.kinds.dense_layers import DenseLayers


def edit_layer(layer: pax_fiddle.Config, kind: DenseLayers, variant: Hashable) -> None:
    fdl.update_callable(layer.tr_fflayer_tpl, layers.TransformerFeedForward, drop_invalid_args=True)
    layer.hidden_dims = kind.DENSE_HIDDEN_DIMS or layer.hidden_dims
