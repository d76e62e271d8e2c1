"""What a start tells its trackers of itself: how it began, what it saved, and how it failed."""

import logging
from collections.abc import Callable

import jax

from paxml_exps.catalog.spec import Spec
from paxml_exps.formats.checkpoint_files import CheckpointRecord, Unsent
from paxml_exps.formats.spikes import Spike
from paxml_exps.training import hosts
from paxml_exps.training.starting.claiming import FolderClaim
from paxml_exps.training.tracking.first_minutes import FirstMinutes
from paxml_exps.training.tracking.job_tracker import JobFolder
from paxml_exps.training.tracking.recorder import Recorder
from paxml_exps.training.tracking.timeline import Timeline
from paxml_exps.training.tracking.trackers import RunState, Tracker

_log = logging.getLogger(__name__)


class Books:
    """Only the first host has trackers. The figures of each step go to `recorder` itself."""

    def __init__(self, claim: FolderClaim, trackers: Callable[[], list[Tracker]]) -> None:
        self._claim, self._trackers = claim, trackers
        self._record: JobFolder | None = None
        self.recorder = Recorder(claim.warnings)

    def announce_resume(self, step: int) -> None:
        earlier = self._claim.earlier
        if earlier and earlier.state in (RunState.RUNNING, RunState.FAILED):
            how = "was killed" if earlier.state == RunState.RUNNING else "failed"
            _log.warning("The last start %s at step %d or later.", how, max(earlier.step, step))
        _log.info("Resuming from the checkpoint of step %d.", step)

    def trackers(self, timeline: Timeline, spec: Spec, spikes: list[Spike]) -> list[Tracker]:
        """Builds the trackers to start the recorder with. `spikes` came before this start."""
        if not hosts.is_first():
            timeline.close()
            return []
        trackers = [FirstMinutes(timeline, spec, jax.devices()), *self._trackers()]
        self._record = next((each for each in trackers if isinstance(each, JobFolder)), None)
        if self._record:
            self._record.spikes = spikes
        return trackers

    def goes_on_from(self, note: CheckpointRecord | None) -> None:
        if self._record:
            self._record.unsent_before = note.unsent_metrics if note else None

    def unsent_metrics(self) -> Unsent | None:
        return self._record.unsent_metrics() if self._record else None

    def has_checkpoint(self, step: int | None) -> None:
        if self._record:
            self._record.has_checkpoint(step)
        if step is not None and self._claim.pinned:  # the run needs its parent no more
            self._claim.pinned.release()

    def stood_still_to_save(self, seconds: float) -> None:
        if self._record:
            self._record.stood_still_to_save(seconds)

    def ended_early(self, state: RunState, has_checkpoints: Callable[[], object]) -> None:
        """A resume that never began leaves the record of the run as it was."""
        if hosts.is_first() and not self.recorder.has_started and not has_checkpoints():
            self.recorder.start(self._trackers(), 0, 1)
        self.recorder.finish(state)
