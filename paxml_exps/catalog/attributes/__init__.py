"""Every attribute that the recipes read: one row each, with all that is true of it."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, cast

from paxml_exps.catalog.attributes import budget, data, layout, optimizer, run
from paxml_exps.catalog.attributes.optimizer import COSINE as COSINE
from paxml_exps.catalog.attributes.optimizer import EXPONENTIAL as EXPONENTIAL
from paxml_exps.catalog.attributes.optimizer import FLAT as FLAT
from paxml_exps.catalog.attributes.optimizer import LINEAR as LINEAR
from paxml_exps.catalog.layers import shared_rows, table
from paxml_exps.catalog.layers.shared_rows import ACTIVATIONS as ACTIVATIONS
from paxml_exps.catalog.layers.shared_rows import DTYPES as DTYPES
from paxml_exps.catalog.layers.shared_rows import MODELS as MODELS
from paxml_exps.catalog.layers.shared_rows import REMAT_POLICIES as REMAT_POLICIES
from paxml_exps.catalog.layers.shared_rows import STORED_DTYPES as STORED_DTYPES
from paxml_exps.catalog.terms.rows import Attribute as Attribute
from paxml_exps.catalog.terms.rows import Fact as Fact


class Attributes(
    shared_rows.Model,
    shared_rows.Memory,
    layout.Mesh,
    layout.Pipeline,
    data.Data,
    optimizer.Optimizer,
    optimizer.Schedule,
    budget.Budget,
    run.RunControls,
    run.Checkpoints,
    run.Hosts,
    run.Reporting,
):
    """The type of an experiment's plain values. Each experiment has only some of them.

    The attributes of a kind of layer are not among them. An instance of that kind reads those.
    """


def _all_rows() -> Iterator[Attribute]:
    for group in Attributes.__bases__:
        for found in vars(group).values():
            if isinstance(found, Attribute):
                if found is vars(shared_rows.Model)["RELATIVE_BIAS"]:  # the rare ones come last
                    yield from _rows_of_kinds()
                yield dataclasses.replace(found, group=group.__doc__ or "")


def _rows_of_kinds() -> Iterator[Attribute]:
    for kind in table.KINDS.values():
        for found in kind.rows().values():
            yield dataclasses.replace(found, group="Model", family=kind.FAMILY)


ATTRIBUTES: dict[str, Attribute] = {row.name: row for row in _all_rows()}


def names_with(fact: Fact) -> tuple[str, ...]:
    return tuple(name for name, row in ATTRIBUTES.items() if fact in row.facts)


def rows_in(*parts: str) -> dict[str, Attribute]:
    """The rows whose field is in one of these parts of a config."""
    return {name: row for name, row in ATTRIBUTES.items() if row.part in parts}


def is_left_alone(name: str, value: object) -> bool:
    """Whether it is an optional attribute at its default."""
    row = ATTRIBUTES.get(name)
    return row is not None and row.is_optional and value == row.default


class _Lenient:
    def __init__(self, experiment: object) -> None:
        self._experiment = experiment

    def __getattr__(self, name: str) -> object:
        return getattr(self._experiment, name, ATTRIBUTES[name].default)


def lenient(experiment: object) -> Attributes:
    """A view in which an attribute that the experiment lacks is None, or its row's default."""
    return cast(Attributes, _Lenient(experiment))


SOURCES_OF_WEIGHTS = ("BRANCH_FROM", "INITIAL_CHECKPOINT", "INITIAL_WEIGHTS")


def source_of_weights(attributes: Mapping[str, Any]) -> str | None:
    """The checkpoint that a run starts from."""
    return next(filter(None, map(attributes.get, SOURCES_OF_WEIGHTS)), None)
