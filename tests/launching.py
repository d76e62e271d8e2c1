"""For the launchers' tests: a stand-in cloud, awkward text, and shellcheck."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import child_environment, invoke, losses
from jobs import SETTINGS, Host, wait_for

from paxml_exps.cli.app import app

AWKWARD = "a b'c\"d $HOME `id` \\ 100%j !x é\nEND_OF_WORKER\n#SBATCH --bad *"
CLI = str(Path(sys.executable).with_name("paxml-exps"))
ZONE = "--zone=us-east5-a"
_PROGRAMS = Path(__file__).with_name("launch") / "standin_programs.py"


_OWN = """
import pathlib, time

import pace
from paxml import experiment_registry, programs
from paxml_exps.params import c4


class Paced(programs.SingleTaskTrainProgram):
    def run(self, state, step):
        time.sleep(pace.SECONDS)
        return super().run(state, step)


@experiment_registry.register
class Own(c4.C4SpmdGpt3Tiny):
    LEARNING_RATE = float(pathlib.Path(__file__).with_name("rate.txt").read_text())

    def train_programs(self):
        return [Paced()]

"""


def own_experiment(root, corpus, **settings):
    """team.own.Own, which needs a second module, a file beside it, and the variable PACE."""
    values = SETTINGS | corpus.settings() | settings
    (root / "team").mkdir()
    (root / "team/rate.txt").write_text("0.002")
    (root / "pace.py").write_text("import os\nSECONDS = float(os.environ['PACE'])\n")
    (root / "team/own.py").write_text(
        _OWN + "".join(f"    {k} = {v!r}\n" for k, v in values.items())
    )


def steps_in(job_dir):
    try:
        return len(losses(job_dir))
    except (OSError, ValueError):  # not there yet, or in the middle of a row
        return 0


def dry_run(*arguments):
    result = CliRunner().invoke(app, ["launch", *arguments, "--dry-run"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def refusal(*arguments):
    status, said = invoke("launch", *arguments, "--dry-run")
    assert status == 2, said
    return said


def shellcheck(script):
    if not shutil.which("shellcheck"):
        pytest.skip("shellcheck is not installed")
    result = subprocess.run(["shellcheck", "-"], input=script, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def hearing_ctrl_c(*command):
    """Bash cannot trap a signal that a test run in the background ignores.

    A `preexec_fn` would have to fork this process, with JAX's threads in it.
    """
    return ["/usr/bin/env", "--default-signal=INT", *map(str, command)]


def write_program(path, text):
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)


class Cloud(contextlib.AbstractContextManager):
    """See standin_programs.py. With `trains`, workers run Pax; without, a toy."""

    def __init__(self, root, *, workers=2, trains=False):
        self.root, self.folder, self._started = root, root / "cloud", []
        for name in ("programs", "bin", "vms", "gone", "buckets/bucket"):
            (self.folder / name).mkdir(parents=True)
        for name in ("gcloud", "uv", "python", "sudo", "test"):
            call = shlex.join([sys.executable, "-I", "-S", str(_PROGRAMS), name])
            write_program(self.folder / "programs" / name, f'exec {call} "$@"')
        for name in ("gcloud", "uv", "sudo"):
            (self.folder / "bin" / name).symlink_to(self.folder / "programs" / name)
        path = f"{self.folder}/bin:{os.environ['PATH']}"
        self.environment = {**os.environ, "CLOUD": str(self.folder), "PATH": path}
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        kept = ("XLA_FLAGS", "NO_GCE_CHECK", "TPU_SKIP_MDS_QUERY", "HF_HUB_OFFLINE")
        variables = {"PATH": path, **{name: child_environment()[name] for name in kept}}
        self.settings = {"workers": workers, "trains": trains, "port": port}
        self.change(has_capacity=True, variables=variables)
        self._write("state", {"queuedResources": [], "nodes": []})

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()
        for node in (self.folder / "vms").iterdir():
            self.event("restart", node.name)

    def _write(self, name, value):
        (self.folder / "partial").write_text(json.dumps(value))
        (self.folder / "partial").replace(self.folder / f"{name}.json")

    def change(self, **settings):
        self.settings |= settings
        self._write("settings", self.settings)

    def end_runs(self, status):
        self._write("exit", status)

    def event(self, *arguments):
        subprocess.run(
            [self.folder / "programs/test", *arguments], env=self.environment, check=True
        )

    @property
    def state(self):
        return json.loads((self.folder / "state.json").read_text())

    def noted(self, name):
        path = self.folder / f"{name}.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def calls(self, verb):
        return [call for call in self.noted("gcloud") if verb in call]

    def start(self, *command, stdin=subprocess.DEVNULL, **variables):
        log = self.root / f"launcher{len(self._started)}.log"
        options = {"cwd": self.root, "env": self.environment | variables, "stdin": stdin}
        self._started.append(Host(hearing_ctrl_c(*command), log, **options))
        return self._started[-1]

    def launch(self, *arguments, **options):
        return self.start(CLI, "launch", *arguments, **options)

    def wait_for_runs(self, count, *launchers):
        wait_for(lambda: len(self.noted("runs")) >= count, launchers)
        return self.noted("runs")
