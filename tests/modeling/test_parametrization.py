"""muP and CompleteP: their rules, the coordinate check, ladders and exports."""

import json

import jax
import numpy as np
import pytest
from exchanging import exported, imported, logits, stored, write_case
from helpers import ON_FOUR, TINY, command, invoke, make, train
from hf_cases import CASES
from jax import numpy as jnp
from praxis import base_layer, layers, pax_fiddle, schedules
from praxis.base_hyperparams import instantiate
from sweeping import write_run

import paxml_exps as px
from paxml_exps.api import training
from paxml_exps.api.reviewing import coordinates
from paxml_exps.api.sweeping import here
from paxml_exps.catalog.parametrization import STANDARD, Parametrization
from paxml_exps.catalog.parametrization.probes import Growth
from paxml_exps.exchange.hf import pax_arrays, pax_weights
from paxml_exps.exchange.hf.mapping.folding import Folded
from paxml_exps.params import c4, smol
from paxml_exps.recipes.architectures import Pipelined

families = pytest.mark.families
# TINY is four times as wide, with heads of twice the width, and twice as deep.
BASE = {"BASE_MODEL_DIMS": 4, "BASE_DIMS_PER_HEAD": 4}
MUP = {"OPTIMIZER": "adamw", "PARAMETRIZATION": "mup", **BASE}
COMPLETEP = MUP | {"PARAMETRIZATION": "completep", "BASE_NUM_LAYERS": 1}
IDS = np.random.default_rng(0).integers(0, 200, (2, 16))


class Adapted(layers.TransformerFeedForward):
    """It adds a product of low rank, with weights of every role."""

    def setup(self):
        super().setup()
        width, drawn = self.input_dims, base_layer.WeightInit.Gaussian(0.1)
        shapes = {"down": [3, width], "up": [3, width], "mix": [width, width], "each": [width, 3]}
        for name, shape in shapes.items():
            self.create_variable(name, base_layer.WeightHParams(shape, drawn))

    def __call__(self, inputs, *args, **kwargs):
        low = inputs @ self.theta.mix @ self.theta.down.T @ self.theta.up
        return super().__call__(inputs, *args, **kwargs) + low * self.theta.each.sum(-1)


class Summing(layers.TransformerFeedForward):
    """It adds up the width's entries where it should take their mean."""

    def __call__(self, inputs, *args, **kwargs):
        norm = jnp.sqrt(jnp.square(inputs).sum(-1, keepdims=True))
        return super().__call__(inputs, *args, **kwargs) + 0.2 * inputs * norm


def sets(values):
    return [f"--set={name}={value}" for name, value in values.items()]


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("SmolTiny", {"OPTIMIZER": "kron"}, "not worked out for Kron"),
        ("C4SpmdGpt3Tiny", {"OPTIMIZER": None}, "Pax's Adam"),
        ("Mixtral8x7B", {}, "NUM_EXPERTS"),
        ("DeepSeekV3", {}, "not worked out for"),
        ("SmolTiny", {"LORA_RANK": 2}, "LORA_RANK"),
        ("SmolTiny", {"NORM_POLICY": "post_skip"}, "post_skip"),
        ("LmCloudSpmd2B", {}, "Gpt3 or Llama"),
        ("C4Llama31_8BMLPerf", {}, "MLPerf"),
        ("SmolTiny", {"BASE_DIMS_PER_HEAD": None}, "set BASE_DIMS_PER_HEAD=16"),
        ("SmolTiny", {"PARAMETRIZATION": "completep"}, "set BASE_NUM_LAYERS=2"),
    ],
)
def test_check_refuses_by_name_what_is_not_worked_out(name, changes, said):
    [found] = px.find(name, **MUP | changes).check().errors
    assert said in found.message and "PARAMETRIZATION" in found.message


def test_megatron_is_refused():
    status, text = invoke("export", "megatron", "C4SpmdGpt3Tiny", *sets(MUP))
    assert status == 2 and "PARAMETRIZATION" in text


def test_at_its_base_size_a_model_is_the_standard_one():
    here = Parametrization(make(smol.SmolTiny)).based_here("completep")
    task_p = make(smol.SmolTiny, **here, OPTIMIZER="muon").task()
    lm, optimizer = task_p.model.lm_tpl, task_p.train.learner.optimizer
    assert {*lm.multipliers.values(), optimizer.epsilon_factor} == {1}
    assert lm.init_factors == optimizer.adam_factors == optimizer.muon_factors == {}


