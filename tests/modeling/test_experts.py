"""The experts' kernels and rounds, against a sum over every expert.

Megablox runs in Pallas's interpreter, and the GPU's loop runs on the CPU. Both are also lowered for
their own chips.
"""

import re

import jax
import numpy as np
import pytest
from jax import numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from paxml_exps.catalog.layers.expert_buffers import Buffers, buffers_for
from paxml_exps.errors import InputError
from paxml_exps.modeling.experts.dispatch import Dispatch
from paxml_exps.modeling.experts.products import Kernel, choose_kernel, grouped_product
from paxml_exps.modeling.target_chip import TargetChip, tracing_for

pytestmark = pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="needs Python 3.11")

EXPERTS, TOKENS = 8, 500  # tokens of each device
families, slow = pytest.mark.families, pytest.mark.slow


def layer(kernel, devices):
    mesh = Mesh(np.array(jax.devices()[:devices]), "expert")
    dispatch, spec = Dispatch(jax.nn.silu, kernel, "expert", ("expert",)), PartitionSpec("expert")
    return jax.shard_map(dispatch, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)


def by_definition(tokens, chosen, shares, weights):
    up, gate, down = weights
    each = (tokens @ up * jax.nn.silu(tokens @ gate)) @ down
    shares = jnp.where(shares == 0, 0, shares)  # padding gives the router no gradient
    return jnp.einsum("etd,tke,tk->td", each, jax.nn.one_hot(chosen, len(up)), shares)


def with_gradients(function):
    def loss(*arguments):
        results = function(*arguments)
        return jnp.sin(results).sum(), results

    return jax.jit(jax.grad(loss, (0, 2, 3), has_aux=True))


def routed(tokens, per_token, preference):
    """The last tokens are padding. A large preference leaves most experts with no token."""
    random = np.random.default_rng(0)
    scores = random.normal(size=(tokens, EXPERTS)) + preference * (np.arange(EXPERTS) < per_token)
    shares = random.random((tokens, per_token), np.float32)
    shares[-7:] = 0
    shapes = (EXPERTS, 12, 20), (EXPERTS, 12, 20), (EXPERTS, 20, 12)
    weights = [np.float32(random.normal(0, 0.2, shape)) for shape in shapes]
    chosen = np.int32(np.argsort(-scores)[:, :per_token])
    return np.float32(random.normal(size=(tokens, 12))), chosen, shares, weights


def assert_close(found, wanted, tolerance=1e-5):
    for ours, true in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        ours, true = np.float32(ours), np.float32(true)
        np.testing.assert_allclose(ours, true, atol=tolerance * np.abs(true).max(), equal_nan=False)


@pytest.mark.parametrize(
    ("kernel", "devices", "per_token", "lanes"),
    [
        (Kernel.RAGGED_DOT, 4, 2, 4),
        (Kernel.TILE_LOOP, 4, 3, 1),
        pytest.param(Kernel.MEGABLOX_INTERPRETED, 4, 2, 4, marks=families),
        pytest.param(Kernel.MEGABLOX_INTERPRETED, 2, 3, 1, marks=families),
        pytest.param(Kernel.MEGABLOX_INTERPRETED, 1, 2, 1, marks=slow),
        pytest.param(Kernel.TILE_LOOP, 4, 2, 4, marks=slow),
    ],
)
def test_no_token_is_dropped_however_uneven_the_load(kernel, devices, per_token, lanes):
    buffers = buffers_for(TOKENS, per_token, EXPERTS, devices)
    assert buffers.lanes == lanes and bool(buffers.further) == (devices > 1)
    ours, true = with_gradients(layer(kernel, devices)), with_gradients(by_definition)
    for preference in (0, 1, 100):
        arguments = routed(devices * TOKENS, per_token, preference)
        assert_close(ours(*arguments), true(*arguments))


