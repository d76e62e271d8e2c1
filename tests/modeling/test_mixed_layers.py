"""Real stacks whose layers differ: against the shape, and against each other."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import TINY, make
from paxml import trainer_lib
from praxis import base_layer, optimizers, pax_fiddle, py_utils, schedules

from paxml_exps.catalog.layers import table
from paxml_exps.catalog.layers.kind import Kind
from paxml_exps.catalog.layers.parts import Addition
from paxml_exps.catalog.shape import shape_of
from paxml_exps.catalog.terms.rows import row
from paxml_exps.catalog.terms.value_types import COUNT
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import pax_config, pax_weights
from paxml_exps.inspection.measure import measure_built
from paxml_exps.modeling.stacking.numbering import held_by
from paxml_exps.params import smol
from paxml_exps.recipes.architectures import Pipelined
from paxml_exps.training.configs.built_attributes import model_attributes
from paxml_exps.training.tracking import expert_loads

pytestmark = pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="needs Python 3.11")

# One dense layer, and then two blocks of a global and a local layer with experts.
MIXED = {
    **TINY,
    "NUM_LAYERS": 5,
    "NUM_EXPERTS": 4,
    "BALANCE_LOSS": 0.5,
    "DENSE_LAYERS": 1,
    "DENSE_HIDDEN_DIMS": 24,
    "SLIDING_WINDOW": 5,
    "WINDOW_PATTERN": "LG",
    "USE_REPEATED_LAYER": True,
    "MIN_SHARDED_MB": 0,
}
IDS, LABELS = np.random.default_rng(0).integers(256, size=(2, 4, 16), dtype=np.int32)
BATCH = py_utils.NestedMap(
    ids=IDS,
    labels=LABELS,
    weights=np.ones((4, 16), np.float32),
    paddings=np.zeros((4, 16), np.float32),
    segment_ids=np.ones_like(IDS),
    segment_pos=np.tile(np.arange(16, dtype=np.int32), (4, 1)),
)


def described(task_p):
    with base_layer.JaxContext.new_context():
        return base_layer.instantiate(task_p.model).abstract_init_with_metadata(BATCH)


def assert_the_shape_lists_the_real_weights(experiment):
    weights = described(experiment.task())
    real = {
        name: tuple(weight.shape)
        for held, weight in zip(held_by(weights), jax.tree.leaves(weights), strict=True)
        for name in held.names
    }
    assert real == {
        prefix + weight.name: weight.sizes
        for weight in shape_of(experiment.spec()).weights
        for prefix in [f"{number}." for number in weight.layers] or [""]
    }


def test_dense_layers_come_first_in_a_sequence_of_scans():
    experiment = make(smol.SmolTiny, **MIXED)
    task_p = experiment.task()
    assert task_p.model.lm_tpl.stacked_transformer_tpl.groups == ((1, 1), (2, 2))
    assert_the_shape_lists_the_real_weights(experiment)
    assert model_attributes(task_p).items() >= {
        (name, MIXED[name]) for name in ("NUM_LAYERS", "DENSE_LAYERS", "DENSE_HIDDEN_DIMS")
    }
    task_p.model.lm_tpl.stacked_transformer_tpl.x_times = 2
    with pytest.raises(InputError, match="with NUM_LAYERS and not in task"):
        described(task_p)


def test_an_export_to_a_family_without_dense_layers_is_refused_by_name():
    experiment = make(smol.SmolTiny, **MIXED | {"SLIDING_WINDOW": None, "QK_NORM": True})
    with pytest.raises(InputError, match="DENSE_LAYERS"):
        pax_config.decoder_of(experiment, 16)


def step(**changes):
    """Pax's own step under plain descent, from weights that depend only on their layer and name."""
    task_p = make(smol.SmolTiny, **MIXED | changes).task()
    task_p.train.learner.optimizer = pax_fiddle.Config(
        optimizers.ShardedSgd, learning_rate=1, lr_schedule=pax_fiddle.Config(schedules.Constant)
    )
    task, sizes = base_layer.instantiate(task_p), task_p.model.ici_mesh_shape
    devices = np.reshape(jax.devices()[: np.prod(sizes)], sizes)

    def drawn(weight, held):
        randoms = (np.random.default_rng(list(name.encode())) for name in held.names)
        each = [random.normal(0, 0.3, weight.shape) for random in randoms]
        return np.float32(each).reshape(weight.full_shape)

    def run(weights, key):
        state = task.create_train_state(weights, shapes)
        return trainer_lib.train_step_single_learner(task, state, key, BATCH, np.float32, shapes)

    with (
        jax.sharding.Mesh(devices, task.model.mesh_axis_names),
        base_layer.JaxContext.new_context(),
    ):
        shapes = task.model.abstract_init_with_metadata(BATCH)
        leaves, tree = jax.tree.flatten(shapes)
        before = tree.unflatten(map(drawn, leaves, held_by(shapes)))
        after, output = jax.jit(run)(before, jax.random.PRNGKey(0))
    return {
        "loss": output.loss,
        "gradients": pax_weights.by_layer(
            jax.tree.map(np.subtract, before, after.mdl_vars), shapes
        ),
        **expert_loads.figures(expert_loads.among(output.summary_tensors)),
    }


