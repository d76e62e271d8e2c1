"""Tests share a process, in which JAX has four CPU devices. Children start with one."""

import os
import sys
import tempfile
from unittest import mock

import pytest
from forks import hasten

from paxml_exps.training.environment import (
    collect_garbage_seldom,
    flags_for_tiny_models,
    with_roomy_stack,
)

collect_garbage_seldom()
# For tools/. It comes last, so that an installed wheel is what gets tested.
sys.path.append(os.path.dirname(os.path.dirname(__file__)))
if "PYTEST_XDIST_WORKER" not in os.environ:  # the workers share what either of them compiles
    _CACHE = tempfile.TemporaryDirectory(prefix="paxml-exps-tests-")
    os.environ["PAXML_EXPS_CACHE"] = _CACHE.name
os.environ.update(
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    HF_HUB_OFFLINE="1",
    JAX_PLATFORMS="cpu",
    PAXML_EXPS_NO_COMPILE="1",  # `check --target` would lower real models, in a new process
    XLA_FLAGS=flags_for_tiny_models(devices=4),
)
os.environ.pop("PAXML_EXPS_DATA", None)
os.environ.pop("PAXML_EXPS_TOKENIZER", None)


def pytest_collection_modifyitems(items):
    """A worker takes whole files, whose tests share their runs. The longest files go first."""
    ranks = {"training": -2, "recipes": -2, "tests": -1, "catalog": 1}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, 0))
    for item in items:
        item.setup, item.runtest = with_roomy_stack(item.setup), with_roomy_stack(item.runtest)


def pytest_collection_finish():
    hasten()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A small corpus in every layout, with its tokenizer."""
    import corpora

    from paxml_exps.data import c4_tasks

    # Saving 10,000 windows with each checkpoint would take most of a test's time.
    c4_tasks._SHUFFLE_BUFFER = corpora.SHUFFLE_BUFFER
    return corpora.Corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session", autouse=True)
def tests_are_no_users_modules():
    """Each look at a user's class would otherwise parse and hash all of them."""
    from paxml_exps.catalog import source

    is_own, root = source.is_own, os.path.dirname(os.path.dirname(__file__))
    ours = (f"{root}/tests/", f"{root}/tools/")

    def is_a_users(module, packages):
        return not str(vars(module).get("__file__")).startswith(ours) and is_own(module, packages)

    with mock.patch.object(source, "is_own", is_a_users):
        yield


@pytest.fixture(scope="session", autouse=True)
def stand_in():
    """One for a process, since TensorStore reads its address only once. No test asks the cloud."""
    from bucket import StandIn

    with StandIn() as server:
        os.environ["STORAGE_EMULATOR_HOST"] = server.variables["STORAGE_EMULATOR_HOST"]
        yield server


@pytest.fixture
def bucket(stand_in, monkeypatch):
    """An empty bucket, which this process and its children reach as gs://."""
    from bucket import Bucket

    for name, value in stand_in.variables.items():
        monkeypatch.setenv(name, value)
    return Bucket(stand_in)
