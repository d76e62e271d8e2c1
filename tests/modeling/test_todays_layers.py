"""Experts, windows and the sequence axis: against their definitions, and on meshes."""

import functools

import jax
import numpy as np
import pytest
from helpers import TINY, make
from praxis import base_layer, py_utils

from paxml_exps.catalog.layers import expert_buffers
from paxml_exps.modeling import experts, flash
from paxml_exps.modeling.experts.products import Kernel
from paxml_exps.modeling.optimizers.stacks import stacks_of
from paxml_exps.params import today
from paxml_exps.recipes import configs

pytestmark = pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="needs Python 3.11")

SMALL = {
    **TINY,
    "NUM_KV_HEADS": 2,
    "DIMS_PER_HEAD": 4,
    "FPROP_DTYPE": "float32",
    "MIN_SHARDED_MB": 0,
}
MOE = {
    **SMALL,
    "NUM_EXPERTS": 4,
    "EXPERTS_PER_TOKEN": 2,
    "LOSS_CHUNK_TOKENS": 8,
    "BALANCE_LOSS": 0.5,
}
WINDOWS = {"SLIDING_WINDOW": 5, "WINDOW_PATTERN": "LG"}


def batch():
    ids, labels = np.random.default_rng(0).integers(256, size=(2, 4, 16), dtype=np.int32)
    is_second = np.int32(np.arange(16) >= np.array([[16], [5], [1], [9]]))
    weights = np.float32(np.arange(16) < np.array([[16], [16], [11], [16]]))
    positions = np.arange(16, dtype=np.int32) - is_second * np.int32([[16], [5], [1], [9]])
    masks = {"weights": weights, "paddings": 1 - weights, "segment_ids": 1 + is_second}
    return py_utils.NestedMap(ids=ids, labels=labels, segment_pos=positions, **masks)


@functools.cache
def results(cls, **more):
    """The losses and the gradients, from the same first weights on any mesh."""
    axes = {name: more.pop(name) for name in list(more) if name.islower()}
    settings = {**(MOE if cls.NUM_EXPERTS else SMALL), **WINDOWS, **more}
    model = base_layer.instantiate(make(cls, **settings, ICI_MESH_SHAPE=axes).task().model)
    devices = np.reshape(jax.devices()[: np.prod(model.ici_mesh_shape)], model.ici_mesh_shape)

    def loss(weights):
        (metrics, _), _ = model.apply(weights, batch(), mutable=[base_layer.AUX_LOSS])
        return metrics["total_loss"][0], metrics["log_pplx"][0]

    with jax.sharding.Mesh(devices, model.mesh_axis_names), base_layer.JaxContext.new_context():
        shapes = model.abstract_init_with_metadata(batch())
        random = np.random.default_rng(0)
        weights = jax.tree.map(lambda w: np.float32(random.normal(0, 0.3, w.full_shape)), shapes)
        return jax.device_get(jax.jit(jax.value_and_grad(loss, has_aux=True))(weights))


def assert_same(found, wanted):
    for ours, true in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(ours, true, rtol=1e-5, atol=1e-5)


def mesh_case(*marks, **axes):
    return pytest.param(axes, id=str(axes), marks=marks)


@pytest.mark.parametrize(
    "axes",
    [
        mesh_case(expert=2, sequence=2),
        mesh_case(pytest.mark.slow, expert=2),
        mesh_case(pytest.mark.families, expert=4),
        mesh_case(pytest.mark.slow, sequence=2),
        mesh_case(pytest.mark.families, sequence=4),
        mesh_case(pytest.mark.families, data=2, mdl=2),
    ],
)
def test_losses_and_gradients_on_a_mesh_are_one_devices(axes):
    assert_same(results(today.Qwen3Moe30B, **axes), results(today.Qwen3Moe30B))


@pytest.mark.parametrize(
    "axes",
    [
        mesh_case(pytest.mark.families, expert=4),
        mesh_case(pytest.mark.slow, expert=2, mdl=2),
        mesh_case(pytest.mark.slow, expert=2, data=2, EXPERTS_PER_TOKEN=1, NORMALIZE_ROUTING=False),
    ],
)
def test_further_rounds_of_the_experts_leave_losses_and_gradients_as_they_are(axes, monkeypatch):
    wanted = results(today.Qwen3Moe30B, **{key: axes[key] for key in axes if key.isupper()})
    monkeypatch.setattr(expert_buffers, "_UNIT", 1)
    monkeypatch.setattr(expert_buffers, "_MARGIN", 0.01)
    assert_same(results.__wrapped__(today.Qwen3Moe30B, **axes), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [Kernel.MEGABLOX_INTERPRETED, Kernel.TILE_LOOP])
