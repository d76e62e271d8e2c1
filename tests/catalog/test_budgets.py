"""Budgets in tokens: what follows from them, in a Spec and in Pax's real configs."""

import importlib
import math
from random import Random

import pytest
from helpers import SPECS, invoke, invoke_json

import paxml_exps as px
from paxml_exps.catalog import checks, figures, miniature
from paxml_exps.catalog.attributes.budget import tokens_in
from paxml_exps.catalog.budgets.outcome import budget_of
from paxml_exps.catalog.describe import describe
from paxml_exps.catalog.mesh import Role, batch_on, declared_mesh, mesh_attribute
from paxml_exps.catalog.spec import Spec, Trait
from paxml_exps.params.smol import SmolTiny
from paxml_exps.provenance import makeup
from paxml_exps.provenance.comparison import differences
from paxml_exps.recipes.variants import variant
from paxml_exps.sweeps.ladder import rungs_of
from paxml_exps.training.configs.config_facts import real_schedule
from paxml_exps.training.configs.config_parts import stack_of

LLAMA, BUDGET = "Llama31_8B", ("--tokens", "160e9", "--batch-tokens", "4194304")
WITH_A_MESH = [spec for spec in SPECS.values() if declared_mesh(spec.values)]
A_STEP = 4 * 128  # of SmolTiny


def course(spec):
    found = figures.derive(spec)
    schedule = found.schedule
    return found.steps, schedule.warmup_steps, schedule.decay_start, schedule.decay_end


def drawn(random, base):
    """Draws another slice, another schedule, and a budget of whole sequences and steps."""
    mesh = declared_mesh(base.values)
    ici = list(mesh.ici)
    ici[mesh.axes.index("data")] *= random.choice([1, 2, 3, 4, 16])
    changes = {mesh_attribute(base.values): mesh.written(ici)}
    if base.has(Trait.CHOSEN_SCHEDULE):
        kind = random.choice(["cosine_decay", "linear_decay", "exponential_decay", "flat"])
        changes["LR_SCHEDULE"] = f"linear_rampup_{kind}"
    sequences = random.choice([1, 3, 5]) * 2 ** random.randrange(13)
    if base.has(Trait.PIPELINE):
        sequences *= base.values.NUM_STAGES
        changes["PERCORE_EVAL_BATCH_SIZE"] = None
    a_step = sequences * base.values.MAX_SEQ_LEN
    steps = round(10 ** random.uniform(1, 6))
    return changes | {"BATCH_TOKENS": a_step, "TRAIN_TOKENS": a_step * steps}


def test_steps_times_batch_is_the_budget_on_any_slice():
    random = Random(0)
    for base in WITH_A_MESH * 6:
        changes = drawn(random, base)
        spec = base.overridden(changes)
        errors = {each.attribute for each in checks.errors_in(checks.check_structure(spec))}
        assert errors <= {"MODEL_DIMS"}, (base.name, changes)  # which experts' meshes must divide
        found, a = figures.derive(spec), spec.values
        a_step, shards = found.global_batch * found.seq_len, found.mesh.splits[Role.BATCH]
        budget = budget_of(spec)
        assert (budget.tokens, budget.batch_tokens) == (found.steps * a_step, a_step)
        if changes["BATCH_TOKENS"] // found.seq_len % (shards * found.mesh.splits[Role.STAGE]):
            assert a_step == pytest.approx(changes["BATCH_TOKENS"], rel=0.05)
            assert abs(found.tokens - changes["TRAIN_TOKENS"]) <= a_step / 2
        else:
            assert (a_step, found.tokens) == (changes["BATCH_TOKENS"], changes["TRAIN_TOKENS"])
        assert ("That is" not in str(budget)) == budget.is_exact
        assert a.PERCORE_BATCH_SIZE <= base.values.PERCORE_BATCH_SIZE
        schedule = found.schedule
        assert schedule.warmup_steps < found.steps
        assert schedule.kind.endswith("flat") or schedule.decay_end == found.steps
        if found.pipeline and base.values.MICROBATCH_SIZE:
            assert a.MICROBATCH_SIZE <= base.values.MICROBATCH_SIZE
        assert figures.derive(spec.overridden(spec.budget_written_out())) == found
        assert Spec.from_json(spec.to_json()).overridden(changes) == spec


