"""Comparing two experiments."""

import dataclasses
from collections.abc import Mapping

from paxml_exps import notes
from paxml_exps.api.results import Result, with_notes
from paxml_exps.catalog.spec import Trait
from paxml_exps.lookup.entries import Entry

Differing = dict[str, dict[str, object]]  # by key, the value under "a" and "b" where each has one


@dataclasses.dataclass(frozen=True, kw_only=True)
class Diff(Result):
    """It has either `attributes` and `figures`, or with `fiddle` the fields of the `config`."""

    a: str
    b: str
    attributes: Differing | None = None
    figures: Differing | None = None
    config: Differing | None = None

    @property
    def sections(self) -> dict[str, Differing]:
        found = {"attributes": self.attributes, "figures": self.figures, "config": self.config}
        return {title: rows for title, rows in found.items() if rows is not None}

    def to_json(self) -> dict[str, object]:
        return {"a": self.a, "b": self.b, **self.sections}


def _differing(a: Mapping[str, object], b: Mapping[str, object]) -> Differing:
    sides = {"a": a, "b": b}
    return {
        key: {side: values[key] for side, values in sides.items() if key in values}
        for key in {**a, **b}
        if key not in a or key not in b or a[key] != b[key]
    }


@with_notes
def diff(a: Entry, b: Entry, *, fiddle: bool = False) -> Diff:
    first, second = a.examine(), b.examine()
    figures = [side.require_figures().flat() for side in (first, second)]
    found = Diff(a=first.spec.path, b=second.spec.path)
    if fiddle:
        return dataclasses.replace(found, config=_differing(a.config_fields(), b.config_fields()))
    if found.a != found.b and any(side.spec.has(Trait.CUSTOM) for side in (first, second)):
        notes.note("Their own code may differ in more than this. --fiddle compares all of it.")
    attributes = _differing(first.spec.attributes, second.spec.attributes)
    return dataclasses.replace(found, attributes=attributes, figures=_differing(*figures))
