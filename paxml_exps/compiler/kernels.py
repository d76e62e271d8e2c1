"""What the Pallas kernels of a program compute, and which of them would not fit in VMEM."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from paxml_exps.compiler.dataflow import Value
from paxml_exps.planning.hardware import MIB, Chip

if TYPE_CHECKING:
    from jax.extend.core import Jaxpr, JaxprEqn

_SPLASH = re.compile(r"splash_m[hq]a_(fwd|dq|dkv)")
_LIMIT_OPTION = "xla_tpu_scoped_vmem_limit_kib"
_DEFAULT_LIMITS = {"v6e": 32 * MIB, "tpu7x": 32 * MIB}
_OLDER_LIMIT = 16 * MIB


def is_attention(kernel: Value) -> bool:
    return bool(_SPLASH.search(kernel.instruction.op_name))


def query_of(attention: Value) -> Value:
    return next(each for each in attention.inputs if each.array and "f" in each.array.dtype)


def _splash_flops(kernel: Value, phase: str) -> int:
    """Counts Splash attention's FLOPs. It computes only the blocks that its mask touches."""
    query, mask = query_of(kernel), kernel.inputs[1]
    suffixes = {"fwd": "", "dq": "_dq", "dkv": "_dkv"}
    block = math.prod(
        int(kernel.instruction.find(rf"block_{side}{suffixes[phase]}\W+(\d+)"))
        for side in ("q", "kv")
    )
    entries = mask.constant() or [1]
    blocks = math.prod(mask.sizes[-2:]) * sum(map(bool, entries)) / len(entries)
    # A fused backward kernel also gives a gradient of the queries for each block of keys.
    is_fused = any(len(part.sizes) > len(query.sizes) for part in kernel.parts)
    products = {"fwd": 2, "dq": 3, "dkv": 4 + is_fused}[phase]
    *heads, _, width = query.sizes
    return round(2 * products * math.prod(heads) * width * blocks * block)


def flops(kernel: Value) -> int:
    """Other kernels than Splash attention have to state theirs, as Megablox does."""
    if splash := _SPLASH.search(kernel.instruction.op_name):
        return _splash_flops(kernel, splash[1])
    return int(kernel.instruction.find(r'"flops\W+(\d+)') or 0)


def _calls(jaxpr: "Jaxpr", seen: set[int]) -> Iterator["JaxprEqn"]:
    """Yields each `pallas_call`, however deep it lies."""
    seen.add(id(jaxpr))
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield equation
            continue
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple | list) else [value]:
                if hasattr(inner, "eqns") and id(inner) not in seen:
                    yield from _calls(inner, seen)


def _vmem_bytes(call: "JaxprEqn") -> int:
    """Returns the size of a kernel's blocks and scratch arrays.

    A block that moves on has a second buffer for the next.
    """
    grid, total = call.params["grid_mapping"], 0
    wholes = [math.prod(block.array_aval.shape) for block in grid.block_mappings]
    for at, variable in enumerate(call.params["jaxpr"].invars[grid.num_index_operands :]):
        reference = variable.aval
        if str(reference.memory_space).lower() in ("none", "default", "vmem"):
            size = math.prod(reference.shape)
            total += (
                size * reference.dtype.itemsize * (1 + (at < len(wholes) and size < wholes[at]))
            )
    return total


def refusals(jaxpr: "Jaxpr", chip: Chip, flags: Mapping[str, str]) -> list[str]:
    """A kernel's own temporaries come on top, so one that passes here may still be refused."""
    stated = flags.get(_LIMIT_OPTION, "")
    usual = int(stated) * 1024 if stated.isdigit() else _DEFAULT_LIMITS.get(chip.name, _OLDER_LIMIT)
    found = []
    for call in _calls(jaxpr, set()):
        own = getattr(call.params["compiler_params"], "vmem_limit_bytes", None)
        if (needed := _vmem_bytes(call)) > (limit := min(own or usual, chip.vmem_bytes)):
            name = call.params["name"] or call.params["jaxpr"].debug_info.func_name
            more = f", or raise {_LIMIT_OPTION}" if needed < chip.vmem_bytes and not own else ""
            found.append(
                f"The kernel {name} needs at least {needed / MIB:,.0f} MiB of VMEM for its blocks, "
                f"and may use {limit / MIB:,.0f} on a {chip.name}. Give it smaller blocks{more}."
            )
    return list(dict.fromkeys(found))
