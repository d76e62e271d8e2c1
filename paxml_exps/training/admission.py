"""Taking a job folder for a run: locking it, and refusing one that holds a different run."""

import contextlib
import dataclasses
import logging
import time
import uuid
from typing import Any

from etils import epath

from paxml_exps.catalog import imported, optimizers
from paxml_exps.catalog.attributes import ATTRIBUTES
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.data.protocols import HasOrigin
from paxml_exps.errors import InputError
from paxml_exps.storage.lock import FolderLock
from paxml_exps.training import export_facts, hosts, job_folder, other_model, shapes
from paxml_exps.training.checkpoint_files import NOTES, CheckpointFiles, find_checkpoint
from paxml_exps.training.controls import Controls

_log = logging.getLogger(__name__)

_SECONDS_TO_SEE_A_FILE = 70  # NFS may remember for a minute that a file is absent
_NAMES = {"global_batch": "the global batch", "seq_len": "the sequence length"}
_LEAVE_WEIGHTS_ALONE = ("Run", "Checkpoints", "Hosts", "Reporting", "Schedule", "Optimizer")


@dataclasses.dataclass(frozen=True)
class Admission:
    folder: epath.Path
    facts: dict[str, Any]  # for run.json: `run_id`, `input` and those of export_facts
    earlier: dict[str, Any]  # how the run last ended, if it resumes: `state`, `step`, `first_step`
    lock: FolderLock | None  # on the first host

    def release(self) -> None:
        if self.lock:
            self.lock.release()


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
    }


def _differences(earlier: dict[str, Any], spec: Spec, facts: dict[str, Any]) -> list[str]:
    lines = []
    if earlier.get("experiment", spec.path) != spec.path:
        lines.append(f"  the experiment: {earlier['experiment']} there, {spec.path} here")
    for key, was in earlier.get("input", {}).items():
        if key == "data" or not was or facts.get(key) in (was, None):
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
    if other_state := before and optimizers.state_changes(before, spec.attributes):
        changed |= other_state
        lines.append("  the optimizer's state is of another kind; INITIAL_WEIGHTS leaves it out")
    groups = {ATTRIBUTES[name].group if name in ATTRIBUTES else None for name in changed}
    may_misfit = not earlier or spec.has(Trait.CUSTOM) or groups - set(_LEAVE_WEIGHTS_ALONE)
    if not lines and may_misfit:
        lines = shapes.misfits(experiment, newest)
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


def _inspect(experiment: Any, spec: Spec, facts: dict[str, Any], folder: epath.Path) -> Any:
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
    steps, rows = files.steps(), job_folder.read_metrics(folder)
    bad = [step for step, path in steps.items() if files.has_bad_metadata(step, path)]
    good = [path for step, path in steps.items() if step not in bad]
    if not good and (bad or any("loss" in row for row in rows)):
        raise InputError(
            f"{folder} holds a run, but no checkpoint that it could go on from. "
            "Use another job folder, or move that run aside (--fresh)."
        )
    if not good:  # it never got as far as its first checkpoint
        earlier = {}
    elif changed := _refuse_another_run(experiment, spec, facts, earlier, good[-1]):
        changes = ", ".join(f"{name} from {a} to {b}" for name, (a, b) in changed.items())
        _log.info("This start changes %s.", changes)
    for step in bad:
        aside = files.set_aside(step)
        _log.warning("The checkpoint of step %d has damaged metadata. It is now %s.", step, aside)
    files.drop_unused_notes()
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
    shapes.require_fit(experiment, checkpoint)
    with contextlib.suppress(InputError):  # the weights are of use without their record
        theirs = job_folder.read_record(checkpoint.parent.parent).get("input", {}).get("tokenizer")
        if theirs and tokenizer not in (theirs, None):
            _log.warning("The weights of %s were trained with another tokenizer.", initial)


def _require_shared(folder: epath.Path) -> None:
    """Each host writes its own part of a checkpoint."""

    def leave_mark() -> str:
        (folder / (name := f".mark-{uuid.uuid4().hex}")).write_text("")
        return name

    mark = folder / hosts.from_first(leave_mark)
    deadline = time.monotonic() + _SECONDS_TO_SEE_A_FILE
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(1)
    blind = hosts.those_where(not mark.exists())
    if hosts.is_first():
        mark.unlink()
    if blind:
        raise InputError(
            f"Host {blind[0]} does not see the files of host 0 in {folder}. "
            "Use a job folder that all hosts share: a bucket, or a network file system."
        )


def admit(experiment: Any, spec: Spec, folder: epath.Path, *, fresh: bool = False) -> Admission:
    """Every host calls this. Raises InputError, with the folder as it was."""
    facts, locks = input_facts(experiment), list[FolderLock]()

    def take() -> Any:
        try:
            if fresh or not CheckpointFiles(folder).steps():
                _require_initial(
                    experiment, Controls.of(spec).initial, facts["tokenizer"], folder, fresh
                )
            locks.append(FolderLock(folder))
            if fresh and job_folder.holds_run(folder):
                locks.pop().release()
                _log.info("Moved the earlier run to %s", job_folder.move_aside(folder))
                locks.append(FolderLock(folder))
            return _inspect(experiment, spec, facts, folder)
        except OSError as problem:
            raise InputError(
                f"Cannot use {folder} as the job folder: {problem.strerror or problem}. "
                "Use another one."
            ) from None

    try:
        of_run, earlier = hosts.from_first(take)
        if hosts.several():
            _require_shared(folder)
    except BaseException:
        for lock in locks:
            lock.release()
        raise
    return Admission(folder, {**of_run, "input": facts}, earlier, next(iter(locks), None))
