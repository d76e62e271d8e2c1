"""How a run stands, from its job folder alone."""

import collections
import dataclasses
import itertools
import os
import statistics
import time
from collections.abc import Sequence

from paxml_exps import notes, storage
from paxml_exps.api.results import Result, with_notes
from paxml_exps.catalog.spec import STEPS
from paxml_exps.errors import InputError
from paxml_exps.formats import imported, job_folder, metrics_file
from paxml_exps.formats.checkpoint_files import require_unmoved
from paxml_exps.formats.metrics_file import Row
from paxml_exps.formats.record import Hardware, PlannedSpeed, RunRecord, Seconds, Start
from paxml_exps.training import environment
from paxml_exps.training.tracking.trackers import RunState

_ROWS_FOR_THE_SPEED = 20
_SECONDS_OF_SILENCE = 900
_UNENDED = (RunState.RUNNING, RunState.PREEMPTED, RunState.FAILED)


@dataclasses.dataclass(frozen=True)
class LostTime:
    """Each field is a share of the `seconds` in which the run had its machines."""

    seconds: float
    starts: float
    saves: float
    repeated_steps: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Status(Result):
    """None stands for what the job folder does not tell."""

    job_dir: str
    experiment: str
    state: RunState
    is_silent: bool  # it is `running`, but has long written nothing
    seconds_since_update: float | None
    step: int
    steps: int | None
    saved_step: int | None
    loss: float | None
    eval_log_pplx: dict[str, float | None]  # the newest of each validation set
    eval_dpo: dict[str, dict[str, float | None]]  # the same for pairs: loss, margin and accuracy
    tokens_per_second: float | None
    target: str | None
    slices: int | None
    mfu: float | None
    plan_mfu: float | None
    plan_tokens_per_second: float | None
    seconds_left: float | None
    restarts: int
    repeated_steps: int
    lost: LostTime | None
    notices: int


@dataclasses.dataclass
class _Metrics:
    last: Row
    validations: dict[str, float | None]
    speed: float | None
    of_pairs: dict[str, dict[str, float | None]] = dataclasses.field(default_factory=dict)


def _read_record(folder: storage.Location) -> RunRecord:
    require_unmoved(folder)
    record = job_folder.read_typed(folder)
    if record and record.has_only_weights:
        raise InputError(f"{folder} holds {imported.kind_of(record)}, and no run.")
    if record:
        return record
    if job_folder.has_run_files(folder):
        raise InputError(
            f"{folder} has no {job_folder.RUN_FILE} yet. A run writes it once it has its weights. "
            f"Until then, read its {job_folder.LOG_FILE}."
        )
    why = f"has no {job_folder.RUN_FILE}" if folder.exists() else "does not exist"
    raise InputError(f"{folder} {why}. Name the job folder of a run that has started.")


def _read_metrics(folder: storage.Location, starts: Sequence[Start]) -> _Metrics:
    """The speed is that of the latest start that has one: another may have had other devices."""
    found, firsts = _Metrics({"step": 0}, {}, None), {start.step + 1 for start in starts}
    speeds = collections.deque[tuple[int, float]](maxlen=_ROWS_FOR_THE_SPEED)
    for row in metrics_file.rows_in(folder):
        if "eval_log_pplx" in row:
            found.validations[row.get("dataset", "")] = row["eval_log_pplx"]
        if "eval_dpo_loss" in row:
            found.of_pairs[row.get("dataset", "")] = {
                "loss": row["eval_dpo_loss"],
                "margin": row.get("eval_dpo_margin"),
                "accuracy": row.get("eval_dpo_accuracy"),
            }
        if "loss" in row:
            found.last = row
        speed = row.get("tokens_per_second")
        if speed and row["step"] not in firsts:  # a first step includes compiling
            speeds.append((row["step"], speed))
    if speeds:
        since = max((first for first in firsts if first < speeds[-1][0]), default=0)
        found.speed = statistics.median(speed for step, speed in speeds if step > since)
    return found


def _repeated(start: Start, following: Start) -> int:
    """Counts the steps of one start that the next had to take again."""
    reached = max(start.reached, following.after.step if following.after else 0)
    return max(reached - max(following.step, start.step), 0)


def _pace(start: Start, *, with_saves: bool) -> float | None:
    """Returns the seconds of a step after the first, with its share of the validations."""
    seconds, steps = start.seconds, start.reached + start.abandoned - start.step - 1
    if not isinstance(seconds, Seconds) or steps < 1:
        return None
    return (seconds.total - seconds.start - seconds.saves * (not with_saves)) / steps


