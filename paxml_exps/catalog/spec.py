"""Spec: what is known about an experiment without importing it."""

import dataclasses
import functools
import types
from collections.abc import Mapping
from typing import Any, cast

from paxml_exps import secrecy
from paxml_exps.catalog.attributes import ATTRIBUTES, Attributes
from paxml_exps.catalog.attributes.budget import BUDGETS
from paxml_exps.catalog.budgets.following import INPUTS, Derivation, Statements, budget_behind
from paxml_exps.catalog.budgets.following import STEPS as STEPS
from paxml_exps.catalog.source import is_library
from paxml_exps.catalog.terms.traits import Trait

OVERRIDE = "--set"
CODE = "task()"  # the origin of a value that a class's own code put in place of its attribute's
ACCEPT = "ACCEPT_CHANGES"  # it is about one start, so no record holds it
SWEEP = "SWEEP"  # any class may have it, and only `sweep` reads it


@dataclasses.dataclass(frozen=True)
class Setting:
    """An attribute's resolved value, as plain JSON: dtypes, enums and classes go by name."""

    value: Any
    origin: str  # the class that set it, OVERRIDE, CODE, or the budget that it follows from
    by_user: bool = False  # not set by a class of ours or of Pax's
    declared: bool = True  # some class of ours or of Pax's has it
    read_by_user: bool = False  # the user's own code reads it
    computed_from: tuple[str, ...] = ()  # the attributes in the expression that set it


def without_secrets(settings: Mapping[str, Setting]) -> dict[str, Setting]:
    """No Spec holds a secret. Only the user's own attributes can be one, and we read none."""
    own = secrecy.withheld(
        {name: each.value for name, each in settings.items() if not each.declared}
    )
    return {**settings, **{n: dataclasses.replace(settings[n], value=v) for n, v in own.items()}}


