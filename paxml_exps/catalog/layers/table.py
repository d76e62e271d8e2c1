"""The kinds of layer. All other code asks this table, and knows none of them by name."""

import importlib
from collections.abc import Mapping, Set

from paxml_exps.catalog.layers.kind import Kind
from paxml_exps.catalog.terms.traits import Trait

# Classes below `kinds`. Each works on the layer that those before it have made. The ones that are
# PER_LAYER come last, since the real model is built in that order too.
_NAMES = (
    "attention.DotProduct",
    "feed_forward.FeedForward",
    "norms.PraxisNorms",
    "fp8.Fp8",
    "grouped_attention.GroupedAttention",
    "sinks.Sinks",
    "projections.UnbiasedOutput",
    "projections.WholeQkNorm",
    "rotary.PartialRotary",
    "latent_attention.LatentAttention",
    "experts.Experts",
    "biased_experts.BiasedExperts",
    "shared_experts.SharedExperts",
    "sigmoid_router.SigmoidRouter",
    "dense_layers.DenseLayers",
    "rotary.UnturnedLayers",
    "own_layers.OwnLayers",
)
# These change the weights of whatever the others have made, and leave the layers' configs alone.
_TRANSFORMATIONS = ("lora.Lora", "frozen.Frozen")
# The kinds for which muP and CompleteP are worked out. `check` refuses them with any other.
PARAMETRIZED = (
    *("DotProduct", "FeedForward", "PraxisNorms", "GroupedAttention", "Sinks", "UnbiasedOutput"),
    *("WholeQkNorm", "PartialRotary", "UnturnedLayers", "OwnLayers", "Frozen"),
)


def _load(path: str) -> type[Kind]:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"{__package__}.kinds.{module}"), name)


KINDS = {kind.__name__: kind for kind in map(_load, (*_NAMES, *_TRANSFORMATIONS))}


def chosen_by(
    experiment: object,
    traits: Set[Trait] | None = None,
    measured: Mapping[str, object] | None = None,
) -> list[Kind]:
    """The kinds that its attributes choose. With `traits`, only those that such recipes have."""
    kinds = (
        kind(experiment, (measured or {}).get(name))
        for name, kind in KINDS.items()
        if traits is None or kind.FAMILY in traits
    )
    return [kind for kind in kinds if kind.pattern()]
