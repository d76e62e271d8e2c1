"""The kernels against attention written out. This needs only JAX, so it runs on a bare GPU machine:

python tests/modeling/test_flash.py
"""

import functools
import sys

import jax
import numpy as np
import pytest
from jax import numpy as jnp

from paxml_exps.modeling import flash, target_chip
from paxml_exps.modeling.flash import Kernel
from paxml_exps.modeling.target_chip import TargetChip

pytestmark = pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="needs Python 3.11")
on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")


def written_out(query, key, value, segments, cap=None, window=None, extra_logits=None):
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    logits = jnp.einsum("btnh,bsnh->bnts", query, key, precision="highest")
    if cap:
        logits = cap * jnp.tanh(logits / cap)
    visible = jnp.tril(segments[:, None, :, None] == segments[:, None, None, :])
    visible = jnp.triu(visible, 1 - window) if window else visible
    logits = jnp.where(visible, logits, -jnp.inf)
    if extra_logits is not None:
        column = jnp.broadcast_to(extra_logits[:, None, None], (*logits.shape[:3], 1))
        logits = jnp.concatenate([logits, column], axis=-1)
    weights = jax.nn.softmax(logits)[..., : key.shape[1]]
    return jnp.einsum("bnts,bsnh->btnh", weights, value, precision="highest")


def worst_error(attend, *, batch, length, heads, key_heads, width=64, dtype=jnp.float32, cap=None):
    """Over the output and the three gradients, each relative to its largest true value."""
    random = np.random.default_rng(0)
    query, key, value, slope = (
        random.normal(size=(batch, length, count, width)).astype(dtype)
        for count in (heads, key_heads, key_heads, heads)
    )
    query = (query * 2 * width**-0.5).astype(dtype)
    segments = np.cumsum(random.random((batch, length)) < 4 / length, axis=1, dtype=np.int32) + 1
    segments[0, -5:] = 0  # padding

    def results(function, dtype):
        def run(query, key, value, slope):
            output, back = jax.vjp(lambda *x: function(*x, segments, cap=cap), query, key, value)
            return output, *back(slope)

        found = jax.jit(run)(*(x.astype(dtype) for x in (query, key, value, slope)))
        assert all(x.dtype == dtype for x in found)
        return [np.asarray(x, np.float32) for x in found]

    pairs = zip(results(attend, dtype), results(written_out, jnp.float32), strict=True)
    return np.max([np.abs(ours - true).max() / np.abs(true).max() for ours, true in pairs])


def on_mesh(kernel, shape):
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
    mesh = jax.sharding.Mesh(devices, ("data", "mdl"))
    return functools.partial(
        flash.attention, kernel=kernel, mesh=mesh, batch_axes="data", head_axes="mdl"
    )


@pytest.mark.parametrize("kernel", ["splash_interpreted", "blockwise"])
def test_packed_capped_grouped_heads_of_a_length_that_fills_no_block(kernel):
    attend = functools.partial(flash.attention, kernel=Kernel(kernel))
    assert worst_error(attend, batch=2, length=300, heads=9, key_heads=3, cap=3.0) < 1e-5


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize(("heads", "key_heads"), [(4, 2), (6, 3), (9, 3), (4, 1)])
def test_a_mesh_need_divide_neither_the_batch_nor_the_heads(heads, key_heads):
    attend = on_mesh(Kernel.BLOCKWISE, (2, 2))
    assert worst_error(attend, batch=3, length=16, heads=heads, key_heads=key_heads) < 1e-5


