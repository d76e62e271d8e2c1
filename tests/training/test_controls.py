"""Divergence, the target, and the attributes that control a run."""

import json
import math
import shutil

import jax
import pytest
import sentencepiece
import tensorflow as tf
from helpers import SPECS, TINY, TINY_GPT, losses, make, metrics, run_record, train, validations
from jax import numpy as jnp
from jobs import largest_file

from paxml_exps.catalog import checks
from paxml_exps.errors import ExpsError, InputError
from paxml_exps.formats import checkpoint_files
from paxml_exps.params import c4, lm_cloud
from paxml_exps.training.evaluation import scoring
from paxml_exps.training.steps.controls import RunControls

SMALL = {
    **TINY_GPT,
    "VOCAB_SIZE": 201,  # which the mesh pads
    "ICI_MESH_SHAPE": [1, 2, 2],
    "PERCORE_BATCH_SIZE": 2,
    "LR_COS_WARMUP": 2,
    "LR_COS_DECAY_END": 12,
    "NUM_TRAIN_STEPS": 6,
    "EVAL_INTERVAL_STEPS": 3,
    "CHECKPOINT_EVERY_N_STEPS": 3,
}


@pytest.fixture(scope="module")
def gpt3(corpus):
    def build(**more):
        settings = {**SMALL, **corpus.on_store(), **more}
        return make(c4.C4SpmdGpt3Tiny, **{k: v for k, v in settings.items() if v is not None})

    return build


def assert_bits_per_byte(job, corpus, windows):
    """The rows and TensorBoard count the bytes of those windows' tokens, but for their first."""
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(corpus.tokenizer))
    texts = [
        piece.replace("▁", " " * (place > 0))
        for document in corpus.validation
        for place, piece in enumerate(pieces.encode(document, out_type=str))
    ]
    size = sum(len(text.encode()) for n, text in enumerate(texts[: windows * 16]) if n % 16)
    bits = [row["eval_log_pplx"] * windows * 15 / size / math.log(2) for row in validations(job)]
    assert [row["eval_bits_per_byte"] for row in validations(job)] == pytest.approx(bits)
    drawn = [
        float(tf.make_ndarray(value.tensor))
        for file in job.glob("summaries/eval_test_C4Validation/*tfevents*")
        for event in tf.compat.v1.train.summary_iterator(str(file))
        for value in event.summary.value
        if value.tag == "Metrics/bits_per_byte"
    ]
    assert drawn == pytest.approx(bits)


@pytest.fixture(scope="module")
def whole(gpt3, tmp_path_factory):
    return train(gpt3(), tmp_path_factory.mktemp("whole"))


def steps_kept(job):
    return [int(path.name[-8:]) for path in sorted((job / "checkpoints").iterdir())]


def test_a_loss_that_is_not_finite_displaces_no_good_checkpoint(gpt3, tmp_path):
    # The first update has a rate of 0. The second leaves weights that are finite, but huge.
    settings = {"LEARNING_RATE": 1e30, "CHECKPOINT_EVERY_N_STEPS": 1, "CHECKPOINT_MAX_TO_KEEP": 1}
    with pytest.raises(ExpsError, match=r"loss at step 3 is .* that of step 1") as raised:
        train(gpt3(**settings, EVAL_INTERVAL_STEPS=0, SPIKE_RECOVERY=False), tmp_path)
    assert raised.value.exit_status == 1
    assert (run_record(tmp_path)["state"], run_record(tmp_path)["step"]) == ("diverged", 3)
    assert steps_kept(tmp_path) == [0, 1]
    assert losses(tmp_path)[2:] == [None]


@pytest.mark.slow
def test_a_run_that_reached_its_target_rests_until_the_target_is_lowered(gpt3, whole, tmp_path):
    target = validations(whole)[1]["eval_log_pplx"] + 1e-4
    for _ in range(2):
        train(gpt3(TARGET_LOG_PPLX=target), tmp_path)
        assert (run_record(tmp_path)["state"], len(losses(tmp_path))) == ("target_reached", 3)
    assert len(run_record(tmp_path)["starts"]) == 1
    assert losses(train(gpt3(TARGET_LOG_PPLX=1), tmp_path)) == losses(whole)


