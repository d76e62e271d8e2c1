"""Deriving a Spec from an experiment, by reflection alone."""

import dataclasses
import enum
import inspect
import numbers
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from paxml_exps import secrecy
from paxml_exps.catalog import source
from paxml_exps.catalog.attributes import ACTIVATIONS, ATTRIBUTES, MODELS, REMAT_POLICIES
from paxml_exps.catalog.attributes.budget import BUDGETS
from paxml_exps.catalog.budgets.following import INPUTS, POINTS, Statements
from paxml_exps.catalog.spec import OVERRIDE, STEPS, SWEEP, Setting, Spec, Trait, without_secrets

# Pax's own base classes, by name. Ours declare their `_traits`.
_UPSTREAM_TRAITS = {
    "ClassificationModelAdam": (Trait.MLP,),
    "TransformerLmPmapAdam": (Trait.TRANSFORMER,),
    "TransformerLmSpmdAdafactor": (Trait.TRANSFORMER, Trait.SPMD),
    "TransformerLmSpmdPipelineAdafactor": (Trait.PIPELINE,),
    "TransformerLmSpmdAdam": (Trait.CHOSEN_SCHEDULE,),
    "TransformerLmSpmdPipelineAdam": (Trait.CHOSEN_SCHEDULE,),
    "C4SpmdGpt3AdamOrgHP": (Trait.GPT3,),
    "C4SpmdPipelineGpt3AdamOrgHP": (Trait.GPT3,),
    "C4SpmdPipelineGpt3AdamMLPerfHP": (Trait.MLPERF,),
    "LmCloudSpmd": (Trait.FIXED_ADAM,),
    "LmCloudSpmdPipeline": (Trait.FIXED_ADAM,),
}
_DATASETS = {Trait.C4, Trait.SYNTHETIC}
_AS_STATED = "_is_as_stated"  # marks a copy of an experiment to which no budget applies
_UPSTREAM_TYPO = "MICROBATCH_SIAZE"
# Pax also takes a policy as its enum's value, which is the name in lower case but for these.
_POLICY_VALUES = {name.lower(): name for name in REMAT_POLICIES.choices} | {
    "save_context_and_out_proj": None,
    "save_encoded_and_out_proj": "SAVE_CONTEXT_AND_OUT_PROJ",
    "save_dot_with_no_batch_dim": None,
    "save_dot_with_no_batch_dims": "SAVE_DOT_WITH_NO_BATCH_DIM",
}


def plain(value: object) -> Any:
    """A value as JSON holds it."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):  # Python refuses to print one of thousands of digits
        whole = int(value)
        return whole if abs(whole) <= sys.float_info.max else float("inf" if whole > 0 else "-inf")
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=str)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type) or inspect.isfunction(value):
        is_dtype = value.__module__.partition(".")[0] in ("jax", "numpy", "ml_dtypes")
        in_praxis = value.__module__.startswith("praxis.")
        known = in_praxis and value.__name__ in (*ACTIVATIONS.choices, *MODELS.choices)
        return value.__name__ if is_dtype or known else f"{value.__module__}.{value.__qualname__}"
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))  # the same in every process


def _plain_setting(name: str, value: object) -> object:
    """Quotes a name that stands where Pax needs the object, so that it fails the type check."""
    if name in ATTRIBUTES and (each_class := ATTRIBUTES[name].type.with_classes):
        return plain(each_class(value, lambda cls: repr(cls) if type(cls) is str else cls))
    needs_object = name in ATTRIBUTES and ATTRIBUTES[name].type in (ACTIVATIONS, MODELS)
    if type(value) is str and ATTRIBUTES.get(name) and ATTRIBUTES[name].type is REMAT_POLICIES:
        return _POLICY_VALUES.get(value) or repr(value)
    return repr(value) if type(value) is str and needs_object else plain(value)


def _is_library(cls: type) -> bool:
    return source.is_library(cls.__module__) or "_derived_from" in vars(cls)


def _traits(classes: list[type]) -> frozenset[Trait]:
    traits: set[Trait] = set()
    for cls in classes:
        own = set(vars(cls).get("_traits", ()))
        if not (own & _DATASETS and traits & _DATASETS):  # only the first dataset mixin counts
            traits.update(own)
        if "datasets" in vars(cls) and not _is_library(cls):
            traits.add(Trait.OWN_INPUT)
        if cls.__module__.startswith("paxml.") and cls.__name__ != "BaseExperiment":
            traits.update(_UPSTREAM_TRAITS.get(cls.__name__, ()), (Trait.UPSTREAM, Trait.CUSTOM))
        elif not _is_library(cls) and any(map(inspect.isroutine, _code_of(cls))):
            traits.add(Trait.CUSTOM)
    return frozenset(traits)


def _code_of(cls: type) -> list[object]:
    return [getattr(member, "fget", member) for member in vars(cls).values()]


def _is_attribute(name: str, member: object) -> bool:
    """Upper-case names, and ours written in the wrong case."""
    if name.startswith("_"):
        return False
    return name.isupper() or (name.upper() in ATTRIBUTES and not callable(member))


def _learn_secrets(cls: type) -> None:
    """Those in the user's classes and their modules, also where a subclass replaces them."""
    for each in cls.__mro__:
        if not source.is_library(each.__module__):
            secrecy.learn(vars(each))
            secrecy.learn(getattr(sys.modules.get(each.__module__), "__dict__", {}))