@pytest.mark.parametrize(
    ("kernel", "shape", "dtype", "tolerance"),
    [
        ("blockwise", (1, 2, 2), "float32", 1e-5),
        ("cudnn", (2, 1, 1), "float32", 1e-5),  # which hands them to the blockwise kernel
        pytest.param("splash_interpreted", (1, 2, 2), "float32", 1e-5, marks=pytest.mark.families),
        pytest.param("splash_interpreted", (1, 1, 1), "bfloat16", 3e-2, marks=pytest.mark.families),
    ],
)
def test_extra_logits_count_in_each_softmax_and_get_gradients(kernel, shape, dtype, tolerance):
    """The mesh has to pad the three heads, and the cap is below one of the extra logits."""
    if jax.device_count() < np.prod(shape):
        pytest.skip("needs more devices")
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
    axes = {"batch_axes": "data", "sequence_axis": "sequence", "head_axes": "mdl"}
    mesh = jax.sharding.Mesh(devices, tuple(axes.values()))
    random, length = np.random.default_rng(0), 20 if kernel == "cudnn" else 300
    arrays = [random.normal(0, 0.5, (2, length, heads, 16)) for heads in (3, 1, 1)]
    arrays = [np.asarray(x, jnp.dtype(dtype)) for x in (*arrays, [-1, 2, 5])]
    segments = np.int32(np.arange(length) >= np.array([[7], [170]]))

    def results(attend, arrays):
        def loss(arrays):
            options = {"cap": 3.0, "window": 150, "extra_logits": arrays[3]}
            output = jnp.float32(attend(*arrays[:3], segments, **options))
            return (output**2).sum(), output

        with jax.default_matmul_precision("float32"):
            return jax.tree.leaves(jax.jit(jax.grad(loss, has_aux=True))(arrays))

    ours = functools.partial(flash.attention, kernel=Kernel(kernel), mesh=mesh, **axes)
    wanted = results(written_out, [np.float32(x) for x in arrays])
    for found, true in zip(results(ours, arrays), wanted, strict=True):
        np.testing.assert_allclose(np.float32(found), true, 0, tolerance * np.abs(true).max())


def test_blockwise_attention_skips_the_keys_out_of_sight_and_no_others(monkeypatch):
    monkeypatch.setattr(flash, "_QUERY_BLOCK", 4)
    arrays = np.float32(np.random.default_rng(0).normal(size=(3, 1, 29, 2, 8)))
    segments = np.int32(np.arange(29) >= 20)[None]
    for window, keys in ((None, [8, 16, 24, 29]), (6, [8, 13, 13, 10])):
        attend = functools.partial(flash.attention, kernel=Kernel.BLOCKWISE, window=window)
        traced = jax.jit(attend).trace(*arrays, segments)
        loops = [each for each in traced.jaxpr.eqns if each.primitive.name == "scan"]
        shapes = [{x.aval.shape for x in loop.invars} for loop in loops]
        assert all((1, 2, n, 8) in of_loop for n, of_loop in zip(keys, shapes, strict=True))
        wanted = jax.jit(functools.partial(written_out, window=window))(*arrays, segments)
        np.testing.assert_allclose(jax.jit(attend)(*arrays, segments), wanted, atol=1e-5)


