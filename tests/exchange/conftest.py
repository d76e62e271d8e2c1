"""What the comparisons with transformers share."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from helpers import ONLINE, command


@pytest.fixture(scope="session")
def transformers():
    """Calls a function of transformers_side.py."""
    side = [os.environ["TRANSFORMERS_PYTHON"], Path(__file__).with_name("transformers_side.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(side, env=os.environ | ONLINE, **pipes) as process:

        def call(name, *arguments):
            print(json.dumps([name, arguments], default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call


@pytest.fixture(scope="session")
def from_the_hub(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")

    def job_of(model):
        if not (root / model).exists():
            result = command("hf", "import", model, "--out", root / model, cwd=root, **ONLINE)
            assert result.returncode == 0, result.stderr
        return root / model

    return job_of
