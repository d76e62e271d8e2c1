"""The coordinate check of an experiment, in a process that leaves any chips alone."""

import dataclasses
import functools
import multiprocessing
import os

import msgspec

from paxml_exps.api.results import Result, with_notes
from paxml_exps.catalog import checks, source
from paxml_exps.catalog.parametrization import probes
from paxml_exps.catalog.parametrization.probes import Growth
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.lookup import memo
from paxml_exps.lookup.entries import Entry, quiet_pax
from paxml_exps.stack.state import require_pax
from paxml_exps.training.environment import collect_garbage_seldom, flags_for_tiny_models
from paxml_exps.workers import ByValue, in_a_worker

_Models = dict[str, dict[str, object]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Coordinates(Result):
    name: str
    parametrization: str | None
    passed: bool
    culprit: str | None  # the first layer whose output grows
    verdict: str
    layers: list[Growth]  # in the order of the forward pass, by width and then by depth


def growths_here(entry: Entry, models: _Models) -> list[Growth]:
    from paxml_exps.inspection import coordinates

    try:
        return coordinates.growths(lambda **more: entry.with_values(more).load(), models)
    except ExpsError:
        raise
    except Exception as problem:
        reason = source.explain(problem, [cls.__module__ for cls in entry.real_class().__mro__])
        raise InputError(
            f"{entry.name} does not work at the sizes of the coordinate check. {reason}"
        ) from None


def _in_child(packed: ByValue[Entry], models: _Models) -> list[Growth]:
    collect_garbage_seldom()
    os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS=flags_for_tiny_models(1))
    with quiet_pax():
        from paxml_exps.lookup import modules

        layers = growths_here(entry := packed.open(), models)
        if entry.key:
            answer = msgspec.to_builtins(layers)
            memo.remember(["coordinates", entry.key], answer, modules.sources())
        return layers


def _growths(entry: Entry, models: _Models) -> list[Growth]:
    if entry.key and (answer := memo.recall(["coordinates", entry.key])):
        return msgspec.convert(answer, list[Growth])
    return in_a_worker(
        multiprocessing.get_context("spawn"),
        functools.partial(_in_child, ByValue(entry), models),
        if_it_crashes="The coordinate check crashed, perhaps for lack of memory.",
    )


def _verdict(layers: list[Growth], culprit: Growth | None, is_parametrized: bool) -> str:
    times = {"width": probes.WIDER, "depth": probes.DEEPER}
    if culprit is None:
        ways = " or ".join(dict.fromkeys(f"{times[g.along]} times the {g.along}" for g in layers))
        most = max(each.growth for each in layers)
        return f"The coordinate check passed: at {ways}, no output grows over {most:.2f} times."
    advice = (
        "Look in that layer for a sum or a factor that follows the model's size."
        if is_parametrized
        else "Set PARAMETRIZATION to let a rate carry over."
    )
    return (
        f"The coordinate check failed: at {times[culprit.along]} times the {culprit.along}, the "
        f"output of {culprit.cls} ({culprit.layer}) grows {culprit.growth:.3g} times. {advice}"
    )


@with_notes
def coordinates(entry: Entry) -> Coordinates:
    require_pax()
    checks.require_no_errors((checked := entry.examine()).findings)
    layers = _growths(entry, probes.models_of(checked.spec.as_stated()))
    culprit = next((each for each in layers if each.growth > probes.MOST_GROWTH), None)
    kind = checked.spec.attributes.get("PARAMETRIZATION")
    return Coordinates(
        name=entry.name,
        parametrization=kind,
        passed=culprit is None,
        culprit=culprit.layer if culprit else None,
        verdict=_verdict(layers, culprit, bool(kind)),
        layers=layers,
    )