@pytest.mark.parametrize(("parts", "window"), [(1, None), (1, 129), (2, 130), (4, None), (2, 512)])
def test_splash_visits_the_blocks_that_it_would_under_a_mask_made_token_by_token(parts, window):
    from paxml_exps.modeling.flash.splash import Band, pallas

    band, shape = Band(1024, parts, window), (1024, 1024)
    whole = pallas.LocalMask(shape, (window - 1, 0), 0) if window else pallas.CausalMask(shape)
    whole.q_sequence = band.q_sequence
    assert np.array_equal(
        band.mask_function(band.q_sequence[:, None], np.arange(1024)), whole[:, :]
    )
    ours, true = (
        pallas.make_splash_mha(pallas.MultiHeadMask([mask] * 2), head_shards=1, q_seq_shards=parts)
        for mask in (band, whole)
    )
    for found, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(true), strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    ("generation", "length", "parts", "window", "width", "block", "is_fused"),
    [
        ("v6e", 8192, 1, None, 128, 2048, True),
        ("tpu7x", 8192, 1, None, 128, 2048, True),
        ("v5p", 8192, 1, None, 128, 512, True),
        ("v5e", 8192, 1, None, 128, 512, False),  # the partial sums would take too much memory
        ("v6e", 131_072, 16, None, 128, 2048, False),
        ("v6e", 4096, 1, None, 128, 1024, True),
        ("v6e", 8192, 1, None, 256, 1024, True),
        ("v6e", 8192, 1, 512, 128, 512, False),
        ("v6e", 8192, 16, None, 128, 256, True),  # no block crosses a device's two runs
        (None, 384, 1, None, 64, 128, True),
    ],
)
def test_splashs_blocks_follow_the_chip(generation, length, parts, window, width, block, is_fused):
    from paxml_exps.modeling.flash import splash

    query = jax.ShapeDtypeStruct((1, length // parts, 32, width), "bfloat16")
    with target_chip.tracing_for(TargetChip("tpu", generation)):
        sizes = splash.block_sizes(splash.Band(length, parts, window), query, has_mesh=True)
    assert (sizes.block_q, sizes.block_kv_dkv) == (block, block)
    assert sizes.use_fused_bwd_kernel == is_fused and sizes.block_kv_compute <= 512


def test_splash_keeps_to_the_usual_blocks_without_a_mesh_and_its_compiler_options():
    def attend(x):
        return flash.attention(x, x, x, np.ones((1, 8192)), kernel=Kernel.SPLASH)

    with target_chip.tracing_for(TargetChip("tpu", "v6e")):
        program = str(jax.make_jaxpr(attend)(jax.ShapeDtypeStruct((1, 8192, 1, 128), "bfloat16")))
    assert "bf16[512,128]" in program and "bf16[2048,128]" not in program


@pytest.mark.parametrize(("dtype", "is_full"), [("bfloat16", False), ("float32", True)])
def test_splash_asks_for_full_precision_only_in_float32(dtype, is_full):
    def layer(x):
        return jnp.sin(on_mesh(Kernel.SPLASH, (1, 1))(x, x, x, np.ones((1, 128)))).sum()

    layer = jax.checkpoint(layer, policy=jax.checkpoint_policies.save_only_these_names("context"))
    with jax.default_matmul_precision("float32"):
        step = jax.jit(jax.value_and_grad(layer)).trace(
            jax.ShapeDtypeStruct((1, 128, 1, 128), dtype)
        )
        text = step.lower(lowering_platforms=("tpu",)).as_text()
    assert "dot_general" in str(step.jaxpr) and ("HIGHEST" in str(step.jaxpr)) == is_full
    assert text.count("@tpu_custom_call") == 2


@pytest.mark.parametrize(("saved", "kernels"), [("context", 2), ("out_proj", 3)])
def test_splash_is_not_redone_under_a_policy_that_saves_its_output(saved, kernels):
    def layer(x):
        return jnp.sin(on_mesh(Kernel.SPLASH, (1, 1))(x, x, x, np.ones((1, 128)))).sum()

    layer = jax.checkpoint(layer, policy=jax.checkpoint_policies.save_only_these_names(saved))
    step = jax.jit(jax.value_and_grad(layer)).trace(jax.ShapeDtypeStruct((1, 128, 1, 128), "f4"))
    assert step.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call") == kernels


@pytest.mark.parametrize(
    ("generation", "width", "dtype", "cap", "in_vmap", "kernel"),
    [
        ("8.0", 128, "bfloat16", None, False, "cudnn"),
        ("10.0", 256, "float16", None, False, "cudnn"),
        ("8.0", 256, "bfloat16", None, False, "blockwise"),
        ("7.5", 64, "float16", None, False, "blockwise"),
        ("9.0", 12, "bfloat16", None, False, "blockwise"),
        ("9.0", 64, "float32", None, False, "blockwise"),
        ("9.0", 64, "bfloat16", 50.0, False, "blockwise"),
        ("9.0", 64, "bfloat16", None, True, "blockwise"),
    ],
)
def test_the_kernel_follows_the_device(generation, width, dtype, cap, in_vmap, kernel):
    gpu = TargetChip("gpu", compute_capability=float(generation))
    query = jax.ShapeDtypeStruct((1, 8, 1, width), dtype)
    choose = functools.partial(flash.choose_kernel, query=query, cap=cap, in_vmap=in_vmap)
    assert choose(gpu) is Kernel(kernel)
    assert choose(TargetChip("tpu")) is Kernel.SPLASH
    assert choose(TargetChip("cpu")) is Kernel.BLOCKWISE


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_the_gpus_kernel_is_lowered_with_each_devices_share(monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo

    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    attend = on_mesh(Kernel.CUDNN, (2, 2))
    operands = [jax.ShapeDtypeStruct((4, 100, n, 64), "bfloat16") for n in (6, 2, 2)]
    segments = jax.ShapeDtypeStruct((4, 100), "int32")
    step = jax.jit(jax.grad(lambda *x: attend(*x).sum(), (0, 1, 2))).trace(*operands, segments)
    text = step.lower(lowering_platforms=("cuda",)).as_text()
    calls = [line for line in text.splitlines() if "custom_call @__cudnn$fmha" in line]
    assert len(calls) == 2  # forward and backward
    assert all("tensor<2x104x3x64xbf16>, tensor<2x104x1x64xbf16>" in call for call in calls)


@on_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("batch", "length", "heads", "key_heads", "width"),
    [(4, 2048, 9, 3, 64), (1, 1024, 4, 4, 128), (3, 301, 4, 1, 8), (2, 512, 2, 2, 256)],
)
def test_cudnn(batch, length, heads, key_heads, width, dtype):
    query = jax.ShapeDtypeStruct((batch, length, heads, width), dtype)
    kernel = flash.choose_kernel(target_chip.current(), query, cap=None, in_vmap=False)
    if width > 128 and kernel is Kernel.BLOCKWISE:
        pytest.skip("needs Hopper")
    assert kernel is Kernel.CUDNN
    shape = {"batch": batch, "length": length, "heads": heads, "key_heads": key_heads}
    attend = on_mesh(kernel, (1, 1))

    def scanned_and_redone(query, key, value, segments, cap):
        layer = jax.checkpoint(lambda query, _: (query, attend(query, key, value, segments)))
        return jax.lax.scan(layer, query, length=2)[1][1]

    for function in (attend, scanned_and_redone):
        error = worst_error(function, **shape, width=width, dtype=jnp.dtype(dtype))
        print(f"error {error:.1e}")
        assert error < 2 * jnp.finfo(dtype).eps


@on_gpu
@pytest.mark.parametrize(("dtype", "cap"), [("bfloat16", 5.0), ("float32", None)])
def test_what_cudnn_lacks_goes_blockwise(dtype, cap):
    query = jax.ShapeDtypeStruct((2, 600, 9, 64), dtype)
    kernel = flash.choose_kernel(target_chip.current(), query, cap=cap, in_vmap=False)
    assert kernel is Kernel.BLOCKWISE
    shape = {"batch": 2, "length": 600, "heads": 9, "key_heads": 3}
    error = worst_error(on_mesh(kernel, (1, 1)), **shape, dtype=jnp.dtype(dtype), cap=cap)
    assert error < 2 * jnp.finfo(jnp.bfloat16).eps  # float32 products are TF32 there


if __name__ == "__main__":  # without conftest.py, which keeps JAX to the CPU
    sys.exit(pytest.main([__file__, "--noconftest", "-k", "test_cudnn or cudnn_lacks", "-sv"]))


@pytest.mark.parametrize("columns", [2, 9])
def test_a_cpus_product_has_the_usual_gradients(columns):
    rng = np.random.default_rng(0)
    left, right = (rng.normal(size=s).astype(np.float32) for s in ((3, 4, 5), (3, 5, columns)))
    ours, usual = (
        jax.grad(lambda *pair, by=by: jnp.sin(by(*pair)).sum(), (0, 1))(left, right)
        for by in (flash.products.product, jnp.matmul)
    )
    for found, expected in zip(ours, usual, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