@pytest.mark.parametrize(
    "name",
    [
        *("SmolTiny", "LmCloudSpmdTest", "SmallMlp", "LmCloudSpmdPipeline9B"),
        "C4SpmdPipelineGpt3AdamMLPerfHPBS2k512Replicas",
    ],
)
def test_the_real_config_of_a_class_agrees(name):
    random, base = Random(name), SPECS[name]
    cls = getattr(importlib.import_module(base.path.rpartition(".")[0]), name)
    changes = drawn(random, base)
    expected = figures.derive(spec := base.overridden(changes))
    assert describe(variant(cls, changes)()) == spec
    experiment = type(name, (cls,), changes)()  # as `paxml.main` makes it
    assert describe(experiment).attributes == spec.attributes
    task_p, input_p = experiment.task(), experiment.train_datasets()[0]
    assert input_p.batch_size * base.values.MAX_SEQ_LEN == changes["BATCH_TOKENS"]
    assert task_p.train.num_train_steps * changes["BATCH_TOKENS"] == changes["TRAIN_TOKENS"]
    assert real_schedule(task_p) == expected.schedule
    passes = getattr(task_p.train.learner.stochastic_gradient, "passes", 1)
    at_once = batch_on(expected.mesh.devices, spec.values.PERCORE_BATCH_SIZE)
    assert passes * at_once == input_p.batch_size
    if expected.pipeline:
        size = stack_of(task_p)[0].pipeline_microbatch_size
        assert size * expected.pipeline.microbatches == at_once


def test_a_budget_that_is_not_met_says_what_it_became():
    flags = (LLAMA, "--tokens=160B", "--batch-tokens=4M")
    became = {
        "asked_tokens": 160 * 10**9,
        "asked_batch_tokens": 4_000_000,
        "batch_tokens": 496 * 8192,
        "global_batch": 496,
        "passes": 31,
        "steps": 39_378,
        "tokens": 39_378 * 496 * 8192,
        "is_exact": False,
    }
    assert invoke_json("show", *flags)["budget"] == became
    assert invoke_json("check", *flags)["budgets"] == {LLAMA: became}
    assert invoke_json("plan", *flags, "--target=v6e-16")["budget"] == became
    launch = ("launch", "local", "--processes=1", "--dry-run", "--data=demo", "--job-dir=job")
    for words in (("show",), ("check",), ("plan", "--target=v5e-1"), launch):
        said = invoke(*words, "SmolTiny", "--tokens=100k", "--batch-tokens=1000")[1]
        assert "A step has 1,024 tokens" in said and "2.40% more than BATCH_TOKENS" in said
        assert "100,352 tokens, in 98 step(s)" in said


def test_plan_prices_the_budget_and_a_search_keeps_it():
    one = px.find(LLAMA, tokens=160e9, batch_tokens="4M")
    plan = one.plan("v6e-16", price=2)
    assert plan.days == pytest.approx(one.steps * plan.step_seconds / 86_400)
    assert plan.days_range[0] < plan.days < plan.days_range[1]
    assert "The budget of 160" in invoke("plan", LLAMA, *BUDGET, "--target=v6e-16")[1]
    for each in (found := one.search("v6e-16")).candidates[::8]:
        if not each.adds_pipeline:
            again = px.find(LLAMA, **each.overrides)
            assert (again.global_batch, again.steps) == (one.global_batch, one.steps)
            assert again.budget.passes == each.estimate.work.layout.passes
    assert found.budget.tokens == one.tokens
    larger = px.find(LLAMA, batch_tokens="4M").search("v6e-256").budget
    assert (larger.asked_batch_tokens, larger.batch_tokens) == (4_000_000, 2**22)


