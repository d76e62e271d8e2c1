"""The layers of a model's config that the user wrote, and what evaluation may assume of them."""

import inspect

import fiddle as fdl
from fiddle import daglish
from flax import linen as nn
from praxis import base_layer, layers, pax_fiddle

from paxml_exps.catalog import source

_STEPS = {"extend_step", "decode_with_params"}  # of a layer, and of a whole model


def own_classes(layer: type) -> list[type]:
    """Returns the user's classes among a layer's class and its bases, with subclasses first."""
    stock = base_layer.BaseLayer.__mro__
    return [c for c in layer.__mro__ if c not in stock and not source.is_library(c.__module__)]


def layers_in(model_p: pax_fiddle.Config) -> list[type]:
    values = (value for value, _ in daglish.iterate(model_p))
    found = (fdl.get_callable(v) if isinstance(v, fdl.Buildable) else v for v in values)
    types = (each if isinstance(each, type) else type(each) for each in found)
    classes = (cls for cls in types if issubclass(cls, nn.Module))
    return [cls for cls in dict.fromkeys(classes) if own_classes(cls)]


def may_pack(model_p: pax_fiddle.Config) -> bool:
    """Whether texts that are scored may share a row. A user's layer may know nothing of that."""
    are_tokenwise = all(issubclass(cls, layers.BaseActivation) for cls in layers_in(model_p))
    return model_p.lm_tpl.packed_input and are_tokenwise


def _lacks_step(layer: type) -> bool:
    """A step answers for the code of its own class and of its bases, but not of a subclass."""
    if issubclass(layer, layers.BaseActivation):  # which takes each token alone
        return False
    for cls in own_classes(layer):
        methods = {name for name, member in vars(cls).items() if inspect.isfunction(member)}
        if methods & _STEPS:
            return False
        if any(n == "__call__" or not n.startswith("__") for n in methods - {"compute_loss"}):
            return True
    return False


def without_step(model_p: pax_fiddle.Config) -> list[type]:
    """Finds the layers for which Praxis would decode with the step of their base class."""
    return [layer for layer in layers_in(model_p) if _lacks_step(layer)]
