"""Latent attention, and the sigmoid router with its moving bias, in Pax's own train step."""

import functools

import jax
import numpy as np
import pytest
from exchanging import stored
from helpers import SPECS, TINY, invoke, make, train
from jax import numpy as jnp
from paxml import learners, programs, trainer_lib
from praxis import base_layer, optimizers, pax_fiddle, py_utils, schedules

from paxml_exps.catalog.shape import shape_of
from paxml_exps.errors import InputError
from paxml_exps.exchange.hf import exporting, pax_arrays, pax_weights
from paxml_exps.modeling import flash
from paxml_exps.modeling.kinds.sigmoid_router import SigmoidExperts
from paxml_exps.modeling.stacking.numbering import held_by
from paxml_exps.params.deepseek import DeepSeekV3
from paxml_exps.training.configs.built_attributes import model_attributes
from paxml_exps.training.tracking import expert_loads

pytestmark = pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="needs Python 3.11")
families = pytest.mark.families

RATE, UPDATES = 0.02, 3
KINDS = {"KV_RANK": 8, "QUERY_RANK": 12, "ROTARY_DIMS": 4, "VALUE_DIMS": 6, "SHARED_EXPERTS": 2}
KINDS |= {"ROUTER_GROUPS": 2, "GROUPS_PER_TOKEN": 1, "ROUTER_BIAS_RATE": RATE}
SMALL = {
    **TINY,
    **KINDS,
    "NUM_LAYERS": 3,
    "NUM_HEADS": 2,
    "DIMS_PER_HEAD": 12,
    "MIN_SHARDED_MB": 0,
    "DENSE_LAYERS": 1,
    "DENSE_HIDDEN_DIMS": 24,
    "NUM_EXPERTS": 8,
    "EXPERTS_PER_TOKEN": 2,
    "BALANCE_LOSS": 0.1,
    "FPROP_DTYPE": "float32",
    "ICI_MESH_SHAPE": {"data": 1},
    "CHECKPOINT_POLICY": "SAVE_NOTHING",
    "OFFLOAD_ACTIVATIONS": None,
    "GRADIENT_ACCUMULATION_STEPS": 1,
    "PERCORE_BATCH_SIZE": 4,
}
TWO_LAYERS = {"NUM_LAYERS": 2, "DENSE_LAYERS": 0, "ATTENTION": "plain"}
IDS, LABELS = np.random.default_rng(0).integers(256, size=(2, 4, 16), dtype=np.int32)
IS_TEXT = np.arange(16) < np.array([[16], [3], [12], [9]])  # 40 tokens: an even load is 10
BATCH = py_utils.NestedMap(
    ids=IDS,
    labels=LABELS,
    weights=np.float32(IS_TEXT),
    paddings=np.float32(~IS_TEXT),
    segment_ids=np.int32(IS_TEXT),
    segment_pos=np.int32(np.arange(16) * IS_TEXT),
)


def routed(logits, bias, **fields):
    """The experts and shares of one token, whose router's logits are given."""
    config = pax_fiddle.Config(SigmoidExperts, input_dims=1, hidden_dims=1, **fields)
    layer = base_layer.instantiate(config.set(name="block", num_experts=len(logits)))

    def run(key):
        variables = layer.init(key, jnp.ones((1, 1, 1)))
        variables["non_trainable"]["choice_bias"] = jnp.array(bias, jnp.float32)
        return layer.apply(variables, jnp.array(logits, jnp.float32), method=layer._choose)[1:]

    with base_layer.JaxContext.new_context():
        chosen, shares = jax.jit(run)(jax.random.PRNGKey(0))
    return dict(zip(chosen.tolist(), shares.tolist(), strict=True))


def test_the_bias_chooses_and_does_not_weigh():
    found = routed([0, np.log(3), 1, -np.log(3)], [0, 0, -1, 1], routed_scale=2.5)
    assert found == pytest.approx({3: 2.5 * 0.25, 1: 2.5 * 0.75})


def test_groups_rank_by_their_best_two_and_lose_even_to_negative_ranks():
    """The first group has the best expert, and the second has the best sum of all three."""
    bias = np.array([0.9, 0, 0, 0.45, 0.45, 0.45, 0.6, 0.5, 0]) - 5
    assert routed([0] * 9, bias, groups=3) == pytest.approx({6: 0.5, 7: 0.5})


@functools.cache
def described(**changes):
    task_p = make(DeepSeekV3, **SMALL | changes).task()
    with base_layer.JaxContext.new_context():
        return task_p, base_layer.instantiate(task_p.model).abstract_init_with_metadata(BATCH)


