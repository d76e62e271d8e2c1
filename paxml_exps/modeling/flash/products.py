"""A matrix product of a large array with a small one, whose gradient is quick on a CPU too.

The gradient by the right operand sums over the rows of two arrays, and a CPU's fast kernel first
transposes one of them in memory. XLA may pick the large one, which takes longer than the product.
"""

import jax
from jax import numpy as jnp

from paxml_exps.modeling import target_chip

_Pair = tuple[jax.Array, jax.Array]


def _kept_apart(array: jax.Array) -> jax.Array:
    """Keeps XLA from folding a transposition into a product. Python 3.10's JAX has no way to."""
    return getattr(jax.lax, "optimization_barrier", lambda same: same)(array)


@jax.custom_vjp
def _on_cpu(left: jax.Array, right: jax.Array) -> jax.Array:
    return left @ right


def _backward(operands: _Pair, slope: jax.Array) -> _Pair:
    left, right = operands
    if left.size <= slope.size:
        return slope @ right.mT, _kept_apart(left.mT) @ slope
    return slope @ right.mT, _kept_apart(_kept_apart(slope.mT) @ left).mT


_on_cpu.defvjp(lambda left, right: (left @ right, (left, right)), _backward)


def is_quicker(*operands: jax.Array) -> bool:
    """Tells whether `product` has a way of its own for these."""
    is_float32 = all(each.dtype == jnp.float32 for each in operands)
    return is_float32 and target_chip.current().platform == "cpu"


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns `left @ right` in float32. Both have the same leading axes."""
    if is_quicker(left, right):
        return _on_cpu(left, right)
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)
