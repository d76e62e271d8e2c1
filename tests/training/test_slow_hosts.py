"""The detector, on simulated clocks. test_hosts.py slows a real host."""

import numpy as np
import pytest

from paxml_exps.training.hosts import agreement
from paxml_exps.training.hosts.slow_hosts import SlowHostDetector

HOSTS, STEPS, COMPUTE = 8, 400, 1.0


def simulate(*, reading=None, dispatch=None, devices=None, probe=None):
    """Each fault maps a step to a row of seconds. Returns the reports with their steps."""
    noise, reports = np.random.default_rng(0), []
    probed = np.ones(HOSTS) if probe is None else probe
    detector = SlowHostDetector(20, lambda: probed[:, None] * noise.uniform(1, 1.03, (HOSTS, 7)))
    for step in range(STEPS):
        before, read, extra = (
            noise.uniform(0, 0.03, HOSTS) + (fault(step) if fault else 0)
            for fault in (dispatch, reading, devices)
        )
        if noise.random() < 0.05:  # a hiccup
            read[noise.integers(HOSTS)] += 5
        arrivals = before + read  # reading overlaps the devices' work
        period = max(before.max() + COMPUTE + extra.max(), arrivals.max())
        rows = np.stack([np.full(HOSTS, period), before, period - arrivals], axis=1)
        reports += [(step, report)] if (report := detector.add(rows)) else []
    return reports


def on_host_5(seconds, start=200, stop=STEPS):
    return lambda step: np.eye(HOSTS)[5] * seconds * (start <= step < stop)


@pytest.mark.parametrize(
    "fault",
    [
        {},
        {"reading": on_host_5(0.5)},  # hidden behind the devices' work
        {"dispatch": on_host_5(0.05)},
        {"dispatch": on_host_5(1, stop=215)},
    ],
    ids=["healthy", "harmless", "slight", "passing"],
)
def test_no_alarm(fault):
    assert simulate(**fault) == []


@pytest.mark.parametrize(
    ("fault", "step"),
    [
        ({"reading": on_host_5(1.4)}, 239),
        ({"reading": on_host_5(1.4, start=0)}, 39),
        ({"dispatch": on_host_5(0.2)}, 239),
        ({"devices": on_host_5(0.4), "probe": 1 + on_host_5(0.4)(200)}, 239),
    ],
    ids=["input", "from the start", "host", "devices"],
)
def test_the_slow_host_is_named_once(fault, step):
    assert [(at, report.host) for at, report in simulate(**fault)] == [(step, 5)]


def test_a_slowdown_of_all_names_nobody():
    [(_, report)] = simulate(devices=lambda step: 0.3 * (step >= 200))
    assert report.host is None
    assert "up from 1.0" in report.message


def test_the_probe_runs_on_this_hosts_devices_inside_a_runs_mesh():
    import jax

    with jax.sharding.Mesh(np.array(jax.devices()), ("data",)):
        seconds = agreement._probe()
    assert seconds.shape == (1, 7)
    assert (seconds > 0).all()


def test_the_delay_that_is_reported_is_the_one_that_was_caused():
    [(_, report)] = simulate(dispatch=on_host_5(0.45))
    assert "wait 0.4" in report.message
