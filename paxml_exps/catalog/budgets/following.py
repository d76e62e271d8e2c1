"""What follows from TRAIN_TOKENS and BATCH_TOKENS. Specs and real experiments both ask here.

A class states its schedule in its own steps. When a later class or a flag gives the run another
length in tokens, the schedule is stretched to it. It therefore matters who stated what.
"""

import dataclasses
import functools
import types
from collections.abc import Mapping, Sequence
from typing import cast

from paxml_exps.catalog.attributes import ATTRIBUTES, FLAT, Attributes
from paxml_exps.catalog.attributes.budget import BATCH_TOKENS, BUDGETS, TRAIN_TOKENS, tokens_in
from paxml_exps.catalog.budgets.batch import EACH, OF_THE_BATCH, PASSES, batch_for
from paxml_exps.catalog.mesh import batch_on, declared_mesh, global_batch
from paxml_exps.catalog.schedule import PREFIXES, Schedule, chosen_schedule, default_schedule
from paxml_exps.errors import InputError

Values = Mapping[str, object]

STEPS = "NUM_TRAIN_STEPS"  # an override of it works on any experiment, even one that lacks it
EPOCHS = "NUM_TRAIN_EPOCHS"
_PARTS = {"WARMUP": "warmup_steps", "DECAY_START": "decay_start", "DECAY_END": "decay_end"}
_WITHOUT_A_CHOICE = {"WARMUP_END": "warmup_steps", "DECAY_END": "decay_end"}  # of LR_SCHEDULE
_WITH_A_CHOICE = {f"{prefix}_{part}" for prefix in PREFIXES.values() for part in _PARTS}
POINTS = frozenset({*_WITH_A_CHOICE, *_WITHOUT_A_CHOICE})
FOLLOWERS = POINTS | {STEPS, EPOCHS, *OF_THE_BATCH}
INPUTS = FOLLOWERS | {
    *BUDGETS,
    *("ICI_MESH_SHAPE", "DCN_MESH_SHAPE", "MESH_SHAPE", "MAX_SEQ_LEN", "PERCORE_EVAL_BATCH_SIZE"),
    *("NUM_STAGES", "CIRCULAR_REPEAT", "STREAM_IO", "LR_SCHEDULE"),
    *("SCHEDULE_FREE", "SCHEDULE_FREE_BETA"),
}
# A schedule needs these too, but its steps do not depend on them.
_RATES = dict.fromkeys(
    ("LEARNING_RATE", *(f"{p}_{part}" for p in PREFIXES.values() for part in ("MIN_RATIO", "MAX"))),
    1.0,
)
_WARMUPS_A_RUN = 10  # a run whose rate stays flat is at least so many times its warm-up


@dataclasses.dataclass(frozen=True)
class Derivation:
    values: Values = dataclasses.field(default_factory=dict)  # in place of the stated ones
    steps: int | None = None  # that TRAIN_TOKENS takes, even if the run is told to end elsewhere
    problem: str | None = None  # why nothing follows. It begins with an attribute's name


def _merged(layers: Sequence[Values]) -> dict[str, object]:
    return {name: value for layer in layers for name, value in layer.items()}


def _viewed(values: Values) -> Attributes:
    return cast(Attributes, types.SimpleNamespace(**_RATES, **values))


def _require_basis(values: Values) -> None:
    """Raises InputError unless the tokens of a step can be told from these values."""
    for name, value in values.items():
        if refusal := ATTRIBUTES[name].type.refusal(name, value, repr(value)):
            raise InputError(refusal)
    name = next(filter(values.get, BUDGETS))
    if not {EACH, PASSES, STEPS, EPOCHS, "MAX_SEQ_LEN"} <= values.keys():
        raise InputError(
            f"{name} needs a model and a dataset of paxml_exps.params, whose steps and batch it "
            "can set. Build on those, or give the batch and the steps themselves."
        )
    if (mesh := declared_mesh(a := _viewed(values))) is None:
        raise InputError(
            f"{name} needs a mesh, and this experiment uses pmap, whose batch grows with the "
            f"attached devices. Build on an SPMD experiment, or give {EACH} and {STEPS}."
        )
    if not len(mesh.axes) == len(mesh.ici) == len(mesh.dcn):
        raise InputError(f"{name} needs a mesh with a size for each of {', '.join(mesh.axes)}.")
    if not batch_on(mesh.devices, a.PERCORE_BATCH_SIZE):
        raise InputError(
            f"{EACH} ({values[EACH]}) x {mesh.devices} devices is less than one sequence. "
            f"Use at least {EACH}={1 / mesh.devices}."
        )


def _batch_and_steps(values: Values) -> tuple[Values, int | None]:
    _require_basis(values)
    a, batch = _viewed(values), dict[str, object]()
    if (mesh := declared_mesh(a)) and (tokens := tokens_in(values.get(BATCH_TOKENS))):
        batch = batch_for(tokens, a, mesh)
    if not (tokens := tokens_in(values.get(TRAIN_TOKENS))):
        return batch, None
    a_step = (global_batch(_viewed({**values, **batch})) or 1) * a.MAX_SEQ_LEN
    if tokens < a_step:
        raise InputError(
            f"{TRAIN_TOKENS} ({tokens:,}) is less than one step of {a_step:,} tokens. It counts "
            f"the tokens of the whole run: 1,000 steps are {TRAIN_TOKENS}={1000 * a_step}."
        )
    return batch, round(tokens / a_step)


