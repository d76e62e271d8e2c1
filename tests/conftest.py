"""Tests share a process, in which JAX has four CPU devices. Children start with one."""

import os
import sys
import tempfile

import pytest

from paxml_exps.training.environment import collect_garbage_seldom

collect_garbage_seldom()
# For tools/. It comes last, so that an installed wheel is what gets tested.
sys.path.append(os.path.dirname(os.path.dirname(__file__)))
_CACHE = tempfile.TemporaryDirectory(prefix="paxml-exps-tests-")
os.environ.update(
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    HF_HUB_OFFLINE="1",
    JAX_PLATFORMS="cpu",
    PAXML_EXPS_CACHE=_CACHE.name,
    XLA_FLAGS="--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0",
)
os.environ.pop("PAXML_EXPS_DATA", None)
os.environ.pop("PAXML_EXPS_TOKENIZER", None)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A small corpus in every layout, with its tokenizer."""
    import corpora

    from paxml_exps.data import c4_tasks

    # Saving 10,000 windows with each checkpoint would take most of a test's time.
    c4_tasks._SHUFFLE_BUFFER = corpora.SHUFFLE_BUFFER
    return corpora.Corpus(tmp_path_factory.mktemp("corpus"))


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
