"""Training runs as real processes, which a test can hold at a step, slow down and signal."""

import contextlib
import socket
import subprocess
import sys
import time
from pathlib import Path

from corpora import SHUFFLE_BUFFER
from forks import Fork
from helpers import PROGRAM, TINY_GPT, child_environment, metrics

MODULE = """
import os, pathlib, time

import jax
from paxml import experiment_registry, programs
from paxml_exps.data import c4_tasks
from paxml_exps.params import c4

c4_tasks._SHUFFLE_BUFFER = SHUFFLE_BUFFER


class Steered(programs.SingleTaskTrainProgram):
    def run(self, state, step):
        if str(step) == os.environ.get("HOLD_AT"):
            pathlib.Path(f"held{jax.process_index()}").touch()
            while not os.path.exists("go"):
                time.sleep(0.02)
        if step >= int(os.environ.get("SLOW_FROM", 0)):
            time.sleep(float(os.environ.get("DELAY", 0)))
        output = super().run(state, step)
        if os.environ.get("TELL"):
            pathlib.Path(f"dispatched{jax.process_index()}-{step + 1}").touch()
        return output


@experiment_registry.register
class Own(c4.C4SpmdGpt3Tiny):
    def train_programs(self):
        return [Steered()]

""".replace("= SHUFFLE_BUFFER", f"= {SHUFFLE_BUFFER}")
# Dropout, skipped batches, and validations that share their steps with checkpoints.
SETTINGS = {
    **TINY_GPT,
    "DROPOUT_PROB": 0.1,
    "TRAINING_NUM_BATCHES_TO_SKIP": 3,
    "NUM_TRAIN_STEPS": 16,
    "EVAL_INTERVAL_STEPS": 4,
    "CHECKPOINT_EVERY_N_STEPS": 4,
}


def history(job_dir):
    """Every figure of a run that does not depend on the clock."""
    return [row | {"tokens_per_second": None} for row in metrics(job_dir, "step")]


def largest_file(folder):
    """In a checkpoint's `state`, or one host's part of it, that is a file of arrays."""
    return max(
        (path for path in folder.rglob("*") if path.is_file() and path.parent.name == "d"),
        key=lambda path: path.stat().st_size,
    )


def wait_for(condition, processes, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        for process in processes:
            assert process.poll() is None, process.said()
        time.sleep(0.02)


class _Speaking:
    def said(self):
        return self._log.read_text()

    def ends_with(self, status, seconds=600):
        assert self.wait(seconds) == status, self.said()[-4000:]
        return self.said()


class Host(_Speaking, subprocess.Popen):
    def __init__(self, command, log, **options):
        self._log = log
        with log.open("w") as file:
            super().__init__(command, stdout=file, stderr=file, **options)


class ForkedHost(_Speaking, Fork):
    def __init__(self, command, log, **options):
        self._log = log
        super().__init__(command[1:], log, **options)


class Jobs(contextlib.AbstractContextManager):
    """Writes the experiment own.Own into `root`, and kills what is left of its runs at the end."""

    def __init__(self, root, **settings):
        self.root, self._started = root, []
        lines = [f"    {name} = {value!r}\n" for name, value in {**SETTINGS, **settings}.items()]
        (root / "own.py").write_text(MODULE + "".join(lines))

    @classmethod
    def of_poisoned(cls, root, **settings):
        """Here own.Own is the experiment of spiking.py, with these settings."""
        jobs, module = cls(root), Path(__file__).with_name("spiking.py").read_text()
        lines = [f"    {name} = {value!r}\n" for name, value in settings.items()]
        own = "\nfrom paxml.experiment_registry import register\n@register\nclass Own(Poisoned):\n"
        (root / "own.py").write_text(module + own + "".join(lines))
        return jobs

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()

    def start(self, folder, *more, plain=False, devices=1, forked=True, **variables):
        if plain:
            command = ["-m", "paxml.main", "--exp=own.Own", f"--job_log_dir={folder}"]
        else:
            command = [PROGRAM, "run", "own.Own", "--job-dir", folder]
        host = (ForkedHost if forked else Host)(
            [sys.executable, *map(str, (*command, *more))],
            self.root / f"process{len(self._started)}.log",
            cwd=self.root,
            env=child_environment(devices, **{k: str(v) for k, v in variables.items()}),
        )
        self._started.append(host)
        return host

    def start_two(self, folder, *more, plain=False, second=None, **options):
        """`second` holds variables for host 1 alone."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        if plain:
            flags = [
                "--multiprocess_gpu",
                f"--server_addr={address}",
                "--num_hosts=2",
                "--host_idx",
            ]
        else:
            flags = ["--coordinator", address, "--hosts", 2, "--host"]
        options["JAX_COORDINATOR_BIND_ADDRESS"] = address
        return [
            self.start(folder, *more, *flags, host, plain=plain, **options | extra)
            for host, extra in enumerate([{}, second or {}])
        ]

    def kill_two_in_a_rollback(self, folder, *more):
        """Host 0 kills itself once it has written a rollback down. See `of_poisoned`."""
        first, second = self.start_two(folder, *more, DIE="after")
        first.ends_with(-9)
        second.kill()
        second.wait()

    @contextlib.contextmanager
    def held(self, *hosts):
        """For hosts started with HOLD_AT: within this, they are about to take the step after."""
        marks = [self.root / f"held{number}" for number in range(len(hosts))]
        wait_for(lambda: all(mark.exists() for mark in marks), hosts)
        yield
        for mark in marks:
            mark.unlink()
        (self.root / "go").touch()

    def hold_again(self):
        (self.root / "go").unlink()