@pytest.mark.parametrize(("asked", "batch", "each"), [(512, 512, 2), (500, 496, 1), (8, 8, 0.5)])
def test_a_batch_moves_only_a_little_and_only_to_keep_devices_busy(asked, batch, each):
    one = px.find(LLAMA, batch_tokens=asked * 8192)
    assert (one.global_batch, one.attributes["PERCORE_BATCH_SIZE"]) == (batch, each)


class Wsd(SmolTiny):
    TRAIN_TOKENS = 1000 * A_STEP
    LR_LINEAR_WARMUP = 50
    LR_LINEAR_DECAY_START = 800


class Short(Wsd):
    NUM_TRAIN_STEPS = 10


class Computed(Wsd):
    @property
    def LR_LINEAR_DECAY_START(self):
        return self.NUM_TRAIN_STEPS - 100


@pytest.mark.parametrize(
    ("cls", "flags", "expected"),
    [
        (SmolTiny, {"TRAIN_TOKENS": 300 * A_STEP}, (300, 20, 20, 300)),
        (SmolTiny, {"TRAIN_TOKENS": 600 * A_STEP, "NUM_TRAIN_STEPS": 7}, (7, 40, 40, 600)),
        (SmolTiny, {"TRAIN_TOKENS": 600 * A_STEP, "LR_LINEAR_WARMUP": 5}, (600, 5, 5, 600)),
        (SmolTiny, {"BATCH_TOKENS": 2 * A_STEP}, (300, 20, 20, 300)),
        (Wsd, {}, (1000, 50, 800, 1000)),
        (Wsd, {"TRAIN_TOKENS": 2000 * A_STEP}, (2000, 100, 1600, 2000)),
        (Wsd, {"BATCH_TOKENS": 2 * A_STEP}, (500, 25, 400, 500)),
        (Wsd, {"PERCORE_BATCH_SIZE": 8}, (500, 25, 400, 500)),
        (Wsd, {"TRAIN_TOKENS": 2000 * A_STEP, "SCHEDULE_FREE": True}, (2000, 50, 50, 50)),
        (Short, {}, (10, 50, 800, 1000)),
        (Short, {"TRAIN_TOKENS": 2000 * A_STEP}, (2000, 100, 1600, 2000)),
    ],
)
def test_the_later_statement_wins_and_the_schedule_keeps_its_shape(cls, flags, expected):
    assert course(describe(cls()).overridden(flags)) == expected
    assert course(describe(variant(cls, flags)())) == expected


def test_properties_and_assignments_to_the_instance_follow_the_budget():
    experiment = Computed()
    experiment.TRAIN_TOKENS = "1.024M"  # as --fdl.TRAIN_TOKENS does
    assert (experiment.NUM_TRAIN_STEPS, experiment.LR_LINEAR_DECAY_START) == (2000, 1900)
    assert course(describe(experiment)) == (2000, 100, 1900, 2000)


def test_epochs_give_way_to_a_later_budget_and_two_lengths_in_a_class_are_refused():
    by_epochs = describe(type("ByEpochs", (SmolTiny,), {"NUM_TRAIN_EPOCHS": 2})())
    assert by_epochs.overridden({"TRAIN_TOKENS": 10**6}).epochs is None
    assert describe(Wsd()).overridden({"NUM_TRAIN_EPOCHS": 2}).epochs == 2
    both = type("Both", (SmolTiny,), {"NUM_TRAIN_STEPS": 5, "TRAIN_TOKENS": 10**6})
    assert "Remove one" in checks.errors_in(checks.check(describe(both())))[0].message
    assert any("ends the run" in each.message for each in checks.check(describe(Short())))


