"""Whether a ladder's rungs are parametrized, and the coordinate check before they train."""

import dataclasses

from paxml_exps import notes
from paxml_exps.api.reviewing.coordinates import Coordinates, coordinates
from paxml_exps.catalog.parametrization import COMPLETEP, Parametrization, refusals
from paxml_exps.catalog.spec import Spec
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.lookup.entries import Entry
from paxml_exps.sweeps.record import SweepRecord

_NAME = "PARAMETRIZATION"


@dataclasses.dataclass(frozen=True)
class Carrying:
    overrides: dict[str, object] = dataclasses.field(default_factory=dict)  # of every rung
    check: Coordinates | None = None


def _as_standard(reason: str) -> Carrying:
    notes.note(f"The rungs are standard models, which the rate may suit less well: {reason}")
    return Carrying()


def carrying(entry: Entry, spec: Spec, earlier: SweepRecord | None, *, dry_run: bool) -> Carrying:
    """By default the full experiment is the base, so it stays the model that the user wrote."""
    a, overrides = Parametrization(spec.values), dict[str, object]()
    begun = earlier.trials if earlier else []
    was_based_here = any(_NAME in trial.overrides for trial in begun)
    if not a.PARAMETRIZATION:
        if _NAME in spec.settings and spec.settings[_NAME].by_user:
            if was_based_here:
                raise InputError(
                    f"The folder's ladder has parametrized rungs. Leave out {_NAME}=None, or use "
                    "another folder."
                )
            return Carrying()
        if begun and not was_based_here:
            return _as_standard("the ladder in this folder began with those.")
        if reason := refusals.obstacle(spec):
            return _as_standard(f"{_NAME} is not worked out for {reason}.")
        overrides = a.based_here(COMPLETEP)
    try:
        check = coordinates(entry.with_values(overrides))
    except ExpsError as problem:
        if dry_run:  # which also works where Pax does not
            notes.note(f"The coordinate check did not run. {problem}")
            return Carrying(overrides)
        if isinstance(problem, InputError) and overrides and not begun:
            return _as_standard(str(problem))
        raise
    if not check.passed:
        raise ExpsError(f"{check.verdict} For standard rungs, pass --set {_NAME}=None.")
    return Carrying(overrides, check)
