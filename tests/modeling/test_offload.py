"""What the backward pass keeps, and where."""

import collections
import functools
import re

import jax
import numpy as np
import pytest
from helpers import TINY, invoke, losses, make, train
from praxis import base_layer, py_utils

from paxml_exps.catalog.layers.shared_rows import OFFLOADABLE
from paxml_exps.modeling import target_chip
from paxml_exps.params import c4, today
from paxml_exps.training.configs.built_attributes import model_attributes

pytestmark = pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="needs Python 3.11")

# Four sequences of 16 tokens, and widths that tell the activations apart.
LLAMA = {
    **TINY,
    "MODEL_DIMS": 24,
    "HIDDEN_DIMS": 40,
    "VOCAB_SIZE": 64,
    "NUM_HEADS": 4,
    "NUM_KV_HEADS": 2,
    "DIMS_PER_HEAD": 8,
    "FPROP_DTYPE": "float32",
    "MIN_SHARDED_MB": 0,
    "ICI_MESH_SHAPE": {"data": 2, "sequence": 2},
    "CHECKPOINT_POLICY": "SAVE_NOTHING",
    "OFFLOAD_ACTIVATIONS": None,
}
BLOCKS = {"NUM_LAYERS": 4, "SLIDING_WINDOW": 5, "WINDOW_PATTERN": "LG"}


def batch():
    ids, labels = np.random.default_rng(0).integers(64, size=(2, 4, 16), dtype=np.int32)
    ones, positions = np.ones_like(ids), np.tile(np.arange(16, dtype=np.int32), (4, 1))
    masks = {"weights": np.float32(ones), "paddings": np.float32(0 * ones), "segment_ids": ones}
    return py_utils.NestedMap(ids=ids, labels=labels, segment_pos=positions, **masks)


def applied(use, cls=today.Llama31_8B, base=LLAMA, **settings):
    """Gives `use` the model's loss as a function of its weights, and random weights."""
    model = base_layer.instantiate(make(cls, **base | settings).task().model)
    devices = np.reshape(jax.devices()[: np.prod(model.ici_mesh_shape)], model.ici_mesh_shape)

    def loss(weights):
        return model.apply(weights, batch(), mutable=[base_layer.AUX_LOSS])[0][0]["total_loss"][0]

    with jax.sharding.Mesh(devices, model.mesh_axis_names), base_layer.JaxContext.new_context():
        shapes, random = model.abstract_init_with_metadata(batch()), np.random.default_rng(0)
        weights = jax.tree.map(lambda w: np.float32(random.normal(0, 0.3, w.full_shape)), shapes)
        return use(loss, weights)


def results(loss, weights):
    return jax.device_get(jax.jit(jax.value_and_grad(loss))(weights))


def stacked(loss, weights):
    """How many activations of each width the scan keeps, on the device and on the host."""
    forward, _ = (
        each
        for each in jax.make_jaxpr(jax.grad(loss))(weights).eqns
        if each.primitive.name == "scan" and each.params["length"] == 2
    )
    found = {"device": collections.Counter(), "host": collections.Counter()}
    for kept in (each.aval for each in forward.outvars):
        if kept.ndim >= 4 and kept.dtype == np.float32:
            found["host" if "host" in str(kept) else "device"][kept.size // (2 * 4 * 16)] += 1
    return found["device"], found["host"]


def for_a_tpu(loss, weights):
    with target_chip.tracing_for(target_chip.TargetChip("tpu", "v6e")):
        return jax.jit(jax.grad(loss)).trace(weights).lower(lowering_platforms=("tpu",)).as_text()


def assert_same(found, wanted):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5), found, wanted)


@pytest.mark.parametrize(
    ("settings", "on_device", "on_host"),
    [
        ({"OFFLOAD_ACTIVATIONS": list(OFFLOADABLE)}, {}, {24: 2, 32: 2, 16: 2, 40: 2}),
        (
            {"OFFLOAD_ACTIVATIONS": ["up", "key"], "CHECKPOINT_POLICY": "SAVE_DOT_EXCEPT_LOGITS"},
            {24: 2, 32: 2, 16: 1},
            {40: 1, 16: 1},
        ),
        # A scan over blocks of two layers keeps the input of each, and no more.
        pytest.param(BLOCKS, {24: 2}, {}, marks=pytest.mark.families),
        pytest.param(
            BLOCKS | {"OFFLOAD_ACTIVATIONS": ["input", "gate"]},
            {},
            {24: 2, 40: 2},
            marks=pytest.mark.families,
        ),
    ],
)
def test_what_is_kept_where(settings, on_device, on_host):
    assert applied(stacked, **settings) == (on_device, on_host)


