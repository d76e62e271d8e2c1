"""Whole models with flash attention and the chunked loss, against Praxis's plain ones."""

import fiddle as fdl
import jax
import numpy as np
import pytest
from helpers import TINY, invoke, make
from praxis import base_layer, layers, py_utils

from paxml_exps.errors import InputError
from paxml_exps.params import c4
from paxml_exps.recipes import configs

pytestmark = pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="needs Python 3.11")

FAST = {"ATTENTION": "flash", "LOSS_CHUNK_TOKENS": 24}
STAGED = {"ICI_MESH_SHAPE": [2, 1, 1, 2], "MICROBATCH_SIZE": 2}


def batch():
    random = np.random.default_rng(0)
    ids, labels = random.integers(TINY["VOCAB_SIZE"], size=(2, 4, 16), dtype=np.int32)
    rows = [(16,), (5, 11), (1, 1, 9), (7, 3)]
    segments, positions = np.zeros((2, 4, 16), np.int32)
    for row, lengths in enumerate(rows):
        segments[row, : sum(lengths)] = np.repeat(np.arange(len(lengths)) + 1, lengths)
        positions[row, : sum(lengths)] = np.concatenate([np.arange(n) for n in lengths])
    weights = np.float32(segments > 0)
    return py_utils.NestedMap(
        ids=ids,
        labels=labels,
        weights=weights,
        paddings=1 - weights,
        segment_ids=segments,
        segment_pos=positions,
    )


def results(task_p):
    """Initial weights, scores and gradients, on the declared mesh."""
    model = base_layer.instantiate(task_p.model)
    shape = model.ici_mesh_shape
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)

    def loss(weights):
        metrics, by_example = model.apply(weights, batch())
        return metrics["total_loss"][0], (metrics, by_example)

    def run():
        weights = model.init(jax.random.PRNGKey(0), batch())
        return weights, jax.grad(loss, has_aux=True)(weights)

    with jax.sharding.Mesh(devices, model.mesh_axis_names), base_layer.JaxContext.new_context():
        return jax.jit(run)()


def case(name, cls, kernel=None, *, slow=False, **settings):
    return pytest.param(cls, kernel, settings, id=name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("cls", "kernel", "settings"),
    [
        case(
            "splash-scanned-capped",
            c4.C4SpmdAdam,
            "splash_interpreted",
            ICI_MESH_SHAPE=[1, 2, 2],
            USE_REPEATED_LAYER=True,
            CHECKPOINT_POLICY="SAVE_CONTEXT",
            ATTEN_LOGIT_CAP=0.5,
            QK_NORM=True,
            Z_LOSS=0.1,
            USE_ROTARY_POSITION_EMB=True,
        ),
        case("splash-pipeline", c4.C4SpmdPipelineAdam, "splash_interpreted", slow=True, **STAGED),
        case(
            "circular-streamed",
            c4.C4SpmdPipelineAdam,
            slow=True,
            **STAGED,
            NUM_LAYERS=4,
            CIRCULAR_REPEAT=2,
            STREAM_IO=True,
            PIPELINE_BROADCAST_INPUTS=True,
            USE_REPEATED_LAYER=True,
        ),
        case(
            "unpacked-untied-unrolled",
            c4.C4SpmdAdam,
            slow=True,
            ICI_MESH_SHAPE=[1, 1, 4],
            PACKED_INPUT=False,
            SEPARATE_EMBEDDING=True,
            ENABLE_DCONV=True,
            CHECKPOINT_POLICY="SAVE_NOTHING",
        ),
        case("gpt3", c4.C4SpmdGpt3Tiny, slow=True),
    ],
)
def test_the_same_weights_scores_and_gradients(cls, kernel, settings):
    settings = TINY | settings
    plain_p = make(cls, **settings, ATTENTION="plain", LOSS_CHUNK_TOKENS=None).task()
    fast_p = make(cls, **settings, **FAST).task()
    configs.transformer_layer(fast_p).tr_atten_tpl.kernel = kernel
    for task_p in (plain_p, fast_p):
        task_p.summary_verbosity = 0
    (weights, ours), (plain_weights, plain) = results(fast_p), results(plain_p)
    jax.tree.map(np.testing.assert_array_equal, weights, plain_weights)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-6), ours, plain)


@pytest.mark.slow
def test_decoding_from_a_prefix_gives_the_plain_models_tokens():
    prompts = jax.tree.map(jax.numpy.asarray, batch())
    prompts.prefix_lengths = jax.numpy.int32([16, 5, 1, 7])

    def decoded(**settings):
        model_p = make(c4.C4SpmdGpt3Tiny, **TINY, **settings).task().model
        model_p.decoder_tpl.fprop_for_prefix, model_p.decoder_tpl.max_decode_steps = True, 4
        model = base_layer.instantiate(model_p)

        def run(key):
            weights = model.init(key, batch())
            options = {"mutable": [base_layer.DECODE_CACHE], "rngs": {base_layer.RANDOM: key}}
            (_, found, _), _ = model.apply(weights, prompts, method=model.decode, **options)
            return found.output_ids, found.logprobs

        with base_layer.JaxContext.new_context():
            return jax.jit(run)(jax.random.PRNGKey(0))

    for ours, plain in zip(decoded(**FAST), decoded(LOSS_CHUNK_TOKENS=None), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-5)


@pytest.mark.parametrize("setting", ["RELATIVE_BIAS=True", "DROPOUT_PROB=0.1"])
def test_check_refuses_what_flash_cannot_express(setting):
    status, said = invoke("check", "C4SpmdAdam", "--set", "ATTENTION=flash", "--set", setting)
    assert status == 1
    assert setting.split("=")[0] in said
    assert "ATTENTION='plain'" in said


def test_a_model_that_is_not_causal_is_refused():
    task_p = make(c4.C4SpmdGpt3Tiny, **TINY, **FAST).task()
    task_p.model.model_type = layers.LanguageModelType.BIDIRECTIONAL
    with pytest.raises(InputError, match="bidirectional"):
        results(task_p)


def test_a_users_own_layer_is_not_replaced():
    task_p = c4.C4SpmdAdam().task()
    fdl.update_callable(configs.transformer_layer(task_p).tr_atten_tpl, layers.LocalSelfAttention)
    with pytest.raises(InputError, match=r"LocalSelfAttention.*FlashAttention"):
        configs.use_flash_attention(task_p)
