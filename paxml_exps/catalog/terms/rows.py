"""A row: all that is true of one attribute."""

import dataclasses
import enum
from typing import Any

from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import Type


class Fact(enum.Enum):
    PATH = "It names a file or a folder."
    SHAPES = "It shows in the shapes of the weights."
    SAME_SCORES = "It changes how a model trains, and not what its weights compute."
    ARRANGEMENT = "It arranges a computation whose result is the same."
    OPTIMIZER_STATE = "It shows in the shapes of the optimizer's state."
    REAL_RUN = "A miniature turns it off."
    ZERO_IS_DEFAULT_UPSTREAM = "Pax's own classes replace 0 by a default."
    FREE = "It cannot change what a run learns, so a run may change it between starts."
    OF_ACCUMULATION = "If it is on, the passes that a step is divided into change its result."
    GOLDEN = "Golden files list it even at its default."
    NEVER_GOLDEN = "Golden files leave it out at any value, since no config holds it."


class View:
    """An instance of a class with rows gives an experiment's values, or else the rows' defaults."""

    def __init__(self, experiment: object) -> None:
        self.experiment = experiment


@dataclasses.dataclass(frozen=True)
class Attribute:
    """Attributes:
    needs: It has an effect only if one of these is on.
    field: Where a config holds it: a part that `config_parts` names, and a path below that.
    family: The recipe that declares it with `default`, and sets its field. None: its
        classes do both themselves.
    wiring: A function below `modeling` that takes the part and the experiment, where setting
        the field is not enough.
    formerly: Set where a default has changed since release 0.2.0. A run of that time keeps the
        value that it recorded, or this one if it recorded none, unless the user states another.
    """

    group: str
    type: Type
    meaning: str
    facts: frozenset[Fact] = frozenset()
    needs: tuple[str, ...] = ()
    field: str | None = None
    family: Trait | None = None
    default: Any = None
    wiring: str | None = None
    formerly: object = ...
    name: str = ""

    def __set_name__(self, owner: object, name: str) -> None:
        object.__setattr__(self, "name", name)

    def __get__(self, view: "View | None", owner: object) -> object:
        return self if view is None else getattr(view.experiment, self.name, self.default)

    @property
    def part(self) -> str | None:
        return self.field and self.field.partition(".")[0]

    @property
    def is_optional(self) -> bool:
        """At its default it changes nothing, so golden files and exports leave it out."""
        return self.family is not None and Fact.GOLDEN not in self.facts


def row(type_: Type, meaning: str, *facts: Fact, needs: str = "", **more: Any) -> Any:
    """Makes the row for a field of a group's class. `needs` lists attributes, with spaces."""
    return Attribute("", type_, meaning, frozenset(facts), tuple(needs.split()), **more)
