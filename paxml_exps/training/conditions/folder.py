"""The conditions on a job folder: it is empty, or it holds the run that is about to go on."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Protocol

import msgspec
from etils import epath

from paxml_exps import storage
from paxml_exps.catalog.attributes import ATTRIBUTES, SOURCES_OF_WEIGHTS, source_of_weights
from paxml_exps.catalog.spec import ACCEPT, STEPS, Spec
from paxml_exps.errors import InputError
from paxml_exps.formats import imported, job_folder, metrics_file
from paxml_exps.formats.checkpoint_files import NOTES, CheckpointFiles, find_checkpoint, note_in
from paxml_exps.formats.record import Makeup, RunRecord
from paxml_exps.provenance import makeup, refusals
from paxml_exps.provenance.comparison import (
    Difference,
    Kind,
    changed_attributes,
    code_of,
    differences,
)
from paxml_exps.training.conditions import base, budget

_MAY_SHAPE_WEIGHTS = ("Model", "Memory and precision", "Pipeline")
_NEVER_CHANGE = {
    Kind.TOKENIZER: "its tokenizer",
    Kind.OPTIMIZER: "the kind of its optimizer's state",
    Kind.FIRST_WEIGHTS: "its first weights",
}


class Misfits(Protocol):
    """Gives a line for each weight of a checkpoint that differs, as `fit.misfits` does."""

    def __call__(self, checkpoint: epath.Path, *, carries: bool = False) -> list[str]: ...


@dataclasses.dataclass(frozen=True)
class FolderContents:
    record: RunRecord | None  # None if the run never got as far as its first checkpoint
    good: dict[int, epath.Path]
    bad: list[int]  # the steps whose checkpoints have damaged metadata


def survey(folder: storage.Location) -> FolderContents:
    """Refuses a folder that a run can neither begin in nor go on in."""
    files, earlier = CheckpointFiles(folder), job_folder.read_record(folder)
    if earlier and (record := RunRecord.of(earlier)).has_only_weights:
        raise InputError(
            f"{folder} holds {imported.kind_of(record)}, and stays as it is. Train on them in "
            f"another job folder: {imported.how_to_train(folder)}"
        )
    ours = [name for name in (NOTES, job_folder.METRICS_FILE) if (folder / name).exists()]
    if ours and not job_folder.has_run_files(folder):
        raise InputError(
            f"{folder} holds no run, and a run would replace its {ours[0]}. Use a new folder."
        )
    steps = files.steps()
    has_losses = sum("loss" in row for row in metrics_file.rows_in(folder)) > 0
    verdicts = storage.in_parallel(lambda step: files.has_bad_metadata(step, steps[step]), steps)
    bad = [step for step, is_bad in zip(steps, verdicts, strict=True) if is_bad]
    good = {step: path for step, path in steps.items() if step not in bad}
    never_saved = earlier.get(job_folder.SAVED_STEP, 0) is None
    if not good and (bad or (has_losses and not never_saved)):
        raise InputError(
            f"{folder} holds a run, but no checkpoint that it could go on from. "
            "Use another job folder, or move that run aside (--fresh)."
        )
    return FolderContents(RunRecord.of(earlier) if earlier and good else None, good, bad)


def with_host_count(before: Makeup, checkpoint: epath.Path) -> Makeup:
    """Formats 1 and 2 have the hosts of a stream only in the notes of their checkpoints."""
    if before.stated is not None or not (note := note_in(checkpoint)):
        return before
    return before.replaced(
        input=msgspec.structs.replace(before.input, hosts=note.stream.get("hosts"))
    )


def _is_its_source(earlier: RunRecord, given: str) -> bool:
    """A parent that has moved on, has been moved or is gone is still the run's parent."""
    first, named = earlier.first_weights, source_of_weights(earlier.attributes)
    if named is None or named == given:
        return named == given
    with contextlib.suppress(InputError):
        step, checkpoint = find_checkpoint(given)
        if first is None:  # formats 1 and 2 know it only by its path
            named = makeup.parent_of(earlier.attributes, earlier.working_directory) or named
            return find_checkpoint(named)[1].parent == checkpoint.parent
        found = makeup.first_weights(given, step, checkpoint)
        is_whole_run = checkpoint.name != storage.at(given).name
        if found.run_id and is_whole_run and step >= first.step:
            return found.run_id == first.run_id
        return (found.step, found.checksum) == (first.step, first.checksum)
    return True


def _other_source(earlier: RunRecord, now: Makeup) -> list[Difference]:
    """Only a new run reads its first weights, so a resume may leave them out."""
    if (given := source_of_weights(now.attributes)) is None or _is_its_source(earlier, given):
        return []
    there = earlier.first_weights or source_of_weights(earlier.attributes) or "random ones"
    return [Difference(Kind.FIRST_WEIGHTS, "the first weights", there, given, SOURCES_OF_WEIGHTS)]


def _may_misfit(earlier: RunRecord, now: Makeup, found: Sequence[Difference]) -> bool:
    names = filter(ATTRIBUTES.__contains__, changed_attributes(earlier.attributes, now.attributes))
    return (
        any(ATTRIBUTES[name].group in _MAY_SHAPE_WEIGHTS for name in names)
        or any(each.kind in (Kind.CODE, Kind.CLASS) or each.is_of_the_model for each in found)
        or not all(makeup.TASK in code_of(each) for each in (earlier, now))
    )


def require_same_run(
    spec: Spec, now: Makeup, there: FolderContents, misfits: Misfits, last_step: int | None
) -> None:
    """Refuses what would change the run's result, unless the user accepts that and it can be."""
    earlier, newest = there.record, there.good[step := max(there.good)]
    head, found = f"{(folder := newest.parent.parent)} holds a different run", list[Difference]()
    if earlier:
        found = differences(with_host_count(earlier, newest), now, spec)
        found += _other_source(earlier, now)
    unfit = misfits(newest) if not earlier or _may_misfit(earlier, now, found) else []
    if not any(each.kind is Kind.FIRST_WEIGHTS for each in found):
        base.require_found(newest, source_of_weights(now.attributes))
    if earlier and budget.is_changed(earlier, now) and (spec.attributes.get(ACCEPT) or not found):
        budget.require_countable(spec, now, step, newest)
    if not (found or unfit):
        return
    if earlier and unfit and not found:  # such as layers that are no longer scanned
        changed = changed_attributes(earlier.attributes, now.attributes)
        found = [Difference(Kind.SETTING, n, a, b, (n,)) for n, (a, b) in changed.items()]
        found = [each for each in found if each.subject != STEPS]
    way_back = [refusals.way_back(found, earlier, spec, folder)] if earlier and found else []
    never = [said for kind, said in _NEVER_CHANGE.items() if any(e.kind is kind for e in found)]
    if never := never + ["the shapes of its weights"] * bool(unfit):
        advice = (
            f"A run cannot change {' or '.join(never)}. Use another job folder, or move that run "
            "aside (--fresh). INITIAL_WEIGHTS starts a new run from an old one's weights."
        )
    elif last_step is not None and last_step <= step:
        advice = f"It has reached step {step:,}, so a change would need more --steps to act on."
        advice += " Else use another job folder."
    elif refusals.is_accepted(spec, f"From step {step:,} on, the run changes", found):
        return
    else:
        advice = refusals.TO_ACCEPT
    raise refusals.refusal(head, [*found, *unfit], *way_back, advice)
