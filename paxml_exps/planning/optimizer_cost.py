"""The memory that an optimizer takes, in bytes for each of the model's weights."""

import dataclasses
import math
from typing import Any

from paxml_exps.catalog import sizes
from paxml_exps.catalog.optimizers import is_schedule_free, optimizer_of

_FLOAT32 = 4


@dataclasses.dataclass(frozen=True)
class OptimizerCost:
    state: float
    scratch: float = 0  # during the update, beside the gradients
    is_preconditioned: bool = False


ADAM = OptimizerCost(state=2 * _FLOAT32)


def _matrices(a: Any) -> list[tuple[int, int]]:
    """The two sides of every matrix."""
    width, keys = a.MODEL_DIMS, sizes.key_width(a)
    layer = [width, width, keys, keys] + [a.HIDDEN_DIMS] * (3 if a.USE_GATED_ACTIVATION else 2)
    tables = [a.VOCAB_SIZE] * (2 if a.SEPARATE_EMBEDDING else 1)
    tables += [a.TRAINABLE_PE_MAX_SEQ_LEN] * a.TRAINABLE_POSITION_EMB
    return [(width, side) for side in layer * a.NUM_LAYERS + tables]


def _kron_bytes(a: Any, sides: tuple[int, int]) -> int:
    triangles = sorted(sides)[: {None: 2, "one_diag": 1, "all_diag": 0}[a.KRON_MEMORY_SAVE]]
    count = sum(side**2 for side in triangles if side <= a.KRON_MAX_TRIANGULAR_SIZE)
    return count * (2 if a.KRON_DTYPE == "bfloat16" else _FLOAT32)


def _shampoo_bytes(a: Any, sides: tuple[int, int]) -> int:
    if max(sides) > a.SHAMPOO_MAX_SIZE:
        return 0
    blocks = math.prod(math.ceil(side / a.SHAMPOO_BLOCK_SIZE) for side in sides)
    statistics = blocks * sum(min(side, a.SHAMPOO_BLOCK_SIZE) ** 2 for side in sides)
    return 2 * _FLOAT32 * statistics  # and as many roots


def optimizer_cost(a: Any) -> OptimizerCost:
    if not (name := optimizer_of(a)):
        return ADAM
    moments = (name != "kron") + (2 if is_schedule_free(a) else 1)  # x and z, or momentum
    if name == "adamw":
        return OptimizerCost(_FLOAT32 * moments)
    matrices, count = _matrices(a), _kron_bytes if name == "kron" else _shampoo_bytes
    factors = sum(count(a, sides) for sides in matrices) / sum(map(math.prod, matrices))
    return OptimizerCost(_FLOAT32 * moments + factors, factors + _FLOAT32, is_preconditioned=True)
