"""Each optimizer through Pax's trainer: it learns, on any mesh, and resumes exactly."""

import shutil
import sys

import jax
import numpy as np
import pytest
from helpers import ONE_LAYER, TINY, command, losses, make, metrics, run_record, train, validations
from jobs import history
from paxml import programs
from praxis import base_hyperparams, base_layer

from paxml_exps.errors import InputError
from paxml_exps.formats.checkpoint_files import find_checkpoint
from paxml_exps.params import c4, lm_cloud, smol
from paxml_exps.training.evaluation import scoring

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="needs Python 3.11")

SMALL = {
    **TINY,
    "NUM_KV_HEADS": 1,
    "VOCAB_SIZE": 201,  # which a mesh pads, as it does the one key head
    "SHAMPOO_BLOCK_SIZE": 12,
    "SHAMPOO_ROOT_INTERVAL": 3,
    "LEARNING_RATE": 0.02,
    "LR_LINEAR_WARMUP": 2,
    "NUM_TRAIN_STEPS": 12,
    "EVAL_INTERVAL_STEPS": 4,
    "CHECKPOINT_EVERY_N_STEPS": 4,
    "CHECKPOINT_MAX_TO_KEEP": 3,
    "ICI_MESH_SHAPE": [1, 2, 2],
    "PERCORE_BATCH_SIZE": 2,
}
FREE = {"OPTIMIZER": "shampoo", "SCHEDULE_FREE": True}


@pytest.fixture(scope="module")
def tiny(corpus):
    return lambda cls=smol.SmolTiny, **more: make(cls, **{**SMALL, **corpus.on_store(), **more})


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    return train(tiny(**FREE), tmp_path_factory.mktemp("whole"))


def scores(job):
    return [row["eval_log_pplx"] for row in validations(job)]


def test_schedule_free_learns_at_a_flat_rate_and_validates_the_average(tiny, whole):
    class AtTheTrainedWeights(smol.SmolTiny):
        def task(self):
            task_p = super().task()
            task_p.train.eval_use_ema_states = False
            return task_p

    def score(cls):
        found = scoring.evaluate(tiny(cls, **FREE), *find_checkpoint(str(whole)), None)
        return found[0].eval_log_pplx

    rates = [row["learning_rate"] for row in metrics(whole, "loss")]
    assert rates == pytest.approx([0, 0.01] + [0.02] * 10)
    assert scores(whole)[-1] < scores(whole)[0] - 0.3
    assert score(smol.SmolTiny) == pytest.approx(scores(whole)[-1], abs=1e-6)
    assert abs(score(AtTheTrainedWeights) - scores(whole)[-1]) > 1e-3


def test_a_run_stopped_between_two_roots_resumes_exactly(tiny, whole, tmp_path):
    later = shutil.ignore_patterns("checkpoint_00000012")
    job = train(tiny(**FREE), shutil.copytree(whole, tmp_path / "job", ignore=later))
    assert run_record(job)["starts"][-1]["step"] == 8
    assert history(job) == history(whole)


@pytest.mark.slow
def test_a_run_resumed_on_another_mesh_keeps_its_losses(tiny, whole, tmp_path):
    later = shutil.ignore_patterns("checkpoint_00000008", "checkpoint_00000012")
    job = shutil.copytree(whole, tmp_path / "job", ignore=later)
    train(tiny(**FREE, ICI_MESH_SHAPE=[1, 4, 1]), job)
    assert run_record(job)["starts"][-1]["step"] == 4
    assert losses(job) == pytest.approx(losses(whole), abs=1e-4)
    assert scores(job) == pytest.approx(scores(whole), abs=1e-4)


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param("caspr", marks=pytest.mark.families),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("shampoo", "kron", "muon")),
    ],
)
def test_the_mesh_does_not_decide_the_losses(tiny, tmp_path, optimizer):
    """Blocks of 32 have nearly singular statistics, and the meshes pad the embedding's seven."""
    settings = {**ONE_LAYER, "VOCAB_SIZE": SMALL["VOCAB_SIZE"], "OPTIMIZER": optimizer}
    settings |= {"SHAMPOO_BLOCK_SIZE": 32, "SHAMPOO_ROOT_INTERVAL": 10, "NUM_TRAIN_STEPS": 40}
    settings |= {"CHECKPOINT_EVERY_N_STEPS": 40, "EVAL_INTERVAL_STEPS": 0, "EVAL_AT_START": False}
    square, line = (
        losses(train(tiny(**settings, ICI_MESH_SHAPE=mesh), tmp_path / name))
        for name, mesh in (("2x2", [1, 2, 2]), ("4x1", [1, 4, 1]))
    )
    assert square[-1] < square[0] - 0.3
    assert line == pytest.approx(square, abs=1e-4)


