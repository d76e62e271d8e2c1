"""The shape's weights, QK_NORM and Z_LOSS, against real models."""

import jax
import numpy as np
import pytest
from helpers import TINY, make
from praxis import base_layer, py_utils

from paxml_exps.catalog.shape import shape_of
from paxml_exps.exchange.hf import pax_weights
from paxml_exps.params import c4, smol
from paxml_exps.recipes import configs

IDS = np.arange(32, dtype=np.int32).reshape(2, 16)
BATCH = py_utils.NestedMap(
    ids=IDS,
    labels=IDS + 1,
    weights=np.ones((2, 16), np.float32),
    paddings=np.zeros((2, 16), np.float32),
    segment_ids=np.ones_like(IDS),
    segment_pos=IDS % 16,
)


def small(cls, **more):
    plain = dict.fromkeys(("ICI_MESH_SHAPE", "DIMS_PER_HEAD", "LOSS_CHUNK_TOKENS"))
    return make(cls, **{**TINY, **plain, **more})


@pytest.mark.parametrize(
    ("cls", "more"),
    [
        (c4.C4SpmdAdam, {"NORM_POLICY": "primer_hybrid", "USE_GATED_ACTIVATION": True}),
        (c4.C4SpmdGpt3Tiny, {"SEPARATE_EMBEDDING": True, "QK_NORM": True}),
        (smol.SmolTiny, {"NUM_KV_HEADS": 1, "USE_BIAS": True, "QK_NORM": True}),
    ],
)
def test_the_shape_lists_the_real_weights(cls, more):
    experiment = small(cls, COMBINE_QKV=False, **more)
    with base_layer.JaxContext.new_context():
        model = base_layer.instantiate(experiment.task().model)
        weights_p = model.abstract_init_with_metadata(BATCH)[base_layer.PARAMS]
    real = pax_weights.by_layer(
        jax.tree.map(lambda w: np.zeros(w.full_shape), weights_p), weights_p
    )
    listed = {
        prefix + weight.name: weight.sizes
        for weight in shape_of(experiment.spec()).weights
        for prefix in [f"{i}." for i in weight.layers] or [""]
    }
    assert listed == {name: array.shape for name, array in real.items()}


@pytest.mark.parametrize("is_combined", [False, True])
def test_qk_norm_gives_each_heads_queries_and_keys_an_rms_of_one(is_combined):
    task_p = small(c4.C4SpmdGpt3Tiny, QK_NORM=True, COMBINE_QKV=is_combined).task()
    attention_p = configs.transformer_layer(task_p).tr_atten_tpl
    layer = base_layer.instantiate(
        attention_p.set(name="a", input_dim=16, hidden_dim=16, num_heads=2)
    )
    x = np.float32(np.random.default_rng(0).normal(size=(1, 3, 16)))

    def project(self):
        return self.combined_qkv(x) if is_combined else (self.query(x), self.key(x), self.value(x))

    with base_layer.JaxContext.new_context():
        heads, _ = layer.init_with_output(jax.random.PRNGKey(0), method=project)
    query, key, value = (np.sqrt(np.square(each).mean(-1)) for each in heads)
    np.testing.assert_allclose([query, key], 1, atol=1e-2)
    assert np.abs(value - 1).max() > 0.1


def test_z_loss_adds_the_squared_log_of_the_sum_and_leaves_the_perplexity():
    model = base_layer.instantiate(small(c4.C4SpmdGpt3Tiny, Z_LOSS=0.5, NUM_LAYERS=1).task().model)

    def run():
        weights = model.init(jax.random.PRNGKey(0), BATCH)
        options = {"mutable": [base_layer.AUX_LOSS]}
        logits = model.apply(weights, BATCH, method=model.compute_predictions, **options)[0].logits
        return logits, model.apply(weights, BATCH, **options)[0][0]

    with base_layer.JaxContext.new_context():
        logits, metrics = jax.device_get(jax.jit(run)())
    log_z = np.log(np.exp(np.float64(logits)).sum(-1))
    xent = (log_z - np.take_along_axis(logits, BATCH.labels[..., None], -1)[..., 0]).mean()
    assert metrics["log_pplx"][0] == pytest.approx(xent, rel=1e-5)
    assert metrics["total_loss"][0] == pytest.approx(xent + 0.5 * (log_z**2).mean(), rel=1e-5)
