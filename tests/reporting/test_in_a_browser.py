"""The page's script, run by Chromium where that is installed."""

import os
import pathlib
import re
import shutil
import subprocess

import pytest
from reported import train

import paxml_exps as px
from paxml_exps.formats.record import RunState
from paxml_exps.formats.spikes import Spike, SpikeKind

BROWSER = shutil.which("chromium")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BROWSER, reason="It needs chromium.")]


def drawn(address, profile):
    """Returns the page as its script has left it."""
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--enable-logging=stderr", "--dump-dom"]
    flags += [f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    done = subprocess.run([BROWSER, *flags, address], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and ":CONSOLE" not in done.stderr, done.stderr
    return done.stdout.partition("<script")[0]


def line_of(figure, run):
    path = re.search(rf'<g data-run="{run}".*?class="line" d="M(.*?)"', figure)[1]
    return [tuple(map(float, point.split(","))) for point in path.split("L")]


@pytest.mark.parametrize(("axis", "label"), [("tokens", "Tokens"), ("hours", "Time spent")])
def test_a_branch_leaves_its_parent_and_a_blow_up_flattens_nothing(tmp_path, axis, label):
    rollback = Spike(SpikeKind.ROLLBACK, 900, began=800, to_step=700, batches=9)
    trunk = train(tmp_path / "<b>trunk", 0, 1000, spikes=[rollback])
    limb = train(tmp_path / "limb", 500, 600, parent=trunk, loss=lambda step: 2.98, batch=8)
    lost = train(tmp_path / "lost", 0, 900, loss=lambda s: 3 + s**4 / 1e9, state=RunState.DIVERGED)
    page = pathlib.Path(px.report(trunk, limb, lost, out=tmp_path))
    found = drawn(f"{page.as_uri()}#x={axis}&run=limb&run=%3Cb%3Etrunk", tmp_path / "profile")
    assert "NaN" not in found and "<b>trunk" not in re.sub(r'"[^"]*"', "", found)
    figure = re.search(r'<figure id="curves-0".*?</figure>', found)[0]
    assert f">{label}" in figure and figure.count("chosen") == 2
    assert all(f'href="#{mark}"' in figure for mark in ("branch", "rollback", "divergence"))
    of_limb, of_trunk = line_of(figure, 0), line_of(figure, 1)
    assert of_limb[0] == of_trunk[4]
    assert of_trunk[-1][1] - of_trunk[2][1] > 50  # in pixels
