"""The experiments of Pax's other modules, whose code overrules many of their attributes."""

import math

import jax
import pytest
from helpers import invoke, invoke_json
from paxml import experiment_registry
from praxis import base_hyperparams, base_layer, py_utils

from paxml_exps.lookup.entries import Catalog
from paxml_exps.planning.hardware import CHIPS, slice_with

pytestmark = pytest.mark.families

COUNTS = {"nvidia": 16, "c4_multislice": 18, "optimal_scaling": 11}
IN_CI = "optimal_scaling"


def full(module, name=""):
    return f"paxml.tasks.lm.params.{module}.{name}".rstrip(".")


def real_weights(task_p, rows, length):
    """By name, the shapes that Pax's own class makes, without any code of ours."""
    ids, ones = (jax.ShapeDtypeStruct((rows, length), kind) for kind in ("int32", "float32"))
    batch = py_utils.NestedMap(
        ids=ids, labels=ids, segment_ids=ids, segment_pos=ids, paddings=ones, weights=ones
    )
    with base_layer.JaxContext.new_context():
        found = base_hyperparams.instantiate(task_p.model).abstract_init_with_metadata(batch)
    leaves = jax.tree_util.tree_flatten_with_path(found["params"])[0]
    return {".".join(key.key for key in path): weight for path, weight in leaves}


def hold_against_pax(path):
    shown = invoke_json("show", path)
    a, theirs = shown["attributes"], experiment_registry.get_all()[path]()
    task_p = theirs.task()
    model_p = task_p.model
    devices = math.prod([*model_p.ici_mesh_shape, *model_p.dcn_mesh_shape])
    rows, length = int(theirs.PERCORE_BATCH_SIZE * devices), theirs.MAX_SEQ_LEN
    assert (shown["devices"], shown["global_batch"], shown["seq_len"]) == (devices, rows, length)
    assert (shown["steps"], a["MODEL_DIMS"]) == (
        task_p.train.num_train_steps,
        model_p.lm_tpl.model_dims,
    )
    assert shown["learning_rate"] == task_p.train.learner.optimizer.learning_rate

    weights = real_weights(task_p, rows, length)
    sizes = {name: math.prod(weight.full_shape) for name, weight in weights.items()}
    assert shown["params"] == sum(sizes.values())
    outputs = {name: w for name, w in weights.items() if name.endswith("self_attention.post.w")}
    layers = sum(math.prod(weight.repeat_prefix or ()) for weight in outputs.values())
    assert a["NUM_LAYERS"] == layers
    experts = sum(size for name, size in sizes.items() if name.endswith(("wi_0", "wo_0")))
    products = sum(size for name, size in sizes.items() if name.endswith((".w", ".gate")))
    products += experts and experts * 2 // theirs.NUM_EXPERTS
    attention = 12 * length * sum(sizes[name] for name in outputs) // a["MODEL_DIMS"]
    assert shown["flops_per_token"] == 6 * products + attention

    assert invoke("check", path)[0] == 0
    where = slice_with(CHIPS["v5p"], math.prod(model_p.ici_mesh_shape))
    target = ("--target", where.name if where else "v5p-4x24x32")
    if experts:
        status, said = invoke("plan", path, *target)
        assert (status, "a mixture of 16 experts in 12 layer(s)" in said) == (2, True)
        return shown
    plan = invoke_json("plan", path, *target)
    shards = devices // shown["mesh_axes"]["replica"]
    # Pax pads, and a pipeline keeps the embedding on every stage.
    assert 0.99 < plan["hbm_parts"]["weights"] / (4 * shown["params"] / shards) < 1.2
    assert 0 < plan["mfu"] < plan["mfu_palm"] < 1
    return shown | {"plan": plan}


@pytest.fixture(autouse=True)
def cached(monkeypatch):
    """The tests' own modules are loaded too, and would keep these from being cached."""
    monkeypatch.setattr("paxml_exps.catalog.source.is_own", lambda *_: False)


def test_a_width_that_task_computes():
    shown = hold_against_pax(full("optimal_scaling", "OptimalScaling4x24x32"))
    assert (shown["attributes"]["MODEL_DIMS"], shown["overruled"]["MODEL_DIMS"]) == (8192, 2048)


def test_positions_that_task_removes_and_an_optimizer_that_it_replaces():
    from paxml_exps.training.starting.preflight import preflight

    path = full("nvidia", "Llama2_7B")
    shown = hold_against_pax(path)
    assert shown["attributes"]["TRAINABLE_POSITION_EMB"] is False
    with pytest.raises(ValueError, match="needs 16 devices"):  # and no word of positions
        preflight(Catalog().find(path).load())
    parts = invoke_json("plan", path, "--target", "v5p-32", "--set", "USE_ADAFACTOR=True")
    # Adafactor keeps little over a byte a weight, where Adam keeps eight.
    adams = shown["plan"]["hbm_parts"]["optimizer"]
    assert parts["hbm_parts"]["optimizer"] == pytest.approx(adams / 8, rel=0.1)


@pytest.mark.parametrize(
    "module",
    [
        pytest.param(name, marks=pytest.mark.families if name == IN_CI else pytest.mark.slow)
        for name in COUNTS
    ],
)
def test_every_experiment_gets_true_figures_no_error_and_a_plan(module):
    paths = list(Catalog([full(module)]).given)
    assert len(paths) == COUNTS[module]
    for path in paths:
        hold_against_pax(path)
