"""The list of layers without JAX: what follows from a kind that no other module knows."""

import ast
import dataclasses

import pytest
from helpers import ROOT, SPECS

from paxml_exps.catalog import checks, figures, miniature
from paxml_exps.catalog.checked import CheckedExperiment
from paxml_exps.catalog.layers import repeats, table
from paxml_exps.catalog.layers.kind import Kind
from paxml_exps.catalog.layers.parts import Addition
from paxml_exps.catalog.layers.weights import Weight, matrix
from paxml_exps.catalog.mesh import Role
from paxml_exps.catalog.shape import shape_of
from paxml_exps.planning.estimate import estimate
from paxml_exps.planning.hardware import parse_target
from paxml_exps.planning.workload import workload_of
from paxml_exps.sweeps import ladder

# These state experiments, build one kind each, or map kinds to Hugging Face's names.
MAY_NAME_KINDS = ("catalog/layers/kinds/", "params/", "modeling/", "exchange/hf/")


def words_in(node):
    if isinstance(node, ast.ImportFrom):
        return [node.module, *(f"{node.module}.{each.name}" for each in node.names)]
    return [getattr(node, field, None) for field in ("id", "attr", "value")]


def test_no_other_module_knows_a_kind_by_name():
    kinds, package = table.KINDS.values(), ROOT / "paxml_exps"
    names = {name for kind in kinds for name in (*kind.rows(), kind.__module__, kind.MODULE)}
    found = [
        (place, word)
        for file in package.glob("**/*.py")
        if not (place := file.relative_to(package).as_posix()).startswith(MAY_NAME_KINDS)
        if any(name and name.rpartition(".")[2] in file.read_text() for name in names)
        for node in ast.walk(ast.parse(file.read_text()))
        for word in words_in(node)
        if isinstance(word, str) and word in names
    ]
    assert found == []


def test_kinds_that_are_built_layer_by_layer_come_last_and_set_no_fields():
    *late, _, _ = [kind.PER_LAYER for kind in table.KINDS.values()]
    assert late == sorted(late)
    assert list(table.KINDS)[-2:] == ["Lora", "Frozen"]  # which transform what the others make
    rows = [row for k in table.KINDS.values() if k.PER_LAYER for row in k.rows().values()]
    assert not any(row.field for row in rows)


@pytest.fixture
def add_kind(monkeypatch):
    return lambda kind: monkeypatch.setitem(table.KINDS, kind.__name__, kind)


def planned(name, target, **changes):
    return estimate(workload_of(SPECS[name].overridden(changes)), parse_target(target))


def frozen(weights):
    return [dataclasses.replace(weight, trains=False) for weight in weights]


class Adapter(Addition):
    def changed(self, layer, weights):
        width, rank = (layer.width, Role.WEIGHTS), (8, None)
        yield from frozen(weights)
        yield matrix("adapter.a", width, rank, result="adapter")
        yield Weight("adapter.state", (rank,), trains=False, is_parameter=False)


class Adapted(Kind):
    def placed_in(self, layer, variant):
        return layer.adding(Adapter())

    def changed_ends(self, weights):
        return frozen(weights)


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "kron", "shampoo"])
def test_weights_that_do_not_train_have_no_gradients_traffic_or_state(add_kind, optimizer):
    case = {"OPTIMIZER": optimizer, "GRADIENT_ACCUMULATION_STEPS": 2}
    whole = planned("Llama31_8B", "v6e-16", **case)
    add_kind(Adapted)
    tuned = planned("Llama31_8B", "v6e-16", **case)
    before, shape, adapters = whole.work.model, tuned.work.model, 32 * 4096 * 8
    assert (shape.params, shape.trained_params) == (before.params + adapters, adapters)
    products = 2 * (whole.work.flops_per_token - before.attention_flops(8192)) // 3
    assert tuned.work.flops_per_token == products + 6 * adapters + before.attention_flops(8192)
    assert tuned.hbm_parts["weights"] == whole.hbm_parts["weights"] + 4 * adapters // 16
    assert tuned.hbm_parts.get("gradients", 0) < whole.hbm_parts["gradients"] / 1000
    if optimizer == "adamw":
        assert tuned.hbm_parts["optimizer"] == 8 * adapters // 16
    assert tuned.step_parts["update"] < whole.step_parts["update"] / 20
    # Of a gather in each direction and an all-reduce that costs two, the gathers are left.
    assert 0.4 < tuned.step_parts["ici"] / whole.step_parts["ici"] < 0.55
    assert 0.66 < tuned.step_parts["compute"] / whole.step_parts["compute"] < 0.85


def widening(*pattern):
    class Widened(Kind):
        PER_LAYER, VARIES_BY = True, "WIDENED"

        def pattern(self):
            return pattern

        def placed_in(self, layer, variant):
            block = dataclasses.replace(layer.block, hidden=variant * layer.block.hidden)
            return dataclasses.replace(layer, block=block)

    return Widened