def test_the_accelerators_kernels_leave_losses_and_gradients_as_they_are(kernel, monkeypatch):
    wanted = results(today.Qwen3Moe30B)
    monkeypatch.setattr(experts, "choose_kernel", lambda: kernel)
    assert_same(results.__wrapped__(today.Qwen3Moe30B, expert=2, mdl=2), wanted)


CLIPPED = {"GATE_LIMIT": 0.5}


@pytest.mark.parametrize(
    "axes",
    [
        mesh_case(pytest.mark.families, expert=2, mdl=2),
        mesh_case(pytest.mark.slow, data=2, sequence=2),
        mesh_case(pytest.mark.slow, expert=4),
    ],
)
def test_sinks_and_biases_on_a_mesh_are_those_of_plain_attention_on_one_device(axes, monkeypatch):
    """The experts' buffers are so small that they need further rounds."""
    wanted = results(today.GptOss20B, **CLIPPED, ATTENTION="plain")
    assert all(np.abs(each).max() > 0 for each in jax.tree.leaves(wanted))
    monkeypatch.setattr(expert_buffers, "_UNIT", 1)
    monkeypatch.setattr(expert_buffers, "_MARGIN", 0.01)
    assert_same(results.__wrapped__(today.GptOss20B, **CLIPPED, **axes), wanted)


def test_the_balancing_loss_is_in_the_training_loss_alone():
    (total, perplexity), gradients = results(today.Qwen3Moe30B)
    assert 0.5 <= total - perplexity < 1.0  # half of what is 1 for equal loads, and at most 2
    assert all(np.abs(each).max() > 0 for each in jax.tree.leaves(gradients))


@pytest.mark.families
def test_windows_are_the_same_under_plain_and_flash_attention():
    plain = results(today.Gemma3_1B, ATTENTION="plain")
    assert_same(results(today.Gemma3_1B), plain)
    assert abs(results(today.Gemma3_1B, WINDOW_PATTERN="GL")[0][0] - plain[0][0]) > 1e-3


def test_optimizers_see_each_expert_as_a_matrix_of_its_own():
    task_p = make(today.Mixtral8x7B, **MOE, ICI_MESH_SHAPE={"expert": 2, "data": 2}).task()
    assert configs.transformer_layer(task_p).tr_fflayer_tpl.cls is experts.Experts
    with base_layer.JaxContext.new_context():
        weights = base_layer.instantiate(task_p.model).abstract_init_with_metadata(batch())
    stacks = jax.tree_util.tree_flatten_with_path(stacks_of(weights))[0]
    (up,) = (stack for path, stack in stacks if path[-1].key == "experts_up")
    assert (up.layers, up.shape, up.layer_axes[-1], up.decays) == ((2, 4), (16, 32), "expert", True)


@pytest.mark.parametrize("parts", [2, 4, 8])
def test_every_device_of_the_sequence_axis_has_the_same_work(parts):
    order = flash.balanced_order(64, parts)
    assert sorted(order) == list(range(64))
    assert len(set(order.reshape(parts, -1).sum(1))) == 1


def on_two(kernel, window):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "sequence")
    segments = np.int32(np.arange(512) >= 300)[None]

    def loss(arrays):
        options = {"kernel": kernel, "window": window, "mesh": mesh, "sequence_axis": "sequence"}
        return jax.numpy.sin(flash.attention(*arrays, segments, **options)).sum()

    return jax.jit(jax.value_and_grad(loss))


ARRAYS = [np.float32(np.random.default_rng(n).normal(0, 0.3, (1, 512, 1, 128))) for n in range(3)]


@pytest.mark.families
@pytest.mark.parametrize("window", [None, 150])
def test_the_tpus_kernel_gives_the_same_on_a_sequence_axis_and_lowers_for_a_tpu(window):
    found, wanted = (
        on_two(k, window)(ARRAYS) for k in (flash.Kernel.SPLASH_INTERPRETED, flash.Kernel.BLOCKWISE)
    )
    for ours, true in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(ours, true, rtol=1e-4, atol=1e-4)
    lowered = on_two(flash.Kernel.SPLASH, window).trace(ARRAYS).lower(lowering_platforms=("tpu",))
    assert "tpu_custom_call" in lowered.as_text()
