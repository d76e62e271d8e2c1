"""Dividing an optimizer's matrix work among devices changes neither its steps nor its state."""

import functools
import sys

import jax
import numpy as np
import pytest
from helpers import TINY, make
from jax import numpy as jnp
from jax.sharding import Mesh
from praxis import base_hyperparams, base_layer

from paxml_exps.catalog.mesh import declared_mesh, global_batch
from paxml_exps.catalog.optimizers import cost_of
from paxml_exps.catalog.shape import Shape
from paxml_exps.compiler.reports import CompileRequest, Program
from paxml_exps.modeling import meshes
from paxml_exps.modeling.optimizers.owners import at_owners
from paxml_exps.modeling.target_chip import TargetChip, tracing_for
from paxml_exps.params import c4, smol, today
from paxml_exps.planning.hardware import parse_target

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="needs Python 3.11")

# Three layers, one key head and these odd sizes do not divide among the devices.
UNEVEN = {**TINY, "NUM_LAYERS": 3, "HIDDEN_DIMS": 22, "VOCAB_SIZE": 41, "NUM_KV_HEADS": 1}
UNEVEN |= {"DATA": "demo", "TOKENIZER": "demo"}
STAGES = {**TINY, "NUM_LAYERS": 12, "VOCAB_SIZE": 41, "DIMS_PER_HEAD": None, "NUM_STAGES": 2}
STAGES |= {"CIRCULAR_REPEAT": 2, "TRAINABLE_PE_MAX_SEQ_LEN": 16, "USE_REPEATED_LAYER": True}
STAGES |= {"PERCORE_BATCH_SIZE": 2, "MICROBATCH_SIZE": 2}
MODELS = {
    "scanned": (smol.SmolTiny, UNEVEN | {"USE_REPEATED_LAYER": True}, {"data": 2, "mdl": 2}),
    "unrolled": (smol.SmolTiny, UNEVEN | {"USE_REPEATED_LAYER": False}, {"replica": 2, "data": 2}),
    "experts": (smol.SmolTiny, UNEVEN | {"NUM_EXPERTS": 6}, {"data": 2, "expert": 2}),
    "pipelined": (c4.C4SpmdPipelineGpt3SmallAdam8Replicas, STAGES, [2, 1, 2, 1]),
}
# The vocabulary gets a diagonal factor, and most matrices have blocks that are partly empty.
SETTINGS = {"KRON_MAX_TRIANGULAR_SIZE": 32, "SHAMPOO_BLOCK_SIZE": 6, "SHAMPOO_ROOT_INTERVAL": 2}
SETTINGS |= {"WEIGHT_DECAY": 0.0, "LR_SCHEDULE": "linear_rampup_flat", "LR_LINEAR_WARMUP": 1}


def task_of(model, **settings):
    cls, own, mesh = MODELS[model]
    experiment = make(cls, **own, **SETTINGS, **settings, ICI_MESH_SHAPE=mesh)
    return experiment, base_hyperparams.instantiate(experiment.task())


@functools.cache
def weights_of(model):
    experiment, task = task_of(model)
    specs = base_hyperparams.instantiate(experiment.get_input_specs_provider_params())
    batch = jax.tree.map(lambda x: x.update(shape=(8, *x.shape[1:])), specs.get_input_specs())
    with base_layer.JaxContext.new_context():
        return task.model.abstract_init_with_metadata(batch)


def drawn(weights, seed):
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda weight: np.float32(random.normal(size=weight.full_shape)), weights)


def third_step(rule, weights):
    """The step and the state after it. A new function is traced anew, for the current mesh."""
    start = drawn(weights, 0)
    state, update = jax.jit(rule.init)(start), jax.jit(lambda *given: rule.update(*given))
    for seed in (1, 2, 3):
        step, state = jax.device_get(update(drawn(weights, seed), jax.device_get(state), start))
    return step, state


def case(model, optimizer):
    in_ci = {("scanned", "kron"), ("experts", "caspr"), ("pipelined", "muon")}
    if (model, optimizer) == ("scanned", "muon"):
        return model, optimizer
    mark = pytest.mark.families if (model, optimizer) in in_ci else pytest.mark.slow
    return pytest.param(model, optimizer, marks=mark)


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [case(model, name) for model in MODELS for name in ("muon", "kron", "caspr")],
)
def test_a_mesh_gives_the_step_and_the_state_of_one_device(model, optimizer):
    weights, (_, task) = weights_of(model), task_of(model, OPTIMIZER=optimizer)
    rule = task.learners[0].get_grad_tx(weights)
    alone = third_step(rule, weights)
    with Mesh(np.reshape(jax.devices(), task.model.mesh_shape), task.model.mesh_axis_names):
        divided = third_step(rule, weights)
    assert all(np.any(step) for step in jax.tree.leaves(alone[0]))
    pairs = zip(jax.tree.leaves_with_path(alone), jax.tree.leaves(divided), strict=True)
    for (path, wanted), found in pairs:
        assert found.shape == wanted.shape
        assert np.linalg.norm(found - wanted) <= 1e-4 * np.linalg.norm(wanted), path