@dataclasses.dataclass(frozen=True)
class Built:
    """What was read off the real model of a class that has code of its own."""

    attributes: Mapping[str, Any]  # those that would build it, whether or not the class has them
    optimizer: str  # the name of its class
    optimizer_bytes: float | None  # of state a weight, where no formula of ours knows them
    unmodelled: str | None  # completes "It has ...": what formulas cannot cost
    # By the name of a kind of layer, what its module has measured in the real model.
    measured: Mapping[str, object] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Spec:
    path: str
    summary: str
    traits: frozenset[Trait]
    settings: Mapping[str, Setting]
    stated: Mapping[str, Setting] = dataclasses.field(default_factory=dict)  # what CODE replaced
    built: Built | None = None
    code: Mapping[str, Mapping[str, str]] | None = None  # what its own code builds, once examined
    # What a budget follows from. It is None for a class that has neither a budget nor overrides.
    statements: Statements | None = dataclasses.field(default=None, compare=False)
    unbudgeted: Mapping[str, Setting] = dataclasses.field(default_factory=dict)  # what it replaced

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: setting.value for name, setting in self.settings.items()}

    @functools.cached_property
    def values(self) -> Attributes:
        """The attributes as an object, for functions that also take a real experiment."""
        known = {n: s.value for n, s in self.settings.items() if s.declared or s.read_by_user}
        return cast(Attributes, types.SimpleNamespace(**known))

    @property
    def overrides(self) -> list[str]:
        settings = {**self.settings, **self.unbudgeted}
        return [name for name, setting in settings.items() if setting.origin == OVERRIDE]

    @property
    def derivation(self) -> Derivation:
        """What follows from TRAIN_TOKENS and BATCH_TOKENS."""
        return self.statements.derivation if self.statements else Derivation()

    @property
    def epochs(self) -> float | None:
        """The run's length, where the data decides its steps. An override of the steps wins."""
        return None if STEPS in self.overrides else vars(self.values).get("NUM_TRAIN_EPOCHS")

    @property
    def reads_data(self) -> bool:
        """Whether it trains on DATA, and not on an input or a SeqIO task of its own."""
        has_own = self.has(Trait.OWN_INPUT) or self.attributes.get("TRAIN_MIXTURE")
        return self.has(Trait.C4) and not has_own

    @property
    def is_mixture(self) -> bool:
        """Whether DATA names several corpora."""
        data = self.attributes.get("DATA")
        return self.reads_data and isinstance(data, list | dict) and len(data) > 1

    @property
    def own_classes(self) -> dict[str, list[str]]:
        """The attributes that hold classes of the user's own, each with the paths of those."""
        found = dict[str, list[str]]()
        for name, setting in self.settings.items():
            if name in ATTRIBUTES and (each_class := ATTRIBUTES[name].type.with_classes):
                each_class(setting.value, (paths := list[object]()).append)
                found |= {name: list(map(str, paths))} if paths else {}
        for name in ("ACTIVATION_CLS", "MODEL_CLASS"):
            if "." in (path := str(self.attributes.get(name))) and not is_library(path):
                found[name] = [path]
        return found

    @property
    def has_own_code(self) -> bool:
        return self.has(Trait.CUSTOM) or bool(self.own_classes)

    def has(self, trait: Trait) -> bool:
        return trait in self.traits

    def overridden(self, overrides: Mapping[str, object]) -> "Spec":
        moves_budget = not INPUTS.isdisjoint(overrides)
        settings = self._without_budget() if moves_budget else dict(self.settings)
        for name, value in overrides.items():
            before = settings.get(name, Setting(None, OVERRIDE))
            settings[name] = dataclasses.replace(
                before,
                value=value,
                origin=OVERRIDE,
                by_user=True,
                declared=before.declared or name == STEPS,
                computed_from=(),
            )
        settings |= without_secrets({name: settings[name] for name in overrides})
        spec = dataclasses.replace(self, settings=settings)
        if not moves_budget:
            return spec
        stated = self.statements or Statements.of([self.attributes], {})
        return spec.budgeted(stated.with_flags(overrides))

    def _without_budget(self) -> dict[str, Setting]:
        derived = {n for n in self.derivation.values if self.settings[n].origin != CODE}
        return {
            name: self.unbudgeted[name] if name in derived else setting
            for name, setting in self.settings.items()
            if name not in derived or name in self.unbudgeted
        }

    def budgeted(self, statements: Statements) -> "Spec":
        """Puts what a budget decides in place of the stated values, unless code overrules those."""
        settings, unbudgeted = dict(self.settings), {}
        for name, value in statements.derivation.values.items():
            before = self.settings.get(name)
            if before and before.origin == CODE:
                continue
            is_read = bool(before and before.read_by_user)
            settings[name] = Setting(value, budget_behind(name), by_user=True, read_by_user=is_read)
            if before:
                unbudgeted[name] = dataclasses.replace(before, value=statements.values[name])
        return dataclasses.replace(
            self, settings=settings, statements=statements, unbudgeted=unbudgeted
        )

    def budget_written_out(self) -> dict[str, object]:
        """The overrides that give the same experiment without a budget."""
        budgets = [name for name in BUDGETS if self.attributes.get(name)]
        return {**self.derivation.values, **dict.fromkeys(budgets)}

    def overruled(self, values: Mapping[str, object]) -> "Spec":
        """Takes the values that the class's code builds, in place of those that it states."""
        real = {
            name: Setting(value, CODE, False, before.declared, before.read_by_user)
            for name, value in values.items()
            for before in [self.settings[name]]
        }
        stated = {**{name: self.settings[name] for name in values}, **self.stated}
        return dataclasses.replace(self, settings={**self.settings, **real}, stated=stated)

    def as_stated(self) -> "Spec":
        return dataclasses.replace(self, settings={**self.settings, **self.stated}, stated={})

    def to_json(self) -> dict[str, object]:
        optional = {
            "stated": _to_json(self.stated),
            "built": self.built and vars(self.built),
            "code": self.code,
            "statements": self.statements and dataclasses.asdict(self.statements),
            "unbudgeted": _to_json(self.unbudgeted),
        }
        return {
            "path": self.path,
            "summary": self.summary,
            "traits": sorted(trait.value for trait in self.traits),
            "settings": _to_json(self.settings),
            **{key: value for key, value in optional.items() if value},
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Spec":
        return cls(
            data["path"],
            data["summary"],
            frozenset(map(Trait, data["traits"])),
            _from_json(data["settings"]),
            _from_json(data.get("stated", {})),
            Built(**data["built"]) if "built" in data else None,
            data.get("code"),
            Statements(**data["statements"]) if "statements" in data else None,
            _from_json(data.get("unbudgeted", {})),
        )


def _to_json(settings: Mapping[str, Setting]) -> dict[str, object]:
    defaults = dataclasses.asdict(Setting(..., ""))
    return {
        name: {key: value for key, value in vars(setting).items() if value != defaults[key]}
        for name, setting in settings.items()
    }


def _from_json(data: Mapping[str, Any]) -> dict[str, Setting]:
    return {
        name: Setting(**{**fields, "computed_from": tuple(fields.get("computed_from", ()))})
        for name, fields in data.items()
    }
