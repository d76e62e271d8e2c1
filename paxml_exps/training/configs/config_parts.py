"""The parts of a task's config, by the names that attributes' rows give them."""

import functools
import pkgutil
from collections.abc import Mapping

import fiddle as fdl
from praxis import layers, optimizers, pax_fiddle

from paxml_exps.catalog.attributes import (
    Attribute,
    is_left_alone,
)
from paxml_exps.modeling.optimizers.layerwise import Layerwise

_ABSENT = object()


def is_a(config: object, *classes: type) -> bool:
    cls = fdl.get_callable(config) if isinstance(config, fdl.Buildable) else None
    return isinstance(cls, type) and issubclass(cls, classes)


def stack_of(
    task_p: pax_fiddle.Config,
) -> tuple[pax_fiddle.Config, pax_fiddle.Config, pax_fiddle.Config]:
    """A language model's pipeline, scan and stack of layers. Each is None where it has none."""
    found, inner = (
        [],
        getattr(getattr(task_p.model, "lm_tpl", None), "stacked_transformer_tpl", None),
    )
    for cls, field in (
        (layers.PipelinedTransformer, "pipeline_stage"),
        (layers.StackedTransformerRepeated, "block"),
    ):
        found.append(inner if is_a(inner, cls) else None)
        inner = inner if found[-1] is None else getattr(inner, field)
    return found[0], found[1], inner if is_a(inner, layers.StackedTransformer) else None


def parts_of(task_p: pax_fiddle.Config) -> dict[str, pax_fiddle.Config]:
    """The parts that this task has, by their names."""
    optimizer = getattr(task_p.train.learner, "optimizer", None)
    parts = {"train": task_p.train, "optimizer": optimizer}
    parts["adam"] = optimizer if is_a(optimizer, optimizers.Adam, Layerwise) else None
    parts["rule"] = optimizer if is_a(optimizer, Layerwise) else None
    pipeline, _, stack = stack_of(task_p)
    if stack is not None:
        lm, layer = task_p.model.lm_tpl, stack.transformer_layer_params_tpl
        own = lm.separate_embedding_tpl
        parts.update(lm=lm, pipeline=pipeline, stack=stack, softmax=lm.softmax_tpl)
        parts["embedding"] = lm.softmax_tpl if own is None else own
        if is_a(layer, layers.Transformer):
            parts.update(layer=layer, attention=layer.tr_atten_tpl, block=layer.tr_fflayer_tpl)
    return {name: part for name, part in parts.items() if part is not None}


def _holder(parts: Mapping[str, pax_fiddle.Config], row: Attribute) -> tuple[object, str]:
    part, *path, last = (row.field or "").split(".")
    return functools.reduce(lambda c, name: getattr(c, name, None), path, parts.get(part)), last


def read(
    parts: Mapping[str, pax_fiddle.Config], rows: Mapping[str, Attribute]
) -> dict[str, object]:
    """The values of those attributes whose fields the parts have.

    Golden files leave out a field that is None, so that may stand for an optional row's default.
    """
    values = {name: getattr(*_holder(parts, row), _ABSENT) for name, row in rows.items()}
    for name, row in rows.items():
        if values[name] is None and row.is_optional and not row.type.accepts(None):
            values[name] = row.default
    return {name: value for name, value in values.items() if value is not _ABSENT}


def write(
    parts: Mapping[str, pax_fiddle.Config], rows: Mapping[str, Attribute], experiment: object
) -> None:
    """An optional attribute that is at its default, or idle, leaves the config as it is."""
    for name, row in rows.items():
        is_idle = (
            row.is_optional and row.needs and not any(getattr(experiment, n) for n in row.needs)
        )
        if is_left_alone(name, value := getattr(experiment, name)) or is_idle:
            continue
        if row.wiring:
            pkgutil.resolve_name(f"paxml_exps.modeling.{row.wiring}")(
                parts[row.part or ""], experiment
            )
        else:
            setattr(*_holder(parts, row), value)
