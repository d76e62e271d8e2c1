"""With the real TPU compiler."""

import json

import pytest
from helpers import command, python

pytestmark = pytest.mark.compiler

SMALL = ("LmCloudSpmdTest", "--target", "v5e-4")
SHARDED = ("--set", "ICI_MESH_SHAPE=[1,2,2]", "--set", "PERCORE_BATCH_SIZE=0.5")
LONG = (
    *("C4Spmd1BAdam4Replicas", "--target", "v6e-4", "--memory-only"),
    *("--set", "MAX_SEQ_LEN=4096", "--set", "PERCORE_BATCH_SIZE=8"),
)
SAME_MESH = """
import os
from unittest import mock
from paxml_exps.cli import compiling
os.environ.update(compiling._ENVIRONMENT, TPU_LOG_DIR=os.getcwd())
from praxis import py_utils
from paxml_exps.inspection import tpu_compile
from paxml_exps.params import lm_cloud
from paxml_exps.planning.hardware import parse_target
from paxml_exps.recipes.variants import variant
from paxml_exps.training import device_mesh

for ici, slices in (([1, 16, 4], 1), ([1, 16, 4], 2), ([1, 32, 2], 1), ([1, 32, 2], 2)):
    shapes = {"ICI_MESH_SHAPE": ici, "DCN_MESH_SHAPE": [slices, 1, 1]}
    experiment = variant(lm_cloud.LmCloudSpmd2B, shapes)()
    devices = tpu_compile.devices_of(parse_target("v4-128", slices))
    compiled = device_mesh.partitioner_on(experiment.task(), devices).global_mesh.devices
    with mock.patch("jax.devices", return_value=devices):
        with mock.patch("jax._src.xla_bridge.devices", return_value=devices):
            ours = experiment.partitioner()
            paxs = None if ours else py_utils.create_device_mesh(*shapes.values())
    run = ours.global_mesh.devices if ours else paxs
    print(bool(ours), (run == compiled).all())
"""


def answer(*arguments, cwd, status=0):
    result = command(*arguments, "--json", cwd=cwd)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return json.loads(result.stdout)


def test_a_small_experiment_compiles_and_is_cached(tmp_path):
    found = answer("compile", *SMALL, *SHARDED, cwd=tmp_path)
    parts = found["hbm_parts"]
    assert (found["fits"], found["cached"], found["hbm_bytes"]) == (
        True,
        False,
        sum(parts.values()),
    )
    assert parts["weights"] == pytest.approx(2_179_600 * 4 / 4, rel=0.05)
    assert parts["temporaries"] > 0
    assert parts["code"] > 0
    assert "all-reduce" in [each["kind"] for each in found["collectives"]]
    assert answer("compile", *SMALL, *SHARDED, cwd=tmp_path) == found | {"cached": True}


def test_flash_attention_and_the_chunked_loss_make_a_long_sequence_fit(tmp_path):
    plain = answer("compile", *LONG, cwd=tmp_path, status=1)
    assert "--set ATTENTION=flash" in plain["verdict"]
    sets = ("--set", "ATTENTION=flash", "--set", "LOSS_CHUNK_TOKENS=4096")
    lean = answer("compile", *LONG, *sets, cwd=tmp_path)
    assert lean["hbm_parts"]["temporaries"] <= plain["hbm_parts"]["temporaries"] / 2


def test_verify_compiles_the_best_layout(tmp_path):
    best = answer("plan", *SMALL, "--verify", "1", cwd=tmp_path)["candidates"][0]
    assert best["compiled"]["fits"] is True


def test_a_run_builds_the_mesh_that_was_compiled(tmp_path):
    result = python("-c", SAME_MESH, cwd=tmp_path)
    assert result.stdout.splitlines() == ["False True"] * 2 + ["True True"] * 2, result.stderr
