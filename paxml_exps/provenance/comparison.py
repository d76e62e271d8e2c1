"""The differences between two makeups that can change a result."""

import dataclasses
import enum
import re
from collections.abc import Iterator, Mapping
from typing import TypeVar

from paxml_exps import secrecy
from paxml_exps.catalog import weights_meaning
from paxml_exps.catalog.attributes import ATTRIBUTES, Fact, names_with
from paxml_exps.catalog.attributes.budget import BUDGETS
from paxml_exps.catalog.schedule import UNSET_POINTS
from paxml_exps.catalog.spec import CODE, SWEEP, Spec
from paxml_exps.formats.record import Makeup
from paxml_exps.provenance.makeup import (
    OF_THE_BATCH,
    TASK,
    decides_result,
    idle_among,
    without_own_code,
)

_UNSET = "as the recipe has it"
_SHOWN_DIGITS = 8
_PASSES = "GRADIENT_ACCUMULATION_STEPS"
_OF_THE_DATA = (
    *("DATA", "TOKENIZER", "RESET_AT_DOCUMENTS"),
    *("TRAIN_MIXTURE", "TRAIN_SPLIT", "EVAL_MIXTURE", "EVAL_SPLIT"),
)
# The fields of a model that matter only while it trains.
_OF_TRAINING = re.compile(r"dropout|init|z_loss|balance|label_smoothing|dtype|freeze")
# The class of a part of each layer, and an attribute that holds such classes.
_OF_A_LAYER = re.compile(r"(tr_atten|tr_fflayer|ln|layer_params)_tpl\.cls$|model's \w+\.")

_Value = TypeVar("_Value")


class Kind(enum.Enum):
    SETTING = enum.auto()
    BATCH = enum.auto()  # its size, or the hosts that read it
    CLASS = enum.auto()
    CODE = enum.auto()
    DATA = enum.auto()
    TOKENIZER = enum.auto()
    OPTIMIZER = enum.auto()  # its state is of another kind
    FIRST_WEIGHTS = enum.auto()


@dataclasses.dataclass(frozen=True)
class Difference:
    kind: Kind
    subject: str
    there: object
    here: object
    attributes: tuple[str, ...] = ()  # by which a user would cause it, or undo it
    is_of_the_model: bool = False  # the same weights would compute something else
    is_idle: bool = False  # today's settings ignore it, unlike the earlier ones

    @property
    def is_new_layer(self) -> bool:
        """Whether one side has a layer of the user's own where the other has the recipe's."""
        return _UNSET in (self.there, self.here) and bool(_OF_A_LAYER.search(self.subject))

    def __str__(self) -> str:
        return f"{self.subject}: {self.there} there, {self.here} here"


def changed_attributes(
    before: Mapping[str, _Value], now: Mapping[str, _Value]
) -> dict[str, list[_Value]]:
    """Returns the old and new value of each changed attribute, even if it changes no result."""
    return {
        k: [before[k], now[k]] for k in now if k in before and secrecy.differ(before[k], now[k])
    }


def code_of(makeup: Makeup) -> Mapping[str, Mapping[str, str]]:
    """Returns the recorded code.

    Earlier releases recorded none, but a built-in experiment is known to have none.
    """
    is_built_in = makeup.experiment.startswith("paxml_exps.params.")
    return makeup.code or (without_own_code() if is_built_in else {})


def _with_later_attributes(before: Makeup, now: Makeup) -> dict[str, object]:
    """A record lacks the attributes that a later release added, and ran as at their defaults."""
    rows = {name: ATTRIBUTES[name] for name in now.attributes if name in ATTRIBUTES}
    stated = {n: row.default for n, row in rows.items() if row.family and n in (now.stated or ())}
    former = {name: row.formerly for name, row in rows.items() if row.formerly is not ...}
    return stated | former | before.attributes


def _unset_points(before: Makeup, now: Makeup) -> dict[str, int]:
    """A class need not have these attributes, so one side may state what the other lacks."""
    if before.stated is None or "LR_SCHEDULE" in now.attributes:
        return {}
    stated = {*before.stated, *(now.stated or ())}
    return {name: step for name, step in UNSET_POINTS.items() if name in stated}


def _settings(before: Makeup, now: Makeup) -> Iterator[Difference]:
    was = _with_later_attributes(before, now)
    is_same_class = before.experiment == now.experiment
    of_model = weights_meaning.differences(was, now.attributes, is_same_class=is_same_class)
    of_state = weights_meaning.state_changes(was, now.attributes) if before.attributes else {}
    unset = _unset_points(before, now)
    others = {
        name: values
        for name, values in changed_attributes(unset | was, unset | now.attributes).items()
        if decides_result(name) and name not in weights_meaning.NAMES
    }
    budgets = [name for name in BUDGETS if was.get(name) != now.attributes.get(name)]
    for name, (there, here) in (others | of_model | of_state).items():
        if (now.stated or {}).get(name) != CODE:  # or else it shows in what the code builds
            kind = Kind.OPTIMIZER if name in of_state else Kind.SETTING
            names: tuple[str, ...] = (name, "DATA") if name == "DATA_WEIGHTS" else (name,)
            followed = [(each.stated or {}).get(name) in BUDGETS for each in (before, now)]
            if budgets and any(followed):
                names = (*budgets,) if all(followed) else (name, *budgets)
            yield Difference(kind, name, there, here, names, name in of_model)


