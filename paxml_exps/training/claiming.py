"""Taking a job folder for a run: locking it, and refusing one that holds a different run."""

import collections
import contextlib
import dataclasses
import logging
import time
import uuid
from typing import Any

from etils import epath

from paxml_exps import storage
from paxml_exps.catalog import weights_meaning
from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.data.protocols import Counted, HasOrigin
from paxml_exps.errors import InputError
from paxml_exps.storage import imported, job_folder, metrics_file
from paxml_exps.storage.checkpoint_files import NOTES, CheckpointFiles, find_checkpoint
from paxml_exps.storage.lock import LEASE_FILE, FolderLock
from paxml_exps.storage.mirror import Mirror
from paxml_exps.training import hosts, pax_patches
from paxml_exps.training.checkpoints import fit, other_model
from paxml_exps.training.controls import Controls
from paxml_exps.training.feeding import branching
from paxml_exps.training.tracking import export_facts
from paxml_exps.training.tracking.recorder import noting_warnings

_log = logging.getLogger(__name__)

_SECONDS_TO_SEE_A_FILE = 70  # NFS may remember for a minute that a file is absent
_NAMES = {"global_batch": "the global batch", "seq_len": "the sequence length"}
_LEAVE_WEIGHTS_ALONE = ("Run", "Checkpoints", "Hosts", "Reporting", "Schedule", "Optimizer")


@dataclasses.dataclass(frozen=True)
class FolderClaim:
    folder: epath.Path
    facts: dict[str, Any]  # for run.json: `run_id`, `input`, `validation`, and export_facts'
    earlier: dict[str, Any]  # how the run last ended, if it resumes: `state`, `step`, `first_step`
    lock: FolderLock | None  # on the first host
    mirror: Mirror  # where the folder's small files are written
    start_id: str
    warnings: collections.deque[str]  # those that are not in run.json yet
    cleanup: contextlib.ExitStack

    def release(self) -> None:
        self.cleanup.close()


def input_facts(experiment: Any) -> dict[str, Any]:
    """What identifies the training batches. A fact that the input does not tell is None."""
    input_p = experiment.train_datasets()[0]
    origin = input_p.cls.origin(input_p) if isinstance(input_p.cls, HasOrigin) else None
    size = getattr(input_p, "batch_size", None)
    feeding = input_p.num_infeed_hosts or hosts.count()
    return {
        "global_batch": size and size * feeding,
        "seq_len": getattr(experiment, "MAX_SEQ_LEN", None),
        "data": origin.data if origin else getattr(input_p, "mixture_name", None),
        "tokenizer": origin and origin.tokenizer,
        **({"is_stored": True} if isinstance(input_p.cls, Counted) else {}),
    }


def _validation_facts(experiment: Any) -> dict[str, str]:
    """A digest for each validation set that has one."""
    if not experiment.task().train.eval_interval_steps:
        return {}
    known = (p for p in experiment.eval_datasets() if isinstance(p.cls, HasOrigin))
    return {input_p.name: input_p.cls.origin(input_p).data for input_p in known}


def _warn_of_other_validation(earlier: dict[str, Any], now: dict[str, str]) -> None:
    if any(now.get(name, was) != was for name, was in earlier.get("validation", {}).items()):
        _log.warning(
            "The validation data has changed since the last start, so the scores from here on "
            "cannot be compared with those up to step %d.",
            earlier["step"],
        )


def _differences(earlier: dict[str, Any], spec: Spec, facts: dict[str, Any]) -> list[str]:
    lines = []
    if earlier.get("experiment", spec.path) != spec.path:
        lines.append(f"  the experiment: {earlier['experiment']} there, {spec.path} here")
    for key, was in earlier.get("input", {}).items():
        if key in ("data", "is_stored") or not was or facts.get(key) in (was, None):
            continue
        if key == "tokenizer":
            there, here = (a.get("TOKENIZER") for a in (earlier["attributes"], spec.attributes))
            lines.append(f"  the tokenizer: {there} there, and {here} here is another")
        else:
            lines.append(f"  {_NAMES[key]}: {was} there, {facts[key]} here")
    return lines


def _refuse_another_run(
    experiment: Any, spec: Spec, facts: dict[str, Any], earlier: dict[str, Any], newest: epath.Path
) -> dict[str, list[Any]]:
    """Returns the attributes that differ, where the run can go on with them."""
    before = earlier.get("attributes", {})
    changed = job_folder.changed_attributes(before, spec.attributes)
    lines = _differences(earlier, spec, facts)
    if other_state := before and weights_meaning.state_changes(before, spec.attributes):
        changed |= other_state
        lines.append("  the optimizer's state is of another kind; INITIAL_WEIGHTS leaves it out")
    groups = {ATTRIBUTES[name].group if name in ATTRIBUTES else None for name in changed}
    may_misfit = not earlier or spec.has(Trait.CUSTOM) or groups - set(_LEAVE_WEIGHTS_ALONE)
    if not lines and may_misfit:
        lines = fit.misfits(experiment, newest)
    if not lines:
        other_model.warn(experiment, newest)
        return changed
    if earlier.get("experiment") == spec.path:
        lines = [f"  {name}: {a} there, {b} here" for name, (a, b) in changed.items()] + lines
    raise InputError(
        "\n".join([f"{newest.parent.parent} holds a different run:", *lines])
        + "\nUse the same settings or another job folder, or move that run aside (--fresh). "
        "INITIAL_CHECKPOINT starts a new run from an old one's weights."
    )


