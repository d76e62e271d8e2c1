"""Training trials through a launcher. Each has a process that stays until the trial ends."""

import contextlib
import dataclasses
import pickle
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Sequence

from paxml_exps import notes, storage
from paxml_exps.api.launching.flags import launcher_from
from paxml_exps.api.launching.gke import Gke
from paxml_exps.api.launching.launcher import Launcher
from paxml_exps.api.launching.local import Local
from paxml_exps.api.launching.slurm import Slurm
from paxml_exps.api.launching.tpu import Tpu
from paxml_exps.api.launching.vetting import Request
from paxml_exps.catalog.overrides import as_accepted
from paxml_exps.errors import InputError, StoppedError
from paxml_exps.formats import job_folder
from paxml_exps.formats.record import RunState
from paxml_exps.launch import tpu
from paxml_exps.lookup.entries import Entry
from paxml_exps.storage.lock import FolderLock
from paxml_exps.sweeps import vetting
from paxml_exps.sweeps.scheduler import Trainer, TrialScheduler, TrialStage

CHILD = (sys.executable, "-m", "paxml_exps.api.sweeping.one_launch")
_OF_THE_SWEEP = (
    *("--job-dir", "--steps", "--data", "--weights", "--tokenizer", "--from", "--set"),
    *("--module", "--dry-run", "--help", "-h"),
)
_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_TRIES = 0.2, 5
_LAST_LINES = 3
_ACCEPT = "--accept-changes"


def _is_in_use(job_dir: str) -> bool:
    """Tells whether a run has outlived the sweep that launched it."""
    if not (record := job_folder.read_typed(job_dir)) or record.state != RunState.RUNNING:
        return False
    try:
        FolderLock(job_dir).release()
    except InputError:
        return True
    return False


class _Launched:
    """It prints into a file, since a pipe would break if the sweep were killed."""

    def __init__(self, stage: TrialStage, order: bytes, stack: contextlib.ExitStack) -> None:
        self.stage, self.last_lines = stage, list[str]()
        log = stack.enter_context(tempfile.NamedTemporaryFile(prefix="paxml-exps-"))  # noqa: SIM115
        self._said = stack.enter_context(open(log.name, errors="replace"))  # noqa: SIM115
        self._process = subprocess.Popen(CHILD, stdin=subprocess.PIPE, stdout=log, stderr=log)
        stack.callback(self._process.wait)
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:  # `poll` tells why
            pipe.write(order)

    def poll(self) -> int | None:
        status = self._process.poll()
        for line in filter(None, map(str.strip, self._said.readlines())):
            notes.progress(f"{self.stage.name}: {line}")
            self.last_lines = [*self.last_lines, line][-_LAST_LINES:]
        return status

    def stop(self) -> None:
        self._process.terminate()


def _words(given: str | Sequence[str]) -> list[str]:
    try:
        words = shlex.split(given) if isinstance(given, str) else list(given)
    except ValueError as problem:
        raise InputError(f"--launch cannot be split into words: {problem}.") from None
    if ours := {word.partition("=")[0] for word in words}.intersection(_OF_THE_SWEEP):
        raise InputError(f"{min(ours)} is for the sweep to give. Take it out of --launch.")
    return words


@dataclasses.dataclass(frozen=True)
class TrialLauncher:
    launcher: Launcher
    at_once: int
    accepts_changes: bool = False

    @classmethod
    def of(cls, given: Launcher | str | Sequence[str], at_once: int) -> "TrialLauncher":
        if isinstance(given, Launcher):
            return cls(given.for_trials(at_once), at_once)
        words = _words(given)
        launcher = launcher_from([word for word in words if word != _ACCEPT])
        return cls(launcher.for_trials(at_once), at_once, accepts_changes=_ACCEPT in words)

    def require_target(self, priced: str) -> None:
        if isinstance(self.launcher, Tpu | Gke) and (target := self.launcher.target) != priced:
            raise InputError(
                f"The trials would be priced for {priced}, and launched on {target}. "
                "Give the same --target to both."
            )

    def note_unwatched(self, job_dirs: Sequence[str]) -> None:
        """Names the TPUs of trials that an earlier command began, and so may not have deleted."""
        if job_dirs and isinstance(self.launcher, Tpu) and not self.launcher.tpu:
            notes.note(
                "If this sweep was stopped or killed, the TPUs of the trials then under way may "
                "still be billed. `paxml-exps launch stop TPU --delete` deletes one. The trials' "
                f"TPUs are {', '.join(map(tpu.default_name, job_dirs))}."
            )

    def _order(self, entry: Entry, job_dir: str, *, dry_run: bool) -> bytes:
        """Returns a child's input. It goes through a pipe, since it may hold secrets."""
        entry = entry.with_options(as_accepted(self.accepts_changes))
        request = Request.for_entry(entry, storage.absolute(job_dir), dry_run=dry_run)
        return pickle.dumps((self.launcher, request))

    def _rehearse(self, entry: Entry, job_dir: str) -> None:
        """Raises what the launcher would refuse."""
        order = self._order(entry, job_dir, dry_run=True)
        result = subprocess.run(CHILD, input=order, capture_output=True, check=False)
        if result.returncode:
            said = result.stderr.decode(errors="replace")
            raise InputError(said.rpartition("Error: ")[2].strip())

    def trainer(self, scheduler: TrialScheduler) -> Trainer:
        """Refuses the trials that it could not start."""
        job_dirs = {id(each): job_dir for each, job_dir in scheduler.unended}
        vetting.require_all(
            [each for each, _ in scheduler.unended],
            lambda each: self._rehearse(each.entry, job_dirs[id(each)]),
        )
        return self.train

    def _wait_until_free(self, stage: TrialStage) -> None:
        """A launcher for rented machines finds its earlier run by itself."""
        if self.launcher.runs_here and _is_in_use(stage.job_dir):
            notes.progress(f"{stage.name} is still running from an earlier start. Waiting for it.")
            while _is_in_use(stage.job_dir):
                time.sleep(_SECONDS_BETWEEN_TRIES)

    def train(self, stages: Sequence[TrialStage]) -> Generator[tuple[TrialStage, str | None]]:
        waiting, running = list(stages), dict[_Launched, contextlib.ExitStack]()
        try:
            while waiting or running:
                if waiting and len(running) < self.at_once:
                    stage = waiting.pop(0)
                    self._wait_until_free(stage)
                    notes.progress(stage.title)
                    order = self._order(stage.entry, stage.job_dir, dry_run=False)
                    stack = contextlib.ExitStack()
                    running[_Launched(stage, order, stack)] = stack
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                for each in list(running):
                    if (status := each.poll()) is None:
                        continue
                    running.pop(each).close()
                    said = " ".join(each.last_lines) or f"The launcher exited with {status}."
                    if status == 1 and isinstance(self.launcher, Slurm):  # sbatch tells no more
                        said = "Slurm refused the job, or it failed. See its output, and train.log."
                    if status == StoppedError.exit_status:
                        raise StoppedError(f"{each.stage.name}: {said}")
                    yield each.stage, said if status else None
        finally:
            if running and not isinstance(self.launcher, Local):
                notes.note("Trials that were submitted go on, and their machines are still billed.")
            for each in running:
                each.stop()
            for stack in running.values():
                stack.close()
