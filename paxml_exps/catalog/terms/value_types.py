"""The types of attributes, over plain (JSON) values."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any, TypeGuard

from paxml_exps.catalog.names import did_you_mean
from paxml_exps.catalog.terms.axes import ROLES

MOST_DEVICES = 2**20
MOST_SEQUENCES = 2**30  # of a global batch


@dataclasses.dataclass(frozen=True)
class Type:
    description: str  # completes "must be ..."
    accepts: Callable[[Any], bool]
    choices: tuple[str, ...] = ()
    is_text: bool = False
    limit: float = 1e38  # on the size of a number, and of each in a list; float32 holds it
    # For a value that holds users' classes: a copy of it, with a function applied to each of them.
    with_classes: Callable[[object, Callable[[object], object]], object] | None = None

    def up_to(self, limit: float) -> "Type":
        return dataclasses.replace(self, limit=limit)

    def is_exceeded_by(self, value: object) -> bool:
        value = list(value.values()) if isinstance(value, dict) else value
        items = value if isinstance(value, list) else [value]
        return any(isinstance(item, int | float) and abs(item) > self.limit for item in items)

    @property
    def bound(self) -> str:
        return f"at most {self.limit:,.0f}" if self.limit < 1e12 else f"at most {self.limit:g}"

    def refusal(self, name: str, value: object, written: str) -> str | None:
        """What to say of a value that an attribute of this type cannot have."""
        written = written if len(written) <= 80 else f"{written[:20]}... ({len(written)} long)"
        if self.is_exceeded_by(value):
            return f"{name} must be {self.description}; {self.bound} in size, not {written}."
        if self.accepts(value):
            return None
        hint = did_you_mean(str(value), self.choices)
        return f"{name} must be {self.description}, not {written}.{hint}"

    def or_none(self) -> "Type":
        return dataclasses.replace(
            self,
            description=f"{self.description}, or None",
            accepts=lambda value: value is None or self.accepts(value),
        )


def _is_int(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_number(value: object) -> TypeGuard[float]:
    return _is_int(value) or (isinstance(value, float) and math.isfinite(value))


def _list_of(accepts: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda value: isinstance(value, list) and bool(value) and all(map(accepts, value))


def one_of(*choices: str) -> Type:
    return Type(f"one of {', '.join(choices)}", lambda value: value in choices, choices, True)


def class_among(*choices: str) -> Type:
    """A Praxis class by its name, or any class by its import path."""
    return Type(
        f"one of {', '.join(choices)}, or a class of your own (module.Class)",
        lambda value: value in choices or bool(re.fullmatch(r"(?!\d)\w+(\.[\w<>]+)+", str(value))),
        choices,
        is_text=True,
    )


def _are_distinct(axes: list[object], allowed: tuple[object, ...]) -> bool:
    return all(axis in allowed for axis in axes) and len(set(axes)) == len(axes)


_BATCH_AXES = ("stage", "replica", "data")
_WEIGHT_AXES = ("replica", "data", "mdl", 0, 1, 2)

BOOL = Type("True or False", lambda value: isinstance(value, int) and value in (0, 1))
_INT64 = 2**63 - 1
COUNT = Type("a whole number above 0", lambda value: _is_int(value) and value > 0).up_to(_INT64)
WHOLE = Type("a whole number, 0 or more", lambda value: _is_int(value) and value >= 0).up_to(_INT64)
SIZE = COUNT.up_to(2**24)  # of one dimension of an array
DEPTH = COUNT.up_to(1024)
# Pax takes 1e5 where it only compares a number of steps.
STEPS = Type(
    "a whole number, 0 or more", lambda value: _is_number(value) and value >= 0 and value % 1 == 0
).up_to(_INT64)
NUMBER = Type("a number", _is_number)
POSITIVE = Type("a number above 0", lambda value: _is_number(value) and value > 0)
NON_NEGATIVE = Type("a number, 0 or more", lambda value: _is_number(value) and value >= 0)
FRACTION = Type("a number from 0 to below 1", lambda value: _is_number(value) and 0 <= value < 1)
TEXT = Type("text", lambda value: isinstance(value, str) and bool(value), is_text=True)
MESH = Type(
    "a list of whole numbers above 0, such as [1, 4, 2]",
    _list_of(COUNT.accepts),
    limit=MOST_DEVICES,
)
NAMED_MESH = Type(
    f"{MESH.description}, or such numbers by axis ({', '.join(ROLES)}), as in {{'data': 4}}",
    lambda value: (
        value.keys() <= ROLES.keys() and all(map(COUNT.accepts, value.values()))
        if isinstance(value, dict)
        else MESH.accepts(value)
    ),
    limit=MOST_DEVICES,
)
AXES = Type(
    "one of the mesh axes stage, replica and data, or a list of them",
    lambda value: _are_distinct(value if isinstance(value, list) else [value], _BATCH_AXES),
    is_text=True,
)
SPLIT = Type(
    "two of replica, data and mdl, by name or number, with -1 for none",
    lambda value: (
        isinstance(value, list)
        and len(value) == 2
        and _are_distinct([axis for axis in value if axis not in (-1, None)], _WEIGHT_AXES)
    ),
)
INTERVAL = Type(
    "a whole number above 0", lambda value: STEPS.accepts(value) and value > 0, limit=_INT64
)