def test_the_shape_lists_the_real_weights_and_the_config_gives_the_attributes_back():
    (task_p, weights), shape = described(), shape_of(make(DeepSeekV3, **SMALL).spec())
    leaves = zip(held_by(weights), jax.tree.leaves(weights), strict=True)
    assert {name: tuple(weight.shape) for held, weight in leaves for name in held.names} == {
        prefix + weight.name: weight.sizes
        for weight in shape.weights
        for prefix in [f"{number}." for number in weight.layers] or [""]
    }
    assert shape.params == sum(np.prod(w.full_shape) for w in jax.tree.leaves(weights["params"]))
    assert model_attributes(task_p).items() >= KINDS.items()


def test_the_router_and_its_bias_are_never_rounded():
    _, weights = described(PARAM_DTYPE="bfloat16", FPROP_DTYPE="bfloat16", NUM_LAYERS=2)
    leaves = zip(held_by(weights), jax.tree.leaves(weights), strict=True)
    found = {held.name: weight for held, weight in leaves}
    assert found["ff_layer.choice_bias"].dtype == jnp.float32
    for name in ("ff_layer.choice_bias", "ff_layer.router"):
        assert base_layer.var_disallow_bfloat16_conversion(found[name])


def test_a_learner_that_would_leave_the_bias_alone_is_refused():
    class Own(DeepSeekV3):
        def configure_optimizer(self, task_p):
            super().configure_optimizer(task_p)
            task_p.train.learner = pax_fiddle.Config(learners.MultiOptimizerLearner)

    with pytest.raises(InputError, match="would never move the bias"):
        make(Own, **SMALL).task()


def updates(mesh=None, batches=(BATCH,) * UPDATES, largest_norm=0.0, **changes):
    """Figures of each update, from weights that depend only on their layer and name."""
    experiment = make(DeepSeekV3, **SMALL | {"ICI_MESH_SHAPE": mesh or {"data": 1}} | changes)
    task_p = experiment.task()
    task_p.train.learner.skip_step_gradient_norm_value = largest_norm
    if not changes.get("SCHEDULE_FREE"):  # Adam would magnify the rounding of tiny gradients
        constant = pax_fiddle.Config(schedules.Constant)
        descent = pax_fiddle.Config(optimizers.ShardedSgd, learning_rate=0.02, lr_schedule=constant)
        task_p.train.learner.optimizer = descent
    task, sizes = base_layer.instantiate(task_p), task_p.model.ici_mesh_shape
    devices = np.reshape(jax.devices()[: np.prod(sizes)], sizes)

    def drawn(weight, held):
        randoms = (np.random.default_rng(list(name.encode())) for name in held.names)
        size = 0 if base_layer.var_not_trainable(weight) else 0.3
        each = [random.normal(0, size, weight.shape) for random in randoms]
        return np.float32(each).reshape(weight.full_shape)

    @jax.jit
    def step(state, batch):
        key = jax.random.PRNGKey(0)
        return trainer_lib.train_step_single_learner(task, state, key, batch, np.float32, shapes)

    found = []
    with (
        jax.sharding.Mesh(devices, task.model.mesh_axis_names),
        base_layer.JaxContext.new_context(),
    ):
        shapes = task.model.abstract_init_with_metadata(BATCH)
        leaves, tree = jax.tree.flatten(shapes)
        first = tree.unflatten(map(drawn, leaves, held_by(shapes)))
        state = jax.jit(lambda weights: task.create_train_state(weights, shapes))(first)
        for batch in batches:
            state, output = step(jax.device_get(state), batch)
            evaluated = programs.get_eval_train_state(task, state, task.train.eval_use_ema_states)
            weights = pax_weights.by_layer(
                *map(pax_arrays.in_one_tree, (evaluated.mdl_vars, shapes))
            )
            loads = expert_loads.figures(expert_loads.among(output.summary_tensors))
            found.append({"loss": output.loss, "weights": weights, "loads": loads["expert_load"]})
    return found


def biases(weights):
    return np.stack([weights[name] for name in sorted(weights) if name.endswith("choice_bias")])


def assert_moved_by_the_sign_of_the_imbalance(found):
    imbalances = 10 - np.round(80 * np.array([update["loads"] for update in found]))
    assert not imbalances.sum(-1).any() and {-1, 0, 1} == {*np.sign(imbalances).ravel()}
    wanted = RATE * np.sign(imbalances).cumsum(0)
    np.testing.assert_allclose([biases(update["weights"]) for update in found], wanted, atol=1e-7)


@functools.cache
def on_one_device():
    return updates(ATTENTION="plain", USE_REPEATED_LAYER=False)


@families
def test_each_update_moves_the_bias_by_the_loads_without_padding():
    assert_moved_by_the_sign_of_the_imbalance(on_one_device())