def test_a_plan_adds_up_the_groups_and_holds_the_largest_layer(add_kind):
    def with_widths(*pattern):
        add_kind(widening(*pattern))
        return planned("Llama31_8B", "v6e-16", CHECKPOINT_POLICY="SAVE_DOT_EXCEPT_LOGITS")

    narrow, wide, mixed = with_widths(1), with_widths(3), with_widths(3, 1, 1, 1)
    assert [count for _, count in mixed.work.model.groups] == [1, 3] * 8

    def between(figure):
        return pytest.approx(0.75 * figure(narrow) + 0.25 * figure(wide))

    for figure in (
        lambda plan: plan.work.params,
        lambda plan: plan.work.flops_per_token,
        lambda plan: plan.offloaded_bytes,
        *(lambda plan, part=part: plan.step_parts[part] for part in ("compute", "ici", "update")),
        *(lambda plan, part=part: plan.hbm_parts[part] for part in ("weights", "optimizer")),
    ):
        assert figure(mixed) == between(figure)
    assert mixed.hbm_parts["one layer"] == wide.hbm_parts["one layer"]


@pytest.mark.parametrize(
    ("pattern", "depth", "scans"),
    [
        ("DDD" + "E" * 58, 61, [(1, 3), (1, 58)]),
        ("RRRN", 36, [(4, 9)]),
        ("LLLLLG", 26, [(6, 4), (1, 2)]),
        ("ABC" + "LG" * 5, 13, [(3, 1), (2, 5)]),
        ("A", 1, [(1, 1)]),
    ],
)
def test_scans_run_the_groups_that_repeat(pattern, depth, scans):
    values = SPECS["SmolTiny"].overridden({"NUM_LAYERS": depth}).values
    assert repeats.scans([widening(*pattern)(values)]) == scans


def test_a_pipeline_whose_stages_would_differ_is_an_error(add_kind):
    spec = SPECS["C4SpmdPipelineGpt3SmallAdam8Replicas"]
    spec = spec.overridden({"NUM_LAYERS": 4 * spec.values.NUM_STAGES * spec.values.CIRCULAR_REPEAT})
    add_kind(widening(2, 1))
    unrolled, spec = (spec.overridden({"USE_REPEATED_LAYER": scans}) for scans in (False, True))
    assert not checks.errors_in(checks.check(spec))
    assert "Use USE_REPEATED_LAYER=True" in checks.check(unrolled)[0].message
    add_kind(widening(2, *[1] * 7))
    (found,) = checks.errors_in(checks.check(spec))
    assert "each has 4 layers, and those of WIDENED repeat every 8" in found.message


DENSE = {"DENSE_LAYERS": 3, "DENSE_HIDDEN_DIMS": 6144}


def test_dense_layers_take_the_place_of_experts_in_every_figure():
    spec = SPECS["Qwen3Moe30B"]
    before, after = figures.derive(spec), figures.derive(spec.overridden(DENSE))
    dense, expert, router = 3 * 2048 * 6144, 3 * 2048 * 768, 2048 * 128
    assert after.params - before.params == 3 * (dense - 128 * expert - router)
    assert after.active_params - before.active_params == 3 * (dense - 8 * expert - router)
    assert after.flops_per_token - before.flops_per_token == -6 * 3 * router
    mesh = {"ICI_MESH_SHAPE": {"data": 8, "expert": 8}}
    plans = [planned("Qwen3Moe30B", "v5p-128", **mesh, **more) for more in ({}, DENSE)]
    assert plans[1].hbm_parts["weights"] < plans[0].hbm_parts["weights"]
    assert plans[1].step_seconds < plans[0].step_seconds


def test_a_miniature_and_the_rungs_of_a_ladder_keep_dense_layers():
    spec = SPECS["Qwen3Moe30B"].overridden(DENSE)
    small = spec.overridden(miniature.shrink(spec, with_data=False))
    assert [count for _, count in shape_of(small).groups] == [1, 2]
    for rung in ladder.rungs_of(CheckedExperiment.by_formula(spec), None, None, None):
        assert 1 <= rung["DENSE_LAYERS"] < rung["NUM_LAYERS"]
        assert rung["DENSE_HIDDEN_DIMS"] == pytest.approx(3 * rung["MODEL_DIMS"], abs=64)


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("Qwen3Moe30B", {"DENSE_LAYERS": 48}, "leaves none of the 48 layers with experts"),
        ("Qwen3Moe30B", {"DENSE_HIDDEN_DIMS": 64}, "has no effect: DENSE_LAYERS is 0"),
        ("Qwen3_8B", {"DENSE_LAYERS": 1}, "has no effect: NUM_EXPERTS is None"),
        ("Qwen3Moe30B", DENSE | {"DENSE_HIDDEN_DIMS": 63, "ICI_MESH_SHAPE": [1, 1, 2]}, "pads it"),
    ],
)
def test_dense_layers_are_checked(name, changes, said):
    assert any(said in each.message for each in checks.check(SPECS[name].overridden(changes)))
