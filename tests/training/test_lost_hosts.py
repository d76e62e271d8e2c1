"""A host that never comes, and the errors that a host gets when another has died."""

import signal
import socket
import sys

import pytest
from helpers import child_environment
from jobs import Host, wait_for

from paxml_exps.errors import InputError
from paxml_exps.training import hosts
from paxml_exps.training.hosts import joining
from paxml_exps.training.steps import failures

_JOINS = """
import signal, sys
from paxml_exps.errors import ExpsError, StoppedError
from paxml_exps.training.steps import failures
from paxml_exps.training import hosts
from paxml_exps.training.tracking.log_capture import capture_log

signal.signal(signal.SIGTERM, signal.default_int_handler)
address, host, way = sys.argv[1:]
try:
    with capture_log():
        if way == "as Pax does":
            hosts.limit_the_wait_of_pax()
            sys.modules["jax"].distributed.initialize(address, 3, int(host))
        else:
            hosts.join(address, 3, int(host))
except KeyboardInterrupt:
    failures.exit_with(StoppedError("Interrupted."))
except ExpsError as problem:
    failures.exit_with(problem)
"""


@pytest.fixture
def start(tmp_path):
    """Of three hosts, in processes that import only JAX."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    started = []

    def one(host, seconds, way="ours"):
        command = [sys.executable, "-c", _JOINS, f"127.0.0.1:{port}", str(host), way]
        variables = child_environment(**{joining.VARIABLE: str(seconds)})
        started.append(Host(command, tmp_path / f"log{host}", env=variables))
        return started[-1]

    one.port = port
    yield one
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.faults
def test_hosts_that_wait_in_vain_say_why_and_can_be_restarted(start):
    for seconds, host in {1: start(0, 1), 2: start(1, 2, "as Pax does")}.items():
        said = host.ends_with(75, seconds=120)
        assert f"Error: Not every host joined at 127.0.0.1:{start.port} within {seconds} s" in said
        assert joining.VARIABLE in said


@pytest.mark.faults
def test_a_signal_ends_the_wait(start):
    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", start.port)) == 0

    wait_for(listens, [host := start(0, 3000)])
    host.send_signal(signal.SIGTERM)
    assert host.ends_with(75, seconds=120) == "Interrupted.\n"


def test_jax_waits_longer_than_we_do_and_its_errors_come_through(monkeypatch):
    def fails(*_, initialization_timeout):
        raise ValueError(initialization_timeout)

    monkeypatch.setattr(joining, "_jax_initialize", fails)
    with pytest.raises(ValueError, match="1260"):
        joining.initialize()
    # The coordinator's own limit is `cluster_register_timeout`, in xla/pjrt/distributed/service.h.
    for text in ("0", "soon", "1e3", "3600"):
        monkeypatch.setenv(joining.VARIABLE, text)
        with pytest.raises(InputError, match="from 1 to 3500"):
            joining.initialize()


@pytest.mark.parametrize(
    ("text", "is_lost"),
    [
        ("INTERNAL: Program or fatal error occurred; computation may be invalid", True),
        ("Unable to initialize backend 'tpu': DEADLINE_EXCEEDED: GetKeyValue() timed out", True),
        ("UNAVAILABLE: Socket closed", True),
        ("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm", False),
        ("INTERNAL: Mosaic failed to compile TPU kernel", False),
        ("division by zero", False),
    ],
)
def test_only_a_failure_of_the_machines_is_a_reason_to_restart(text, is_lost, monkeypatch):
    problem = RuntimeError(text)
    assert failures.explained(problem, "job") is problem  # on one host
    monkeypatch.setattr(hosts, "several", lambda: True)
    assert getattr(failures.explained(problem, "job"), "exit_status", 1) == (75 if is_lost else 1)
