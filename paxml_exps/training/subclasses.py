"""Subclasses that stand for an experiment, and that `describe` tells apart from a user's."""

from collections.abc import Iterable, Mapping
from typing import Any


def derived(
    cls: type, bases: tuple[type, ...], namespace: Mapping[str, Any], overrides: Iterable[str] = ()
) -> Any:
    """It keeps the name of `cls`. `overrides` names the attributes that the user has set."""
    marks = {
        "_derived_from": cls,
        "_overrides": (*getattr(cls, "_overrides", ()), *overrides),
        "__module__": cls.__module__,
        "__doc__": cls.__doc__,
    }
    return type(cls)(cls.__name__, bases, {**namespace, **marks})
