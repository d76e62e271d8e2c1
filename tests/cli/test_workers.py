"""No worker outlives its command."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import child_environment


def workers_of(pid, mark):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [child for child in children if mark in Path(f"/proc/{child}/cmdline").read_text()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_for(condition):
    for _ in range(1200):
        if found := condition():
            return found
        time.sleep(0.1)
    return pytest.fail("It never happened.")


@pytest.mark.parametrize(
    ("arguments", "mark", "ending"),
    [
        ("smoke C4SpmdGpt3Tiny", "spawn_main", signal.SIGTERM),
        ("smoke C4SpmdGpt3Tiny", "spawn_main", signal.SIGKILL),
        ("doctor", "paxml.main", signal.SIGKILL),
    ],
)
def test_a_worker_ends_with_its_command(tmp_path, arguments, mark, ending):
    command = subprocess.Popen(
        [sys.executable, "-m", "paxml_exps.cli", *arguments.split()],
        env=child_environment(TMPDIR=str(tmp_path)),
    )
    (worker,) = wait_for(lambda: workers_of(command.pid, mark))
    wait_for(lambda: len(os.listdir(f"/proc/{worker}/task")) > 1)  # it has begun its work
    command.send_signal(ending)
    command.wait()
    wait_for(lambda: not is_running(worker))
    assert list(tmp_path.glob("paxml-exps-smoke-*")) == []
