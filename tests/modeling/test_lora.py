"""Adapters and frozen weights in real models, and in Pax's own step."""

import fiddle as fdl
import hf_cases
import jax
import numpy as np
import pytest
from helpers import ONE_LAYER, TINY, TINY_GPT, make
from paxml import trainer_lib
from praxis import base_layer, optimizers, pax_fiddle, py_utils, schedules

from paxml_exps.catalog.layers import patterns
from paxml_exps.catalog.layers.kinds.lora import COLUMNS, ROWS, Lora, is_adapter
from paxml_exps.catalog.optimizers import OPTIMIZERS
from paxml_exps.catalog.shape import shape_of
from paxml_exps.exchange.hf import hf_config, pax_config
from paxml_exps.inspection.measure import measure_built
from paxml_exps.modeling.grouped_attention import GroupedAttention
from paxml_exps.modeling.kinds import lora
from paxml_exps.modeling.stacking.numbering import held_by
from paxml_exps.params import c4, smol
from paxml_exps.recipes import configs
from paxml_exps.recipes.architectures import Pipelined

pytestmark = pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="needs Python 3.11")

LORA = {"LORA_RANK": 2, "LORA_ALPHA": 3, "FPROP_DTYPE": "float32"}
IDS, LABELS = np.random.default_rng(0).integers(256, size=(2, 4, 16), dtype=np.int32)
BATCH = py_utils.NestedMap(
    ids=IDS,
    labels=LABELS,
    weights=np.ones((4, 16), np.float32),
    paddings=np.zeros((4, 16), np.float32),
    segment_ids=np.ones_like(IDS),
    segment_pos=np.tile(np.arange(16, dtype=np.int32), (4, 1)),
)


class Real:
    """A task, and weights that depend only on their layers and names."""

    def __init__(self, task_p):
        self.task, sizes = base_layer.instantiate(task_p), task_p.model.ici_mesh_shape
        devices = np.reshape(jax.devices()[: np.prod(sizes)], sizes)
        self.mesh = jax.sharding.Mesh(devices, task_p.model.mesh_axis_names)
        with self.mesh, base_layer.JaxContext.new_context():
            self.described = self.task.model.abstract_init_with_metadata(BATCH)
        self.held = held_by(self.described)
        leaves, tree = jax.tree.flatten(self.described)
        self.weights = tree.unflatten(map(self._drawn, leaves, self.held))

    @staticmethod
    def _drawn(weight, held):
        randoms = (np.random.default_rng(list(name.encode())) for name in held.names)
        each = [random.normal(0, 0.2, weight.shape) for random in randoms]
        return np.float32(each).reshape(weight.full_shape)

    def by_name(self, weights):
        return {
            name: part
            for held, array in zip(self.held, jax.tree.leaves(weights), strict=True)
            for name, part in zip(held.names, np.reshape(array, (len(held.names), -1)), strict=True)
        }

    def scores(self, weights):
        def run(weights):
            model = self.task.model
            return model.apply(weights, BATCH, method=model.compute_predictions).per_example_xent

        hparams = base_layer.JaxContext.HParams(do_eval=True)
        with self.mesh, base_layer.JaxContext.new_context(hparams=hparams):
            return jax.jit(run)(weights)

    def step(self, weights):
        state, key = self.task.create_train_state(weights, self.described), jax.random.PRNGKey(0)

        def one(state, _):
            return trainer_lib.train_step_single_learner(
                self.task, state, key, BATCH, np.float32, self.described
            )[0], None

        return jax.lax.scan(one, state, length=2)[0]

    def trained(self):
        """The state after two of Pax's steps, and how far they have moved each weight."""
        with self.mesh, base_layer.JaxContext.new_context():
            state = jax.jit(self.step)(self.weights)
        return state, self.by_name(jax.tree.map(np.subtract, state.mdl_vars, self.weights))


def merged(tree, scale):
    """The weights of the plain model that computes the same, worked out in NumPy."""
    if not isinstance(tree, dict):
        return tree
    plain = {name: merged(each, scale) for name, each in tree.items() if not is_adapter(name)}
    for name in (name for name in plain if name + ROWS in tree):
        rows, columns = tree[name + ROWS], tree[name + COLUMNS]
        product = rows @ columns.reshape(*columns.shape[: rows.ndim - 1], -1)
        plain[name] = plain[name] + np.float32(scale) * product.reshape(plain[name].shape)
    return plain