def _code(before: Makeup, now: Makeup, spec: Spec | None) -> Iterator[Difference]:
    """An attribute of the user's own counts by what it builds, where that is known."""
    theirs, ours, found = code_of(before), code_of(now), list[Difference]()
    changed = changed_attributes(before.attributes, now.attributes)
    own = {name: both for name, both in changed.items() if name not in (*ATTRIBUTES, SWEEP)}
    read = (name for name in changed if spec and spec.settings[name].read_by_user)
    causes = tuple(dict.fromkeys([*own, *read]))
    for part in filter(theirs.__contains__, ours):
        for field in sorted({*theirs[part], *ours[part]}):
            there, here = (each[part].get(field, _UNSET) for each in (theirs, ours))
            if secrecy.differ(there, here):
                is_model = part == TASK and field.startswith("model")
                computes = is_model and not _OF_TRAINING.search(field)
                subject = f"the code's {field}"
                found.append(Difference(Kind.CODE, subject, there, here, causes, computes))
    is_known = TASK in theirs and TASK in ours
    for name, (there, here) in own.items() if found or not is_known else ():
        yield Difference(Kind.SETTING, name, there, here, (name,))
    yield from found
    has_same_recipes = is_known and before.recipes is not None and before.recipes == now.recipes
    if before.experiment != now.experiment and not has_same_recipes:
        yield Difference(Kind.CLASS, "the experiment", before.experiment, now.experiment)


def _differ(there: object, here: object) -> bool:
    return None not in (there, here) and there != here


def _takes_passes_apart(attributes: Mapping[str, object]) -> bool:
    return any(
        attributes.get(name) and all(map(attributes.get, ATTRIBUTES[name].needs))
        for name in names_with(Fact.OF_ACCUMULATION)
    )


def _batch(before: Makeup, now: Makeup) -> Iterator[Difference]:
    there, here = before.input, now.input
    if _differ(there.global_batch, here.global_batch):
        sizes = there.global_batch, here.global_batch
        yield Difference(Kind.BATCH, "the global batch", *sizes, OF_THE_BATCH)
    elif there.global_batch is None:
        for name, both in changed_attributes(before.attributes, now.attributes).items():
            if name in OF_THE_BATCH:
                yield Difference(Kind.BATCH, name, both[0], both[1], (name,))
    elif _takes_passes_apart(now.attributes):
        first, second = (each.attributes.get(_PASSES) for each in (before, now))
        if _differ(first, second):
            subject = "the passes of a step, each of which has its own balance loss"
            yield Difference(Kind.BATCH, subject, first, second, OF_THE_BATCH)
    if _differ(there.hosts, here.hosts):
        subject = "the hosts, whose number decides the order of a stream (not of a token store)"
        yield Difference(Kind.BATCH, subject, there.hosts, here.hosts, OF_THE_BATCH)


def _files(
    kind: Kind,
    subject: str,
    name: str,
    both: tuple[Makeup, Makeup],
    *digests: tuple[str | None, str | None],
) -> Iterator[Difference]:
    """Yields one difference if any pair of digests shows it.

    Each side is described by its attribute `name`.
    """
    if pair := next((pair for pair in digests if _differ(*pair)), None):
        there, here = (
            f"{makeup.attributes.get(name) or 'its own'} "
            f"({' '.join(word[:_SHOWN_DIGITS] for word in (digest or '').split())})"
            for makeup, digest in zip(both, pair, strict=True)
        )
        yield Difference(kind, subject, there, here, _OF_THE_DATA)


def _data(before: Makeup, now: Makeup) -> Iterator[Difference]:
    both, a, b = (before, now), before.input, now.input
    digests = (a.tokenizer, b.tokenizer), (a.vocabulary, b.vocabulary)
    for found in _files(Kind.TOKENIZER, "the tokenizer", "TOKENIZER", both, *digests):
        yield dataclasses.replace(found, is_of_the_model=True)
    digests = (a.data, b.data), (a.contents, b.contents)
    yield from _files(Kind.DATA, "the training data", "DATA", both, *digests)
    for name in dict.fromkeys([*now.validation, *now.validation_contents]):
        digests = (
            (before.validation.get(name), now.validation.get(name)),
            (before.validation_contents.get(name), now.validation_contents.get(name)),
        )
        subject = "the validation data" + f" of {name}" * (len(now.validation) > 1)
        yield from _files(Kind.DATA, subject, "DATA", both, *digests)


def _first_weights(before: Makeup, now: Makeup) -> Iterator[Difference]:
    there, here = before.first_weights, now.first_weights
    if there and here and (there.step != here.step or _differ(there.checksum, here.checksum)):
        is_named_alike = str(there) == str(here)
        a, b = (f"{each}" + f" ({each.checksum})" * is_named_alike for each in (there, here))
        yield Difference(Kind.FIRST_WEIGHTS, "the first weights", a, b)


def differences(before: Makeup, now: Makeup, spec: Spec | None = None) -> list[Difference]:
    """Returns what is known to differ.

    With the Spec of `now`, settings that it ignores do not count.
    """
    settings = [*_settings(before, now)]
    others = [*_code(before, now, spec), *_batch(before, now), *_data(before, now)]
    others += _first_weights(before, now)
    if spec and settings:
        known = [each for each in settings if each.subject in spec.settings]
        idle = idle_among(spec, {each.subject: each.here for each in known})
        was = _with_later_attributes(before, now)
        was_idle = idle_among(spec, {n: was[n] for each in known if (n := each.subject) in was})
        settings = [
            dataclasses.replace(each, is_idle=each.subject in idle)
            for each in settings
            if each.subject not in idle & was_idle
        ]
    return [*settings, *others]