@pytest.mark.parametrize(
    ("texts", "count"),
    [
        (["160e9", "160B", "160 G", "0.16t", "160_000_000_000", 160e9], 160 * 10**9),
        (["4Mi", "4_194_304", "4,194,304", "4096Ki"], 2**22),
        (["4M", "4e6"], 4_000_000),
        (["1.5e12"], 15 * 10**11),
        (["0", "-1", "nan", "inf", "1.5", "4MB", "4,19", "", "1e99", True, math.nan], None),
    ],
)
def test_amounts_are_read_as_people_write_them(texts, count):
    assert {tokens_in(text) for text in texts} == {count}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("SmolTiny --tokens=nan", "above 0, such as 160e9"),
        ("SmolTiny --batch-tokens=0", "above 0, such as 160e9"),
        ("SmolTiny --batch-tokens=32", "less than one sequence of MAX_SEQ_LEN"),
        ("SmolTiny --batch-tokens=1e18", "over 1,073,741,824 sequences"),
        ("SmolTiny --tokens=160", "less than one step of 512"),
        ("SmolTiny --tokens=1M --set=NUM_TRAIN_EPOCHS=2", "Remove one"),
        ("LmCloudTransformerAdam --tokens=1B", "uses pmap"),
        ("LmCloudSpmdPipelineMultislice2BCircular --batch-tokens=1024", "no microbatches"),
    ],
)
def test_a_budget_that_cannot_be_is_refused(words, said):
    status, message = invoke("show", *words.split())
    assert status == 2 and said in message


def test_the_fixed_warm_up_of_paxs_recipes_follows_too_and_can_be_stated():
    base = px.find("LmCloudSpmdTest")
    tokens = 3000 * base.global_batch * base.seq_len
    assert course(px.find(base.name, tokens=tokens).spec) == (3000, 40, 41, 3000)
    stated = px.find(base.name, WARMUP_END=7).spec
    assert course(stated.overridden({"TRAIN_TOKENS": tokens})) == (3000, 7, 8, 3000)
    (found,) = differences(makeup.of_spec(stated), makeup.of_spec(base.spec), base.spec)
    assert str(found) == "WARMUP_END: 7 there, 4000 here"


def test_miniatures_rungs_and_exports_follow():
    one = px.find("Smol125M", tokens="10B", batch_tokens="1Mi", OPTIMIZER="adamw")
    small = figures.derive(one.spec.overridden(miniature.shrink(one.spec, with_data=False)))
    assert small.steps == miniature.STEPS and small.global_batch <= 32
    for point in rungs_of(one.checked, None, None, None):
        rung = figures.derive(spec := one.spec.overridden(point))
        assert (rung.tokens, rung.global_batch) == (point["TRAIN_TOKENS"], 512)
        assert rung.schedule.decay_end == rung.steps
        assert not any("TRAIN_TOKENS" in each.message for each in checks.check(spec))
    script = invoke("export", "megatron", "LmCloudSpmd2B", "--tokens=1Gi", "--batch-tokens=1Mi")[1]
    assert "--train-iters 1024" in script and "--global-batch-size 1024" in script
    assert "TRAIN_TOKENS" not in script and "WARMUP_END" not in script


@pytest.mark.parametrize(
    ("name", "shared", "is_refused"),
    [
        ("SmolTiny", {}, True),
        ("LmCloudSpmdTest", {}, True),
        ("SmolTiny", {"LR_SCHEDULE": "linear_rampup_flat"}, False),
    ],
)
def test_only_a_flat_rate_resumes_with_a_larger_budget(name, shared, is_refused):
    first, later = (SPECS[name].overridden({**shared, "TRAIN_TOKENS": n}) for n in (10**6, 10**7))
    found = differences(makeup.of_spec(first), makeup.of_spec(later), later)
    assert bool(found) == is_refused
    assert all("TRAIN_TOKENS" in each.attributes for each in found)
