"""The memory that an optimizer takes, in bytes for each of the model's weights."""

import collections
import dataclasses
import math
from typing import Any

from paxml_exps.catalog import shape
from paxml_exps.catalog.optimizers import is_schedule_free, kron_sides, optimizer_of

_FLOAT32 = 4


@dataclasses.dataclass(frozen=True)
class OptimizerCost:
    moments: float
    triangles: float = 0  # Kron's, which the mesh splits as it does the weights
    blocks: tuple[tuple[int, float], ...] = ()  # Shampoo's: a matrix's count, and bytes for each
    is_preconditioned: bool = False

    def _factors(self, shards: int) -> float:
        padded = (math.ceil(count / shards) * shards * each for count, each in self.blocks)
        return self.triangles + sum(padded)

    def state(self, shards: int) -> float:
        """`shards` devices share each matrix."""
        return self.moments + self._factors(shards)

    def scratch(self, shards: int) -> float:
        """During the update, beside the gradients: new factors, and the preconditioned step."""
        return self._factors(shards) + _FLOAT32 * self.is_preconditioned


ADAM = OptimizerCost(moments=2 * _FLOAT32)


def _kron_bytes(a: Any, sides: tuple[int, int]) -> int:
    triangles = kron_sides(a, sides)
    count = sum(side**2 for side in triangles if side <= a.KRON_MAX_TRIANGULAR_SIZE)
    return count * (2 if a.KRON_DTYPE == "bfloat16" else _FLOAT32)


def _shampoo_blocks(a: Any, matrices: list[tuple[int, int]]) -> dict[int, int]:
    """By a matrix's count of blocks, the bytes of one block of every such matrix."""
    size, found = a.SHAMPOO_BLOCK_SIZE, collections.Counter[int]()
    for sides in matrices:
        if max(sides) <= a.SHAMPOO_MAX_SIZE:
            count = math.prod(math.ceil(side / size) for side in sides)
            statistics = sum(min(side, size) ** 2 for side in sides)
            found[count] += 2 * _FLOAT32 * statistics  # and as many roots
    return found


def optimizer_cost(a: Any) -> OptimizerCost:
    if not (name := optimizer_of(a)):
        return ADAM
    arrays = (name != "kron") + (2 if is_schedule_free(a) else 1)  # x and z, or momentum
    moments = _FLOAT32 * arrays
    if name == "adamw":
        return OptimizerCost(moments)
    matrices = shape.matrices(a)
    weights = shape.weights_in(matrices)
    if name == "kron":
        triangles = sum(_kron_bytes(a, sides) for sides in matrices) / weights
        return OptimizerCost(moments, triangles, is_preconditioned=True)
    blocks = tuple((count, size / weights) for count, size in _shampoo_blocks(a, matrices).items())
    return OptimizerCost(moments, blocks=blocks, is_preconditioned=True)