@pytest.mark.slow
def test_gradient_accumulation_equals_the_larger_batch(gpt3, whole, tmp_path):
    train(gpt3(PERCORE_BATCH_SIZE=0.5, GRADIENT_ACCUMULATION_STEPS=4), tmp_path)
    assert losses(tmp_path) == pytest.approx(losses(whole), abs=1e-5)
    scores = [validations(job)[-1]["eval_log_pplx"] for job in (tmp_path, whole)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)
    assert losses(whole)[-1] < losses(whole)[0] - 0.01


def test_accumulated_parts_count_by_their_tokens():
    from paxml import sgf
    from praxis import base_hyperparams, pax_fiddle

    from paxml_exps.modeling.accumulation import AccumulatedGradient

    def loss_fn(weight, fixed_and_inputs, _):
        values, counted = fixed_and_inputs[1]
        loss = (counted * (weight - values) ** 2).sum() / jnp.maximum(counted.sum(), 1e-6)
        return loss, sgf.GradAuxInfo((loss, {"total_loss": (loss, counted.sum())}, {}, {}))

    inputs = (), (jnp.arange(6.0), jnp.array([1.0, 0, 1, 1, 0, 0]))
    accumulated = base_hyperparams.instantiate(pax_fiddle.Config(AccumulatedGradient, passes=3))
    (loss, _), gradient = accumulated.grad_fn(loss_fn, jnp.ones(()), inputs, jax.random.PRNGKey(0))
    (expected, _), slope = jax.value_and_grad(loss_fn, has_aux=True)(jnp.ones(()), inputs, None)
    assert [float(loss), float(gradient)] == pytest.approx([float(expected), float(slope)])


@pytest.mark.slow
def test_an_initial_checkpoint_of_another_mesh_carries_the_run_on(gpt3, whole, tmp_path):
    start = {"INITIAL_CHECKPOINT": str(whole / "checkpoints/checkpoint_00000003")}
    train(gpt3(**start, ICI_MESH_SHAPE=[1, 4, 1], TRAINING_NUM_BATCHES_TO_SKIP=3), tmp_path)
    assert losses(tmp_path) == pytest.approx(losses(whole)[3:], abs=1e-5)
    assert [row["step"] for row in validations(tmp_path)] == [3, 6]


@pytest.mark.slow
def test_initial_weights_start_the_schedule_at_the_given_step(gpt3, whole, tmp_path):
    """At step 0 the rate is 0, so a schedule that began there would leave the score as it is."""
    train(gpt3(INITIAL_WEIGHTS=str(whole), INITIAL_STEP=5), tmp_path)
    first, last = (row["eval_log_pplx"] for row in validations(tmp_path))
    assert first == validations(whole)[-1]["eval_log_pplx"] != last
    assert [row["step"] for row in metrics(tmp_path, "loss")] == [6]
    with pytest.raises(InputError, match=r"do not fit .*\n.*32\] there, .*\b8\] here"):
        train(gpt3(INITIAL_WEIGHTS=str(whole), HIDDEN_DIMS=8), tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("name", "step"), [("BS1p5k768", 4000), ("BS2k512", 3000), ("BS8k1024", 750)]
)
def test_mlperf_starts_where_its_rules_say(name, step):
    spec = SPECS[f"C4SpmdPipelineGpt3AdamMLPerfHP{name}Replicas"]
    assert RunControls.of(spec.overridden({"INITIAL_CHECKPOINT": "x"})).initial_step == step