def lm_of(experiment):
    model_p = experiment.task().model
    base_layer.BaseLayer.copy_base_hparams(model_p, model_p.lm_tpl)
    lm = instantiate(model_p.lm_tpl, name="lm")
    with base_layer.JaxContext.new_context():
        return lm, {"lm": lm.abstract_init_with_metadata(IDS, 0.0 * IDS)["params"]}


def named(tree, described):
    return pax_weights.by_layer(tree, described)


def drawn(described, seed):
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda w: np.float32(random.normal(0, 0.3, w.full_shape)), described)


def first_step(experiment, described, gradients, weights):
    optimizer_p = experiment.task().train.learner.optimizer
    optimizer_p.set(learning_rate=1.0, lr_schedule=pax_fiddle.Config(schedules.Constant, value=1.0))
    optimizer = instantiate(optimizer_p).get_grad_transformation(described)
    step = jax.jit(lambda g, w: optimizer.update(g, optimizer.init(w), w)[0])
    return named(step(gradients, weights), described)


@families
@pytest.mark.parametrize(("optimizer", "hidden"), [("adamw", 1 / 4), ("muon", 1 / 2)])
def test_each_weight_gets_the_rule_of_its_role(optimizer, hidden):
    """Neither a weight's name nor the order of its axes tells its role in `Adapted`."""
    settings = TINY | COMPLETEP | {"OWN_LAYERS": {"feed_forward": Adapted}, "OPTIMIZER": optimizer}
    settings |= {"SCALE_EMBEDDING": False, "NORMALIZE_GRADIENTS": False, "ADAM_EPSILON": 0.8}
    ours = make(smol.SmolTiny, **settings)
    standard = make(smol.SmolTiny, **settings | STANDARD | {"ADAM_EPSILON": 0.8 / 4 / 2})
    described = lm_of(ours)[1]
    gradients, weights = drawn(described, 0), drawn(described, 1)
    steps, usual = (first_step(each, described, gradients, weights) for each in (ours, standard))
    spreads = named(
        jax.tree.map(lambda w: np.full(w.full_shape, w.init.scale), described), described
    )
    table = np.sqrt(2 / 5 / 4)  # Llama's, at the base width
    for name, (spread, rate, decays) in {
        "softmax.logits_ffn.linear.w": (table, 1, False),
        "1.layer_norm.scale": (0, 1, False),
        "1.self_attention.key.w": (table / 2, hidden, True),
        "0.ff_layer.mix": (0.1 / 2, hidden, True),
        "0.ff_layer.down": (0.1 / 4, 1 / 4, True),
        "0.ff_layer.up": (0.1, 1, True),
        "0.ff_layer.each": (0.1, 1, True),
    }.items():
        decay = -0.1 * decays * named(weights, described)[name]
        np.testing.assert_allclose(spreads[name], spread, rtol=1e-6, err_msg=name)
        expected = (usual[name] - decay) * rate + decay
        np.testing.assert_allclose(steps[name], expected, atol=1e-6, err_msg=name)


@families
@pytest.mark.parametrize(
    ("cls", "changes"),
    [
        (c4.C4SpmdGpt3Tiny, {"FPROP_DTYPE": "float32", "USE_REPEATED_LAYER": False}),
        (smol.SmolTiny, {"NORM_POLICY": "primer_hybrid", "QK_NORM": True, "ATTENTION": "flash"}),
        (smol.SmolTiny, {"NORM_POLICY": "post", "SEPARATE_EMBEDDING": True, "USE_BIAS": True}),
    ],
)
def test_folded_weights_give_the_standard_model_the_same_logits(cls, changes):
    settings = TINY | COMPLETEP | changes | {"BASE_MODEL_DIMS": 8}
    lm, described = lm_of(ours := make(cls, **settings))
    standard = lm_of(make(cls, **settings | STANDARD))[0]
    weights = drawn(described, 0)
    apart = pax_arrays.Apart(named(weights, described))
    folded = Folded(apart, Parametrization(ours).multipliers, ours)
    stacked = [
        np.reshape([pax_arrays.array_of(folded, name) for name in names], weight.shape)
        for names, weight in zip(
            pax_weights.in_order(described), jax.tree.leaves(weights), strict=True
        )
    ]

    def logits_of(model, tree):
        with base_layer.JaxContext.new_context():
            return jax.jit(model.apply)({"params": tree["lm"]}, IDS, 0.0 * IDS).logits

    theirs = logits_of(standard, jax.tree.structure(weights).unflatten(stacked))
    np.testing.assert_allclose(logits_of(lm, weights), theirs, rtol=0, atol=1e-4)
    assert theirs.std() > 0.1