def assert_scores_as_merged(real, task_p, scale):
    adapted = real.scores(real.weights)
    lora.remove_from(task_p.model.lm_tpl)
    plain = Real(task_p).scores(merged(real.weights, scale))
    np.testing.assert_allclose(adapted, plain, atol=1e-4)


def assert_adapts_as_merged(experiment):
    spec, task_p = experiment.spec(), experiment.task()
    real, shape = Real(task_p), shape_of(spec)
    sizes = {
        apart: array.size // len(patterns.apart(name))
        for name, array in real.by_name(real.weights).items()
        for apart in patterns.apart(name)
        if is_adapter(name)
    }
    assert sizes == {
        f"{layer}.{weight.name}": np.prod(weight.sizes)
        for weight in shape.weights
        for layer in weight.layers
        if weight.trains
    }
    assert_scores_as_merged(real, task_p, Lora(spec.values).scale)
    return shape


@pytest.fixture
def without_sums(monkeypatch):
    """A layer that multiplied by the sum of a matrix and its adapter would now give NaN."""
    monkeypatch.setattr(lora.Adapted, "merged", lambda self: self.base * np.nan)


MODEL_TYPES = sorted({config["model_type"] for config in hf_cases.CASES.values()} - {"gemma3"})


@pytest.mark.families
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_family_adapts_all_its_linear_layers_beside_their_matrices(model_type, without_sums):
    decoder = hf_config.read(hf_cases.CASES[model_type], model_type)
    attributes = {**decoder.attributes, **LORA, "USE_REPEATED_LAYER": True, "MAX_SEQ_LEN": 16}
    shape = assert_adapts_as_merged(make(pax_config.recipe_for(decoder), **attributes))
    linear = {w.name for w in shape.matrices if w.layers and w.result and not w.trains}
    assert {w.name.removesuffix(ROWS) for w in shape.weights if w.name.endswith(ROWS)} == linear


def test_chosen_matrices_are_adapted_at_the_stabilized_scale(without_sums):
    changes = {"LORA_TARGETS": ["self_attention"], "LORA_RANK_STABILIZED": True}
    experiment = make(c4.C4SpmdGpt3Tiny, **TINY_GPT | LORA | changes)
    assert Lora(experiment).scale == pytest.approx(3 / 2**0.5)
    assert assert_adapts_as_merged(experiment).trained_params == 4 * 2 * (16 + 16)


class Gated(GroupedAttention):
    def setup(self):
        super().setup()
        self.create_variable("gate", base_layer.WeightHParams([self.input_dim] * 2))

    def __call__(self, inputs, *args, **kwargs):
        outputs, probabilities = super().__call__(inputs, *args, **kwargs)
        return outputs * jax.nn.sigmoid(inputs @ self.theta.gate), probabilities


def test_a_matrix_of_ones_own_is_adapted_however_its_layer_uses_it():
    task_p = make(smol.SmolTiny, **ONE_LAYER | LORA, LORA_TARGETS="gate").task()
    fdl.update_callable(configs.transformer_layer(task_p).tr_atten_tpl, Gated)
    real = Real(task_p)
    adapters = [name for name in real.by_name(real.weights) if is_adapter(name)]
    assert adapters == [f"0.self_attention.gate{ending}" for ending in (COLUMNS, ROWS)]
    assert_scores_as_merged(real, task_p, 1.5)


def test_the_factor_that_meets_the_inputs_is_random_and_the_other_is_zero():
    real = Real(make(smol.SmolTiny, **ONE_LAYER | LORA).task())
    described = zip(real.held, jax.tree.leaves(real.described), strict=True)
    scales = {held.name: w.init.scale for held, w in described if is_adapter(held.name)}
    for name, fan_in in {"self_attention.query.w": 16, "ff_layer.ffn_layer2.linear.w": 32}.items():
        assert (scales[name + ROWS], scales[name + COLUMNS]) == (fan_in**-0.5, 0)
    post = "self_attention.post.w"  # whose columns are its inputs
    assert (scales[post + ROWS], scales[post + COLUMNS]) == (0, 16**-0.5)