def _chooses_schedule(values: Values) -> bool:
    return {"LR_SCHEDULE", *_WITH_A_CHOICE} <= values.keys()


def _schedule(values: Values) -> Schedule:
    a = _viewed(values)
    return chosen_schedule(a, global_batch(a)) if _chooses_schedule(values) else default_schedule(a)


def _fields_of_points(values: Values) -> Mapping[str, str]:
    """Returns the field of a Schedule behind each attribute that places one of its points."""
    if not _chooses_schedule(values):
        return _WITHOUT_A_CHOICE
    names = {f"{PREFIXES[str(values['LR_SCHEDULE'])]}_{part}": f for part, f in _PARTS.items()}
    # A decay without a start of its own begins after the warm-up, wherever that ends.
    return {n: f for n, f in names.items() if f != "decay_start" or values[n] is not None}


@dataclasses.dataclass(frozen=True)
class Statements:
    """The values of INPUTS as they were written.

    Attributes:
        layers: What each class states, from the base up, and last what the flags state. All
            classes below the first one with a budget are one layer.
        computed: The points of the schedule that are properties. They are left to the user's code.
    """

    layers: Sequence[Values]
    computed: Sequence[str] = ()

    @classmethod
    def of(
        cls, classes: Sequence[Values], flags: Values, computed: Sequence[str] = ()
    ) -> "Statements":
        budgeted = (n for n, layer in enumerate(classes) if any(map(layer.get, BUDGETS)))
        first = next(budgeted, len(classes))
        layers = (_merged(classes[:first]), *filter(None, classes[first:]), flags)
        return cls([{n: v for n, v in each.items() if n in INPUTS} for each in layers], computed)

    def with_flags(self, flags: Values) -> "Statements":
        last = {**self.layers[-1], **{n: v for n, v in flags.items() if n in INPUTS}}
        return Statements([*self.layers[:-1], last], [n for n in self.computed if n not in flags])

    @functools.cached_property
    def values(self) -> Values:
        return _merged(self.layers)

    def level(self, name: str) -> int:
        """Returns the last layer that states the attribute."""
        return max((n for n, layer in enumerate(self.layers) if name in layer), default=0)

    def _length_behind(self, name: str, batch: Values) -> int | None:
        """Returns the steps that the author of a point had in mind, or None if they are unknown."""
        upto = self.level(name) + 1
        if (then := _merged(self.layers[:upto])).get(TRAIN_TOKENS):
            try:
                return _batch_and_steps(then)[1]
            except InputError:  # that class is not a whole experiment by itself
                return None
        while not self.layers[upto].get(TRAIN_TOKENS):
            upto += 1
        points = {n: v for n, v in _merged(self.layers[:upto]).items() if n in POINTS}
        others = {n: v for n, v in self.values.items() if n not in POINTS}
        return max(int(_schedule({**others, **batch, **points}).decay_end), 1)

    def _points(self, batch: Values, steps: int) -> Values:
        schedule, fields = _schedule({**self.values, **batch}), _fields_of_points(self.values)
        free = {name: field for name, field in fields.items() if name not in self.computed}
        if schedule.kind == FLAT:  # whose warm-up stays if it can, so that a run can be extended
            name = next(iter(fields))
            is_meant = _merged(self.layers[: self.level(name) + 1]).get(TRAIN_TOKENS)
            is_long = schedule.warmup_steps > (most := steps // _WARMUPS_A_RUN)
            return {name: most} if is_long and name in free and not is_meant else {}
        lengths = {name: self._length_behind(name, batch) or steps for name in free}
        moved = {name: steps / span for name, span in lengths.items() if span != steps}
        # A point that follows another, or that code computes, must not hold the later ones back.
        shares = {field: 0.0 for field in _PARTS.values() if field not in free.values()}
        stretched = schedule.stretched(**shares, **{fields[n]: share for n, share in moved.items()})
        return {name: getattr(stretched, fields[name]) for name in moved}

    def _length(self, steps: int) -> Values:
        """Steps or epochs that are stated after the budget end the run, and leave its schedule."""
        level = self.level(TRAIN_TOKENS)
        rivals = [name for name in (STEPS, EPOCHS) if self.values[name] is not None]
        later = [name for name in rivals if self.level(name) >= level]
        for name in later:
            is_early_stop = name == STEPS and level == len(self.layers) - 1
            if self.level(name) == level and not is_early_stop:
                raise InputError(
                    f"{TRAIN_TOKENS} and {name} ({self.values[name]}) are stated together, and "
                    "each sets the run's length. Remove one of them."
                )
        return ({} if later else {STEPS: steps}) | dict.fromkeys({*rivals} - {STEPS, *later})

    @functools.cached_property
    def derivation(self) -> Derivation:
        if all(self.values.get(name) is None for name in BUDGETS):
            return Derivation()
        try:
            batch, steps = _batch_and_steps(self.values)
            if steps is None:
                return Derivation(batch)
            return Derivation({**batch, **self._length(steps), **self._points(batch, steps)}, steps)
        except InputError as problem:
            return Derivation(problem=str(problem))


def budget_behind(name: str) -> str:
    """Returns the budget that sets one of the FOLLOWERS."""
    return BATCH_TOKENS if name in OF_THE_BATCH else TRAIN_TOKENS
