"""Taking a job folder for a run: locking it, and refusing one that holds a different run."""

import collections
import contextlib
import dataclasses
import functools
import logging
import time
import uuid

import jax
import msgspec
from etils import epath

from paxml_exps import storage
from paxml_exps.catalog.attributes import source_of_weights
from paxml_exps.catalog.checks.weights import needing_base
from paxml_exps.catalog.spec import Spec
from paxml_exps.errors import InputError
from paxml_exps.experiment_protocol import Experiment
from paxml_exps.formats import bases, job_folder
from paxml_exps.formats.checkpoint_files import CheckpointFiles
from paxml_exps.formats.pins import Pinned
from paxml_exps.formats.record import Ending, Makeup
from paxml_exps.provenance import makeup
from paxml_exps.provenance.comparison import changed_attributes
from paxml_exps.storage.lock import LEASE_FILE, FolderLock
from paxml_exps.storage.mirror import Mirror
from paxml_exps.training import hosts, pax_patches
from paxml_exps.training.checkpoints import fit
from paxml_exps.training.conditions import base as base_conditions
from paxml_exps.training.conditions import folder as folder_conditions
from paxml_exps.training.conditions import weights as weights_conditions
from paxml_exps.training.origins import code, data, pax_dump
from paxml_exps.training.tracking import export_facts, hardware_facts
from paxml_exps.training.tracking.recorder import noting_warnings

_log = logging.getLogger(__name__)

_SECONDS_TO_SEE_A_FILE = 70  # NFS may remember for a minute that a file is absent


@dataclasses.dataclass(frozen=True)
class FolderClaim:
    folder: epath.Path
    run_id: str
    facts: dict[str, object]  # for run.json: `run_id`, the makeup, and those of *_facts.py
    earlier: Ending | None  # how the run last ended, if it resumes
    first_step: int  # at which its first start began, if it resumes
    initial: str | None  # the checkpoint that a new run starts from
    pinned: Pinned | None  # that one, on the first host
    lock: FolderLock | None  # on the first host
    mirror: Mirror  # where the folder's small files are written
    start_id: str
    warnings: collections.deque[str]  # those that are not in run.json yet
    cleanup: contextlib.ExitStack

    @property
    def makeup(self) -> Makeup:
        return msgspec.convert(self.facts, Makeup)

    def release(self) -> None:
        self.cleanup.close()


def _new_id() -> str:
    return uuid.uuid4().hex[:12]


def makeup_of(experiment: Experiment, spec: Spec, known_files: dict[str, str]) -> Makeup:
    """Returns what the run is made of, except for its first weights."""
    return makeup.of_spec(spec, code=code.of(experiment, spec), **data.of(experiment, known_files))


class _Decision(msgspec.Struct, frozen=True):
    """These are the fields of a claim that the first host sends to all."""

    run_id: str
    facts: dict[str, object]
    earlier: Ending | None
    first_step: int
    initial: str | None
    start_id: str


