"""Experts with biases and a clipped gate, against a sum over every expert, and their weights."""

import jax
import numpy as np
import pytest
from helpers import TINY, invoke, make
from jax import numpy as jnp
from praxis import base_layer, layers, pax_fiddle, py_utils

from paxml_exps.catalog.shape import shape_of
from paxml_exps.modeling import experts
from paxml_exps.modeling.experts.products import Kernel
from paxml_exps.modeling.kinds.biased_experts import BiasedExperts
from paxml_exps.modeling.optimizers.stacks import stacks_of
from paxml_exps.modeling.stacking.numbering import held_by
from paxml_exps.params import today

pytestmark = pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="needs Python 3.11")

LIMIT, GAIN, CHOSEN = 0.8, 1.3, 2


def by_definition(weights, inputs, limit):
    def product(name, rows):
        return rows @ weights[name] + jnp.expand_dims(weights.get(f"{name}_bias", np.zeros(1)), -2)

    best, chosen = jax.lax.top_k(product("router", inputs), CHOSEN)
    up = product("experts_up", inputs)
    if "experts_gate" not in weights:
        hidden = jax.nn.silu(up)
    elif limit is None:
        hidden = up * jax.nn.silu(product("experts_gate", inputs))
    else:
        gate = jnp.minimum(product("experts_gate", inputs), limit)
        hidden = (1 + jnp.clip(up, -limit, limit)) * gate * jax.nn.sigmoid(GAIN * gate)
    each = product("experts_down", hidden)[chosen, np.arange(len(inputs))[:, None]]
    return (jax.nn.softmax(best)[..., None] * each).sum(1)


@pytest.mark.parametrize(
    ("kernel", "has_bias", "is_gated", "limit"),
    [
        (Kernel.RAGGED_DOT, True, True, LIMIT),
        pytest.param(Kernel.RAGGED_DOT, False, True, LIMIT, marks=pytest.mark.families),
        pytest.param(Kernel.TILE_LOOP, True, False, None, marks=pytest.mark.families),
        # The interpreter leaves NaN in the empty rows, which the padding makes.
        pytest.param(Kernel.MEGABLOX_INTERPRETED, True, True, None, marks=pytest.mark.families),
    ],
)
def test_results_and_gradients_are_the_definitions(monkeypatch, kernel, has_bias, is_gated, limit):
    monkeypatch.setattr(experts, "choose_kernel", lambda: kernel)
    layer_p = pax_fiddle.Config(BiasedExperts, name="block", input_dims=8, hidden_dims=12)
    layer_p.set(num_experts=5, experts_per_token=CHOSEN, use_gated_activation=is_gated)
    layer_p.set(has_expert_bias=has_bias, gate_limit=limit, gate_gain=GAIN)
    layer_p.set(activation_tpl=pax_fiddle.Config(layers.SiLU), add_skip_connection=False)
    layer = base_layer.instantiate(layer_p.set(ln_tpl=pax_fiddle.Config(layers.IdentityNorm)))
    random, paddings = np.random.default_rng(0), np.float32(np.arange(40) >= 31)[None]
    inputs = np.float32(random.normal(size=(40, 8)))

    def ours(weights, inputs):
        return layer.apply({base_layer.PARAMS: weights}, inputs[None], paddings)[0, :31]

    def results(function):
        def loss(*arguments):
            return jnp.sin(found := function(*arguments)).sum(), found

        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1), has_aux=True))(weights, inputs))

    with base_layer.JaxContext.new_context():
        shapes = layer.abstract_init_with_metadata(inputs[None], paddings)[base_layer.PARAMS]
        weights = jax.tree.map(lambda w: np.float32(random.normal(0, 0.4, w.shape)), shapes)
        found = results(ours)
    assert ("router_bias" in weights) == has_bias
    wanted = results(lambda weights, inputs: by_definition(weights, inputs[:31], limit))
    for each, true in zip(found, wanted, strict=True):
        np.testing.assert_allclose(each, true, 0, 1e-5 * np.abs(true).max())


def test_the_shape_lists_the_real_weights_and_no_bias_or_sink_decays():
    sizes = {"NUM_LAYERS": 3, "NUM_KV_HEADS": 1, "NUM_EXPERTS": 4, "ICI_MESH_SHAPE": {"data": 1}}
    experiment = make(today.GptOss20B, **TINY | sizes, DENSE_LAYERS=1, FPROP_DTYPE="float32")
    ids = np.zeros((1, 16), np.int32)
    batch = dict.fromkeys(("ids", "labels", "segment_ids", "segment_pos"), ids)
    batch = py_utils.NestedMap(batch, weights=ids + 1.0, paddings=ids + 0.0)
    with base_layer.JaxContext.new_context():
        model = base_layer.instantiate(experiment.task().model)
        weights = model.abstract_init_with_metadata(batch)[base_layer.PARAMS]
    real, decaying = {}, set()
    for stack, held in zip(jax.tree.leaves(stacks_of(weights)), held_by(weights), strict=True):
        real |= dict.fromkeys(held.names, tuple(stack.weight.shape))
        decaying |= {held.name} if stack.decays else set()
    assert real == {
        prefix + weight.name: weight.sizes
        for weight in shape_of(experiment.spec()).weights
        for prefix in [f"{i}." for i in weight.layers] or [""]
    }
    assert "ff_layer.experts_up" in decaying
    assert not any(name.endswith(("_bias", "sinks")) for name in decaying)


@pytest.mark.parametrize(
    ("name", "setting", "said"),
    [
        ("GptOss20B", "USE_GATED_ACTIVATION=False", "these experts have none"),
        ("Llama31_8B", "EXPERT_BIAS=True", "NUM_EXPERTS is None"),
        ("Mixtral8x7B", "GATE_GAIN=2", "GATE_LIMIT is None"),
    ],
)
def test_check(name, setting, said):
    assert said in invoke("check", name, "--set", setting)[1]
