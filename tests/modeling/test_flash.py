"""The kernels against attention written out. This needs only JAX, so it runs on a bare GPU machine:

python tests/modeling/test_flash.py
"""

import functools
import sys

import jax
import numpy as np
import pytest
from jax import numpy as jnp

from paxml_exps.modeling import flash
from paxml_exps.modeling.flash import Kernel

pytestmark = pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="needs Python 3.11")
on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")


def written_out(query, key, value, segments, cap=None):
    key, value = (jnp.repeat(x, query.shape[2] // x.shape[2], axis=2) for x in (key, value))
    logits = jnp.einsum("btnh,bsnh->bnts", query, key, precision="highest")
    if cap:
        logits = cap * jnp.tanh(logits / cap)
    visible = jnp.tril(segments[:, None, :, None] == segments[:, None, None, :])
    weights = jax.nn.softmax(jnp.where(visible, logits, -jnp.inf))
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


@on_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("batch", "length", "heads", "key_heads", "width"),
    [(4, 2048, 9, 3, 64), (1, 1024, 4, 4, 128), (3, 301, 4, 1, 8), (2, 512, 2, 2, 256)],
)
def test_cudnn(batch, length, heads, key_heads, width, dtype):
    query = jax.ShapeDtypeStruct((batch, length, heads, width), dtype)
    kernel = flash.choose_kernel(jax.devices()[0], query, cap=None, in_vmap=False)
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
    kernel = flash.choose_kernel(jax.devices()[0], query, cap=cap, in_vmap=False)
    assert kernel is Kernel.BLOCKWISE
    shape = {"batch": 2, "length": 600, "heads": 9, "key_heads": 3}
    error = worst_error(on_mesh(kernel, (1, 1)), **shape, dtype=jnp.dtype(dtype), cap=cap)
    assert error < 2 * jnp.finfo(jnp.bfloat16).eps  # float32 products are TF32 there


if __name__ == "__main__":  # without conftest.py, which keeps JAX to the CPU
    sys.exit(pytest.main([__file__, "--noconftest", "-k", "cudnn", "-sv"]))