class _Admission:
    """Does the first host's part of a claim.

    It changes the folder only once nothing can be refused any more.
    """

    def __init__(self, experiment: Experiment, spec: Spec, folder: storage.Location) -> None:
        self._experiment, self._spec, self._folder = experiment, spec, folder
        self._misfits = functools.partial(fit.misfits, experiment)
        self.lock: FolderLock | None = None
        self.pinned: Pinned | None = None

    def release(self) -> None:
        if self.pinned:
            self.pinned.release()
        if self.lock:
            self.lock.release()

    @functools.cached_property
    def _last_step(self) -> int:
        return int(self._experiment.task().train.num_train_steps)

    def _require_recorded_model(self, step: int, checkpoint: epath.Path) -> None:
        found = pax_dump.differences(
            self._experiment, checkpoint, makeup.of_weights(step, checkpoint)
        )
        weights_conditions.require_same_model(self._spec, checkpoint, found)

    def _begin(self, now: Makeup, *, fresh: bool) -> dict[str, object]:
        """Checks the first weights of a new run, and returns the start of its record."""
        if (given := source_of_weights(self._spec.attributes)) is None:
            if self._experiment.requires_base():
                base_conditions.require_named(self._spec)
            return now.to_json()
        self.pinned = Pinned(given)
        found = self.pinned.step, self.pinned.checkpoint
        weights_conditions.require_start_from(
            self._spec,
            now,
            found,
            self._folder,
            misfits=self._misfits,
            last_step=self._last_step,
            fresh=fresh,
        )
        self._require_recorded_model(*found)
        now = now.replaced(first_weights=makeup.first_weights(given, *found))
        parent = self._spec.values.BRANCH_FROM and job_folder.read_typed(found[1].parent.parent)
        if not parent:
            return now.to_json()
        history = msgspec.to_builtins(parent.up_to(found[0]))
        return makeup.descending(parent.at(found[0]), now).to_json() | {"history": history}

    def _resume(self, now: Makeup, there: folder_conditions.FolderContents) -> dict[str, object]:
        folder_conditions.require_same_run(self._spec, now, there, self._misfits, self._last_step)
        self._require_recorded_model(step := max(there.good), there.good[step])
        if there.record is None:
            return now.to_json()
        now = makeup.resuming(there.record, now)
        changed = changed_attributes(there.record.attributes, now.attributes)
        if changed and step < self._last_step:
            said = (f"{name} from {a} to {b}" for name, (a, b) in changed.items())
            _log.info("This start changes %s.", ", ".join(said))
        return now.to_json()

    def _take_lock(self, *, fresh: bool) -> None:
        folder = self._folder
        self.lock = FolderLock(folder)
        aside: object = folder.finish_move(leaving=[LEASE_FILE])  # an earlier start's --fresh
        if fresh and folder.is_remote:
            aside = job_folder.move_aside(folder) or aside
        elif fresh and job_folder.holds_run(folder):  # the lock would go with the folder
            self.lock.release()
            self.lock = None
            aside = job_folder.move_aside(folder)
            self.lock = FolderLock(folder)
        if aside:
            _log.info("Moved the earlier run to %s", aside)

    def _tidy(self, there: folder_conditions.FolderContents) -> None:
        files = CheckpointFiles(self._folder)
        files.drop_unfinished()
        for step in there.bad:
            aside = files.set_aside(step)
            _log.warning(
                "The checkpoint of step %d has damaged metadata. It is now %s.", step, aside
            )
        files.drop_unused_notes(above=max(there.good, default=-1))

    def _keep_base(self, there: folder_conditions.FolderContents) -> None:
        """Pins the base, and notes its new place if this start has named one."""
        base = None
        if there.good:
            newest = there.good[max(there.good)]
            if base := bases.find(newest, source_of_weights(self._spec.attributes)):
                bases.remember(newest, base)
        elif self.pinned and needing_base(self._spec):
            base = bases.find(self.pinned.checkpoint) or self.pinned.checkpoint
        if base:
            bases.keep(base, self._folder)

    def decide(self, *, fresh: bool) -> _Decision:
        """Checks and locks the folder, and returns the parts of the claim that all hosts need."""
        known = data.KnownFiles(self._folder)
        now = makeup_of(self._experiment, self._spec, known.known)
        is_new = fresh or not CheckpointFiles(self._folder).steps()
        facts = self._begin(now, fresh=fresh) if is_new else None
        self._take_lock(fresh=fresh)
        if (there := folder_conditions.survey(self._folder)).good:
            facts = self._resume(now, there)
        facts = facts or self._begin(now, fresh=False)  # an earlier --fresh has just emptied it
        self._keep_base(there)
        self._tidy(there)
        known.save()
        record = there.record
        facts["run_id"] = run_id = record.run_id if record and record.run_id else _new_id()
        return _Decision(
            run_id=run_id,
            facts=facts | export_facts.to_record(record, self._experiment, self._folder),
            earlier=Ending(record.state, record.step) if record else None,
            first_step=record.starts[0].step if record and record.starts else 0,
            initial=str(self.pinned.checkpoint) if self.pinned and not there.good else None,
            start_id=_new_id(),
        )


def _require_shared(folder: storage.Location, start_id: str) -> None:
    """Refuses a folder that not all hosts see, since each writes its own part of a checkpoint."""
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


def admit(
    experiment: Experiment, spec: Spec, folder: epath.Path, *, fresh: bool = False
) -> FolderClaim:
    """Claims the folder on every host. A refusal raises InputError and leaves it as it was."""
    place, warnings = storage.at(folder), collections.deque[str]()
    place.require_direct_access()
    admission = _Admission(experiment, spec, place)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(admission.release)
        cleanup.enter_context(noting_warnings(warnings))
        sent = hosts.from_first(lambda: msgspec.to_builtins(admission.decide(fresh=fresh)))
        decided = msgspec.convert(sent, _Decision)
        if hosts.several():
            _require_shared(place, decided.start_id)
        lock = admission.lock
        mirror = job_folder.mirror_of(place, lock.require_held if lock else lambda: None)
        cleanup.callback(mirror.close)
        cleanup.enter_context(pax_patches.writing_locally(folder, mirror.path))
        decided.facts.update(hardware_facts.to_record(spec, jax.devices()))
        return FolderClaim(
            folder=folder,
            pinned=admission.pinned,
            lock=lock,
            mirror=mirror,
            warnings=warnings,
            cleanup=cleanup.pop_all(),
            **msgspec.structs.asdict(decided),
        )