@pytest.mark.parametrize(
    ("mesh", "changes"),
    [
        pytest.param({"data": 2, "expert": 2}, {}, marks=families),
        pytest.param({"mdl": 2, "sequence": 2}, {"GRADIENT_ACCUMULATION_STEPS": 2}, marks=families),
        pytest.param(
            {"expert": 2, "sequence": 2},
            {"ATTENTION": "plain", "GRADIENT_ACCUMULATION_STEPS": 2, "USE_REPEATED_LAYER": False},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_split_step_equals_one_device_with_the_bias_after_several_updates(mesh, changes):
    found = updates(mesh, **changes)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6, 1e-5), found, on_one_device())


@families
def test_a_skipped_update_leaves_the_bias_and_an_average_does_not_lag_behind_it():
    spoilt = BATCH.copy()
    spoilt.weights = np.where(IS_TEXT, np.float32("nan"), 0)
    batches = BATCH, spoilt, BATCH
    first, skipped, last = updates(None, batches, **TWO_LAYERS, SCHEDULE_FREE=True)
    np.testing.assert_equal(skipped["weights"], first["weights"])
    assert_moved_by_the_sign_of_the_imbalance([first, last])


@pytest.mark.slow
def test_the_bias_is_frozen_with_the_base_of_an_adapter():
    assert not biases(updates(None, [BATCH], **TWO_LAYERS, LORA_RANK=2)[0]["weights"]).any()


@pytest.mark.slow
def test_an_update_that_is_skipped_for_its_size_leaves_the_bias():
    assert not biases(updates(None, [BATCH], 1e-6, **TWO_LAYERS)[0]["weights"]).any()


@families
def test_a_resume_keeps_the_bias_and_validation_does_not_move_it(corpus, tmp_path):
    def trained(folder, steps, interval):
        settings = SMALL | TWO_LAYERS | corpus.on_store() | {"EVAL_INTERVAL_STEPS": interval}
        settings |= {"NUM_LAYERS": 1, "ICI_MESH_SHAPE": {"data": 4}, "PERCORE_BATCH_SIZE": 1}
        experiment = make(DeepSeekV3, **settings | {"NUM_TRAIN_STEPS": steps})
        return exporting.read_weights(*stored(train(experiment, tmp_path / folder), experiment))

    halfway = biases(trained("resumed", 2, 1))
    resumed, whole = trained("resumed", 4, 1), trained("whole", 4, 0)
    np.testing.assert_equal(resumed, whole)
    assert halfway.any() and (biases(resumed) != halfway).any()


@pytest.mark.parametrize(
    "kernel",
    [flash.Kernel.BLOCKWISE, pytest.param(flash.Kernel.SPLASH_INTERPRETED, marks=families)],
)
def test_a_kernel_takes_narrower_values(kernel):
    random = np.random.default_rng(0)
    operands = [np.float32(random.normal(0, 0.3, (1, 128, 1, width))) for width in (192, 192, 128)]

    def by_definition(query, key, value):
        logits = jnp.where(np.tri(128), jnp.einsum("btnh,bsnh->bnts", query, key), -np.inf)
        return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(logits), value)

    def results(attend):
        return jax.jit(jax.value_and_grad(lambda each: jnp.sin(attend(*each)).sum()))(operands)

    ours = functools.partial(flash.attention, segments=jnp.ones((1, 128)), kernel=kernel)
    same = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(same, results(ours), results(by_definition))


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("QK_NORM=True", "has no QK_NORM"),
        ("NUM_KV_HEADS=8", "Use NUM_KV_HEADS=None"),
        ("ATTENTION_SINKS=True", "has no ATTENTION_SINKS"),
        ("ROTARY_FRACTION=0.5", "Use ROTARY_FRACTION=1"),
        ("EXPERT_BIAS=True", "SIGMOID_ROUTER does not go with"),
        ("GATE_LIMIT=7", "SHARED_EXPERTS does not go with"),
        ("ROTARY_DIMS=192", "less than a head's width"),
        ("ROPE_SCALING=None", "ROPE_LOGIT_GAIN has no effect"),
        ("ROUTER_GROUPS=5", "must divide NUM_EXPERTS"),
        ("GROUPS_PER_TOKEN=9", "Use at most 8"),
        ("EXPERTS_PER_TOKEN=200", "leaves 128 experts"),
    ],
)
def test_check(setting, said):
    assert said in invoke("check", "DeepSeekV3", "--set", setting)[1]


def test_a_token_meets_its_own_and_the_shared_experts():
    shape = shape_of(SPECS["DeepSeekV3"])
    assert shape.params - shape.active_params == 58 * (256 - 8) * 3 * 7168 * 2048
