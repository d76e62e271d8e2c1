"""Takes the rotary embeddings out of a layer's attention."""

from collections.abc import Hashable

from praxis import pax_fiddle

from paxml_exps.catalog.layers.kinds.rotary import UnturnedLayers


def edit_layer(layer: pax_fiddle.Config, kind: UnturnedLayers, variant: Hashable) -> None:
    layer.tr_atten_tpl.use_rotary_position_emb = False