@pytest.mark.families
def test_scans_with_flash_offloading_and_passes_on_a_mesh_equal_plain_unrolled_layers():
    wanted = step(USE_REPEATED_LAYER=False, ATTENTION="plain", CHECKPOINT_POLICY="SAVE_EVERYTHING")
    found = step(
        ATTENTION="flash",
        CHECKPOINT_POLICY="SAVE_CONTEXT",
        OFFLOAD_ACTIVATIONS=["input", "up"],
        GRADIENT_ACCUMULATION_STEPS=2,
        ICI_MESH_SHAPE={"expert": 2},
    )
    assert np.shape(wanted["expert_load"]) == (4, 4)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 2e-5), found, wanted)


IN_ATTENTION = {
    "USE_OUTPUT_BIAS": False,
    "QK_NORM_ACROSS_HEADS": True,
    "ROTARY_FRACTION": 0.5,
    "ROTARY_PATTERN": "RN",
}
ALL_AT_ONCE = {
    **IN_ATTENTION,
    "NUM_LAYERS": 4,
    "NUM_HEADS": 4,
    "NUM_KV_HEADS": 2,
    "DIMS_PER_HEAD": 8,
    "NUM_EXPERTS": None,
    "USE_BIAS": True,
    "QK_NORM": True,
    "NORM_POLICY": "post",
}


def test_kinds_in_attention_have_the_shapes_weights_and_are_read_back():
    experiment = make(smol.SmolTiny, **MIXED | ALL_AT_ONCE)
    assert_the_shape_lists_the_real_weights(experiment)
    assert model_attributes(experiment.task()).items() >= IN_ATTENTION.items()


def assert_same(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), found, wanted)


@pytest.mark.families
def test_split_heads_and_tokens_with_scans_and_flash_equal_one_device():
    """Four shards are more than there are key heads."""
    wanted = step(**ALL_AT_ONCE, USE_REPEATED_LAYER=False, ATTENTION="plain")
    assert_same(
        step(**ALL_AT_ONCE, ATTENTION="flash", ICI_MESH_SHAPE={"mdl": 2, "sequence": 2}), wanted
    )
    assert_same(step(**ALL_AT_ONCE, ATTENTION="plain", ICI_MESH_SHAPE={"mdl": 4}), wanted)


@dataclasses.dataclass(frozen=True)
class Measured(Addition):
    amount: int

    def flops(self, layer, seq_len):
        return self.amount


class Wider(Kind):
    """A kind that only this module knows. Every second layer has a wider block."""

    MODULE, PER_LAYER = __name__, True
    WIDER_BY: int = row(COUNT, "How many times wider.", default=3)

    def pattern(self):
        return [False, True]

    def placed_in(self, layer, variant):
        block = dataclasses.replace(layer.block, hidden=self.WIDER_BY * layer.block.hidden)
        return dataclasses.replace(layer, block=block).adding(Measured(self.measured or 0))


def edit_layer(layer, kind, variant):
    layer.hidden_dims *= kind.WIDER_BY


def measure(task_p, variables, kind):
    return 1000 * kind.WIDER_BY


class InStages(Pipelined, smol.SmolTiny):
    NUM_STAGES = 2
    ICI_MESH_SHAPE = [2, 1, 1, 1]
    MICROBATCH_SIZE = 2


def test_a_new_kind_varies_the_layers_of_each_stage(monkeypatch):
    monkeypatch.setitem(table.KINDS, "Wider", Wider)
    settings = {**TINY, "NUM_LAYERS": 8, "USE_REPEATED_LAYER": True}
    assert_the_shape_lists_the_real_weights(make(InStages, **settings))


def test_what_a_kind_measures_in_the_real_model_reaches_the_figures(monkeypatch):
    monkeypatch.setitem(table.KINDS, "Wider", Wider)
    experiment = make(smol.SmolTiny, **TINY, USE_REPEATED_LAYER=False, DATA="demo")
    figures, built = measure_built(experiment)
    assert (built.measured["Wider"], built.unmodelled) == (3000, None)
    spec = experiment.spec()
    assert figures.flops_per_token == shape_of(spec).flops_per_token(16) + 3000
    measured = shape_of(dataclasses.replace(spec, built=built))
    assert measured.flops_per_token(16) == figures.flops_per_token