@slow
@pytest.mark.parametrize("kernel", [Kernel.MEGABLOX_INTERPRETED, Kernel.TILE_LOOP])
@pytest.mark.parametrize(
    ("sizes", "inner", "outer", "dtype", "tolerance"),
    [
        ([0, 1, 0], 3, 5, "float16", 2e-3),
        ([1500, 0, 77], 1100, 130, "bfloat16", 2e-2),
        ([130, 3], 600, 1400, "float32", 1e-5),
    ],
)
def test_a_kernel_takes_any_shape_and_type(kernel, sizes, inner, outer, dtype, tolerance):
    random = np.random.default_rng(0)
    shapes = (sum(sizes), inner), (len(sizes), inner, outer), (sum(sizes), outer)
    rows, matrices, gradient = (jnp.asarray(random.normal(size=shape), dtype) for shape in shapes)

    def results(kernel):
        product, back = jax.vjp(
            lambda *operands: grouped_product(*operands, np.int32(sizes), kernel), rows, matrices
        )
        return product, back(gradient)

    found, wanted = (jax.jit(results, static_argnums=0)(k) for k in (kernel, Kernel.RAGGED_DOT))
    assert_close(found, wanted, tolerance)


def test_buffers_hold_a_quarter_more_than_an_even_load():
    assert buffers_for(16_384, 2, 8, devices=4) == Buffers(lanes=4, first=10_240, further=2048)
    assert buffers_for(16_384, 8, 128, devices=4) == Buffers(1, 163_840, 32_768)
    assert buffers_for(16_384, 2, 8, devices=1) == Buffers(1, 32_768, 0)
    assert buffers_for(1, 2, 8, devices=4) == Buffers(1, 8, 0)  # a step of decoding


def lowered(chip, platform):
    """A layer of Mixtral 8x7B with its gradients, for 16,384 tokens on each of four devices."""
    shape = jax.ShapeDtypeStruct
    up, down = shape((8, 4096, 14_336), "bfloat16"), shape((8, 14_336, 4096), "bfloat16")
    choices = shape((65_536, 2), "int32"), shape((65_536, 2), "float32")
    with tracing_for(chip):
        step = with_gradients(layer(choose_kernel(), 4))
    traced = step.trace(shape((65_536, 4096), "bfloat16"), *choices, [up, up, down])
    return traced.lower(lowering_platforms=(platform,)).as_text()


@families
def test_a_tpu_gets_megablox_and_buffers_for_its_load():
    text = lowered(TargetChip("tpu", "v5p"), "tpu")
    assert "tpu_custom_call" in text and "all_to_all" in text
    assert not re.search("ragged_dot|dot_general|all_gather", text)
    results = re.findall(r"@tpu_custom_call.* -> tensor<(\d+)x\d+xbf16>", text)
    assert set(results) == {"40960", "8192"}  # rows in the first round, and in each further one


@pytest.mark.parametrize(("dtype", "is_full"), [("bfloat16", False), ("float32", True)])
def test_megablox_asks_for_full_precision_only_in_float32(dtype, is_full):
    def loss(*operands):
        return grouped_product(*operands, np.int32([100, 28]), Kernel.MEGABLOX).sum()

    shapes = (jax.ShapeDtypeStruct(shape, dtype) for shape in [(128, 128), (2, 128, 128)])
    with jax.default_matmul_precision("float32"):
        program = str(jax.make_jaxpr(jax.value_and_grad(loss, (0, 1)))(*shapes))
    assert "dot_general" in program and ("HIGHEST" in program) == is_full


def test_megablox_refuses_more_tiles_than_it_can_count():
    shape = jax.ShapeDtypeStruct
    operands = shape((2**20 + 1, 8), "float32"), shape((2, 8, 8), "float32"), shape((2,), "int32")
    with pytest.raises(InputError, match=r"takes 1,048,576\. Lower PERCORE_BATCH_SIZE"):
        jax.eval_shape(lambda *each: grouped_product(*each, Kernel.MEGABLOX), *operands)


@families
def test_a_gpu_multiplies_a_row_only_with_its_own_experts_matrix():
    text = lowered(TargetChip("gpu", compute_capability=9.0), "cuda")
    products = re.findall(r"dot_general.* : \(tensor<(\w+)xbf16>, tensor<(\w+)xbf16>\)", text)
    assert "ragged_dot" not in text and len(products) == text.count("stablehlo.dot_general") > 0
    shapes = {shape for product in products for shape in product}
    assert shapes <= {"2048x4096", "2048x14336", "4096x4096", "4096x14336", "14336x4096"}