def test_a_multiplier_that_no_weight_can_take_is_refused():
    ours = make(smol.SmolTiny, **TINY | COMPLETEP)
    with pytest.raises(px.InputError, match=r"no ff_layer.ffn_layer2.\* to fold"):
        Folded({"0.self_attention.post.w": IDS}, Parametrization(ours).multipliers, ours)


DENSE = [n for n, case in CASES.items() if n == case["model_type"] and "experts" not in str(case)]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=families if n == "gpt2" else pytest.mark.slow) for n in DENSE]
)
def test_each_familys_export_has_all_three_multipliers(tmp_path, name):
    """The weights of an import stand for those that a parametrized run has learnt."""
    job = imported(write_case(tmp_path / "model", name), tmp_path / "job")
    standard = stored(job)[0]
    here = Parametrization(standard).based_here("completep")
    halved = {key: size // 2 for key, size in here.items() if key.startswith("BASE_")}
    experiment = make(type(standard), **here | halved, OPTIMIZER="adamw", ACCEPT_CHANGES=True)
    assert 1 not in Parametrization(experiment).multipliers
    back = imported(exported(job, tmp_path / "out", experiment, dtype="float32"), tmp_path / "back")
    np.testing.assert_allclose(logits(back, IDS), logits(job, IDS, experiment), rtol=0, atol=1e-4)


def trained(cls, corpus, job, **changes):
    settings = TINY | COMPLETEP | corpus.on_store() | {"BASE_MODEL_DIMS": 8, "VOCAB_SIZE": 201}
    settings |= {"NUM_TRAIN_STEPS": 4, "LR_LINEAR_WARMUP": 1, "LEARNING_RATE": 0.05}
    experiment = make(cls, **settings | changes, EVAL_INTERVAL_STEPS=0)
    return train(experiment, job), experiment


@families
def test_an_export_with_tied_embeddings_has_the_runs_logits(corpus, tmp_path):
    job, experiment = trained(smol.SmolTiny, corpus, tmp_path / "job", **ON_FOUR)
    back = imported(exported(job, tmp_path / "out", experiment), tmp_path / "back")
    ours = logits(job, IDS, experiment)
    np.testing.assert_allclose(logits(back, IDS), ours, rtol=0, atol=1e-4)
    assert ours.std() > 0.1
    with pytest.raises(px.InputError, match="--dtype float32"):  # it is a Gemma
        exported(job, tmp_path / "rounded", experiment, dtype="bfloat16")
    assert not (tmp_path / "rounded").exists()
    again = px.find(back, **MUP).check()  # whose weights have the multipliers in them by now
    assert any("PARAMETRIZATION: None there" in each.message for each in again.errors), again


class SmolInStages(Pipelined, smol.SmolTiny):
    NUM_STAGES = 2
    ICI_MESH_SHAPE = [2, 1, 2, 1]
    MICROBATCH_SIZE = 2


@pytest.mark.slow
def test_a_pipeline_under_muon_generates_and_exports_with_its_multipliers(corpus, tmp_path):
    changes = {"OPTIMIZER": "muon", "PERCORE_BATCH_SIZE": 1}
    job, experiment = trained(SmolInStages, corpus, tmp_path / "job", **changes)
    back = imported(exported(job, tmp_path / "out", experiment), tmp_path / "back")
    np.testing.assert_allclose(logits(back, IDS), logits(job, IDS, experiment), rtol=0, atol=1e-4)
    runs = px.open_run(job, experiment=SmolInStages), px.open_run(back)
    ours, theirs = (run.generate([5, 6], max_tokens=12, seed=1).samples[0].ids for run in runs)
    assert ours == theirs and len(set(ours)) > 3


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(coordinates, "_growths", coordinates.growths_here)


def require_steady(found):
    """Learning must not fade with the size either, which the check itself allows."""
    assert found.passed, found.verdict
    ends = [each for each in found.layers if each.layer == "transformer"]
    assert [each.along for each in ends] == ["width", "depth"]
    assert all(each.change[1] > 0.5 * each.change[0] for each in ends), ends


@families
def test_the_coordinate_check_passes_with_the_parametrization(in_this_process):
    require_steady(px.find("SmolTiny", **COMPLETEP).coordinates())


@families
def test_the_coordinate_check_fails_without_it(in_this_process):
    status, text = invoke("coordinates", "SmolTiny", "--set=OPTIMIZER=adamw")
    assert status == 1 and "The coordinate check failed" in text and "Set PARAMETRIZATION" in text


@families
def test_the_coordinate_check_names_a_users_layer_that_grows(in_this_process):
    class Growing(smol.SmolTiny):
        OWN_LAYERS = {"feed_forward": {"cls": Summing, "layers": [-1]}}

    found = px.find(Growing, **MUP).coordinates()
    assert found.culprit == "1.ff_layer" and "Summing (1.ff_layer)" in found.verdict


@pytest.mark.slow
def test_the_coordinate_check_passes_for_muon_on_a_users_sound_layer(in_this_process):
    class Sound(smol.SmolTiny):
        OWN_LAYERS = {"feed_forward": Adapted}

    require_steady(px.find(Sound, **COMPLETEP | {"OPTIMIZER": "muon"}).coordinates())


@pytest.mark.slow
def test_the_command_checks_a_large_pipeline_in_another_process(tmp_path):
    name = "C4SpmdPipelineGpt3SmallAdam8Replicas"
    result = command("coordinates", name, *sets(COMPLETEP), "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr
    assert json.loads(result.stdout)["passed"]


@pytest.fixture
def ladder(monkeypatch, tmp_path):
    """Runs a ladder with a stand-in for the trainer, and for a check that finds this growth."""
    monkeypatch.setattr(here, "_preflight", lambda scheduler: None)
    monkeypatch.setattr("gc.collect", lambda: None)
    monkeypatch.setattr(
        training, "train", lambda entry, job, trackers: write_run(job, lambda _: 3, entry.spec)
    )

    def run(growth=1.0, **changes):
        found = [Growth("0.ff_layer", "Block", "width", (1, growth), (1, 1), growth)]
        monkeypatch.setattr(coordinates, "_growths", lambda *_: found)
        sizes = {"MODEL_DIMS": 512, "NUM_HEADS": 32, "NUM_LAYERS": 8, "VOCAB_SIZE": 1024}
        full = px.find("C4SpmdGpt3Tiny", **sizes, DATA="demo", **{"OPTIMIZER": "adamw"} | changes)
        return full.ladder(tmp_path / "ladder", steps=3000, rungs=4)

    return run


def test_a_ladders_rungs_have_the_experiment_as_their_base(ladder):
    found = ladder()
    bases = {tuple(run.overrides[name] for name in STANDARD) for run in found.runs}
    assert bases == {("completep", 512, 16, 8)}
    assert found.to_json()["coordinates"]["passed"]
    with pytest.raises(px.InputError, match="has parametrized rungs"):
        ladder(PARAMETRIZATION=None)


def test_a_ladder_that_began_with_standard_rungs_goes_on_with_them(ladder):
    before, after = ladder(PARAMETRIZATION=None), ladder()
    assert after.runs == before.runs and after.coordinates is None
    assert not any("PARAMETRIZATION" in run.overrides for run in after.runs)


def test_a_ladder_trains_nothing_after_a_failed_check(ladder, tmp_path):
    with pytest.raises(px.ExpsError, match=r"Block \(0.ff_layer\) grows 5 times"):
        ladder(growth=5.0)
    assert not (tmp_path / "ladder").exists()


def test_a_ladder_says_why_its_rungs_are_standard():
    found = px.find("Smol125M").ladder(dry_run=True)
    assert found.coordinates is None and "not worked out for Kron" in " ".join(found.notes)
