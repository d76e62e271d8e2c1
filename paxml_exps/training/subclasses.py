"""Subclasses that stand for an experiment, and that `describe` tells apart from a user's."""

import importlib
from collections.abc import Iterable, Mapping
from typing import Any

from jax import numpy as jnp
from praxis import layers
from praxis.layers import activations

from paxml_exps.catalog import attributes
from paxml_exps.errors import InputError


def derived(
    cls: type,
    bases: tuple[type, ...],
    namespace: Mapping[str, object],
    overrides: Iterable[str] = (),
) -> type:
    """Makes a class with the name of `cls`. `overrides` names the attributes that the user set."""
    marks = {
        "_derived_from": cls,
        "_overrides": (*getattr(cls, "_overrides", ()), *overrides),
        "__module__": cls.__module__,
        "__doc__": cls.__doc__,
    }
    return type(cls)(cls.__name__, bases, {**namespace, **marks})


def _import_class(name: str, path: str) -> type:
    module, _, member = path.rpartition(".")
    try:
        return getattr(importlib.import_module(module), member)
    except (ImportError, AttributeError, ValueError) as problem:
        raise InputError(f"{name} is {path}, which cannot be imported: {problem}.") from None


def realize(name: str, value: Any) -> Any:
    """Returns the object that an attribute's plain value stands for, such as a dtype or a class."""
    type_ = attributes.ATTRIBUTES[name].type if name in attributes.ATTRIBUTES else None
    if type_ and type_.with_classes:
        return type_.with_classes(value, lambda c: _import_class(name, c) if type(c) is str else c)
    if type_ is attributes.DTYPES or type_ is attributes.STORED_DTYPES:
        return getattr(jnp, value)
    if type_ is attributes.REMAT_POLICIES:
        return layers.AutodiffCheckpointType[value]
    if type_ in (attributes.ACTIVATIONS, attributes.MODELS):
        library = activations if type_ is attributes.ACTIVATIONS else layers
        return _import_class(name, value) if "." in value else getattr(library, value)
    return tuple(value) if name == "EMB_W_DATA_DIMS" and isinstance(value, list) else value