@pytest.mark.families
def test_the_loss_and_gradients_on_a_split_mesh_are_those_of_one_device_without_offloading():
    found = applied(results, OFFLOAD_ACTIVATIONS=list(OFFLOADABLE))
    assert_same(found, applied(results, ICI_MESH_SHAPE={"data": 1}))


@pytest.mark.families
def test_a_run_on_a_split_mesh_has_the_losses_of_replicas_without_offloading(tmp_path):
    run = LLAMA | {"DATA": "demo", "VOCAB_SIZE": 1152, "NUM_TRAIN_STEPS": 3, "LR_COS_WARMUP": 0}
    run |= {"DEFAULT_TOKENIZER": None, "EVAL_INTERVAL_STEPS": 0, "LEARNING_RATE": 0.01}
    run |= {"GRADIENT_ACCUMULATION_STEPS": 2}
    split = run | {"OFFLOAD_ACTIVATIONS": list(OFFLOADABLE), "PERCORE_BATCH_SIZE": 0.5}
    whole = run | {"ICI_MESH_SHAPE": {"replica": 4}, "PERCORE_BATCH_SIZE": 0.5}
    found, wanted = (
        losses(train(make(today.Llama31_8B, **settings), tmp_path / name))
        for name, settings in (("split", split), ("whole", whole))
    )
    assert len(found) == 3 and found == pytest.approx(wanted, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        {"cls": c4.C4SpmdAdam, "base": TINY, "ICI_MESH_SHAPE": [1, 2, 2], "FPROP_DTYPE": "float32"},
        {"cls": today.Mixtral8x7B, "NUM_EXPERTS": 4, "ICI_MESH_SHAPE": {"data": 2, "expert": 2}},
        {"cls": today.Gemma3_1B, "ICI_MESH_SHAPE": {"sequence": 2, "mdl": 2}, **BLOCKS},
    ],
    ids=["pax", "experts", "unrolled"],
)
def test_other_families_offload_and_keep_their_loss_and_gradients(model):
    model = model | {"CHECKPOINT_POLICY": "SAVE_NOTHING"}
    offloading = model | {"OFFLOAD_ACTIVATIONS": list(OFFLOADABLE)}
    assert_same(applied(results, **offloading), applied(results, **model))
    assert "pinned_host" in applied(for_a_tpu, **offloading)


@pytest.mark.families
def test_a_tpus_program_moves_each_to_the_host_and_back():
    text = applied(for_a_tpu, OFFLOAD_ACTIVATIONS=["up", "context"])
    places = collections.Counter(re.findall(r'_xla_buffer_placement = "(\w+)"', text))
    assert places == {"pinned_host": 3, "device": 3}  # Splash also keeps its softmax's sums


def test_a_built_config_tells_what_it_offloads():
    found = model_attributes(make(today.Llama31_8B, OFFLOAD_ACTIVATIONS=["input", "up"]).task())
    assert found["OFFLOAD_ACTIVATIONS"] == ["input", "up"]
    assert found["CHECKPOINT_POLICY"] == "SAVE_CONTEXT"


@pytest.mark.parametrize(
    ("name", "names", "more", "said"),
    [
        ("C4SpmdPipelineAdam", ["up"], [], "no effect: a pipeline"),
        ("C4SpmdGpt3Tiny", ["up"], [], "no effect: SAVE_EVERYTHING"),
        ("LmCloudSpmd2B", ["key"], [], "Put all three"),
        ("LmCloudSpmd2B", ["gate"], [], "USE_GATED_ACTIVATION is False"),
        ("Llama31_8B", ["key"], ["--set=USE_FP8=True"], "only under COMBINE_QKV"),
    ],
)
def test_check(name, names, more, said):
    assert said in invoke("check", name, f"--set=OFFLOAD_ACTIVATIONS={names}", *more)[1]
