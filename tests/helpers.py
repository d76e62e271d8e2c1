"""Running experiments and commands from tests."""

import json
import os
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from paxml_exps.catalog import index
from paxml_exps.cli.app import app
from paxml_exps.errors import ExpsError

ROOT = Path(__file__).parents[1]
SPECS = {spec.name: spec for spec in index.built_in()}
ONLINE = {"HF_HUB_OFFLINE": "0", "XLA_FLAGS": ""}
TINY = {
    "NUM_LAYERS": 2,
    "MODEL_DIMS": 16,
    "HIDDEN_DIMS": 32,
    "NUM_HEADS": 2,
    "MAX_SEQ_LEN": 16,
    "VOCAB_SIZE": 256,
    "SUMMARY_INTERVAL_STEPS": 1,
}


def metrics(job_dir, key):
    lines = Path(job_dir, "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if key in row]


def losses(job_dir):
    return [row["loss"] for row in metrics(job_dir, "loss")]


def validations(job_dir):
    return metrics(job_dir, "eval_log_pplx")


def run_record(job_dir):
    return json.loads(Path(job_dir, "run.json").read_text())


def make(cls, **overrides):
    from paxml_exps.recipes.variants import variant

    return variant(cls, overrides)()


def train(experiment, job_dir):
    """Pax's trainer, in this process."""
    from paxml_exps.training import trainer

    trainer.prepare()
    experiment.validate()
    trainer.train(experiment, str(job_dir))
    return job_dir


def child_environment(devices=1, **variables):
    flags = f"--xla_force_host_platform_device_count={devices} --xla_backend_optimization_level=0"
    return {**os.environ, "XLA_FLAGS": flags, **variables}


def python(*arguments, cwd, devices=1, **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=child_environment(devices, **variables),
        capture_output=True,
        text=True,
        timeout=900,
    )


def command(*arguments, cwd, **options):
    """`paxml-exps`, as a process of its own."""
    return python(Path(sys.executable).with_name("paxml-exps"), *arguments, cwd=cwd, **options)


def invoke(*arguments):
    """A command that needs no Pax, in this process: its exit status, and what it said."""
    result = CliRunner().invoke(app, list(map(str, arguments)))
    if isinstance(result.exception, ExpsError):
        return result.exception.exit_status, str(result.exception)
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    return result.exit_code, result.stdout if "--json" in arguments else result.output


def invoke_json(*arguments):
    return json.loads(invoke(*arguments, "--json")[1])


_REPORT_IMPORTS = """
import atexit, sys
atexit.register(lambda: print(sorted({"jax", "tensorflow"} & set(sys.modules)), file=sys.stderr))
from paxml_exps.cli.app import main
main()
"""


def look(*arguments, cwd):
    """A command's JSON, and whether it took JAX or TensorFlow to get it."""
    result = python("-c", _REPORT_IMPORTS, *arguments, "--json", cwd=cwd)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr.splitlines()[-1] != "[]"
