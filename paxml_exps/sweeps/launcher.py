"""Training trials through `paxml-exps launch`, each with the command that a user would type."""

import contextlib
import dataclasses
import itertools
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Mapping, Sequence

from paxml_exps import notes, secrecy
from paxml_exps.errors import InputError, StoppedError
from paxml_exps.formats import job_folder
from paxml_exps.launch import tpu
from paxml_exps.launch.job import Job
from paxml_exps.storage.lock import FolderLock
from paxml_exps.sweeps.course import Leg
from paxml_exps.training.tracking.trackers import RunState

_WAITS_WITH = {"tpu": ["--watch"], "gke": ["--watch"], "slurm": ["--sbatch=--wait"]}
_OF_THE_SWEEP = (
    *("--job-dir", "--steps", "--data", "--weights", "--tokenizer", "--from", "--set"),
    *("--module", "--dry-run", "--fresh", "--jobset", "--help", "-h"),
)
_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_TRIES = 0.2, 5
_LAST_LINES = 3


def _is_in_use(job_dir: str) -> bool:
    """By a run that outlived the sweep which launched it."""
    if not (record := job_folder.read_typed(job_dir)) or record.state != RunState.RUNNING:
        return False
    try:
        FolderLock(job_dir).release()
    except InputError:
        return True
    return False


class _Launched:
    """It prints into a file, since a pipe would break if the sweep were killed."""

    def __init__(
        self,
        leg: Leg,
        command: Sequence[str],
        environment: Mapping[str, str],
        stack: contextlib.ExitStack,
    ) -> None:
        self.leg, self.last_lines = leg, list[str]()
        log = stack.enter_context(tempfile.NamedTemporaryFile(prefix="paxml-exps-"))  # noqa: SIM115
        self._said = stack.enter_context(open(log.name, errors="replace"))  # noqa: SIM115
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        stack.callback(self._process.wait)

    def poll(self) -> int | None:
        status = self._process.poll()
        for line in filter(None, map(str.strip, self._said.readlines())):
            notes.progress(f"{self.leg.name}: {line}")
            self.last_lines = [*self.last_lines, line][-_LAST_LINES:]
        return status

    def stop(self) -> None:
        self._process.terminate()


def _apart_from_secrets(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Turns `--env KEY=SECRET` into `--env KEY` and a variable, to keep it off command lines."""
    kept, secrets = list[str](), dict[str, str]()
    for before, word in itertools.pairwise(["", *words]):
        name, _, value = word.removeprefix("--env=").partition("=")
        if (before == "--env" or word.startswith("--env=")) and secrecy.is_secret(name, value):
            secrets[name] = value
            kept.append(word.removesuffix(f"={value}"))
        else:
            kept.append(word)
    return kept, secrets


@dataclasses.dataclass(frozen=True)
class Launcher:
    words: tuple[str, ...]  # those after `launch`
    at_once: int
    secrets: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, given: str | Sequence[str], at_once: int) -> "Launcher":
        try:
            words = shlex.split(given) if isinstance(given, str) else list(given)
        except ValueError as problem:
            raise InputError(f"--launch cannot be split into words: {problem}.") from None
        if not words or words[0].startswith("-"):
            raise InputError("--launch takes a launcher and its flags, as in 'slurm --time 1:00'.")
        flags = {word.partition("=")[0] for word in words}
        if ours := flags.intersection(_OF_THE_SWEEP):
            raise InputError(f"{min(ours)} is for the sweep to give. Take it out of --launch.")
        if words[0] == "tpu" and not flags & {"--tpu", "--delete-after"}:
            raise InputError(
                "Each trial would create a TPU of its own, and leave it billing. Add --tpu NAME to "
                "--launch, so that they share one, or --delete-after."
            )
        if "--tpu" in flags and at_once > 1:
            raise InputError("One TPU trains one trial at a time. Leave out --tpu or --at-once.")
        words, secrets = _apart_from_secrets(words)
        return cls((*words, *_WAITS_WITH.get(words[0], ())), at_once, secrets)

    @property
    def environment(self) -> dict[str, str]:
        return {**os.environ, **self.secrets}

    @property
    def runs_here(self) -> bool:
        return self.words[0] in ("local", "slurm")

    @property
    def target(self) -> str | None:
        words = [part for word in self.words for part in word.split("=", 1)]
        return next((b for a, b in itertools.pairwise(words) if a == "--target"), None)

    def note_unwatched(self, job_dirs: Sequence[str]) -> None:
        """Of trials that an earlier command began. Only its launcher deletes a trial's TPU."""
        flags = {word.partition("=")[0] for word in self.words}
        if job_dirs and "--delete-after" in flags and "--tpu" not in flags:
            notes.note(
                "If this sweep was stopped or killed, the TPUs of the trials then under way may "
                "still be billed. `paxml-exps launch stop TPU --delete` deletes one. The trials' "
                f"TPUs are {', '.join(map(tpu.default_name, job_dirs))}."
            )

    def command(self, job: Job) -> list[str]:
        _, *of_the_run = job.arguments
        return [sys.executable, "-m", "paxml_exps.cli", "launch", *self.words, *of_the_run]

    def rehearse(self, job: Job) -> None:
        """Raises what the launcher would refuse."""
        command = [*self.command(job), "--dry-run"]
        result = subprocess.run(
            command, env=self.environment, capture_output=True, text=True, check=False
        )
        if result.returncode:
            raise InputError(result.stderr.rpartition("Error: ")[2].strip())

    def _wait_until_free(self, leg: Leg) -> None:
        if self.runs_here and _is_in_use(leg.job_dir):  # the others find their run by themselves
            notes.progress(f"{leg.name} is still running from an earlier start. Waiting for it.")
            while _is_in_use(leg.job_dir):
                time.sleep(_SECONDS_BETWEEN_TRIES)

    def train(self, legs: Sequence[tuple[Leg, Job]]) -> Generator[tuple[Leg, str | None]]:
        waiting, running = list(legs), dict[_Launched, contextlib.ExitStack]()
        try:
            while waiting or running:
                if waiting and len(running) < self.at_once:
                    leg, job = waiting.pop(0)
                    self._wait_until_free(leg)
                    notes.progress(leg.title)
                    stack = contextlib.ExitStack()
                    running[_Launched(leg, self.command(job), self.environment, stack)] = stack
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                for each in list(running):
                    if (status := each.poll()) is None:
                        continue
                    running.pop(each).close()
                    said = " ".join(each.last_lines) or f"The launcher exited with {status}."
                    if status == 1 and self.words[0] == "slurm":  # sbatch tells neither apart
                        said = "Slurm refused the job, or it failed. See its output, and train.log."
                    if status == StoppedError.exit_status:
                        raise StoppedError(f"{each.leg.name}: {said}")
                    yield each.leg, said if status else None
        finally:
            if running and self.words[0] != "local":
                notes.note("Trials that were submitted go on, and their machines are still billed.")
            for each in running:
                each.stop()
            for stack in running.values():
                stack.close()
