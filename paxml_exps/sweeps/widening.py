"""Whether a command's trials can be compared with those that a sweep's folder already has."""

import dataclasses
from collections.abc import Callable, Iterator

from paxml_exps import storage
from paxml_exps.catalog.spec import ACCEPT, STEPS, Spec
from paxml_exps.formats import job_folder
from paxml_exps.formats.record import Makeup
from paxml_exps.provenance import makeup, refusals
from paxml_exps.provenance.comparison import Difference, Kind, changed_attributes, differences
from paxml_exps.sweeps.record import SweepRecord, Trial

_OF_THE_LENGTH = (STEPS, "NUM_TRAIN_EPOCHS", "TARGET_LOG_PPLX")  # which one run may change freely
_OF_CONTENT = (Kind.CLASS, Kind.CODE, Kind.DATA, Kind.TOKENIZER, Kind.FIRST_WEIGHTS)

MakeupAt = Callable[[Trial, Makeup], Makeup | None]  # what a recorded trial would be today


def _of_another_kind(earlier: SweepRecord, new: SweepRecord) -> list[str]:
    pairs: dict[str, list[object]] = {}
    pairs["the kind"] = ["a ladder" if each.full_flops else "a sweep" for each in (earlier, new)]
    if new.halve_at:  # without it, the trials that were stopped go on
        pairs["--halve-at"] = [earlier.halve_at or None, new.halve_at]
    return [f"{name}: {a} there, {b} here" for name, (a, b) in pairs.items() if a != b]


def _in_settings(earlier: SweepRecord, new: SweepRecord, spec: Spec) -> Iterator[Difference]:
    found = differences(earlier.shared, new.shared, spec)
    for name, (was, now) in changed_attributes(earlier.attributes, new.attributes).items():
        found += [Difference(Kind.SETTING, name, was, now, (name,))] * (name in _OF_THE_LENGTH)
    for each in found:
        # A ladder's rungs are derived from the values that they override.
        is_swept = all(trial.overrides.keys() & {*each.attributes} for trial in earlier.trials)
        is_swept &= not earlier.full_flops
        if each.kind is not Kind.CLASS and not is_swept:
            yield each


def _in_content(
    folder: storage.Location, earlier: SweepRecord, at: MakeupAt
) -> Iterator[Difference]:
    for trial in earlier.trials:
        before = job_folder.read_typed(folder / trial.folder)
        if before and (now := at(trial, before)):
            # Without a digest of the training data, a record tells nothing of any data.
            kinds = (
                _OF_CONTENT if before.input.data else {*_OF_CONTENT} - {Kind.TOKENIZER, Kind.DATA}
            )
            yield from (each for each in differences(before, now) if each.kind in kinds)


def continued(
    folder: storage.Location, earlier: SweepRecord, new: SweepRecord, spec: Spec, at: MakeupAt
) -> SweepRecord:
    """Returns the new record with the earlier trials. It refuses an unaccepted difference."""
    head = f"{folder} holds a different sweep"
    if lines := _of_another_kind(earlier, new):
        raise refusals.refusal(head, lines, "Use the same settings, or another folder.")
    both = (*_in_settings(earlier, new, spec), *_in_content(folder, earlier, at))
    found = {str(each): each for each in both if str(each) not in earlier.accepted}
    if found and not spec.attributes.get(ACCEPT):
        way_back = refusals.way_back([*found.values()], earlier.shared, spec, None)
        advice = "The new trials could not be compared with the earlier ones."
        raise refusals.refusal(head, found, advice, way_back, refusals.TO_ACCEPT)
    shared = makeup.descending(earlier.shared, new.shared)
    return dataclasses.replace(
        new,
        halve_at=earlier.halve_at,
        trials=earlier.trials,
        stated=shared.stated,
        release=shared.release,
        accepted=[*earlier.accepted, *found],
    )
