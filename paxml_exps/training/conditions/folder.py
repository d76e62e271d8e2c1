"""The conditions on a job folder, and on the checkpoint that a new run starts from."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath

from paxml_exps import storage
from paxml_exps.catalog import weights_meaning
from paxml_exps.catalog.attributes import ATTRIBUTES, Fact, names_with, source_of_weights
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.errors import InputError
from paxml_exps.storage import imported, job_folder, metrics_file
from paxml_exps.storage.checkpoint_files import NOTES, CheckpointFiles, find_checkpoint

Misfits = Callable[[epath.Path], list[str]]  # a line for each weight of a checkpoint that differs

_NAMES = {"global_batch": "the global batch", "seq_len": "the sequence length"}
_LEAVE_WEIGHTS_ALONE = ("Run", "Checkpoints", "Hosts", "Reporting", "Schedule", "Optimizer")


@dataclasses.dataclass(frozen=True)
class Survey:
    record: dict[str, Any]  # empty if the run never got as far as its first checkpoint
    good: dict[int, epath.Path]
    bad: list[int]  # the steps whose checkpoints have damaged metadata


def survey(folder: storage.Location) -> Survey:
    """Refuses a folder that a run can neither begin in nor go on in."""
    files, earlier = CheckpointFiles(folder), job_folder.read_record(folder)
    if imported.KEY in earlier:
        raise InputError(
            f"{folder} holds imported weights, and stays as it is. Train on them in another job "
            f"folder: {imported.how_to_train(folder)}"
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
    return Survey(earlier if good else {}, good, bad)


def _differences(earlier: dict[str, Any], spec: Spec, batches: Mapping[str, Any]) -> list[str]:
    lines = []
    if earlier.get("experiment", spec.path) != spec.path:
        lines.append(f"  the experiment: {earlier['experiment']} there, {spec.path} here")
    for key, was in earlier.get("input", {}).items():
        if key in ("data", "is_stored") or not was or batches.get(key) in (was, None):
            continue
        if key == "tokenizer":
            there, here = (a.get("TOKENIZER") for a in (earlier["attributes"], spec.attributes))
            lines.append(f"  the tokenizer: {there} there, and {here} here is another")
        else:
            lines.append(f"  {_NAMES[key]}: {was} there, {batches[key]} here")
    return lines


def require_same_run(
    spec: Spec, batches: Mapping[str, Any], found: Survey, misfits: Misfits
) -> dict[str, list[Any]]:
    """Returns the attributes that differ, where the run can go on with them."""
    earlier, newest = found.record, found.good[max(found.good)]
    before = earlier.get("attributes", {})
    changed = job_folder.changed_attributes(before, spec.attributes)
    lines = _differences(earlier, spec, batches)
    if other_state := before and weights_meaning.state_changes(before, spec.attributes):
        changed |= other_state
        lines.append("  the optimizer's state is of another kind; INITIAL_WEIGHTS leaves it out")
    names = set(changed) - set(names_with(Fact.PATH))
    groups = {ATTRIBUTES[name].group if name in ATTRIBUTES else None for name in names}
    may_misfit = not earlier or spec.has(Trait.CUSTOM) or groups - set(_LEAVE_WEIGHTS_ALONE)
    if not lines and may_misfit:
        lines = misfits(newest)
    if not lines:
        return changed
    if earlier.get("experiment") == spec.path:
        lines = [f"  {name}: {a} there, {b} here" for name, (a, b) in changed.items()] + lines
    raise InputError(
        "\n".join([f"{newest.parent.parent} holds a different run:", *lines])
        + "\nUse the same settings or another job folder, or move that run aside (--fresh). "
        "INITIAL_CHECKPOINT starts a new run from an old one's weights."
    )


def _require_parent(spec: Spec, batches: Mapping[str, Any], step: int, job_dir: epath.Path) -> None:
    parent, record = spec.values.BRANCH_FROM, job_folder.read_record(job_dir)
    if imported.KEY in record:
        raise InputError(f"{parent} holds no run to go on with. {imported.how_to_train(parent)}")
    before = weights_meaning.attributes_at(record, step)
    other = list(weights_meaning.state_changes(before, spec.attributes)) if before else []
    theirs = record.get("input", {}).get("tokenizer")
    if theirs and theirs != batches.get("tokenizer", theirs):
        other.append("the tokenizer")
    if other:
        raise InputError(
            f"A branch cannot change {' or '.join(other)} of {parent}. Use its settings, or start "
            "a new run from its weights with INITIAL_WEIGHTS."
        )


def require_fit(name: str, checkpoint: epath.Path, misfits: Misfits) -> None:
    if lines := misfits(checkpoint):
        head = f"The weights in {checkpoint} do not fit {name}:"
        raise InputError("\n".join([head, *lines, "Use the attributes that it was trained with."]))


def require_initial(
    spec: Spec, batches: Mapping[str, Any], misfits: Misfits, moved_aside: storage.Address | None
) -> epath.Path | None:
    """The checkpoint that a new run starts from, if any. --fresh has a folder `moved_aside`."""
    if (initial := source_of_weights(spec.attributes)) is None:
        return None
    step, checkpoint = find_checkpoint(initial)
    if spec.values.BRANCH_FROM:
        _require_parent(spec, batches, step, checkpoint.parent.parent)
    if moved_aside and epath.Path(str(moved_aside)) in checkpoint.parents:
        raise InputError(f"--fresh would move {initial} aside. Use another job folder.")
    require_fit(spec.name, checkpoint, misfits)
    return checkpoint
