"""Decoding with a cache, against the full forward pass of the model as it trains."""

import contextlib

import jax
import numpy as np
import pytest
import users_layers as own
from helpers import TINY, make
from paxml import train_states, trainer_lib
from praxis import base_hyperparams

from paxml_exps.data import scored_rows
from paxml_exps.modeling import sampler
from paxml_exps.params import c4, deepseek, lm_cloud, smol, today
from paxml_exps.recipes.architectures import Pipelined
from paxml_exps.training import trainer
from paxml_exps.training.evaluation import batches, likelihood, own_layers, scoring
from paxml_exps.training.evaluation.codec import Codec
from paxml_exps.training.evaluation.decoding import Decoding
from paxml_exps.training.evaluation.generation import Generator
from paxml_exps.training.evaluation.sampling import Sampling

NEW, LENGTHS, WIDTH = 12, [1, 7, 3, 8], 8
SMALL = {**TINY, "MAX_SEQ_LEN": 24, "FPROP_DTYPE": "float32", "PERCORE_BATCH_SIZE": 4}
LLAMA = {"NUM_HEADS": 4, "NUM_KV_HEADS": 2, "DIMS_PER_HEAD": 8, "ICI_MESH_SHAPE": {"data": 1}}
WINDOW = {"SLIDING_WINDOW": 5, "WINDOW_PATTERN": "LG"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
EXPERTS = {**LLAMA, "NUM_EXPERTS": 4, "EXPERTS_PER_TOKEN": 2, "MIN_SHARDED_MB": 0}
LATENT = {"NUM_KV_HEADS": None, "KV_RANK": 8, "QUERY_RANK": 12, "ROTARY_DIMS": 4, "VALUE_DIMS": 6}
LATENT |= {"DENSE_LAYERS": 0, "ROUTER_GROUPS": 2, "GROUPS_PER_TOKEN": 1, "ATTEN_LOGIT_CAP": 2.0}
ON_FOUR = {"PERCORE_BATCH_SIZE": 1, "PERCORE_EVAL_BATCH_SIZE": 1}
STAGES = {**ON_FOUR, "NUM_STAGES": 2, "ICI_MESH_SHAPE": [2, 1, 1, 2], "MICROBATCH_SIZE": 2}


class Gpt3InStages(Pipelined, c4.C4SpmdGpt3Tiny):
    pass


class SmolInStages(Pipelined, smol.SmolTiny):
    pass


def kind(name, cls, settings, *, is_quick=False):
    is_new = issubclass(cls, today.Pretraining)
    marks = [pytest.mark.skipif(is_new and not hasattr(jax, "shard_map"), reason="Python 3.10")]
    return pytest.param(
        cls, settings, id=name, marks=marks + [pytest.mark.families] * (not is_quick)
    )


KINDS = [
    kind("learned positions, scanned", c4.C4SpmdGpt3Tiny, {"NUM_LAYERS": 1}, is_quick=True),
    kind(
        "Gemma's norms, flash, windows, QK_NORM and scaled RoPE, unrolled",
        today.Gemma3_1B,
        {**LLAMA, **WINDOW, "ROPE_SCALING": YARN, "ATTEN_LOGIT_CAP": 2.0},
        is_quick=True,
    ),
    kind(
        "experts and plain windows, scanned in blocks",
        today.Qwen3Moe30B,
        {**EXPERTS, **WINDOW, "ATTENTION": "plain"},
        is_quick=True,
    ),
    kind(
        "a dense layer before experts, in two scans",
        today.Qwen3Moe30B,
        {**EXPERTS, "NUM_LAYERS": 3, "DENSE_LAYERS": 1, "DENSE_HIDDEN_DIMS": 24},
    ),
    kind(
        "sinks, a window, and experts with biases, on a mesh",
        today.GptOss20B,
        {**EXPERTS, **WINDOW, **ON_FOUR, "ICI_MESH_SHAPE": {"expert": 2, "mdl": 2}},
    ),
    kind(
        "plain sinks with a cap and a relative bias",
        smol.SmolTiny,
        {"NUM_LAYERS": 1, "NUM_KV_HEADS": None, "ATTENTION_SINKS": True, "ATTEN_LOGIT_CAP": 2.0}
        | {"RELATIVE_BIAS": True, "USE_ROTARY_POSITION_EMB": False},
    ),
    kind(
        "latent attention with windows and a cap, shared experts and a sigmoid router, on a mesh",
        deepseek.DeepSeekV3,
        {**EXPERTS, **WINDOW, **ON_FOUR, **LATENT, "ICI_MESH_SHAPE": {"data": 2, "mdl": 2}},
    ),
    kind(
        "expert and sequence axes",
        today.Mixtral8x7B,
        {**EXPERTS, **ON_FOUR, "NUM_LAYERS": 1, "ICI_MESH_SHAPE": {"expert": 2, "sequence": 2}},
    ),
    kind(
        "Llama 3 on a mesh, unpacked",
        today.Llama32_1B,
        {**LLAMA, **ON_FOUR, "ICI_MESH_SHAPE": {"data": 2, "mdl": 2}, "PACKED_INPUT": False},
    ),
    kind("circular stages", Gpt3InStages, {**STAGES, "CIRCULAR_REPEAT": 2, "NUM_LAYERS": 4}),
    kind("scanned stages", SmolInStages, {**STAGES, "NUM_LAYERS": 4, "USE_REPEATED_LAYER": True}),
    kind("pmap", lm_cloud.LmCloudTransformerAdamTest, {"NUM_LAYERS": 1, "PERCORE_BATCH_SIZE": 1}),
    kind(
        "relative bias and convolutions",
        lm_cloud.LmCloudSpmdTest,
        {"RELATIVE_BIAS": True, "ENABLE_DCONV": True, "DIMS_PER_HEAD": 8, "NUM_LAYERS": 1},
    ),
]


@contextlib.contextmanager
def random_weights(experiment, folder):
    """Every weight is far from its first value, so that each part of the model matters."""
    trainer.prepare()
    task = base_hyperparams.instantiate(experiment.task())
    is_alone = np.prod(task.model.mesh_shape or 0) == 1
    partitioner = (scoring.on_one_device if is_alone else scoring._partitioner)(experiment, task)
    provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
    specs = trainer_lib.get_train_input_specs_for_model_init(task, provider)
    with partitioner.global_mesh or contextlib.nullcontext():
        partitioner.setup(task, jax.random.PRNGKey(0), specs, job_log_dir=folder)
        shapes = partitioner.get_train_state_metadata(True).padded_global_shapes.mdl_vars
        random = np.random.default_rng(0)
        weights = jax.tree.map(lambda x: random.normal(0, 0.4, x.shape).astype(x.dtype), shapes)
        state = train_states.TrainState(np.uint32(0), weights, [], ())
        is_pmap = partitioner.global_mesh is None
        yield partitioner, trainer_lib.replicate_model_state(state) if is_pmap else state


@pytest.mark.parametrize(("cls", "settings"), KINDS)
def test_each_new_token_has_the_probability_of_the_full_pass(cls, settings, tmp_path):
    settings = {k: v for k, v in (SMALL | settings).items() if hasattr(cls, k)}
    experiment = make(cls, **settings)
    prompts = np.random.default_rng(1).integers(256, size=(len(LENGTHS), WIDTH), dtype=np.int32)
    given = {
        "ids": prompts,
        "prefix_lengths": np.int32(LENGTHS),
        "prompt_numbers": np.arange(len(LENGTHS), dtype=np.int32),
    }
    decoding = Decoding(experiment.task())
    with random_weights(experiment, tmp_path) as (partitioner, state):
        step = batches.BatchedStep(
            partitioner, lambda _, *more: decoding.decode(Sampling(NEW), (), *more), len(LENGTHS)
        )
        [(_, ids, log_probs, counts)] = step.over(state, given)
        texts = [([*old[:n], *new], n) for old, n, new in zip(prompts, LENGTHS, ids, strict=True)]
        rows = scored_rows.pack(texts, max_length=SMALL["MAX_SEQ_LEN"], may_pack=False)
        losses, _ = likelihood.TokenScorer(experiment, partitioner, "").token_scores(state, rows)
    assert counts.tolist() == [NEW] * len(LENGTHS)
    assert len(np.unique(ids)) > NEW and log_probs.std() > 0.1
    scored = losses[rows.choices != scored_rows.UNSCORED].reshape(-1, NEW)
    np.testing.assert_allclose(log_probs, -scored, atol=2e-4)


def written(experiment, partitioner, state, sampling, eos_ids=()):
    generator = Generator(experiment, Codec(list, lambda ids: "", eos_ids=eos_ids))
    prompts = generator.encode([[3], [5, 8, 13], range(20)])
    return generator.generate(partitioner, state, prompts, sampling)


def with_layers(base=smol.SmolTiny, settings=(("NUM_LAYERS", 1),), **replaced):
    return make(own.using(base, **replaced), **SMALL | dict(settings))


@pytest.mark.parametrize(
    "experiment",
    [
        lambda: with_layers(attention=own.DampedAttention),
        pytest.param(
            lambda: with_layers(SmolInStages, STAGES, block=own.LooksBack),
            marks=pytest.mark.families,
        ),
        pytest.param(
            lambda: make(
                smol.SmolTiny,
                **SMALL,
                OWN_LAYERS={"attention": {"cls": own.GatedAttention, "layers": [1]}},
            ),
            marks=pytest.mark.families,
        ),
    ],
    ids=["attention", "a token shift in stages", "OWN_LAYERS"],
)
def test_a_layer_without_a_step_writes_the_text_of_its_forward_pass(experiment, tmp_path):
    with random_weights(experiment := experiment(), tmp_path) as (partitioner, state):
        samples = written(experiment, partitioner, state, Sampling(NEW, temperature=0))
        prompts = [3], [5, 8, 13], range(20)
        texts = [([*old, *new.ids], len(old)) for old, new in zip(prompts, samples, strict=True)]
        rows = scored_rows.pack(texts, max_length=SMALL["MAX_SEQ_LEN"], may_pack=False)
        _, is_best = likelihood.TokenScorer(experiment, partitioner, "").token_scores(state, rows)
    assert [sample.ended_by for sample in samples] == ["max_tokens", "max_tokens", "context"]
    assert is_best[rows.choices != scored_rows.UNSCORED].tolist() == [True] * (2 * NEW + 5)


@pytest.mark.families
def test_full_passes_draw_and_end_as_a_layers_own_step_does(tmp_path):
    settings = {"NUM_LAYERS": 1, "LOSS_CHUNK_TOKENS": 8}
    slow, quick = (
        with_layers(settings=settings, attention=layer)
        for layer in (own.DampedAttention, own.DampedWithStep)
    )
    assert own_layers.without_step(slow.task().model) == [own.DampedAttention]
    assert own_layers.without_step(quick.task().model) == []
    how = Sampling(NEW, temperature=0.9, top_k=50, seed=3), tuple(range(0, 256, 8))
    with random_weights(slow, tmp_path) as (partitioner, state):
        samples = written(slow, partitioner, state, *how)
        assert samples == written(quick, partitioner, state, *how)
    assert "eos" in [sample.ended_by for sample in samples]
    assert sum(len(sample.ids) for sample in samples) > 6


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "shares"),
    [
        (1.0, None, None, [1, 4, 2, 3]),
        (0.5, 9, 1.0, [1, 16, 4, 9]),
        (1.0, 2, None, [0, 4, 0, 3]),
        (1.0, None, 0.75, [0, 4, 2, 3]),
        (0.5, None, 0.75, [0, 16, 0, 9]),  # of the sharpened shares
        (1.0, 3, 0.75, [0, 4, 0, 3]),  # of those that top-k has left
        (1.0, None, 1e-50, [0, 1, 0, 0]),
        (1e-50, None, None, [0, 1, 0, 0]),
    ],
)
def test_temperature_comes_before_top_k_and_that_before_top_p(temperature, top_k, top_p, shares):
    logits = sampler.narrowed(jax.numpy.log(np.float32([[1, 4, 2, 3]])), temperature, top_k, top_p)
    np.testing.assert_allclose(jax.nn.softmax(logits)[0], np.divide(shares, sum(shares)), atol=1e-6)