def _statements(experiment: object) -> Statements:
    """A property is evaluated on a copy that has no budget, since it may read what one decides."""
    copy = object.__new__(type(experiment))
    vars(copy).update(vars(experiment), **{_AS_STATED: True})
    classes, flags = list[dict[str, object]](), dict[str, object]()
    is_computed = dict[str, bool]()
    for cls in reversed(type(experiment).__mro__):
        classes.append({})
        for name in INPUTS.intersection(vars(cls)):
            is_computed[name] = hasattr(member := vars(cls)[name], "__get__")
            layer = flags if name in vars(cls).get("_overrides", ()) else classes[-1]
            layer[name] = plain(getattr(copy, name) if is_computed[name] else member)
    assigned = {name: plain(value) for name, value in vars(experiment).items() if name in INPUTS}
    computed = sorted(name for name in POINTS if is_computed.get(name))
    return Statements.of(classes, flags, computed).with_flags(assigned)


def _has_budget(experiment: object) -> bool:
    own, cls = vars(experiment), type(experiment)
    return any(own.get(name, getattr(cls, name, None)) is not None for name in BUDGETS)


def set_by_budget(experiment: object) -> Mapping[str, object]:
    """Returns the attributes of an experiment instance that follow from its budget in tokens."""
    applies = _AS_STATED not in vars(experiment) and _has_budget(experiment)
    return _statements(experiment).derivation.values if applies else {}


def describe(experiment: object) -> Spec:
    """The Spec of an experiment instance. Properties are evaluated.

    What its code has assigned to `self` so far overrules the class.
    """
    _learn_secrets(type(experiment))
    classes = list(type(experiment).__mro__)
    read = source.names_read_by_user(cls for cls in classes if not _is_library(cls))
    settings, assigned = {}, dict[str, object]()
    for name in sorted(dir(experiment)):
        owners = [cls for cls in classes if name in vars(cls)]
        if not owners or not _is_attribute(name, vars(owners[0])[name]):
            continue
        overridden = name in vars(owners[0]).get("_overrides", ())
        declared = any(
            _is_library(cls) and name not in vars(cls).get("_overrides", ()) for cls in owners
        )
        value = stated = _plain_setting(name, getattr(experiment, name))
        if name in vars(experiment) and not hasattr(member := vars(owners[0])[name], "__get__"):
            stated = _plain_setting(name, member)
            assigned |= {name: value} if value != stated else {}
        settings[name] = Setting(
            stated,
            origin=OVERRIDE if overridden else owners[0].__name__,
            by_user=overridden or not _is_library(owners[0]),
            declared=(declared and name != _UPSTREAM_TYPO)
            or name in getattr(experiment, "_read_if_set", ())
            or name == SWEEP
            or (overridden and name == STEPS),
            read_by_user=name in read,
            computed_from=() if overridden else source.computed_from(owners[0]).get(name, ()),
        )
    named = next(cls for cls in classes if "_derived_from" not in vars(cls))
    summary = inspect.cleandoc(named.__doc__ or "").partition("\n")[0]
    spec = Spec(f"{named.__module__}.{named.__name__}", summary, _traits(classes), settings)
    if spec.overrides or _has_budget(experiment):
        spec = spec.budgeted(_statements(experiment))
    spec = spec.overruled(assigned)
    return dataclasses.replace(
        spec, settings=without_secrets(spec.settings), stated=without_secrets(spec.stated)
    )