def descending(cls, **changes):
    task_p = make(cls, **TINY | LORA | {"MIN_SHARDED_MB": 0} | changes).task()
    task_p.train.learner.optimizer = pax_fiddle.Config(
        optimizers.ShardedSgd, learning_rate=0.5, lr_schedule=pax_fiddle.Config(schedules.Constant)
    )
    return Real(task_p).trained()[1]


class InStages(Pipelined, smol.SmolTiny):
    NUM_STAGES, NUM_MICROBATCHES = 2, 2
    ICI_MESH_SHAPE, DCN_MESH_SHAPE = [2, 1, 1, 2], [1, 1, 1, 1]


@pytest.mark.families
@pytest.mark.parametrize(
    ("model", "cls", "layout"),
    [
        ({}, InStages, {}),
        (
            {"NUM_EXPERTS": 4, "NUM_LAYERS": 1},
            smol.SmolTiny,
            {"ICI_MESH_SHAPE": {"expert": 2, "mdl": 2}, "GRADIENT_ACCUMULATION_STEPS": 2},
        ),
        ({"NUM_EXPERTS": 4, "NUM_LAYERS": 1}, smol.SmolTiny, {"ICI_MESH_SHAPE": [1, 2, 2]}),
    ],
)
def test_a_split_mesh_trains_the_adapters_as_one_device_does(model, cls, layout, without_sums):
    alone = descending(smol.SmolTiny, **model, USE_REPEATED_LAYER=False)
    for name, moved in descending(cls, **model, **layout).items():
        assert moved.any() == is_adapter(name), name
        np.testing.assert_allclose(moved, alone[name], atol=1e-5, err_msg=name)


CHOICES = [{"OPTIMIZER": name} for name in (None, *OPTIMIZERS)] + [{"SCHEDULE_FREE": True}]


@pytest.mark.families
@pytest.mark.parametrize("choice", CHOICES, ids=str)
def test_no_optimizer_moves_a_frozen_weight_or_keeps_state_for_it(choice):
    changes = {"TRAINED_WEIGHTS": "final_ln", "LORA_TARGETS": "post", "WEIGHT_DECAY": 0.5}
    changes |= {"GRADIENT_ACCUMULATION_STEPS": 2, "LR_LINEAR_WARMUP": 0, "NUM_LAYERS": 1}
    state, moves = Real(make(smol.SmolTiny, **TINY | LORA | changes | choice).task()).trained()
    for name, moved in moves.items():
        assert np.isfinite(moved).all()
        assert moved.any() == (is_adapter(name) or "final_ln" in name), name
    paths = (path for path, _ in jax.tree_util.tree_flatten_with_path(state.opt_states)[0])
    of_weights = [name for name in map(jax.tree_util.keystr, paths) if "'lm'" in name]
    assert of_weights
    assert all("_lora_" in name or "final_ln" in name for name in of_weights)


@pytest.mark.parametrize(
    ("cls", "changes"),
    [
        (smol.SmolTiny, {"FROZEN_WEIGHTS": ["0", "softmax", "1.ffn_*.linear"]}),
        (c4.C4SpmdGpt3Tiny, {"TRAINED_WEIGHTS": ["query", "key", "value", "*_ln.bias"]}),
        (smol.SmolTiny, {"LORA_RANK": 2, "TRAINED_WEIGHTS": "softmax", "FROZEN_WEIGHTS": "0-0"}),
    ],
)
def test_the_attributes_freeze_the_same_weights_in_the_shape_and_in_pax(cls, changes):
    experiment = make(cls, **TINY | changes, USE_REPEATED_LAYER=False)
    figures, built = measure_built(experiment)
    shape = shape_of(experiment.spec())
    trained = {(w.name, layer) for w in shape.weights for layer in w.layers or [None] if w.trains}
    assert trained == set(built.measured["Frozen"]["trained"])
    assert figures.trainable_params == shape.trained_params < figures.params == shape.params