def _lost(starts: Sequence[Start]) -> LostTime | None:
    timed = [start.seconds for start in starts if isinstance(start.seconds, Seconds)]
    if len(timed) < len(starts):
        notes.note(
            f"{len(starts) - len(timed)} of the {len(starts)} start(s) were made by a release that "
            "did not time them, so the time that they lost is unknown."
        )
    if not (total := sum(seconds.total for seconds in timed)):
        return None
    again = 0.0
    for start, following in itertools.pairwise(starts):
        # The time of its first step is in that of the start.
        steps = min(_repeated(start, following), start.reached - start.step - 1)
        again += max(steps, 0) * (_pace(start, with_saves=False) or 0)
    starting, saving = sum(each.start for each in timed), sum(each.saves for each in timed)
    return LostTime(total, starting / total, saving / total, again / total)


def _planned(
    record: RunRecord, name: str, slices: int | None, modules: Sequence[str]
) -> tuple[Hardware, PlannedSpeed]:
    """Returns `hardware` and `plan`, as a run on that target would have recorded them."""
    from paxml_exps.api import targets
    from paxml_exps.lookup.stored_run import entry_as_run
    from paxml_exps.planning.estimate import estimate
    from paxml_exps.planning.workload import workload_of

    checked = entry_as_run(record, modules).examine()
    target = targets.chosen(name, slices, checked.require_figures())
    asked = Hardware(target.chip.name, target.devices, target.name, target.slices)
    if (had := record.hardware) and (had.target, had.slices) != (asked.target, asked.slices):
        raise InputError(
            f"The run is on {had.devices:,} x {had.kind}, so it has no MFU on {target}. "
            "Leave out --target."
        )
    targets.require_match(checked, target)
    speed = estimate(workload_of(checked.spec, checked.figures), target).speed()
    return asked, PlannedSpeed(speed["mfu"], speed["tokens_per_second"])


def _seconds_since_update(folder: storage.Location) -> float | None:
    file = folder / job_folder.RUN_FILE
    if not (found := file.stat()):
        return None
    return found.age if file.is_remote else max(time.time() - os.path.getmtime(str(file)), 0)


@with_notes
def status(
    job_dir: str,
    target: str | None = None,
    slices: int | None = None,
    modules: Sequence[str] = (),
) -> Status:
    """`target` is for a run that did not record `plan`'s figures. It looks the experiment up."""
    if slices and not target:
        raise InputError("--slices needs a --target, such as v5p-128.")
    environment.keep_off_metadata_server(job_dir)
    record = _read_record(folder := storage.at(job_dir))
    state, attributes = record.state, record.attributes
    starts = record.starts
    metrics, latest = _read_metrics(folder, starts), starts[-1] if starts else Start("", 0)

    step = max(record.step, latest.reached, metrics.last["step"])
    is_newer = latest.reached > max(metrics.last["step"], latest.step)
    steps = None if attributes.get("NUM_TRAIN_EPOCHS") else attributes.get(STEPS)
    if state is RunState.RUNNING or step > latest.step:  # else it may have ended before it knew
        steps = steps if latest.steps is None else latest.steps
    tokens = record.tokens_of_a_step
    by_the_rows = tokens / metrics.speed if tokens and metrics.speed else None
    is_running = state is RunState.RUNNING  # the time of one that has ended includes its ending
    pace = (_pace(latest, with_saves=True) if is_running else None) or by_the_rows
    left = max(steps - step, 0) * pace if steps and pace and state in _UNENDED else None

    age = _seconds_since_update(folder)
    is_timed = isinstance(latest.seconds, Seconds)
    between_writes = 1 if is_timed else attributes.get("SUMMARY_INTERVAL_STEPS") or 100
    is_silent = is_running and (age or 0) > _SECONDS_OF_SILENCE + 3 * between_writes * (pace or 0)

    if record.rollbacks:
        notes.note(f"The run has gone back {record.rollbacks} time(s) after a spike in its loss.")
    hardware, plan = record.hardware, record.plan
    if target:
        hardware, plan = _planned(record, target, slices, modules)
    elif not plan and (not hardware or hardware.target):
        notes.note(
            f"For the MFU on a TPU, pass --target {hardware.target if hardware else 'SLICE'}."
        )
    speed = metrics.speed
    return Status(
        job_dir=str(folder),
        experiment=record.experiment,
        state=state,
        is_silent=is_silent,
        seconds_since_update=age,
        step=step,
        steps=steps and int(steps),
        saved_step=record.saved_step,
        loss=latest.loss if is_newer else metrics.last.get("loss"),
        eval_log_pplx=metrics.validations,
        eval_dpo=metrics.of_pairs,
        tokens_per_second=speed,
        target=hardware.target if hardware else None,
        slices=hardware.slices if hardware else None,
        mfu=plan.mfu * speed / plan.tokens_per_second if plan and speed else None,
        plan_mfu=plan.mfu if plan else None,
        plan_tokens_per_second=plan.tokens_per_second if plan else None,
        seconds_left=left,
        restarts=max(len(starts) - 1, 0),
        repeated_steps=sum(itertools.starmap(_repeated, itertools.pairwise(starts))),
        lost=_lost(starts),
        notices=len(record.notices),
    )