@pytest.mark.parametrize(
    ("leading", "axes", "at_once"),
    [((None,), ("b", "a"), None), (("a",), (None, "b"), 2), ((-1,), ((0, 1), -1), None)],
    ids=["against_the_meshs_order", "split_layers_in_batches", "numbered_axes"],
)
def test_each_matrix_is_whole_at_one_owner(monkeypatch, leading, axes, at_once):
    monkeypatch.setattr(meshes, "is_for_cpu", lambda: False)
    matrices = np.float32(np.random.default_rng(0).normal(size=(9, 5, 3)))

    def work(matrix):
        return matrix @ matrix.T, jnp.full((1, 1), jax.lax.axis_index(("a", "b")))

    def divided(array):
        sides = {"leading": leading, "takes": [axes], "gives": [axes, axes]}
        return at_owners(work, (array,), **sides, at_once=at_once)

    with Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b")):
        squares, owners = jax.device_get(jax.jit(divided)(matrices))
    np.testing.assert_allclose(squares, matrices @ matrices.swapaxes(1, 2), atol=1e-5)
    assert np.bincount(owners.ravel()).max() == 3  # nine among four


@pytest.mark.parametrize(
    ("optimizer", "stored"),
    [
        ("muon", {"[1][0][0].ema": [(3, 16, 1, 8)]}),
        ("kron", {"[1].ema": [(3, 16, 1, 8)], "[2].factors": [(3, 16, 16), (3, 8, 8)]}),
        (
            "shampoo",
            {
                "[1].graft.ema": [(3, 16, 1, 8)],
                "[1].statistics": [(3, 6, 6, 6)] * 2,
                "[1].roots": [(3, 6, 6, 6)] * 2,
                "[2].ema": [(3, 16, 1, 8)],
            },
        ),
    ],
)
def test_the_state_has_the_names_and_shapes_that_checkpoints_hold(optimizer, stored):
    """These are the arrays of the keys' weight. A change would strand every saved run."""
    _, task = task_of("scanned", OPTIMIZER=optimizer)
    (state,) = task.create_train_state_unpadded_shapes(weights_of("scanned")).opt_states
    found = {}
    for path, array in jax.tree.leaves_with_path(state):
        if "['key']" in (name := jax.tree_util.keystr(path)):
            found.setdefault(name.partition("['params']")[0], []).append(array.shape)
    assert found == stored


@functools.cache
def on_a_tpu(optimizer, **settings):
    """The TPU's step as the partitioner splits it, and the work that `plan` expects of it."""
    from paxml_exps.compiler import findings, lowering

    # Neither the layers nor the key heads divide among the devices.
    settings |= {"NUM_LAYERS": 5, "NUM_KV_HEADS": 1, "ICI_MESH_SHAPE": {"data": 2, "mdl": 2}}
    settings |= {"MAX_SEQ_LEN": 128, "ATTENTION": "plain", "OPTIMIZER": optimizer}
    experiment = make(today.Llama31_8B, **settings)
    job = CompileRequest(parse_target("v6e-4"), global_batch(experiment), {})
    steps = lowering.steps_of(experiment, job.target, job.batch, jax.devices()[:4])
    cost = cost_of(experiment, Shape.of(experiment))
    work = cost.work(declared_mesh(experiment).splits, refits=True)
    return findings.partitioned(steps, job, Program.TRAIN, lambda _: None), work


def traffic(program, *, but=None):
    return sum(each.bytes for each in program.collectives if each.kind != but)


@pytest.mark.families
@pytest.mark.parametrize(
    "optimizer", ["muon", "kron", "caspr", pytest.param("shampoo", marks=pytest.mark.slow)]
)
def test_the_tpus_step_does_the_work_that_the_descriptor_states(optimizer):
    (adam, _), (found, work) = on_a_tpu("adamw"), on_a_tpu(optimizer)
    assert len(found.rematerializations) == len(adam.rematerializations)
    assert found.flops - adam.flops == pytest.approx(work.flops, rel=0.01)
    assert traffic(found) - traffic(adam) == pytest.approx(work.traffic, rel=0.05)
    if optimizer != "kron":  # which also gathers and sums the triangles of the two embeddings
        assert traffic(found, but="all-to-all") - traffic(adam, but="all-to-all") < 1e5


@pytest.mark.parametrize("is_the_chips", [False, True], ids=["threefry", "the_chips_generator"])
def test_kron_keeps_the_split_that_decides_a_tpus_random_numbers(is_the_chips):
    weights = {"w": base_layer.WeightHParams((4, 4), tensor_split_dims_mapping=("data", "mdl"))}
    _, task = task_of("scanned", OPTIMIZER="kron", KRON_TPU_GENERATOR=is_the_chips)
    rule, values = task.learners[0].get_grad_tx(weights), drawn(weights, 0)
    mesh = Mesh(np.reshape(jax.devices(), task.model.mesh_shape), task.model.mesh_axis_names)
    with mesh, tracing_for(TargetChip("tpu", "v6e")):
        program = jax.make_jaxpr(rule.update)(values, jax.eval_shape(rule.init, values), values)
    assert ("all_to_all" in str(program)) != is_the_chips
