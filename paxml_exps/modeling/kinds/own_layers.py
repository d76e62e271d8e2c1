"""Puts a user's classes in a layer, and measures what they change in it."""

import collections
import dataclasses
import functools
import json
from collections.abc import Hashable, Mapping
from typing import cast

import fiddle as fdl
import jax
from fiddle import daglish
from praxis import base_layer, layers, pax_fiddle, pytypes
from praxis.layers import normalizations

from paxml_exps.catalog import source
from paxml_exps.catalog.layers import patterns
from paxml_exps.catalog.layers.kinds.own_layers import Choice, Measured, MeasuredWeight, OwnLayers
from paxml_exps.catalog.names import did_you_mean
from paxml_exps.errors import InputError
from paxml_exps.modeling.attention import FlashAttention
from paxml_exps.modeling.stacking import tracing

_BASES: dict[str, type] = {
    "attention": layers.DotProductAttention,
    "feed_forward": layers.TransformerFeedForward,
    "norms": normalizations.BaseNormalization,
}
# These compute nothing, so no layer of Praxis's corresponds to a class that derives from them.
_ABSTRACT = (base_layer.BaseLayer, normalizations.BaseNormalization)
# Praxis's `_dot_atten` calls these, and a kernel does their work without them.
_INSIDE_KERNELS = {"_atten_logits", "_cap_logits", "_log_softmax_with_extra_logit"}


def _stock(cls: type) -> type:
    """The nearest base of a class that the user did not write."""
    return next(base for base in cls.__mro__ if source.is_library(base.__module__))


def _class_for(slot: str, choice: Choice) -> type:
    cls, base = choice["cls"], _BASES[slot]
    if isinstance(cls, type) and issubclass(cls, base):
        return cls
    said = f"OWN_LAYERS has {getattr(cls, '__name__', cls)} as the {slot}, but it is"
    for other, its_base in _BASES.items():
        if isinstance(cls, type) and issubclass(cls, its_base):
            raise InputError(f"{said} a {its_base.__name__}. Use the key {other!r}.")
    raise InputError(
        f"{said} no subclass of {base.__module__}.{base.__name__}. Derive it from that."
    )


def _fields_for(slot: str, cls: type, choice: Choice) -> Mapping[str, object]:
    """The layer around it would overwrite many fields of the base class, so those are refused."""
    names, inherited = ({f.name for f in dataclasses.fields(c)} for c in (cls, _BASES[slot]))
    fields, own = choice.get("fields", {}), sorted(names - inherited)
    for name, value in fields.items():
        said = f"OWN_LAYERS sets {name} of {cls.__name__}"
        if name in inherited:
            raise InputError(f"{said}, which the recipe decides. Use the experiment's attributes.")
        if name not in own:
            hint = did_you_mean(name, own) or f" Declare it in the class, as `{name}: float = 1.0`."
            raise InputError(f"{said}, which has no such field.{hint}")
        try:
            json.dumps(value)
        except TypeError:
            raise InputError(
                f"{said} to an object that a record cannot hold. Use numbers, texts and lists, or "
                "make it the field's default."
            ) from None
    return fields


def _bases(slot: str, own: type, present: type) -> tuple[type, ...]:
    """Puts the recipe's class behind the user's, so that `super()` reaches what it has added."""
    if issubclass(present, own):
        return (present,)
    is_related = issubclass(present, _BASES[slot] if slot == "attention" else _stock(own))
    is_behind = is_related and _stock(own) not in _ABSTRACT and not issubclass(own, present)
    return (own, present) if is_behind else (own,)


def _checked(name: str, slot: str, inputs: jax.Array, result: object) -> object:
    """A wrong shape might be broadcast in silence. The dtype becomes that of the input."""
    is_pair = isinstance(result, tuple) and len(result) == 2
    if slot == "attention" and not is_pair:
        raise InputError(f"{name} must return a pair: its output, and probabilities or None.")
    output, *rest = cast(tuple[object, ...], result) if slot == "attention" else (result,)
    if not isinstance(output, jax.Array) or output.shape != inputs.shape:
        found = (
            list(output.shape) if isinstance(output, jax.Array) else f"a {type(output).__name__}"
        )
        raise InputError(
            f"{name} returns {found} for an input of {list(inputs.shape)}. Return an array of the "
            "input's shape."
        )
    return (output.astype(inputs.dtype), *rest) if rest else output.astype(inputs.dtype)