@pytest.mark.parametrize(
    "change", [{"OPTIMIZER": "kron"}, {"SCHEDULE_FREE": False}, {"SHAMPOO_BLOCK_SIZE": 8}], ids=str
)
def test_another_optimizers_job_folder_is_refused_and_kept(tiny, whole, change):
    before = sorted((whole / "checkpoints").iterdir())
    with pytest.raises(InputError, match=rf"(?s){next(iter(change))}: .*optimizer's state"):
        train(tiny(**FREE | change, NUM_TRAIN_STEPS=20), whole)
    assert sorted((whole / "checkpoints").iterdir()) == before


@pytest.mark.families
def test_the_average_starts_at_the_initial_weights(tiny, whole, tmp_path):
    train(tiny(**FREE, INITIAL_WEIGHTS=str(whole), NUM_TRAIN_STEPS=4), tmp_path)
    assert scores(tmp_path)[1] < scores(tmp_path)[0] == pytest.approx(scores(whole)[-1], abs=1e-6)


@pytest.mark.slow
def test_muon_with_qk_norm_and_z_loss_learns_and_resumes_exactly_on_a_named_mesh(tiny, tmp_path):
    new = {"OPTIMIZER": "muon", "QK_NORM": True, "Z_LOSS": 0.01, "USE_REPEATED_LAYER": True}
    new |= {"ICI_MESH_SHAPE": {"data": 2, "mdl": 2}, "NUM_TRAIN_STEPS": 8, "EVAL_AT_START": True}
    whole = train(tiny(**new), tmp_path / "whole")
    train(tiny(**new | {"NUM_TRAIN_STEPS": 4}), tmp_path / "resumed")
    assert history(train(tiny(**new), tmp_path / "resumed")) == history(whole)
    assert scores(whole)[-1] < scores(whole)[0] - 0.3
    # The training loss has the z-loss, which starts near 0.01 * log(201) ** 2. Validation has none.
    assert 0.1 < losses(whole)[0] - scores(whole)[0] < 0.6  # the first batch is small


def test_an_optimizer_from_the_classs_code_must_agree_with_its_attributes(tiny):
    class Own(smol.SmolTiny):
        def configure_optimizer(self, task_p):
            c4.set_adam_and_learning_rate_schedule(self, task_p)

    with pytest.raises(InputError, match="choose kron, but the class's code builds Adam"):
        tiny(Own).validate()
    tiny(Own, OPTIMIZER=None).validate()


@pytest.mark.parametrize("optimizer", ["adamw", "kron", "caspr", "muon"])
def test_every_large_array_of_the_state_is_split_over_the_mesh(optimizer):
    settings = {"OPTIMIZER": optimizer, "SCHEDULE_FREE": True, "ICI_MESH_SHAPE": [1, 2, 2]}
    experiment = make(smol.Smol125M, **settings, MAX_SEQ_LEN=8, DATA="demo", TOKENIZER="demo")
    task = base_hyperparams.instantiate(experiment.task())
    provider = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
    with base_layer.JaxContext.new_context():
        weights = task.model.abstract_init_with_metadata(provider.get_input_specs())
    shapes = jax.tree.leaves(task.create_train_state_unpadded_shapes(weights).opt_states)
    specs = jax.tree.leaves(task.create_train_state_partition_specs(weights).opt_states)
    large = [spec for shape, spec in zip(shapes, specs, strict=True) if shape.size > 40_000]
    assert len(large) >= (17 if optimizer == "muon" else 24)  # which keeps one moment, not two
    assert all(set(jax.tree.leaves(tuple(spec))) == {"data", "mdl"} for spec in large)


