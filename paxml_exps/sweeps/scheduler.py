"""Taking a sweep's trials to their end. Decisions follow from the folder, so a kill is safe."""

import contextlib
import dataclasses
import math
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence

from paxml_exps import notes, secrecy, storage
from paxml_exps.catalog.attributes import Fact, names_with
from paxml_exps.catalog.spec import ACCEPT, STEPS
from paxml_exps.errors import StoppedError
from paxml_exps.lookup.entries import Entry
from paxml_exps.storage.lock import FolderLock
from paxml_exps.sweeps import seeds
from paxml_exps.sweeps.outcomes import ENDED, PAUSED, STOPPED_EARLY, Outcome, read_trial
from paxml_exps.sweeps.ranking import Ranking
from paxml_exps.sweeps.record import SweepRecord, Trial
from paxml_exps.sweeps.vetting import Candidate, label
from paxml_exps.training.tracking.trackers import RunState

_STOPS = (signal.SIGINT, signal.SIGTERM)


@dataclasses.dataclass(frozen=True)
class TrialStage:
    """A trial's training up to the next halving, or to its end."""

    name: str
    title: str
    entry: Entry
    job_dir: str


# Trains the stages, and gives each as it returns, with what went wrong. Raises StoppedError.
Trainer = Callable[[Sequence[TrialStage]], Generator[tuple[TrialStage, str | None]]]


@contextlib.contextmanager
def _stoppable() -> Iterator[Callable[[], None]]:
    """Gives a check for signals. A run that is nearly done takes one, and then ends as usual."""
    if threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    heard, told = os.pipe()
    for end in (heard, told):
        os.set_blocking(end, False)

    def check() -> None:
        with contextlib.suppress(BlockingIOError):
            if set(os.read(heard, 1 << 16)) & set(_STOPS):
                raise KeyboardInterrupt

    earlier_end = signal.set_wakeup_fd(told, warn_on_full_buffer=False)
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield check
    except KeyboardInterrupt:
        raise StoppedError("The sweep was stopped. The same command goes on with it.") from None
    finally:
        signal.signal(signal.SIGTERM, earlier_handler or signal.SIG_DFL)
        signal.set_wakeup_fd(earlier_end)
        os.close(heard)
        os.close(told)