@functools.cache
def _in_place_of(slot: str, own: type, present: type) -> type:
    def call(
        self: base_layer.BaseLayer, inputs: jax.Array, *args: object, **kwargs: object
    ) -> object:
        result = joined.__call__(self, inputs, *args, **kwargs)
        return _checked(own.__name__, slot, inputs, result)

    call.__name__ = "__call__"  # which Flax reports to those who intercept it
    joined = type(own.__name__, _bases(slot, own, present), {"__module__": own.__module__})
    return type(own.__name__, (joined,), {"__call__": call, "__module__": own.__module__})


def _require_no_bypass(cls: type) -> None:
    """The model would train as if the user had not written such a method."""
    written = (vars(base) for base in cls.__mro__ if not source.is_library(base.__module__))
    names = {name for members in written for name in members}
    bypassed = sorted(names & _INSIDE_KERNELS)
    if issubclass(cls, FlashAttention) and bypassed and "_dot_atten" not in names:
        raise InputError(
            f"OWN_LAYERS has {cls.__name__}, whose {bypassed[0]} flash attention would never "
            "call. Use ATTENTION='plain'."
        )


def _configs(layer: pax_fiddle.Config, slot: str) -> list[pax_fiddle.Config]:
    if slot == "norms":
        return [layer.ln_tpl, layer.tr_fflayer_tpl.ln_tpl]
    return [layer.tr_atten_tpl if slot == "attention" else layer.tr_fflayer_tpl]


def edit_layer(layer: pax_fiddle.Config, kind: OwnLayers, variant: Hashable) -> None:
    for slot in cast(tuple[str, ...], variant):
        own = _class_for(slot, choice := kind.choices[slot])
        for config in _configs(layer, slot):
            cls = _in_place_of(slot, own, fdl.get_callable(config))
            _require_no_bypass(cls)
            fdl.update_callable(config, cls, drop_invalid_args=True)
            config.set(**_fields_for(slot, own, choice))


def _swapped_in(layer: pax_fiddle.Config) -> list[pax_fiddle.Config]:
    """The parts of a template that have a user's subclass of some working layer."""
    configs = (value for value, _ in daglish.iterate(layer) if isinstance(value, fdl.Config))
    return [
        config
        for config in configs
        if isinstance(cls := fdl.get_callable(config), type)
        and issubclass(cls, base_layer.BaseLayer)
        and not issubclass(cls, layers.BaseActivation)
        and _stock(cls) not in (cls, *_ABSTRACT)
    ]


def measure(
    task_p: pax_fiddle.Config, variables: pytypes.NestedHParams, kind: OwnLayers
) -> list[Measured] | None:
    """Traces one of each sort of layer with the user's classes, and again without them."""
    own, seq_len = tracing.stack_in(task_p.model), getattr(kind.experiment, "MAX_SEQ_LEN", None)
    if own is None or not seq_len:
        return None
    plain, variants = own.clone(), dict(own.variants or {})
    chosen = variants.pop(OwnLayers.__name__, None)
    plain.variants, swapped = variants, _swapped_in(plain.transformer_layer_params_tpl)
    for config in swapped:
        fdl.update_callable(config, _stock(fdl.get_callable(config)), drop_invalid_args=True)
    sorts = collections.defaultdict[Hashable, list[int]](list)
    for number in range(kind.NUM_LAYERS):
        if swapped or (chosen and chosen[number]):
            sorts[tuple(each[number] for each in (own.variants or {}).values())].append(number)
    groups = []
    for numbers in sorts.values():
        after, before = (tracing.trace(stack, numbers[0], seq_len) for stack in (own, plain))
        groups.append(_difference(numbers, before, after))
    return groups or None


def _difference(numbers: list[int], before: tracing.Traced, after: tracing.Traced) -> Measured:
    dropped = [w for name, w in before.weights.items() if after.weights.get(name) != w]
    added = [w for name, w in after.weights.items() if before.weights.get(name) != w]
    flops = after.flops - before.flops
    # A table that is looked up has the shape of a matrix too, but costs no products.
    products = flops + 6 * sum(weight.count for weight in dropped if weight.is_matrix)
    are_applied = products >= 6 * sum(weight.count for weight in added if weight.result)
    return Measured(
        layers=numbers,
        added=[
            MeasuredWeight(
                name=weight.name,
                dimensions=[(size, role and role.name) for size, role in weight.dimensions],
                is_matrix=weight.is_matrix,
                is_timed=are_applied and weight.result is not None,
                trains=weight.trains,
            )
            for weight in added
        ],
        dropped=[name for weight in dropped for name in sorted(patterns.apart(weight.name))],
        flops=flops,
        kept=after.kept - before.kept,
    )