@pytest.mark.slow
@pytest.mark.parametrize("free", [False, True], ids=["scheduled", "schedule_free"])
@pytest.mark.parametrize("optimizer", ["adamw", "kron", "shampoo", "caspr", "muon"])
def test_smol_tiny_learns_alike_on_one_device_and_on_a_mesh(corpus, tmp_path, optimizer, free):
    settings = {"OPTIMIZER": optimizer, "SCHEDULE_FREE": free, "NUM_TRAIN_STEPS": 30}
    settings |= {**corpus.on_store(), "VOCAB_SIZE": 256}
    one, mesh = tmp_path / "one", tmp_path / "mesh"
    sets = [f"--set={name}={value}" for name, value in settings.items()]
    result = command("run", "SmolTiny", "--job-dir", one, *sets, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    train(make(smol.SmolTiny, **settings, ICI_MESH_SHAPE=[1, 2, 2], PERCORE_BATCH_SIZE=1), mesh)
    print("scores:", optimizer, free, scores(one), scores(mesh))
    assert scores(one)[-1] < scores(one)[0] - 0.3
    assert scores(mesh) == pytest.approx(scores(one), abs=1e-4)


@pytest.mark.slow
def test_kron_resumes_exactly_in_a_circular_scanned_pipeline(corpus, tmp_path):
    def run(name, steps):
        experiment = make(
            c4.C4SpmdPipelineGpt3SmallAdam8Replicas,
            **{**TINY, **corpus.on_store(), "NUM_LAYERS": 8, "DIMS_PER_HEAD": None},
            TRAINABLE_PE_MAX_SEQ_LEN=16,
            ICI_MESH_SHAPE=[2, 1, 2, 1],
            NUM_STAGES=2,
            CIRCULAR_REPEAT=2,
            USE_REPEATED_LAYER=True,
            PERCORE_BATCH_SIZE=2,
            MICROBATCH_SIZE=2,
            OPTIMIZER="kron",
            NORMALIZE_GRADIENTS=True,
            KRON_INITIAL_SCALE=10,
            LEARNING_RATE=0.01,
            LR_COS_WARMUP=1,
            NUM_TRAIN_STEPS=steps,
        )
        return losses(train(experiment, tmp_path / name))

    run("resumed", 4)
    assert run("resumed", 10) == (expected := run("whole", 10))
    assert expected[-1] < expected[0] - 0.2


@pytest.mark.slow
def test_schedule_free_learns_under_pmap(tmp_path):
    settings = {**TINY, "NUM_LAYERS": 1, "PERCORE_BATCH_SIZE": 3, "LEARNING_RATE": 20.0}
    for steps in (3, 8):
        cls = lm_cloud.LmCloudTransformerAdamTest
        train(make(cls, **settings, SCHEDULE_FREE=True, NUM_TRAIN_STEPS=steps), tmp_path)
    assert scores(tmp_path)[1] < scores(tmp_path)[0] < losses(tmp_path)[0]


@pytest.mark.slow
def test_bfloat16_weights_learn_and_stay_bfloat16(tiny, tmp_path):
    types = set()

    class Watched(programs.SingleTaskTrainProgram):
        def run(self, state, step):
            types.update(weight.dtype.name for weight in jax.tree.leaves(state.mdl_vars))
            return super().run(state, step)

    class Own(smol.SmolTiny):
        def train_programs(self):
            return [Watched()]

    halves = dict.fromkeys(("PARAM_DTYPE", "FPROP_DTYPE", "KRON_DTYPE"), "bfloat16")
    train(tiny(Own, **halves, SCHEDULE_FREE=True), tmp_path)
    assert types == {"bfloat16"}
    assert np.diff(scores(tmp_path)).max() < 0
