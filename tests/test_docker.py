"""The Dockerfile and the scripts that it runs, without an engine."""

import glob
import os
import re
import shlex
import subprocess
import sys
from importlib import metadata

import pytest
from helpers import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

VERSION = "{}.{}".format(*sys.version_info)
LOCKS = sorted((ROOT / "requirements").glob("*.txt"))
TARGETS = {"cpu": None, "tpu": "libtpu", "cuda": "cuda"}


def stages():
    """Each stage's instructions, after those of the stage that it is built on."""
    found, current = {}, []
    text = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", " ")
    for verb, rest in re.findall(r"(?m)^([A-Z]+) (.*)", text):
        if verb == "FROM":
            parent, _, name = rest.split()
            current = found[name] = list(found.get(parent, []))
        else:
            current.append((verb, " ".join(rest.split())))
    return found


def commands(stage):
    runs = (rest for verb, rest in stages()[stage] if verb == "RUN")
    return [shlex.split(command) for run in runs for command in run.split(" && ")]


def pins(name):
    text = (ROOT / f"requirements/{name}.txt").read_text()
    return dict(re.findall(r"(?m)^(\S+)==(\S+)", text))


@pytest.mark.parametrize("target", TARGETS)
def test_a_target_installs_as_ci_does(target):
    def step(words):
        """Without what says where: the Python, the environment and the wheel's folder."""
        program, *rest = (os.path.basename(word) for word in words)
        return [program, *(rest[2:] if program == "install" else rest)]

    ci = (ROOT / ".ci/run").read_text()
    block = re.search(r"(?ms)^  scripts/install .*?pip check$", ci)[0]
    in_ci = [step(shlex.split(line)) for line in block.splitlines()]
    _, _, *steps = commands(target)  # the user, and its folders
    *locks, install, setup, check = steps
    assert [step(install), step(setup), step(check)] == in_ci
    extra = [["--only-locks", "--with", TARGETS[target]]] if TARGETS[target] else []
    assert [words[1:-2] for words in locks] == [["--only-locks"], *extra]
    assert {(words[0], words[-1]) for words in locks} == {(install[0], install[2])}


@pytest.mark.parametrize("target", TARGETS)
def test_a_target_runs_the_command_without_root_and_keeps_its_locks_in_earlier_layers(target):
    steps = stages()[target]
    assert ("ENTRYPOINT", '["paxml-exps"]') in steps
    assert steps[-1] == ("USER", "1000:1000")
    package = steps.index(("COPY", "--from=wheel /dist /dist"))
    assert not any("--only-locks" in rest for _, rest in steps[package:])
    copied = [rest.split()[0] for verb, rest in steps[:package] if verb == "COPY"]
    assert all(source.startswith(("scripts/install", "requirements/")) for source in copied)


def test_whatever_is_copied_exists_and_is_not_ignored():
    kept = re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text())
    copies = {rest for steps in stages().values() for verb, rest in steps if verb == "COPY"}
    sources = [s for rest in copies if "--from" not in rest for s in rest.split()[:-1]]
    for source in sources:
        assert glob.glob(source, root_dir=ROOT), source
        assert any(f"{source}/".startswith(f"{path}/") for path in kept), source


@pytest.mark.parametrize("lock", LOCKS, ids=lambda lock: lock.stem)
def test_a_lock_has_only_pins_with_hashes(lock):
    entry = r"[\w.-]+==[\w.+!]+( +--hash=sha256:[0-9a-f]{64})+"
    lines = lock.read_text().replace("\\\n", "").splitlines()
    assert lines
    assert [line for line in lines if not re.fullmatch(entry, line)] == []


@pytest.mark.short
@pytest.mark.skipif(VERSION == "3.10", reason="Python 3.10 has no accelerator's lock")
@pytest.mark.parametrize(("extra", "lock"), [("tpu", "libtpu"), ("cuda12", "cuda")])
def test_an_accelerators_lock_adds_what_this_jax_asks_for(extra, lock):
    main, added = pins(f"python{VERSION}"), pins(f"{lock}-python{VERSION}")
    assert not main.keys() & added.keys()
    needs = [Requirement(text) for text in metadata.requires("jax")]
    needs = [need for need in needs if need.marker and need.marker.evaluate({"extra": extra})]
    assert any(canonicalize_name(need.name) in added for need in needs)
    for need in needs:
        assert (main | added)[canonicalize_name(need.name)] in need.specifier


def install(tmp_path, *arguments):
    """scripts/install, with a uv that only says what it was asked."""
    (tmp_path / "bin").mkdir()
    for name, body in {"uv": 'echo "uv $*"', "pip": "", "python": f"echo {VERSION}"}.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    return subprocess.run(
        [ROOT / "scripts/install", *(tmp_path if word == "VENV" else word for word in arguments)],
        env={"PATH": f"{tmp_path}/bin:{os.defpath}"},
        capture_output=True,
        text=True,
    )


@pytest.mark.skipif(VERSION == "3.10", reason="Python 3.10 has no accelerator's lock")
@pytest.mark.parametrize(
    ("arguments", "installed"),
    [
        ("python VENV", ["python{}.txt", ROOT.name]),
        ("python VENV a.whl", ["python{}.txt", "a.whl"]),
        ("--only-locks python VENV", ["python{}.txt"]),
        ("--only-locks --with cuda python VENV", ["python{}.txt", "cuda-python{}.txt"]),
        ("--with libtpu python VENV a.whl", ["python{}.txt", "libtpu-python{}.txt", "a.whl"]),
    ],
)
def test_install_takes_the_locks_that_it_is_asked_for(tmp_path, arguments, installed):
    calls = re.findall(r"(?m)^uv .*", install(tmp_path, *arguments.split()).stdout)
    assert len(calls) == len(installed)
    for call, name in zip(calls, installed, strict=True):
        assert call.endswith((f"/{name.format(VERSION)}", f" {name}"))
    assert all("--require-hashes" in call for call in calls if call.endswith(".txt"))


@pytest.mark.parametrize("arguments", ["python", "--with gpu python VENV", "--with python VENV"])
def test_install_refuses_bad_usage(tmp_path, arguments):
    result = install(tmp_path, *arguments.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert "Usage" in result.stderr
