"""Whether this installation can train. Pax is imported in a child, since that may crash."""

import collections
import dataclasses
import json
import os
import platform
import subprocess
import sys

from paxml_exps import version
from paxml_exps.catalog import inputs
from paxml_exps.errors import InputError
from paxml_exps.stack import state
from paxml_exps.training import environment

# Its input is a pipe that only the parent holds, so it ends when the parent does.
_PROBE = """
import os, threading
threading.Thread(target=lambda: os.read(0, 1) or os._exit(1), daemon=True).start()
import json, jax, paxml.main
from paxml_exps import params
params.register_all()
assert jax.numpy.ones(2).sum() == 2
print(json.dumps([device.device_kind for device in jax.local_devices()]))
"""
_PROBE_SECONDS = 300


@dataclasses.dataclass
class Health:
    versions: dict[str, str]
    devices: str | None = None
    problems: list[str] = dataclasses.field(default_factory=list)


def _local_devices() -> list[str]:
    environment.keep_off_metadata_server()
    lifeline, ours = os.pipe()
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE],
            stdin=lifeline,
            capture_output=True,
            text=True,
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InputError(
            f"JAX did not start within {_PROBE_SECONDS} s. On a pod, run this on all hosts at once."
        ) from None
    finally:
        os.close(lifeline)
        os.close(ours)
    if probe.returncode:
        said = probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}"
        raise InputError(
            f"Pax does not start: {said}\n"
            "Install paxml_exps again, in a new virtual environment if that does not help."
        )
    return json.loads(probe.stdout.splitlines()[-1])


def _missing_paths() -> list[str]:
    values = {variable: os.environ.get(variable) for variable in inputs.VARIABLES.values()}
    return [
        f"{variable} is {value}, which does not exist."
        for variable, value in values.items()
        if value
        and value not in inputs.PIECES
        and "://" not in value
        and not os.path.exists(os.path.expanduser(value))
    ]


def diagnose() -> Health:
    ours = {"python": platform.python_version(), "paxml_exps": version.VERSION}
    health = Health({**ours, **state.versions()}, problems=_missing_paths())
    try:
        state.require_pax()
        kinds = collections.Counter(_local_devices())
    except InputError as problem:
        health.problems.append(str(problem))
        return health
    health.devices = ", ".join(f"{number} x {kind}" for kind, number in kinds.items())
    if environment.on_tpu_vm() and "libtpu" not in health.versions and set(kinds) == {"cpu"}:
        health.problems.append(
            "This looks like a TPU VM, but JAX has no libtpu. Add the tpu extra."
        )
    return health
