"""The list of layers without JAX: what follows from a kind that no other module knows."""

import ast
import dataclasses

import pytest
from helpers import ROOT, SPECS

from paxml_exps.catalog import checks
from paxml_exps.catalog.layers import repeats, table
from paxml_exps.catalog.layers.kind import Kind
from paxml_exps.catalog.layers.parts import Addition
from paxml_exps.catalog.layers.weights import Weight, matrix
from paxml_exps.catalog.mesh import Role
from paxml_exps.planning.estimate import estimate
from paxml_exps.planning.hardware import parse_target
from paxml_exps.planning.workload import workload_of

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
    late = [kind.PER_LAYER for kind in table.KINDS.values()]
    assert late == sorted(late)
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
    assert not checks.errors_in(checks.check(spec))
    add_kind(widening(2, *[1] * 7))
    (found,) = checks.errors_in(checks.check(spec))
    assert "each has 4 layers, and those of WIDENED repeat every 8" in found.message