@pytest.mark.slow
def test_epochs_limits_milestones_seed_and_profiler(gpt3, whole, corpus, tmp_path):
    experiment = gpt3(
        DATA=str(corpus.json),  # whose epochs must be counted, and whose place is saved
        NUM_TRAIN_STEPS=None,
        NUM_TRAIN_EPOCHS=0.5,
        RANDOM_SEED=1,
        EVAL_STEPS=2,
        CHECKPOINT_EVERY_N_STEPS=2,
        CHECKPOINT_MAX_TO_KEEP=1,
        CHECKPOINT_MILESTONE_STEPS=5,
        PROFILER_CAPTURE_STEP=2,
        PROFILER_MIN_DURATION_SEC=0,
        ALLOW_TF32=False,
    )
    train(experiment, tmp_path)
    tokens = sum(len(corpus.encode(text)) for text in corpus.train)
    steps = round(0.5 * -(-tokens // 16) / 8)
    assert len(losses(tmp_path)) == steps > 5
    assert steps_kept(tmp_path) == [*range(0, steps, 5), steps]
    assert (
        sorted(int(path.name) for path in (tmp_path / "resume").iterdir())
        == steps_kept(tmp_path)[1:]
    )
    assert {(r["eval_tokens"], r["complete"]) for r in validations(tmp_path)} == {(240, False)}
    assert_bits_per_byte(tmp_path, corpus, windows=16)
    assert losses(tmp_path)[0] != losses(whole)[0]
    assert list(tmp_path.glob("summaries/train/plugins/profile/*/*.xplane.pb"))
    assert jax.config.jax_default_matmul_precision == "float32"
    gpt3().validate()
    assert jax.config.jax_default_matmul_precision is None


@pytest.mark.slow
def test_a_validation_that_times_out_is_marked_and_reaches_no_target(gpt3, tmp_path):
    train(gpt3(EVAL_TIMEOUT_SECONDS=1e-9, TARGET_LOG_PPLX=99), tmp_path)
    assert run_record(tmp_path)["state"] == "finished"
    assert [row["complete"] for row in validations(tmp_path)] == [False] * 3


@pytest.mark.slow
def test_a_checkpoint_is_scored_on_another_mesh_as_the_run_scored_it(gpt3, whole, tmp_path):
    before = sorted(whole.rglob("*"))
    found = checkpoint_files.find_checkpoint(str(whole), 3)
    [score] = scoring.evaluate(gpt3(ICI_MESH_SHAPE=[1, 4, 1]), *found, None)
    expected = validations(whole)[1]
    assert score.eval_log_pplx == pytest.approx(expected["eval_log_pplx"], abs=1e-6)
    assert (score.eval_tokens, sorted(whole.rglob("*"))) == (expected["eval_tokens"], before)
    with pytest.raises(InputError, match="another tokenizer"):
        scoring.evaluate(gpt3(), *found, "0" * 64)

    damaged = shutil.copytree(whole, tmp_path / "job")
    largest_file(damaged / "checkpoints/checkpoint_00000006/state/ocdbt.process_0").unlink()
    with pytest.raises(InputError, match=r"Cannot read .*checkpoint_00000006"):
        scoring.evaluate(gpt3(), *checkpoint_files.find_checkpoint(str(damaged)), None)


@pytest.mark.slow
def test_pmap_accumulates_and_takes_initial_weights(tmp_path):
    cls, settings = lm_cloud.LmCloudTransformerAdamTest, {**TINY, "LEARNING_RATE": 20.0}
    large = train(make(cls, **settings, PERCORE_BATCH_SIZE=2, NUM_TRAIN_STEPS=4), tmp_path / "a")
    settings.update(PERCORE_BATCH_SIZE=1, GRADIENT_ACCUMULATION_STEPS=2, NUM_TRAIN_STEPS=4)
    assert losses(train(make(cls, **settings), tmp_path / "b")) == pytest.approx(losses(large))
    again = make(cls, **settings, INITIAL_WEIGHTS=str(large), INITIAL_STEP=2, EVAL_AT_START=True)
    first = validations(train(again, tmp_path / "c"))[0]
    assert first["eval_log_pplx"] == pytest.approx(validations(large)[-1]["eval_log_pplx"])
    [score] = scoring.evaluate(again, *checkpoint_files.find_checkpoint(str(large)), None)
    assert score.eval_log_pplx == first["eval_log_pplx"]


@pytest.mark.parametrize(
    ("name", "settings", "severity"),
    [
        ("C4SpmdGpt3Tiny", {"INITIAL_WEIGHTS": "a", "INITIAL_CHECKPOINT": "b"}, "error"),
        ("C4SpmdGpt3Tiny", {"EVAL_STEPS": 0}, "error"),
        ("C4SpmdGpt3Tiny", {"GRADIENT_ACCUMULATION_STEPS": 0}, "error"),
        ("C4SpmdGpt3Tiny", {"GRADIENT_ACCUMULATION_STEPS": 2, "USE_FP8": True}, "error"),
        ("LmCloudSpmdTest", {"NUM_TRAIN_EPOCHS": 1}, "error"),
        ("C4SpmdGpt3Tiny", {"INITIAL_STEP": 7}, "warning"),
        ("C4SpmdGpt3Tiny", {"EVAL_STEPS": 5}, "warning"),
        ("C4SpmdGpt3Tiny", {"WANDB_ENTITY": "team"}, "warning"),
    ],
    ids=json.dumps,
)
def test_controls_are_checked(name, settings, severity):
    finding = checks.check(SPECS[name].overridden(settings))[0]
    assert (finding.attribute, finding.severity) == (next(iter(settings)), severity)
