"""Two processes on loopback, under plain paxml.main."""

import socket
import subprocess
import sys

import pytest
from helpers import TINY, child_environment, python, validations

MODULE = """
from paxml import experiment_registry
from paxml_exps.params import c4

@experiment_registry.register
class Own(c4.C4SpmdGpt3Tiny):
    ICI_MESH_SHAPE = [1, 2, 2]
    NUM_TRAIN_STEPS = 2
"""


@pytest.mark.slow
@pytest.mark.parametrize(("each", "in_validation"), [(0.25, 0.75), (0.75, 0.5), (1.5, 2)])
def test_fractional_batches_validate_as_on_one_process(tmp_path, corpus, each, in_validation):
    batches = {"PERCORE_BATCH_SIZE": each, "PERCORE_EVAL_BATCH_SIZE": in_validation}
    if in_validation == 0.75 or each == 0.75:  # three sequences need hosts of four devices
        batches["ICI_MESH_SHAPE"] = [1, 4, 2]
    devices = 8 if "ICI_MESH_SHAPE" in batches else 4
    settings = {**TINY, **corpus.settings(), **batches}
    lines = "".join(f"    {name} = {value!r}\n" for name, value in settings.items())
    (tmp_path / "own.py").write_text(MODULE + lines)
    main = ["-m", "paxml.main", "--exp=own.Own"]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = ["--job_log_dir=two", "--multiprocess_gpu", f"--server_addr={address}", "--num_hosts=2"]
    with (tmp_path / "hosts.log").open("w") as log:
        hosts = [
            subprocess.Popen(
                [sys.executable, *main, *flags, f"--host_idx={host}"],
                cwd=tmp_path,
                env=child_environment(devices // 2),
                stderr=log,
            )
            for host in (0, 1)
        ]
        try:
            statuses = [host.wait(timeout=400) for host in hosts]
        finally:
            for host in hosts:
                host.kill()
    assert statuses == [0, 0], (tmp_path / "hosts.log").read_text()[-3000:]
    assert python(*main, "--job_log_dir=one", cwd=tmp_path, devices=devices).returncode == 0

    one, two = validations(tmp_path / "one"), validations(tmp_path / "two")
    assert [row["step"] for row in two] == [0, 2]
    assert {row["eval_tokens"] for row in two} == {corpus.scored_tokens(16)}
    assert two[0]["eval_log_pplx"] == pytest.approx(one[0]["eval_log_pplx"], abs=1e-6)