def _inspect(experiment: Any, spec: Spec, found: dict[str, Any], folder: storage.Location) -> Any:
    """Changes the folder only once nothing can be refused any more."""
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
    good = [path for step, path in steps.items() if step not in bad]
    never_saved = earlier.get(job_folder.SAVED_STEP, 0) is None
    if not good and (bad or (has_losses and not never_saved)):
        raise InputError(
            f"{folder} holds a run, but no checkpoint that it could go on from. "
            "Use another job folder, or move that run aside (--fresh)."
        )
    if not good:  # it never got as far as its first checkpoint
        earlier = {}
    elif changed := _refuse_another_run(experiment, spec, found["input"], earlier, good[-1]):
        changes = ", ".join(f"{name} from {a} to {b}" for name, (a, b) in changed.items())
        _log.info("This start changes %s.", changes)
    _warn_of_other_validation(earlier, found["validation"])
    files.drop_unfinished()
    for step in bad:
        aside = files.set_aside(step)
        _log.warning("The checkpoint of step %d has damaged metadata. It is now %s.", step, aside)
    files.drop_unused_notes(above=max(set(steps) - set(bad), default=-1))
    ended: dict[str, Any] = {key: earlier[key] for key in ("state", "step") if key in earlier}
    if earlier.get("starts"):
        ended["first_step"] = earlier["starts"][0]["step"]
    run_id = earlier.get("run_id") or uuid.uuid4().hex[:12]
    return {"run_id": run_id, **export_facts.to_record(earlier, spec.attributes)}, ended


def _require_initial(
    experiment: Any, initial: str | None, tokenizer: str | None, folder: epath.Path, fresh: bool
) -> None:
    if initial is None:
        return
    _, checkpoint = find_checkpoint(initial)
    if fresh and folder in checkpoint.parents:
        raise InputError(f"--fresh would move {initial} aside. Use another job folder.")
    fit.require_fit(experiment, checkpoint)
    with contextlib.suppress(InputError):  # the weights are of use without their record
        theirs = job_folder.read_record(checkpoint.parent.parent).get("input", {}).get("tokenizer")
        if theirs and tokenizer not in (theirs, None):
            _log.warning("The weights of %s were trained with another tokenizer.", initial)


def _require_shared(folder: storage.Location, start_id: str) -> None:
    """Each host writes its own part of a checkpoint."""
    mark = folder / f".mark-{start_id}"

    def sees_mark() -> bool:
        deadline = time.monotonic() + _SECONDS_TO_SEE_A_FILE * (not folder.is_remote)
        while not mark.stat() and time.monotonic() < deadline:
            time.sleep(1)
        return mark.stat() is not None

    hosts.from_first(lambda: mark.write(b""))
    blind = hosts.those_where(not hosts.together(sees_mark))
    if hosts.is_first():
        mark.delete()
    if blind:
        raise InputError(
            f"Host {blind[0]} does not see the files of host 0 in {folder}. "
            "Use a job folder that all hosts share: a bucket, or a network file system."
        )


def _take(folder: storage.Location, locks: list[FolderLock], *, fresh: bool) -> None:
    """Leaves the folder's lock in `locks`, also when it raises."""
    locks.append(FolderLock(folder))
    aside: object = folder.finish_move(leaving=[LEASE_FILE])  # an earlier start's --fresh
    if fresh and folder.is_remote:
        aside = job_folder.move_aside(folder) or aside
    elif fresh and job_folder.holds_run(folder):  # the lock would go with the folder
        locks.pop().release()
        aside = job_folder.move_aside(folder)
        locks.append(FolderLock(folder))
    if aside:
        _log.info("Moved the earlier run to %s", aside)


def admit(experiment: Any, spec: Spec, folder: epath.Path, *, fresh: bool = False) -> FolderClaim:
    """Every host calls this. Raises InputError, with the folder as it was."""
    found = {"input": input_facts(experiment), "validation": _validation_facts(experiment)}
    place, locks, warnings = storage.at(folder), list[FolderLock](), collections.deque[str]()

    def take() -> Any:
        if fresh or not CheckpointFiles(place).steps():
            initial, tokenizer = Controls.of(spec).initial, found["input"]["tokenizer"]
            if spec.values.BRANCH_FROM:
                branching.require_parent(spec, found["input"])
            _require_initial(experiment, initial, tokenizer, folder, fresh)
        _take(place, locks, fresh=fresh)
        return *_inspect(experiment, spec, found, place), uuid.uuid4().hex[:12]

    def release() -> None:
        for lock in locks:
            lock.release()

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(release)
        cleanup.enter_context(noting_warnings(warnings))
        of_run, earlier, start_id = hosts.from_first(take)
        if hosts.several():
            _require_shared(place, start_id)
        lock = next(iter(locks), None)
        mirror = job_folder.mirror_of(place, lock.require_held if lock else lambda: None)
        cleanup.callback(mirror.close)
        cleanup.enter_context(pax_patches.writing_locally(folder, mirror.path))
        facts = {**of_run, **found}
        return FolderClaim(
            folder, facts, earlier, lock, mirror, start_id, warnings, cleanup.pop_all()
        )
