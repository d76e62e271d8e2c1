"""JAX's Splash attention for TPUs, with our mask, and with blocks that suit the chip.

Pallas is slow to import, so this module is imported only when a kernel is made.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import numpy as np
from jax import numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as pallas

from paxml_exps.modeling import target_chip
from paxml_exps.modeling.flash.common import SAVED_AS, balanced_order
from paxml_exps.planning.program import attention_blocks

Places = TypeVar("Places", np.ndarray, jax.Array)
_Kernel: TypeAlias = pallas.splash_attention_kernel.SplashAttentionKernel
_Operands: TypeAlias = tuple[jax.Array, ...]
_Backward: TypeAlias = Callable[[jax.Array], tuple[_Operands]]

# The keys that the forward kernel takes at once, since it also runs without our compiler options.
_KEYS_AT_ONCE = 512


@dataclasses.dataclass(frozen=True)
class Band(pallas.Mask):
    """A causal mask, perhaps with a window, for queries in the order of `balanced_order`.

    The kernel works the mask out from `q_sequence` and `mask_function`. While tracing, JAX only
    asks of each block whether any of it is visible, and whether all of it is. Its own masks answer
    with the whole block, which takes minutes for a long sequence.
    """

    length: int
    parts: int
    window: int | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.length, self.length

    @functools.cached_property
    def q_sequence(self) -> np.ndarray:
        return balanced_order(self.length, self.parts).astype(np.int32)

    def mask_function(self, queries: Places, keys: Places) -> Places:
        is_earlier = keys <= queries
        return is_earlier & (queries - self.window < keys) if self.window else is_earlier

    def __getitem__(self, block: tuple[slice, slice]) -> np.ndarray:
        """Two entries, whose `any()` and `all()` are those of a block of consecutive places."""
        queries, keys = self.q_sequence[block[0]], range(self.length)[block[1]]
        nearest, farthest = int(queries[0]) - keys[-1], int(queries[-1]) - keys[0]
        reach = self.window or self.length
        return np.array([[farthest >= 0 and nearest < reach, nearest >= 0 and farthest < reach]])


def block_sizes(mask: Band, query: jax.ShapeDtypeStruct, *, has_mesh: bool) -> pallas.BlockSizes:
    """For one device's queries, on the chip that the program is traced for.

    A model without a mesh gets none of our compiler options, and so not the VMEM for a chip's
    larger blocks. It takes the blocks that suit any chip.
    """
    generation = target_chip.current().generation if has_mesh else None
    item = query.dtype.itemsize
    block, is_fused, _ = attention_blocks(
        generation, mask.length, mask.parts, mask.window, query.shape[-1] * item, query.size * item
    )
    return pallas.BlockSizes(
        block_q=block,
        block_kv=block,
        block_kv_compute=min(block, _KEYS_AT_ONCE),
        block_q_dkv=block,
        block_kv_dkv=block,
        block_q_dq=None if is_fused else block,
        block_kv_dq=None if is_fused else block,
        use_fused_bwd_kernel=is_fused,
    )


def kernel(
    mask: Band, query: jax.ShapeDtypeStruct, cap: float | None, *, has_mesh: bool, interpret: bool
) -> _Kernel:
    """For one device's queries, which are [batch, length, heads, width]."""
    return pallas.make_splash_mha(
        pallas.MultiHeadMask([mask] * query.shape[2]),
        head_shards=1,
        q_seq_shards=mask.parts,
        block_sizes=block_sizes(mask, query, has_mesh=has_mesh),
        attn_logits_soft_cap=cap,
        residual_checkpoint_name=SAVED_AS,
        interpret=interpret,
    )


def _by_row(splash: _Kernel, operands: _Operands, segments: pallas.SegmentIds) -> jax.Array:
    return jax.vmap(lambda *row: splash(*row, *operands[3:]))(*operands[:3], segments)


def attend(splash: _Kernel, operands: _Operands, segments: pallas.SegmentIds) -> jax.Array:
    """Runs the kernel on queries, keys and values that are [batch, heads, length, width].

    A fourth operand has an extra logit for each head, which the kernel calls its sinks.
    """
    if operands[0].dtype == jnp.bfloat16 and jax.config.jax_default_matmul_precision:
        return _in_bfloat16(splash, operands, segments)
    return _by_row(splash, operands, segments)


@jax.custom_vjp
def _in_bfloat16(splash: _Kernel, operands: _Operands, segments: pallas.SegmentIds) -> jax.Array:
    """A TPU's kernel refuses bfloat16 operands at the precision that ALLOW_TF32=False sets.

    The backward kernels are traced later than the forward one, so they need a rule of their own.
    """
    with jax.default_matmul_precision("bfloat16"):
        return _by_row(splash, operands, segments)


def _forward(
    splash: _Kernel, operands: _Operands, segments: pallas.SegmentIds
) -> tuple[jax.Array, _Backward]:
    with jax.default_matmul_precision("bfloat16"):
        return jax.vjp(lambda each: _by_row(splash, each, segments), operands)


def _backward(backward: _Backward, gradient: jax.Array) -> tuple[None, _Operands, None]:
    with jax.default_matmul_precision("bfloat16"):
        return None, backward(gradient)[0], None


_in_bfloat16.defvjp(_forward, _backward)
