"""Miniatures of every family, and changes to them that follow from the table of attributes."""

import dataclasses
import functools
import itertools
from random import Random

from helpers import SPECS

from paxml_exps.catalog import checks, miniature
from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.attributes.budget import BUDGETS
from paxml_exps.catalog.checks import effect
from paxml_exps.catalog.mesh import declared_mesh
from paxml_exps.catalog.schedule import PREFIXES
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.catalog.terms.value_types import BOOL

DEVICES = 4
CONTROLS = ("Run", "Checkpoints", "Hosts", "Reporting")
FAMILIES = sorted({spec.traits: spec.name for spec in reversed(SPECS.values())}.values())
_LISTS = {
    "three axes": [[1, 2, 2], [1, 4, 1]],
    "four axes": [[2, 1, 1, 2], [2, 1, 2, 1]],
    "an axis": ["replica"],
    "axes by name": [["replica", "data"]],
    "axes by number": [[-1, 2]],
}


def kinds(name, present):
    """The other values that an attribute's type takes, by kind. A kind's first one is moderate."""
    type_ = ATTRIBUTES[name].type
    if type_ is BOOL:
        return {str(not present): [not present]}
    found = {"None": [None], **{choice: [choice] for choice in type_.choices}, **_LISTS}
    if type_.accepts("word"):
        found = {"None": [None], "a word": ["word"], "a path": ["some/path"]}
    is_whole = not type_.accepts(0.5)
    size = abs(present) if isinstance(present, int | float) else 0
    first = 1e-9 if present == 0 and not is_whole else 2
    found |= {
        "zero": [0],
        "negative": [-1],
        "smaller": [size // 2 if is_whole else size / 2] if size > is_whole else [],
        "larger": [2 * size or first, 4 * size or 0.5, 8, 10_000],
        "one": [1] if is_whole or not type_.accepts(2) else [],
        "whole, as a float": [float(2 * size or 2)] if is_whole else [],
    }
    if name == "TRAIN_TOKENS":  # 10,000 are just the steps that a miniature has anyway
        found["larger"].append(40_000)
    accepted = {
        kind: [value for value in values if value != present and type_.accepts(value)]
        for kind, values in found.items()
    }
    return {kind: values for kind, values in accepted.items() if values}


@dataclasses.dataclass(frozen=True)
class Case:
    """A miniature, and changes to it."""

    name: str
    small: dict
    changes: dict = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, name):
        spec = SPECS[name]
        mesh = [2, 1, 1, 1] if spec.has(Trait.PIPELINE) else [1, 1, 1]
        given = {"ICI_MESH_SHAPE": mesh, "DCN_MESH_SHAPE": [1] * len(mesh)}
        given["MESH_SHAPE"] = [2, 2, 1]
        for prefix in PREFIXES.values():  # a miniature shortens only the schedule in use
            points = {"WARMUP": 2, "DECAY_START": 6, "DECAY_END": 2 * miniature.STEPS}
            given |= {f"{prefix}_{part}": step for part, step in points.items()}
        given = {key: value for key, value in given.items() if key in spec.settings}
        return cls(name, given | miniature.shrink(spec.overridden(given)))

    @property
    def overrides(self):
        return self.small | self.changes

    @functools.cached_property
    def spec(self) -> Spec:
        return SPECS[self.name].overridden(self.overrides)

    def changed(self, name, value):
        return dataclasses.replace(self, changes={**self.changes, name: value})

    @functools.cached_property
    def _findings(self):
        return checks.check(self.spec)

    @property
    def is_refused(self):
        return bool(checks.errors_in(self._findings))

    def named_with(self, words):
        """The attributes of the findings that have these words."""
        return {each.attribute for each in self._findings if words in each.message}

    @property
    def idle(self):
        return self.named_with("has no effect")


def _options(case):
    """Without those that name a file or a service, or that set the length of the run.

    The controls of a run are left to the family that compiles soonest.
    """
    for name, present in case.spec.attributes.items():
        row = ATTRIBUTES[name]
        is_name = row.type.accepts("word") and (present is None or name == "DATA")
        if is_name or name.startswith(("NUM_TRAIN_", "MAX_EPOCHS", "HELLASWAG_", "SAMPLE_")):
            continue
        is_control = row.group in CONTROLS and name != "GRADIENT_ACCUMULATION_STEPS"
        if case.spec.has(Trait.MLP) or not (is_control or name == "PERCORE_EVAL_BATCH_SIZE"):
            yield from ((name, kind, values[0]) for kind, values in kinds(name, present).items())


def _should_learn(case):
    if case.is_refused or case.idle & case.changes.keys():
        return False
    if case.changes.keys() & set(BUDGETS):  # which may leave a few steps, of a token or two
        return False
    if case.named_with("may never learn") or not case.spec.values.LEARNING_RATE:  # None is 2e-5
        return False
    if case.named_with("would be random"):  # a run refuses adapters without first weights
        return False
    if case.spec.has(Trait.CHOSEN_SCHEDULE) and case.named_with("inside the warm-up"):
        return False
    mesh = declared_mesh(case.spec.values)
    return mesh is None or mesh.devices in ([DEVICES] if case.spec.has(Trait.MLP) else (1, 2, 4))


def _dormant(case):
    """The attributes that would have no effect, whatever they were set to."""
    return {each.attribute for each in effect.idle(case.spec.overridden(case.spec.attributes))}


def covering(seed):
    """Cases that between them try each kind of value of each attribute, many in each."""
    random, tried, families = Random(seed), set(), list(FAMILIES)
    random.shuffle(families)

    def add(case, options):
        dormant = _dormant(case)
        for name, kind, value in options:
            is_open = name not in case.changes and name not in dormant
            if is_open and _should_learn(changed := case.changed(name, value)):
                case = changed
                tried.add((name, kind))
        return case

    for turn in itertools.count():
        if not families:
            return
        if turn >= len(FAMILIES):  # each has had its turn. A pipeline takes longest
            families.sort(key=lambda name: SPECS[name].has(Trait.PIPELINE))
        case, count = Case.of(families.pop(0)), len(tried)
        options = random.sample(options := list(_options(case)), len(options))
        switches = [each for each in options if isinstance(each[2], bool | str)]
        untried = [each for each in options if each[:2] not in tried]
        dormant = _dormant(case)
        case = add(case, untried)
        # A switch, even one that was tried before, may give effect to other attributes.
        waiting = [each for each in untried if each[0] in dormant]
        case = add(case, waiting)
        for name, _, value in switches:
            waiting = [each for each in waiting if each[:2] not in tried]
            switched, dormant = case.changed(name, value), _dormant(case)
            woken = dormant - _dormant(switched) if name not in case.changes else ()
            if (ready := [each for each in waiting if each[0] in woken]) and _should_learn(
                switched
            ):
                more = add(switched, ready)
                case = case if more is switched else more
        if len(tried) > count:
            families.append(case.name)
            again = [each for each in switches if isinstance(each[2], bool)]
            yield add(case, random.sample(again, len(again) // 4))