class TrialScheduler:
    """Decides which trials train next, and up to which step."""

    def __init__(
        self,
        folder: storage.Location,
        record_for: Callable[[SweepRecord | None], SweepRecord],
        candidates: Sequence[Candidate],
    ) -> None:
        """It only reads the folder. `record_for` takes the record that is there, and may refuse."""
        self._folder, self._record_for, self.candidates = folder, record_for, candidates
        self.errors: dict[str, str] = {}
        self.is_waiting = False  # for a trial whose launcher ended before it did
        self._read()

    def _read(self) -> None:
        self._record = self._record_for(SweepRecord.in_folder(self._folder))
        self.trials = [
            self._record.trial_for(each.point, each.checked.require_figures())
            for each in self.candidates
        ]
        self._candidates = dict(zip((t.folder for t in self.trials), self.candidates, strict=True))
        self._outcomes = {t.folder: read_trial(self._folder, t, self._record) for t in self.trials}

    @property
    def outcomes(self) -> list[Outcome]:
        failed = RunState.FAILED.value
        return [
            dataclasses.replace(found, state=failed) if name in self.errors else found
            for name, found in self._outcomes.items()
        ]

    @property
    def unended(self) -> list[tuple[Candidate, str]]:
        """Returns the trials that have not ended, each with its job folder."""
        names = [name for name, found in self._outcomes.items() if found.state not in ENDED]
        return [(self._candidates[name], str(self._folder / name)) for name in names]

    def caveats(self) -> Iterator[str]:
        yield from self._record.caveats()
        if others := len(self._record.trials) - len(self.trials):
            yield f"The folder has {others} more trial(s), of earlier commands. `report` has all."
        unstated = (STEPS, ACCEPT, *names_with(Fact.PATH))  # a halving or a launcher changes these
        for trial in self.trials:
            found = self._outcomes[trial.folder].attributes
            given = secrecy.withheld(self._candidates[trial.folder].entry.overrides)
            for name, value in given.items():
                if name not in unstated and secrecy.differ(found.get(name, value), value):
                    yield f"{trial.folder} last ran with {name}={found[name]}, and not {value}."

    def _has_reached(self, trial: Trial, step: int | None) -> bool:
        found = self._outcomes[trial.folder]
        is_there = found.state in (PAUSED, STOPPED_EARLY) and found.step == step
        return found.state in ENDED or is_there or str(step) in trial.losses

    def _stage(self, trial: Trial, step: int | None) -> TrialStage:
        title = f"{trial.folder}: {label(trial.overrides)}" + f", up to step {step}" * bool(step)
        entry = self._candidates[trial.folder].until(step)
        return TrialStage(trial.folder, title, entry, str(self._folder / trial.folder))

    def _advance(
        self, trials: Sequence[Trial], step: int | None, train: Trainer, check: Callable[[], None]
    ) -> None:
        due = {trial.folder: trial for trial in trials if not self._has_reached(trial, step)}
        returning = train([self._stage(trial, step) for trial in due.values()])
        with contextlib.closing(returning):
            for stage, error in returning:
                found = read_trial(self._folder, due[stage.name], self._record)
                self._outcomes[stage.name] = found
                if error and not self._has_reached(due[stage.name], step):
                    self.errors[stage.name] = error
                    notes.progress(f"{stage.name} failed, and the sweep goes on. {error}")
                elif not self._has_reached(due[stage.name], step):
                    self.is_waiting = True
                elif found.state == RunState.DIVERGED:
                    notes.progress(f"{stage.name} diverged at step {found.step:,}.")
                check()

    def _better_half(self, trials: Sequence[Trial], step: int) -> list[Trial]:
        """Keeps the better half of each group's settings, with all their seeds.

        A diverged trial counts as the worst.
        """
        scored, lost = list[Outcome](), list[Outcome]()
        for trial in trials:
            found = self._outcomes[trial.folder]
            if found.scored_step == step and found.loss is not None:
                trial.losses.setdefault(str(step), found.loss)
            if (loss := trial.losses.get(str(step))) is not None:
                scored.append(dataclasses.replace(found, state=PAUSED, loss=loss, scored_step=step))
            elif found.state == RunState.DIVERGED:
                lost.append(found)
        groups, stopped = Ranking.of(scored).groups, set[str]()
        wholly_lost = [o for o in lost if not any(seeds.differ_only_in_seed(o, s) for s in scored)]
        worst = seeds.repeats_among([dataclasses.replace(o, scored_step=0) for o in wholly_lost])
        for group in groups:
            places = math.ceil((len(group.settings) + len(worst) * (len(groups) == 1)) / 2)
            stopped.update(run.name for each in group.settings[places:] for run in each.runs)
        stopped.update(each.name for each in lost)
        for trial in trials:
            trial.stopped_at = step if trial.folder in stopped else None
            found = self._outcomes[trial.folder]
            if found.state in (PAUSED, STOPPED_EARLY):
                self._outcomes[trial.folder] = read_trial(self._folder, trial, self._record)
        return [trial for trial in trials if trial.folder not in stopped]

    def run(self, train: Trainer, halve_at: Sequence[int]) -> None:
        refusal = f"Another sweep is using {self._folder}. Stop it first, or use another folder."
        lock = FolderLock(self._folder, refusal)
        with contextlib.ExitStack() as stack:
            stack.callback(lock.release)
            check_signals = stack.enter_context(_stoppable())

            def check() -> None:
                check_signals()
                lock.require_held()

            self._read()  # now that no one else writes
            going = list(self.trials)
            for step in (*halve_at, None):
                check()
                self._record.write(self._folder)
                self._advance(going, step, train, check)
                if step is None or not all(self._has_reached(trial, step) for trial in going):
                    break  # a halving waits for all, so that no failure decides it
                going = self._better_half(going, step)
